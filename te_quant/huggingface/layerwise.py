"""Quantizing a checkpoint with one decoder layer in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_quant import __version__
from te_quant.calibration import calibrate_block
from te_quant.calibration.blocks import Block, Recorder
from te_quant.calibration.changes import Changes
from te_quant.calibration.procedure import OUTSIDE
from te_quant.calibration.ranges import calibrate_ranges
from te_quant.documents import user_path
from te_quant.errors import QuantizationError
from te_quant.export import check, gptq_triton
from te_quant.export.folder import require_outside
from te_quant.export.tensors import warn_of_readers
from te_quant.export.unfinished import Unfinished
from te_quant.hardware import memory_of, usable_device
from te_quant.huggingface.expert_groups import ACTIVATION_COPIES, DividedLayer, divisible_experts
from te_quant.huggingface.parts import Parts, choose_without_data
from te_quant.huggingface.samples import batch_size, require_fit
from te_quant.huggingface.shell import Shell
from te_quant.methods import GPTQ, Method
from te_quant.preparation import attach
from te_quant.recipe import Recipe
from te_quant.reporting import LayerReport, Report
from te_quant.structure import Ranks
from te_quant.weights.checkpoint import Location


class Step(NamedTuple):
    """Of `total` decoder layers, `done` are written.

    `reports` are those of the last, and empty at the start. Quantized layers outside them get one more step.
    """

    done: int
    total: int
    reports: Sequence[LayerReport] = ()


@torch.no_grad()
def quantize_checkpoint(
    model: Location,
    recipe: Recipe | str,
    output: Location,
    samples: Tensor | None = None,
    *,
    method: Method | str = "max",
    format: str = "compressed-tensors",
    device: torch.device | str | None = None,
    max_memory: int | None = None,
    trust_remote_code: bool = False,
    progress: Callable[[Step], object] = lambda step: None,
) -> Report:
    """Write the export of a Hugging Face checkpoint, which need not fit in memory. The same call resumes a killed one.

    `samples` are token ids, as [sequences, length]. `max_memory` is in bytes, for weights and activations on the
    device; an MoE layer that would take more goes a few experts at a time.
    """
    recipe, method, path = Recipe.of(recipe), Method.of(method), user_path(output).resolve()
    if not method.needs_data(recipe):
        samples = None
    elif samples is None:
        what = method.name if method.changes_weights else "a recipe with calibrated scales"
        raise QuantizationError(f"{what} cannot do without data; pass samples, a tensor of token ids.")
    shell = Shell(model, usable_device(device), trust_remote_code=trust_remote_code)
    require_outside(path, shell.checkpoint.folder)
    batches: Sequence[Tensor] = ()
    if samples is not None:
        require_fit(shell.model, samples)
        batches = samples.long().split(batch_size(samples, shell.device))
    attach(shell.model, recipe)
    parts = Parts(shell)
    _check_format(parts, format, method)
    activations = 0 if samples is None else samples.numel() * _token_bytes(shell)
    sizes = [_experts_at_a_time(parts, layer, method, activations, max_memory) for layer in shell.stack]
    run = Unfinished(path, parts.source, format)
    with run.open(_settings(shell, recipe, method, format, batches), parts.stored_bytes() + 2 * activations):
        recorder = shell.record(batches) if batches else Recorder(shell.stack)
        if batches and parts.layers_of(shell.outside):  # a layer that the data cannot reach fails now
            with shell.loaded(shell.outside):
                _calibrate_outside(parts, recorder, batches[:1], method)
        if recorder.shares_state:  # what the finished layers left there is gone
            run.start_over()
        run.restore(recorder.states)
        progress(Step(run.finished, len(sizes)))
        for block, size in list(zip(recorder.blocks(), sizes, strict=True))[run.finished :]:
            reports = _quantize_layer(parts, block, size, method, run)
            run.finish_layer(reports, recorder.states)
            progress(Step(run.finished, len(sizes), reports))
        with shell.loaded(shell.outside):
            _calibrate_outside(parts, recorder, batches, method)
            # GPTQ-triton's loader wants every name of a state dict.
            run.write("rest", parts.entries(shell.outside, repeat_tied=format in gptq_triton.FILES))
            reports = parts.reports(shell.model, shell.outside)
        for number, shard in enumerate(parts.carried_shards()):
            run.write(f"prediction-{number:03d}", shard)
        if parts.layers_of(shell.outside):
            progress(Step(run.finished, len(sizes), reports))
        report = Report([*run.reports, *reports])
        run.publish()
    return report


def _quantize_layer(parts: Parts, block: Block, size: int | None, method: Method, run: Unfinished) -> list[LayerReport]:
    divided = None if size is None else DividedLayer(parts, block, size, method, run)
    keys = parts.shell.keys(block.module, without=[divided.module] if divided else ())
    with parts.shell.loaded(keys):
        if divided:
            divided.quantize()
        elif block.calls:
            calibrate_block(block, method, Ranks(), Changes())
        else:
            choose_without_data(block.layers, method)
        run.write(f"layer-{run.finished:03d}", parts.entries(keys))
        return parts.reports(block.module, keys) + (divided.reports if divided else [])


def _calibrate_outside(parts: Parts, recorder: Recorder, batches: Sequence[Tensor], method: Method) -> None:
    layers = parts.layers_of(parts.shell.outside)
    if layers and batches:
        with recorder.replaying():
            calibrate_ranges(layers, Ranks(), lambda: parts.shell.run(batches), method)
    choose_without_data(layers, method)
    for layer in layers if method.changes_weights else ():
        layer.outcome = OUTSIDE


def _check_format(parts: Parts, format: str, method: Method) -> None:
    outline = parts.source.outline
    check(outline, gptq_triton.written_as(format))
    warn_of_readers(outline, format)
    positive = isinstance(method, GPTQ) and method.positive_zero_points
    for key, layer in parts.layers.items() if format in gptq_triton.FILES else ():
        if not (layer.quantizers.formats["weight"].symmetric or (positive and key not in parts.shell.outside)):
            remedy = "skip this layer" if key in parts.shell.outside else "GPTQ(positive_zero_points=True)"
            raise QuantizationError(
                f"{layer.name}: GPTQ v1 cannot hold a zero point of 0; use symmetric weights, or {remedy}."
            )


def _token_bytes(shell: Shell) -> int:
    return shell.model.config.get_text_config().hidden_size * shell.model.config.dtype.itemsize


def _experts_at_a_time(
    parts: Parts, layer: nn.Module, method: Method, activations: int, limit: int | None
) -> int | None:
    """None if the layer goes whole. Without a limit, it is half of the device's memory, and not binding."""
    shell = parts.shell
    budget = memory_of(shell.device) // 2 if limit is None else limit
    if (needed := parts.working_bytes(shell.keys(layer), method) + activations) <= budget:
        return None
    size = None
    if (experts := divisible_experts(parts, layer)) is not None:
        others = shell.keys(layer, without=[experts])
        each = parts.working_bytes(shell.keys(experts), method) // experts.num_experts
        held = sum(shell.slots[key].nbytes for key in others) + ACTIVATION_COPIES * activations
        size = max((budget - held) // each, 1)
        needed = min(needed, held + max(each, parts.working_bytes(others, method)))
    if limit is not None and needed > limit:
        raise QuantizationError(
            f"{shell.name(layer)} needs about {needed / 1e6:,.0f} MB, of which {activations / 1e6:,.0f} MB are the "
            f"samples' activations, and the limit is {limit / 1e6:,.0f} MB; allow more memory, or use fewer samples."
        )
    return size


def _settings(shell: Shell, recipe: Recipe, method: Method, format: str, batches: Sequence[Tensor]) -> dict[str, Any]:
    """All that a run's result depends on. Hashing the weights would take as long as rounding them."""
    checkpoint, data = shell.checkpoint, sha256()
    files = {str(file.resolve()): file.stat() for file in set(map(checkpoint.file, checkpoint))}
    for batch in batches:
        data.update(str(batch.tolist()).encode())
    return {
        "model": [checkpoint.config, {name: [file.st_size, file.st_mtime_ns] for name, file in files.items()}],
        "data": data.hexdigest(),
        "recipe": recipe.to_dict(),
        "method": [method.name, asdict(method)],
        "format": format,
        "kind of device": shell.device.type,
        "release of te_quant": __version__,
    }
