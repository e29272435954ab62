"""Choosing a weight's scales for the least error. Weights here are float32 stacks, [matrix, out, in]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from te_quant.formats import Format
from te_quant.formats.grids import ELEMENTS
from te_quant.numerics import measure, round_trip, rows_at_a_time


class Extents(NamedTuple):
    """Of each whole matrix and of its blocks, where the format uses them."""

    whole: Tensor | None
    blocks: Tensor | None


def _shares(format: Format) -> list[float]:
    """The parts of a block's range that its codes might cover."""
    if format.scale_type == "e8m0":
        return [1, 0.5]
    if format.element == "e2m1":  # putting the largest value on 4, and not on 6, can be closer for the others
        return [1, 0.8, 0.87, 0.94, 1.1, 1.2, 1.35, 1.5]
    least, steps = {2: (0.4, 10), 4: (0.6, 8)}.get(ELEMENTS[format.element].bits, (0.9, 2))
    return [1 - (1 - least) * step / steps for step in range(steps + 1)]


def choose_extents(
    weights: Tensor, format: Format, whole: Tensor | None, importance: Tensor | None, positive_zero_points: bool = False
) -> Extents:
    """`importance`, as [matrix, in], weighs each column's squared error. Without it, the extents cover every value."""
    if format.granularity == "tensor":
        return Extents(whole, None)
    count, rows, columns = weights.shape
    height, width = format.block(rows, columns)
    if rows > (step := rows_at_a_time(weights, height)):
        parts = [
            choose_extents(part, format, whole, importance, positive_zero_points) for part in weights.split(step, 1)
        ]
        return Extents(whole, torch.cat([part.blocks for part in parts], 1))  # type: ignore[misc]

    def by_block(x: Tensor) -> Tensor:
        """[matrix, row, ...] as [matrix, block row, row, ...]."""
        return pad(x, (0, 0) * (x.dim() - 2) + (0, -rows % height)).unflatten(1, (-1, height))

    full = by_block(measure(weights.reshape(-1, width), per_row=True).view(count, rows, -1, 2)).amax(2)
    if positive_zero_points and not format.symmetric:
        lowest = (full[..., 1] / (format.divisor - 1)).clamp_(min=2 * format.scale_range[0])
        full[..., 0].clamp_(min=lowest)
    if importance is None:
        return Extents(whole, full)
    best, least, matrices = full, None, list(weights)
    for share in _shares(format):
        squares = round_trip(matrices, format, whole, full * share).sub_(weights).square_().mul_(importance[:, None])
        error = by_block(squares.view(count, rows, -1, width).sum(-1)).sum(2)[..., None]
        best = best if least is None else torch.where(error < least, full * share, best)
        least = error if least is None else torch.minimum(error, least)
    return Extents(whole, best)
