"""GPTQ's rounding, for a batch of matrices that each have a Hessian.

With H = L L^T and the columns taken from last to first, column j is rounded after adding the sum, over the
columns i that are done, of (w_i - q_i) L_ij / L_jj. That equals the paper's updates, and needs no inverse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_quant.cpu_products import quick_products
from te_quant.formats import Format, reference
from te_quant.formats.reference import Scales
from te_quant.numerics import kernels, uses_triton

SMALLEST_PIVOT = 1e-6
"""Of its diagonal element. Below this, float32 cannot tell a Hessian from a singular one."""


class Factor(NamedTuple):
    """`lower` is the Cholesky factor of the Hessians in `order`, with `added` on their diagonals."""

    lower: Tensor
    order: Tensor
    added: Tensor
    dampings: list[float]

    def importance(self) -> Tensor:
        """What a squared error in each column costs, once the columns that follow have made up for it."""
        pivots = self.lower.diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(pivots).scatter_(1, self.order, pivots)

    def squared_outputs(self, weights: Tensor) -> Tensor:
        """The sum of the squared outputs that [matrix, out, in] weights give on the calibration data, to a percent."""
        ordered = weights.bfloat16().gather(2, self.order[:, None].expand_as(weights))
        with quick_products(ordered):
            outputs = torch.bmm(ordered, self.lower.bfloat16())
        damped, own = (
            torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32).square() for x in (outputs, weights)
        )
        return (damped - self.added * own).clamp_(min=0)


def factorize(hessians: Tensor, damping: float, activation_order: bool) -> Factor:
    """Where a factorization fails, that matrix's damping is raised tenfold until it succeeds."""
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    count, width = diagonals.shape
    ranking = -diagonals if activation_order else torch.arange(width, device=hessians.device).expand(count, -1)
    order = ranking.argsort(dim=1, stable=True).flip(1)
    batch = torch.arange(count, device=hessians.device)[:, None, None]
    ordered, mean = hessians[batch, order[:, :, None], order[:, None, :]], diagonals.mean(1).clamp(min=1e-30)
    # An input that was always zero ties its column to no other.
    plain = torch.where(diagonals > 0, diagonals, mean[:, None] * SMALLEST_PIVOT).gather(1, order)
    dampings = [damping] * count
    while True:
        added = mean * mean.new_tensor(dampings)
        damped = ordered.diagonal(dim1=1, dim2=2).copy_(plain + added[:, None])
        lower, info = torch.linalg.cholesky_ex(ordered)
        sound = (info == 0) & (lower.diagonal(dim1=1, dim2=2).square() > SMALLEST_PIVOT * damped).all(1)
        if all(fine := sound.tolist()):
            return Factor(lower, order, added, dampings)
        dampings = [old if ok else max(10 * old, 1e-3) for old, ok in zip(dampings, fine, strict=True)]


def solve(weights: Tensor, factor: Factor, format: Format, scales: Scales) -> Tensor:
    """The rounded values of float32 [matrix, out, in] weights. `scales` are [matrix, out, in / group]."""
    lower, order = factor.lower, factor.order[:, :, None]
    columns = weights.mT.gather(1, order.expand(-1, -1, weights.shape[1]))
    groups = (factor.order // (weights.shape[2] // scales.scale.shape[2])).int()
    steps, zero_points = (
        scales.step.mT.contiguous(),
        None if scales.zero_point is None else scales.zero_point.mT.contiguous(),
    )
    feedback, corrections = lower / lower.diagonal(dim1=1, dim2=2)[:, None], torch.zeros_like(columns)
    size, round_block = (128, kernels("gptq").round_columns) if uses_triton(weights) else (32, round_columns)
    for first in reversed(range(0, weights.shape[2], size)):
        block = slice(first, first + size)
        errors = round_block(
            columns, corrections, feedback[:, block, block].mT.contiguous(), first, groups, steps, zero_points, format
        )
        corrections[:, :first].baddbmm_(feedback[:, block, :first].mT, errors)
    return corrections.scatter_(1, order.expand_as(columns), columns).mT


def round_columns(
    columns: Tensor,
    corrections: Tensor,
    feedback: Tensor,
    first: int,
    groups: Tensor,
    steps: Tensor,
    zero_points: Tensor | None,
    format: Format,
) -> Tensor:
    """Round a block of [matrix, in, out] `columns` in place, from its last to `first`, and return their errors."""
    count, size, _ = feedback.shape
    block, batch = slice(first, first + size), torch.arange(count, device=columns.device)[:, None]
    own_steps = steps[batch, groups[:, block]].split(1, 1)
    zeros = [None] * size if zero_points is None else zero_points[batch, groups[:, block]].split(1, 1)
    targets, errors = (columns[:, block] + corrections[:, block]).split(1, 1), torch.zeros_like(columns[:, block])
    each = zip(
        columns[:, block].split(1, 1),
        targets,
        feedback.split(1, 1),
        errors.split(1, 1),
        map(Scales, own_steps, zeros),
        strict=True,
    )
    for column, target, weights, error, scales in reversed(list(each)):
        value = reference.decode(reference.encode(target.baddbmm(weights, errors), scales, format), scales)
        torch.sub(column, value, out=error)
        column.copy_(value)
    return errors
