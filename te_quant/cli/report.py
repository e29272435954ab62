"""`te-quant report`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from te_quant.cli import options
from te_quant.cli.options import Precision, given, main_console, tracker
from te_quant.documents import user_path
from te_quant.errors import QuantizationError, require_one_of
from te_quant.methods import METHODS, Method
from te_quant.recipe import PRESETS, Recipe

if TYPE_CHECKING:
    from te_quant.huggingface.sensitivity import Assessment

_PICTURES = (".png", ".svg", ".pdf")


def report(
    model: options.Model,
    dataset: Annotated[str, Option(help=options.DATASET)],
    recipe: options.RecipeName = "w4a16",
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = "max",
    samples: Annotated[int, Option(min=1, help="Sequences to calibrate on, where that takes data.")] = 64,
    windows: Annotated[int, Option(min=1, help="Sequences to measure on, which follow those.")] = 8,
    seq_len: Annotated[int | None, Option(min=2, show_default="512, or the model's most")] = None,
    top: Annotated[int, Option(min=0, help="How many layers to advise skipping. Fused ones count as one.")] = 5,
    json_file: Annotated[Path | None, Option("--json", help="Write the figures here too; - prints only them.")] = None,
    plot: Annotated[Path | None, Option(help=f"Draw them into a {', '.join(_PICTURES)} file.")] = None,
    dtype: Annotated[Precision, Option(help="What the model computes in.")] = Precision.float32,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    only: options.Only = None,
    skip: options.Skip = None,
    include: options.Include = None,
) -> None:
    """Show what a recipe costs in each layer of a model, and which layers are most worth skipping."""
    preset = given(group_size=group_size, symmetric=symmetric, only=only, skip=skip, include=include)
    formats, procedure = Recipe.from_argument(recipe, **preset), Method.of(method)
    procedure.require_effect(formats)
    json_file, plot = (path and user_path(path) for path in (json_file, plot))
    if plot is not None:
        require_one_of("kind of --plot", plot.suffix.lower(), _PICTURES)
        from te_quant.cli.plot import draw

    import torch
    import transformers

    from te_quant.api import load
    from te_quant.export.folder import require_outside
    from te_quant.hardware import usable_device
    from te_quant.huggingface.samples import read_calibration, require_fit
    from te_quant.huggingface.sensitivity import assess
    from te_quant.megatron.mapping import megatron_patterns
    from te_quant.weights.checkpoint import locate

    taken = {user_path(name).resolve() for name in (dataset, recipe)}
    for path in filter(None, (None if str(json_file) == "-" else json_file, plot)):
        require_outside(path, locate(model, weights=False))
        if path.is_dir() or not path.parent.is_dir():
            raise QuantizationError(f"{path} cannot be written; name a file in a folder that exists.")
        if path.resolve() in taken:
            raise QuantizationError(f"{path} is named twice, and would be overwritten; choose another name.")
        taken.add(path.resolve())
    transformers.logging.disable_progress_bar()
    samples = samples if procedure.needs_data(formats) else 0
    tokens = read_calibration(model, dataset, samples + windows, seq_len, trust_remote_code, usual_length=512)
    loaded = load(model, device=usable_device(device), dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code)
    require_fit(loaded, tokens)
    found = assess(loaded, formats, procedure, tokens[:samples], tokens[samples:], top, tracker())
    in_megatron = megatron_patterns(loaded.config.model_type, found.skipped)

    document = {"model": model, "recipe": formats.to_dict(), "method": method, **asdict(found)}
    text = json.dumps(document | {"megatron_skip": in_megatron}, indent=2)
    if str(json_file) == "-":
        print(text)
    else:
        _print_table(console := main_console(), found)
        _print_advice(console, found, in_megatron, as_flags=recipe in PRESETS)
        if json_file is not None:
            json_file.write_text(text + "\n", encoding="utf-8")
    if plot is not None:
        draw(found, f"{model}, {recipe}, {method}", plot)


def _print_table(console: Console, found: "Assessment") -> None:
    """Not a table of rich's, which would cut the names short to fit a terminal."""
    columns = {
        "weight_error": "Weight",
        "weight_clipping": "clipped",
        "input_error": "Input",
        "input_clipping": "clipped",
    }
    shown = [key for key in columns if any(getattr(row, key) is not None for row in found.layers)]
    lines = [["Layer", *(columns[key] for key in shown), "Output", "Divergence", ""]]
    for row in found.layers:
        cells = [_percent(getattr(row, key)) for key in (*shown, "output_error")]
        lines.append([row.name, *cells, f"{row.divergence:.1e}", "skip" * (row.name in found.skipped)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    console.print(
        "Relative errors, clipped values, and the divergence that each layer would cause alone (estimated):\n"
    )
    console.print(
        "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in lines)
    )


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}" if share >= 1e-3 else f"{100 * share:.1g}%"


def _print_advice(console: Console, found: "Assessment", in_megatron: list[str] | None, as_flags: bool) -> None:
    console.print(f"\nKL divergence from the unquantized model: {found.divergence:.5f} nats a token.")
    if not found.skip:
        return
    share = sum(row.weights for row in found.layers if row.name in found.skipped) / sum(
        row.weights for row in found.layers
    )
    console.print(
        f"Skipping the marked layers, {share:.1%} of these weights, makes it {found.divergence_with_skip:.5f}."
    )
    console.print(f"\nAdd to a recipe's skip:\n  {json.dumps(found.skip)}")
    if as_flags:
        console.print(f"Or to te-quant quantize:\n  {_flags(found.skip)}")
    if in_megatron:
        names = _flags(in_megatron) if as_flags else json.dumps(in_megatron)
        console.print(f"For te-quant train, by Megatron's names:\n  {names}")


def _flags(patterns: list[str]) -> str:
    return shlex.join(word for pattern in patterns for word in ("--skip", pattern))
