"""The three GEMMs of a layer of experts, one launch each.

Token counts are read on the device, so no count causes a host read or a new compilation.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Codes, Matrices
from te_quant.hardware import is_hopper
from te_quant.kernels.launch import Launcher, aligned, locate, matrix_start


class Blocks(NamedTuple):
    """A program makes `rows` x `columns` results, summing `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def launcher(self, kernel: object, **constants: object) -> Launcher:
        constants.update(ROWS=self.rows, COLUMNS=self.columns, DEPTH=self.depth)
        return Launcher(kernel, constants, num_warps=self.warps, num_stages=self.stages)


MATMUL_BLOCKS = Blocks(128, 128, 64, warps=8, stages=3)
WIDE_MATMUL_BLOCKS = Blocks(128, 256, 64, warps=8, stages=4)
FP8_MATMUL_BLOCKS = Blocks(128, 256, 128, warps=8, stages=4)
WGRAD_BLOCKS = Blocks(128, 128, 64, warps=8, stages=3)


@triton.jit
def _token_range(counts, expert, tokens):
    """Where an expert's tokens begin and end. Counts that overrun the input are cut short."""
    experts = tl.arange(0, counts.shape[0])
    begin = tl.sum(tl.where(experts < expert, counts, 0))
    return begin, tl.minimum(begin + tl.sum(tl.where(experts == expert, counts, 0)), tokens)


@triton.jit
def _load_counts(splits, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr):
    experts = tl.arange(0, PADDED_EXPERTS)
    return tl.maximum(tl.load(splits + experts, experts < EXPERTS, 0).to(tl.int32), 0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["splits", "x_scales"])
def matmul_kernel(
    x,
    first_weight,
    table,
    x_scales,
    weight_scales,
    biases,
    y,
    splits,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    per_row: tl.constexpr = (Y_WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // per_row
    counts = _load_counts(splits, EXPERTS, PADDED_EXPERTS)
    tiles = (counts + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        begin, end = _token_range(counts, expert, tokens)
        begin += (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
        row, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
        column = tl.program_id(0) % per_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        rows_exist = row < end - begin
        inputs = x + begin.to(tl.int64) * X_WIDTH + (row * X_WIDTH + depth[None, :])
        weight = matrix_start(first_weight, table, expert, X_WIDTH * Y_WIDTH)
        weight += column * X_WIDTH + depth[:, None] if TRANSPOSE else column + depth[:, None] * Y_WIDTH
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, X_WIDTH, DEPTH):
            x_mask, weight_mask = rows_exist, column < Y_WIDTH
            if X_WIDTH % DEPTH != 0:
                x_mask = x_mask & (depth[None, :] < X_WIDTH - done)
                weight_mask = weight_mask & (depth[:, None] < X_WIDTH - done)
            total = tl.dot(tl.load(inputs, x_mask, 0.0), tl.load(weight, weight_mask, 0.0), total)
            inputs += DEPTH
            weight += DEPTH if TRANSPOSE else DEPTH * Y_WIDTH
        if PER_ROW:
            total *= tl.load(x_scales + begin + row, rows_exist)
            total *= tl.load(weight_scales + expert * Y_WIDTH + column, column < Y_WIDTH)
        elif x_scales is not None:
            total *= tl.load(x_scales) * tl.load(weight_scales + expert)
        if biases is not None:
            total += tl.load(biases + expert * Y_WIDTH + column, column < Y_WIDTH).to(tl.float32)
        outputs = y + begin.to(tl.int64) * Y_WIDTH + (row * Y_WIDTH + column)
        tl.store(outputs, total.to(y.dtype.element_ty), rows_exist & (column < Y_WIDTH))


@triton.jit(do_not_specialize=["tokens", "accumulate"], do_not_specialize_on_alignment=["splits"])
def wgrad_kernel(
    x,
    dy,
    first_grad,
    table,
    splits,
    tokens: tl.int32,
    accumulate: tl.int32,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    per_row: tl.constexpr = (X_WIDTH + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(1)
    begin, end = _token_range(_load_counts(splits, EXPERTS, PADDED_EXPERTS), expert, tokens)
    if (end > begin) | (accumulate == 0):
        row = tl.program_id(0) // per_row * ROWS + tl.arange(0, ROWS)[:, None]
        column = tl.program_id(0) % per_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        depth = tl.arange(0, DEPTH)
        outputs = dy + begin.to(tl.int64) * Y_WIDTH + (row + depth[None, :] * Y_WIDTH)
        inputs = x + begin.to(tl.int64) * X_WIDTH + (column + depth[:, None] * X_WIDTH)
        grad = matrix_start(first_grad, table, expert, X_WIDTH * Y_WIDTH) + row * X_WIDTH + column
        mask = (row < Y_WIDTH) & (column < X_WIDTH)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, end - begin, DEPTH):
            exists = depth < end - begin - done
            dy_tile = tl.load(outputs, (row < Y_WIDTH) & exists[None, :], 0.0)
            total = tl.dot(dy_tile, tl.load(inputs, (column < X_WIDTH) & exists[:, None], 0.0), total)
            outputs += DEPTH * Y_WIDTH
            inputs += DEPTH * X_WIDTH
        if accumulate == 0:
            tl.store(grad, total.to(grad.dtype.element_ty), mask)
        elif grad.dtype.element_ty == tl.float32:
            # The cache adds, so nothing waits for a load. Each element has one writer, so the order is fixed.
            tl.atomic_add(grad, total, mask, sem="relaxed")
        else:
            tl.store(grad, (tl.load(grad, mask) + total).to(grad.dtype.element_ty), mask)


@cache
def _launcher(
    kernel: object,
    blocks: Blocks,
    experts: int,
    x_width: int,
    y_width: int,
    transpose: bool,
    per_row: bool,
    *types: object,
) -> Launcher:
    """`types` holds whatever else Triton compiles in: dtypes, and which pointers are None."""
    sizes = {"EXPERTS": experts, "PADDED_EXPERTS": triton.next_power_of_2(experts)}
    return blocks.launcher(kernel, **sizes, X_WIDTH=x_width, Y_WIDTH=y_width, TRANSPOSE=transpose, PER_ROW=per_row)


def matmul(x: Tensor, weights: Matrices, splits: Tensor, *, transpose: bool, biases: Tensor | None = None) -> Tensor:
    """Each expert's rows of `x` times its weight (dgrad), or times its transpose (fprop).

    `splits` holds each expert's token count, as int64 on the device.
    """
    first, table = locate(weights)
    y = x.new_empty((len(x), first.shape[-2 if transpose else -1]))
    blocks = WIDE_MATMUL_BLOCKS if y.shape[1] % 256 == 0 and is_hopper(x.device) else MATMUL_BLOCKS
    return _multiply(blocks, transpose, aligned(x), first, table, (None, None), biases, y, splits)


def fp8_matmul(x: Codes, weights: Encoded, splits: Tensor, biases: Tensor | None, dtype: torch.dtype) -> Tensor:
    """fprop on E4M3 codes, with a scale for each tensor or for each row."""
    y, codes = x.codes.new_empty((len(x.codes), weights.shape[0]), dtype=dtype), weights.codes.view(x.codes.dtype)
    return _multiply(FP8_MATMUL_BLOCKS, True, x.codes, codes, None, (x.scales, weights.scales.scale), biases, y, splits)


def _multiply(
    blocks: Blocks,
    transpose: bool,
    x: Tensor,
    first: Tensor,
    table: Tensor | None,
    scales: tuple[Tensor | None, ...],
    biases: Tensor | None,
    y: Tensor,
    splits: Tensor,
) -> Tensor:
    experts, (tokens, x_width), y_width = len(splits), x.shape, y.shape[1]
    if tokens:
        per_row = scales[0] is not None and scales[0].dim() > 0
        types = x.dtype, y.dtype, table is None, None if biases is None else biases.dtype
        launch = _launcher(matmul_kernel, blocks, experts, x_width, y_width, transpose, per_row, *types)
        row_tiles = tokens // blocks.rows + min(experts, tokens)
        launch((row_tiles * -(-y_width // blocks.columns), 1, 1), x, first, table, *scales, biases, y, splits, tokens)
    return y


def wgrad(x: Tensor, dy: Tensor, splits: Tensor, grads: Tensor | Sequence[Tensor], *, accumulate: bool) -> None:
    """Write each expert's weight gradient into `grads`, or add it to them."""
    first, table = locate(grads)
    experts, (tokens, x_width), y_width, blocks = len(grads), x.shape, dy.shape[1], WGRAD_BLOCKS
    launch = _launcher(
        wgrad_kernel, blocks, experts, x_width, y_width, False, False, x.dtype, first.dtype, table is None
    )
    grid = -(-y_width // blocks.rows) * -(-x_width // blocks.columns), experts, 1
    launch(grid, aligned(x), aligned(dy), first, table, splits, tokens, int(accumulate))
    if table is None and first is not grads:  # `locate` had to copy them
        torch._foreach_copy_(list(grads), list(first))
