"""SmoothQuant on the layers of one block."""

import torch

from te_quant.calibration.blocks import Block
from te_quant.calibration.changes import Changes
from te_quant.calibration.folding import UNSCALED, Folder, bounded, fold
from te_quant.calibration.moments import collect
from te_quant.calibration.whole_rows import batches, read_rows
from te_quant.collectives import reduce_max
from te_quant.methods import SmoothQuant
from te_quant.patches.layer import Layer, Outcome
from te_quant.structure import Ranks


def calibrate(block: Block, method: SmoothQuant, peers: Ranks, changes: Changes) -> None:
    inputs, folder = collect(block, block.layers, peers, with_hessian=False), Folder(block, peers)
    for moments, producer in [(moments, folder.producer(moments.layers)) for moments in inputs]:
        if producer is None:
            for layer in moments.layers:
                layer.outcome = Outcome(notes=(UNSCALED,))
            continue
        weights = torch.stack([_largest_by_column(layer) for layer in moments.layers]).amax(0)
        fold(moments.layers, producer, bounded(moments.values**method.alpha / weights ** (1 - method.alpha)), changes)


def _largest_by_column(layer: Layer) -> torch.Tensor:
    largest = torch.cat([read_rows(layer, experts).abs().amax(1) for experts in batches(layer)])
    return reduce_max(largest, layer.groups("weight", per_row=False))
