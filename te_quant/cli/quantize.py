"""`te-quant quantize`."""

import os
import re
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from te_quant.cli.export import FORMATS
from te_quant.cli.options import (
    DATASET,
    SEQ_LEN,
    Device,
    GroupSize,
    Include,
    MaxMemory,
    Model,
    Only,
    RecipeName,
    Skip,
    Symmetric,
    TrustRemoteCode,
    given,
    in_panel,
    main_console,
    quiet_megatron,
)
from te_quant.cli.progress import layer_progress, print_layers, print_summary
from te_quant.documents import user_path
from te_quant.errors import QuantizationError, require_one_of
from te_quant.methods import METHODS, Method
from te_quant.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {"rtn": "max"} | {name: name for name in METHODS}
_UNITS = {"": 1} | {
    f"{letter}{ending}": base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""torch keeps 1,024 CPU kernels of about half a megabyte, one for each shape, and experts keep making new ones."""


def quantize(
    model: Model,
    output: Annotated[Path, Option(help="The folder to write. The same command resumes a run that was killed.")],
    recipe: RecipeName = "w4a16",
    method: Annotated[str, Option(help=f"One of {', '.join(_NAMES)}. rtn and max round to nearest.")] = "rtn",
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")] = FORMATS[0],
    dataset: Annotated[str | None, Option(help=DATASET)] = None,
    samples: Annotated[int, Option(min=1, help="Sequences to calibrate on, from the start of the data.")] = 128,
    seq_len: Annotated[int | None, Option(min=1, show_default=f"{SEQ_LEN}, or the model's most")] = None,
    device: Device = None,
    max_memory: MaxMemory = None,
    trust_remote_code: TrustRemoteCode = False,
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    only: Only = None,
    skip: Skip = None,
    include: Include = None,
    damping: Annotated[float | None, in_panel("Method", "gptq: a share of the Hessian's mean diagonal.", 0.01)] = None,
    activation_order: Annotated[bool | None, in_panel("Method", "gptq: loudest columns first.", "on")] = None,
    true_sequential: Annotated[bool | None, in_panel("Method", "gptq: a layer's GEMMs in turn.", "off")] = None,
    search_scales: Annotated[bool | None, in_panel("Method", "gptq: scales for the least error.", "on")] = None,
    fewest_tokens: Annotated[int | None, in_panel("Method", "gptq: an expert with fewer is rounded.", 32)] = None,
    alpha: Annotated[float | None, in_panel("Method", "smoothquant: the share moved into the weights.", 0.5)] = None,
    percentile: Annotated[float | None, in_panel("Method", "percentile: of the values.", "99.999 or more")] = None,
    kv_cache: Annotated[str | None, in_panel("Through Megatron", "'fp8' quantizes keys and values too.")] = None,
    tp: Annotated[int, Option(min=1, help="Tensor-parallel ranks.", rich_help_panel="Through Megatron")] = 1,
    pp: Annotated[int, Option(min=1, help="Pipeline stages.", rich_help_panel="Through Megatron")] = 1,
    ep: Annotated[int, Option(min=1, help="Expert-parallel ranks.", rich_help_panel="Through Megatron")] = 1,
) -> None:
    """Quantize a Hugging Face model without training, a layer at a time, and export it for serving."""
    require_one_of("--format", format, FORMATS)
    preset = given(group_size=group_size, symmetric=symmetric, only=only, skip=skip, include=include, kv_cache=kv_cache)
    formats = Recipe.from_argument(recipe, **preset)
    options = given(damping=damping, activation_order=activation_order, true_sequential=true_sequential)
    options |= given(search_scales=search_scales, fewest_tokens=fewest_tokens, alpha=alpha, percentile=percentile)
    procedure, limit = _method(method, options), parse_size(max_memory)
    in_megatron = tp * pp * ep > 1 or formats.kv_cache is not None or int(os.environ.get("WORLD_SIZE", "1")) > 1
    for name in given(device=device, max_memory=limit, trust_remote_code=trust_remote_code or None):
        if in_megatron:
            raise QuantizationError(f"{_flag(name)} does not apply through Megatron; leave it out.")
    procedure.require_effect(formats)
    tokens = None
    if procedure.needs_data(formats):
        if dataset is None:
            raise QuantizationError(f"--recipe {recipe} with --method {method} calibrates on data; name a --dataset.")
        from te_quant.huggingface.samples import read_calibration

        tokens = read_calibration(model, dataset, samples, seq_len, trust_remote_code, usual_length=SEQ_LEN)
    elif dataset is not None:
        main_console().print(f"--dataset is not read: --recipe {recipe} with --method {method} needs no data.")
    if in_megatron:
        _in_megatron({"tp": tp, "pp": pp, "ep": ep}, model, formats, user_path(output), tokens, procedure, format)
    else:
        layer_by_layer(model, formats, output, tokens, procedure, format, device, limit, trust_remote_code)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _method(name: str, options: dict[str, Any]) -> Method:
    require_one_of("--method", name, _NAMES)
    kind = METHODS[_NAMES[name]]
    for option in options.keys() - {field.name for field in fields(kind)}:
        raise QuantizationError(f"{_flag(option)} does not apply to --method {name}; leave it out.")
    return kind(**options)


def parse_size(text: str | None) -> int | None:
    if text is None:
        return None
    size = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", text.strip().lower())
    if size is None or size[2] not in _UNITS:
        raise QuantizationError(f"--max-memory must be a size such as 20GB or 512MiB, not {text!r}.")
    return int(float(size[1]) * _UNITS[size[2]])


def layer_by_layer(
    model: str,
    recipe: Recipe,
    output: Path,
    samples: "Tensor | None",
    method: Method,
    format: str,
    device: str | None,
    max_memory: int | None,
    trust_remote_code: bool,
) -> None:
    for cache in _KERNEL_CACHES:
        os.environ.setdefault(cache, "64")

    import transformers

    from te_quant.huggingface.layerwise import quantize_checkpoint

    transformers.logging.disable_progress_bar()
    console = main_console()
    options: dict[str, Any] = {"device": device, "max_memory": max_memory, "trust_remote_code": trust_remote_code}
    with layer_progress(console) as show:
        report = quantize_checkpoint(
            model, recipe, output, samples, method=method, format=format, progress=show, **options
        )
    print_summary(console, report, format, output)


def _in_megatron(
    sizes: dict[str, int],
    model: str,
    recipe: Recipe,
    output: Path,
    samples: "Tensor | None",
    method: Method,
    format: str,
) -> None:
    from te_quant.megatron.runtime import megatron_runtime

    console = main_console()
    with megatron_runtime() as runtime:
        from te_quant.huggingface.layerwise import Step
        from te_quant.megatron.gpt import Layout
        from te_quant.megatron.post_training import quantize_in_megatron

        quiet_megatron()
        console.print(f"Running {runtime}.")
        job = runtime, Layout(**sizes), model, recipe, output, samples, method, format
        with layer_progress(console) as show:
            report = quantize_in_megatron(*job, progress=lambda done, total: show(Step(done, total)))
    print_layers(console, report)
    print_summary(console, report, format, output)
