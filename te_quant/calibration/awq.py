"""Activation-aware weight quantization on the layers of one block."""

import torch
from torch import Tensor

from te_quant.calibration.blocks import Block
from te_quant.calibration.changes import Changes
from te_quant.calibration.folding import UNSCALED, Folder, bounded, fold
from te_quant.calibration.moments import Moments, collect
from te_quant.calibration.mse import choose_weight_scales
from te_quant.calibration.solver import factorize
from te_quant.calibration.whole_rows import batches, read_rows
from te_quant.collectives import reduce_max, reduce_sum
from te_quant.numerics import measure, round_trip
from te_quant.patches.layer import Outcome
from te_quant.structure import Ranks

POWERS = [step / 10 for step in range(10)]
"""Of an input channel's root mean square, as the factor for its column."""


def calibrate(block: Block, peers: Ranks, changes: Changes) -> None:
    inputs, folder = collect(block, block.layers, peers, with_hessian=True), Folder(block, peers)
    importances = []
    for moments, producer in [(moments, folder.producer(moments.layers)) for moments in inputs]:
        energies = moments.values.diagonal(dim1=1, dim2=2)
        scales = torch.ones_like(energies)
        if producer is None:
            for layer in moments.layers:
                layer.outcome = Outcome(notes=(UNSCALED,))
        else:
            scales = torch.cat([_best_scales(moments, experts) for experts in batches(moments.layers[0])])
            scales = fold(moments.layers, producer, scales, changes)
        # A floor, so that a channel which was quiet here is not clipped at will.
        importances.append((energies + 0.01 * energies.mean(1, keepdim=True) + 1e-30) / scales.square())
    for moments, importance in zip(inputs, importances, strict=True):  # only now has every fold been made
        choose_weight_scales(moments.layers, importance)


def _best_scales(moments: Moments, experts: slice) -> Tensor:
    factor = factorize(moments.values[experts], damping=0.01, activation_order=False)
    sizes = moments.values[experts].diagonal(dim1=1, dim2=2).sqrt()
    candidates = torch.stack([bounded(sizes**power) for power in POWERS])
    errors = candidates.new_zeros(candidates.shape[:2])
    for layer in moments.layers:
        weights, format, groups = (
            read_rows(layer, experts),
            layer.quantizers.formats["weight"],
            layer.groups("weight", per_row=False),
        )
        for total, scales in zip(errors, candidates[:, :, None], strict=True):
            scaled = list(weights * scales)
            whole = reduce_max(measure(scaled), groups) if format.has_tensor_scale else None
            total += reduce_sum(
                factor.squared_outputs(round_trip(scaled, format, whole).div_(scales).sub_(weights)), groups
            )
    return candidates[errors.argmin(0), torch.arange(len(sizes), device=sizes.device)]
