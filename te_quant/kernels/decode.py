"""The values of E4M3 codes: the kernel for `values_of_codes` of `te_quant.formats.reference`."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import Codes, largest_value
from te_quant.kernels.launch import Launcher
from te_quant.kernels.rounding import decode

ROWS, COLUMNS = 16, 128


@triton.jit(do_not_specialize=["rows", "row_stride", "column_stride"], do_not_specialize_on_alignment=["scales"])
def decode_kernel(
    codes,
    scales,
    result,
    rows: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """No block is narrower than a tile, so a tile has at most one scale for each row."""
    per_row: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) % per_row
    row = (tl.program_id(0) // per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    step = tl.load(scales + row // BLOCK_HEIGHT * row_stride + tile * column_stride, row < rows)
    offsets, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = decode(tl.load(codes + offsets, mask).to(tl.float32), step, LARGEST)
    tl.store(result + offsets, values.to(result.dtype.element_ty), mask)


@cache
def _launcher(format: Format, dtype: torch.dtype, width: int) -> Launcher:
    assert format.width_multiple in (1, COLUMNS)
    constants = {"WIDTH": width, "BLOCK_HEIGHT": format.block(1, width)[0], "LARGEST": largest_value(dtype)}
    return Launcher(decode_kernel, constants | {"ROWS": ROWS, "COLUMNS": COLUMNS}, enable_fp_fusion=False)


def values_of_codes(encoded: Codes, format: Format, dtype: torch.dtype) -> Tensor:
    codes, scales = encoded
    width = codes.shape[-1]
    rows, result = codes.numel() // width, torch.empty_like(codes, dtype=dtype)
    row_stride, column_stride = scales.stride() or (0, 0)
    strides = row_stride, column_stride if format.width_multiple > 1 else 0
    grid = -(-rows // ROWS) * -(-width // COLUMNS), 1, 1
    _launcher(format, dtype, width)(grid, codes, scales, result, rows, *strides)
    return result
