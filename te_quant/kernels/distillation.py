"""One-pass kernels for `summaries` and `gradient` of `te_quant.distillation`."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.kernels.launch import Launcher, aligned

BLOCK = 4096


@triton.jit
def _scaled(logits, column, scale, WIDTH: tl.constexpr):
    x = tl.load(logits + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH, float("-inf"))
    return x.to(tl.float32) * scale


@triton.jit
def _exponentials(x, largest):
    """Relative to the new largest value, which comes with them, as does the factor for the sums so far."""
    new = tl.maximum(largest, tl.max(x))
    return tl.exp(x - new), new, tl.exp(largest - new)


@triton.jit
def summaries_kernel(student, teacher, result, scale: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    lowest, zeros = tl.full((), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    our_largest, their_largest, our_sum, their_sum, gaps = lowest, lowest, zeros, zeros, zeros
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        ours, theirs = _scaled(student, column, scale, WIDTH), _scaled(teacher, column, scale, WIDTH)
        weights, our_largest, factor = _exponentials(ours, our_largest)
        our_sum = our_sum * factor + weights
        weights, their_largest, factor = _exponentials(theirs, their_largest)
        their_sum = their_sum * factor + weights
        gaps = gaps * factor + tl.where(weights == 0, 0.0, weights * (theirs - ours))
    result += 3 * tl.program_id(0)
    tl.store(result, our_largest + tl.log(tl.sum(our_sum)))
    tl.store(result + 1, their_largest + tl.log(tl.sum(their_sum)))
    tl.store(result + 2, tl.sum(gaps) / tl.sum(their_sum))


@triton.jit
def gradient_kernel(
    student, teacher, totals, factors, result, scale: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ours = tl.exp(_scaled(student, column, scale, WIDTH) - tl.load(totals + 2 * row))
    theirs = tl.exp(_scaled(teacher, column, scale, WIDTH) - tl.load(totals + 2 * row + 1))
    values = (ours - theirs) * tl.load(factors + row)
    tl.store(result + row * WIDTH + column, values.to(result.dtype.element_ty), column < WIDTH)


@cache
def _launcher(kernel: object, width: int, *types: torch.dtype) -> Launcher:
    return Launcher(kernel, {"WIDTH": width, "BLOCK": BLOCK}, num_warps=8)


def summaries(student: Tensor, teacher: Tensor, scale: float) -> Tensor:
    rows, width = student.shape
    result = student.new_empty((rows, 3), dtype=torch.float32)
    launch = _launcher(summaries_kernel, width, student.dtype, teacher.dtype)
    launch((rows, 1, 1), aligned(student), aligned(teacher), result, scale)
    return result


def gradient(student: Tensor, teacher: Tensor, totals: Tensor, factors: Tensor, scale: float) -> Tensor:
    (rows, width), result = student.shape, student.new_empty(student.shape)
    launch = _launcher(gradient_kernel, width, student.dtype, teacher.dtype)
    launch((rows, -(-width // BLOCK), 1), *map(aligned, (student, teacher, totals, factors)), result, scale)
    return result
