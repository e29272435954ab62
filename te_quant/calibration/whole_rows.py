"""Layers' weights with their rows whole, as every method wants them, and the way back into the layers."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from te_quant.calibration.search import Extents
from te_quant.collectives import gather_columns, own_columns
from te_quant.patches.layer import Layer
from te_quant.weights import weight_access


def read_rows(layer: Layer, experts: slice = slice(None)) -> Tensor:
    """As float32 [matrix, out, in]. A row-parallel layer's ranks must all call it."""
    with weight_access(layer.module, write=False):
        return gather_columns(torch.stack(layer.matrices()[experts]), layer.groups("weight", per_row=True)).float()


def whole_width(layer: Layer) -> int:
    return layer.shape()[1] * prod(group.size() for group in layer.groups("weight", per_row=True))


def whole_extents(layer: Layer) -> Tensor | None:
    """Of each matrix, over its ranks and its fused layers, if the format has a scale for that."""
    with weight_access(layer.module, write=False):
        weight = layer.quantizers.weight(layer.weights())  # type: ignore[arg-type]
    return None if weight is None else weight.whole


def own_part(layer: Layer, x: Tensor, dim: int = -1) -> Tensor:
    """This rank's columns of what `read_rows` gathered."""
    return own_columns(x, layer.groups("weight", per_row=True), dim)


def own_extents(layer: Layer, extents: Extents) -> Extents:
    whole, blocks = extents
    if blocks is not None and layer.quantizers.formats["weight"].granularity != "row":
        blocks = own_part(layer, blocks, 2).contiguous()
    return Extents(whole, blocks)


def hold_extents(layer: Layer, parts: Sequence[Extents]) -> None:
    """`parts` are this rank's, for consecutive experts."""
    whole, blocks = (None if same[0] is None else torch.cat(same) for same in zip(*parts, strict=True))
    layer.quantizers.hold(weight_extent=whole, weight_block_extent=blocks)


def has_weight(layer: Layer) -> bool:
    """A tied output layer is handed its weight at each call."""
    return "weight" in layer.quantizers.formats and layer.weights() is not None


def batches(layer: Layer, elements: int = 2**27) -> list[slice]:
    """The layer's matrices a few at a time, which bounds the memory of their float32 copies and Hessians."""
    rows, columns = layer.shape()[0], whole_width(layer)
    count, step = len(layer.matrices()), max(elements // (max(rows, columns) * columns), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]
