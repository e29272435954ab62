"""GPTQ on the layers of one block."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from te_quant.calibration.blocks import Block
from te_quant.calibration.changes import Changes
from te_quant.calibration.moments import Moments, collect
from te_quant.calibration.observations import Watcher, watched_by
from te_quant.calibration.search import Extents, choose_extents
from te_quant.calibration.solver import Factor, factorize, solve
from te_quant.calibration.whole_rows import batches, hold_extents, own_extents, own_part, read_rows, whole_extents
from te_quant.collectives import reduce_sum
from te_quant.formats import Format
from te_quant.formats.reference import Scales, choose_scales
from te_quant.methods import GPTQ
from te_quant.numerics import encode
from te_quant.packed import PackedWeight
from te_quant.patches.layer import Layer, Outcome
from te_quant.structure import Ranks
from te_quant.switching import reuse_weights


def calibrate(block: Block, method: GPTQ, peers: Ranks, changes: Changes) -> None:
    waiting = list(block.layers)
    for stage in _stages(block) if method.true_sequential else [block.layers]:
        waiting = [layer for layer in waiting if layer not in stage]
        with watched_by(dict.fromkeys(waiting)), reuse_weights(block.module):
            inputs = collect(block, stage, peers, with_hessian=True)
        while inputs:  # each Hessian is freed once it has served
            _quantize(inputs.pop(), method, changes)


def _stages(block: Block) -> list[list[Layer]]:
    """The layers in the order in which they run. Those with one input stay together, as do a layer's experts."""
    trace = _Trace()
    with watched_by(dict.fromkeys(block.layers, (trace,))):
        block.output(0)
    stages: dict[int, list[Layer]] = {}
    for layer in block.layers:
        stages.setdefault(trace.stages.get(layer.place.shared_name, len(trace.inputs)), []).append(layer)
    return [stages[number] for number in sorted(stages)]


class _Trace(Watcher):
    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.stages: dict[str, int] = {}

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        self.inputs.append(x)
        self.stages.setdefault(layer.place.shared_name, next(i for i, seen in enumerate(self.inputs) if seen is x))


def _quantize(moments: Moments, method: GPTQ, changes: Changes) -> None:
    layers, first = moments.layers, moments.layers[0]
    tokens, wholes = moments.tokens.tolist(), [whole_extents(layer) for layer in layers]
    starved = [expert for expert, count in enumerate(tokens) if first.experts and count < method.fewest_tokens]
    for expert in starved:  # without products between channels, GPTQ is rounding to nearest
        moments.values[expert].zero_().fill_diagonal_(1)
    extents: dict[Layer, list[Extents]] = {layer: [] for layer in layers}
    squares = moments.values.new_zeros((len(layers), 2))
    trained, dampings = moments.values.new_tensor([expert not in starved for expert in range(len(tokens))]), []
    for experts in batches(first):
        factor = factorize(moments.values[experts], method.damping, method.activation_order)
        importance, weights = (
            factor.importance() if method.search_scales else None,
            [read_rows(layer, experts) for layer in layers],
        )
        chosen = [
            choose_extents(
                weight,
                _format(layer),
                None if whole is None else whole[experts],
                importance,
                method.positive_zero_points,
            )
            for layer, weight, whole in zip(layers, weights, wholes, strict=True)
        ]
        for index, value in enumerate(_solve_together(layers, weights, chosen, factor)):
            layer, weight = layers[index], weights[index]
            squares[index] += torch.stack(
                [factor.squared_outputs(x) @ trained[experts] for x in (value - weight, weight)]
            )
            extents[layer].append(own := own_extents(layer, chosen[index]))
            encoded = encode(list(own_part(layer, value).contiguous()), _format(layer), *own)
            packed = [PackedWeight(encoded[matrix]).cpu() for matrix in range(len(value))]
            changes.make(layer.module, partial(_assign, layer, experts, packed, value.device))
        dampings += factor.dampings
    for layer, sums in zip(layers, squares, strict=True):
        hold_extents(layer, extents[layer])
        error, size = reduce_sum(sums, layer.groups("weight", per_row=False)).tolist()
        layer.outcome = Outcome((error / size) ** 0.5 if size else None, _notes(layer, max(dampings), starved, method))


def _format(layer: Layer) -> Format:
    return layer.quantizers.formats["weight"]


def _solve_together(
    layers: Sequence[Layer], weights: list[Tensor], extents: list[Extents], factor: Factor
) -> list[Tensor]:
    """Rows do not affect each other, so the layers of one format are solved as one matrix."""
    values: dict[int, Tensor] = {}
    for format in dict.fromkeys(map(_format, layers)):
        same = [index for index, layer in enumerate(layers) if _format(layer) == format]
        steps, zero_points = zip(*(_by_row(format, weights[index], extents[index]) for index in same), strict=True)
        scales = Scales(torch.cat(steps, 1), None if format.symmetric else torch.cat(zero_points, 1))
        solved = solve(torch.cat([weights[index] for index in same], 1), factor, format, scales)
        values |= zip(same, solved.split([weights[index].shape[1] for index in same], 1), strict=True)
    return [values[index] for index in range(len(layers))]


def _by_row(format: Format, weights: Tensor, extents: Extents) -> list[Tensor]:
    """The steps and the zero points, as [matrix, out, block column]."""
    whole, blocks = extents
    scales = choose_scales(format, whole if blocks is None else blocks, whole)  # type: ignore[arg-type]
    rows, zero_points = weights.shape[1], scales.step if scales.zero_point is None else scales.zero_point
    height = format.block(rows, weights.shape[2])[0]
    return [x.repeat_interleave(height, 1)[:, :rows] for x in (scales.step, zero_points)]


def _assign(layer: Layer, experts: slice, packed: Sequence[PackedWeight], device: torch.device) -> None:
    dtype = layer.matrices()[0].dtype
    for expert, weight in enumerate(packed, experts.start):
        layer.assign(expert, deepcopy(weight).to(device).value(dtype))


def _notes(layer: Layer, damping: float, starved: list[int], method: GPTQ) -> tuple[str, ...]:
    notes = [f"damping raised to {damping:g}"] if damping > method.damping else []
    if starved and layer.experts:
        numbers = ", ".join(str(layer.experts.first + expert) for expert in starved)
        notes.append(f"experts rounded to nearest, with under {method.fewest_tokens} tokens: {numbers}")
    return tuple(notes)
