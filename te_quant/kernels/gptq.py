"""GPTQ's loop over a block of columns: the kernel for `round_columns` of `te_quant.calibration.solver`."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats import Format
from te_quant.kernels.launch import Launcher
from te_quant.kernels.rounding import Numerics, encode

ROWS = 4
"""Of the weight, for each program. That is one warp, so the sums between columns need no barrier."""


@triton.jit(do_not_specialize=["first", "size", "inputs", "outputs", "group_count"])
def columns_kernel(
    columns,
    corrections,
    feedback,
    errors,
    groups,
    steps,
    zero_points,
    first: tl.int32,
    size: tl.int32,
    inputs: tl.int64,
    outputs: tl.int64,
    group_count: tl.int64,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    matrix, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    within, exists = tl.arange(0, BLOCK)[None, :], row < outputs
    done = tl.zeros((ROWS, BLOCK), tl.float32)
    for countdown in range(size):
        own = size - 1 - countdown
        column = matrix * inputs + first + own
        scale = (matrix * group_count + tl.load(groups + column)) * outputs + row
        step, below = tl.load(steps + scale, exists, 1.0), 0.0
        if zero_points is not None:
            below = tl.load(zero_points + scale, exists, 0.0) * step
        weight = tl.load(columns + column * outputs + row, exists, 0.0)
        target = weight + tl.load(corrections + column * outputs + row, exists, 0.0)
        shares = tl.load(feedback + (matrix * size + own) * size + within, within < size, 0.0)
        value = encode(target + tl.sum(done * shares, 1, keep_dims=True), step, below, F) * step
        done = tl.where(within == own, weight - value, done)
        tl.store(columns + column * outputs + row, value, exists)
    tl.store(errors + (matrix * size + within) * outputs + row, done, exists & (within < size))


@cache
def _launcher(format: Format) -> Launcher:
    constants = {"F": Numerics.of(format), "ROWS": ROWS, "BLOCK": 128}
    return Launcher(columns_kernel, constants, num_warps=1, enable_fp_fusion=False)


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
    (count, inputs, outputs), size = columns.shape, feedback.shape[1]
    errors = columns.new_empty((count, size, outputs), dtype=torch.float32)
    tensors = columns, corrections, feedback, errors, groups, steps, zero_points
    _launcher(format)((-(-outputs // ROWS), count, 1), *tensors, first, size, inputs, outputs, steps.shape[1])
    return errors
