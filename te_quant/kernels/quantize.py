"""One-pass kernels for `measure` and `fake_quantize` of `te_quant.formats.reference`, and for `encode_matrices`."""

from functools import cache
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Codes, Matrices, Scales, largest_value
from te_quant.kernels.launch import Launcher, locate, matrix_start
from te_quant.kernels.rounding import (
    Numerics,
    bit_patterns,
    choose_zero_point,
    encode,
    extent_bits,
)
from te_quant.kernels.tiles import (
    LONGEST_ROW,
    MEASURE_TILE,
    Tiling,
    any_width,
    own_tile,
    quantize_tile,
    tile_scales,
    tiling_for,
)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["extents"])
def measure_kernel(
    first,
    table,
    extents,
    rows: tl.int64,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
):
    matrix = tl.program_id(1)
    row, exists, start, offsets, mask = own_tile(rows, WIDTH, ROWS, COLUMNS, PADDED_ROWS, PADDED_COLUMNS)
    x = tl.load(matrix_start(first, table, matrix, rows * WIDTH) + start + offsets, mask, 0.0).to(tl.float32)
    extents = extents.to(tl.pointer_type(tl.int32))
    if PER_ROW:
        below, above = extent_bits(x, 1, True)
        extent = extents + 2 * (matrix * rows + row)
    else:
        below, above = extent_bits(x, None, True)
        extent, exists = extents + 2 * matrix, None
    tl.atomic_max(extent, below, exists, sem="relaxed")
    tl.atomic_max(extent + 1, above, exists, sem="relaxed")


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["whole", "blocks"])
def fake_quantize_kernel(
    first,
    table,
    result,
    whole,
    blocks,
    codes,
    scales,
    rows: tl.int64,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
):
    matrix = tl.program_id(1).to(tl.int64)
    tile = own_tile(rows, WIDTH, ROWS, COLUMNS, PADDED_ROWS, PADDED_COLUMNS)
    _, _, start, offsets, mask = tile
    x = tl.load(matrix_start(first, table, matrix, rows * WIDTH) + start + offsets, mask, 0.0).to(tl.float32)
    quantize_tile(x, result, whole, blocks, codes, scales, matrix, rows, tile, F, GROUPS, SHARING, LARGEST, WIDTH)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["whole", "blocks"])
def encode_kernel(
    first,
    table,
    whole,
    blocks,
    codes,
    scales,
    zero_points,
    global_scales,
    rows: tl.int64,
    F: tl.constexpr,
    SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
):
    matrix = tl.program_id(1).to(tl.int64)
    row, exists, start, offsets, mask = own_tile(rows, WIDTH, ROWS, COLUMNS, PADDED_ROWS, PADDED_COLUMNS)
    x = tl.load(matrix_start(first, table, matrix, rows * WIDTH) + start + offsets, mask, 0.0).to(tl.float32)
    below, scale, global_scale, step = tile_scales(x, whole, blocks, matrix, rows, row, exists, F, SHARING)
    if SHARING == "row":
        index, stores = matrix * rows + row, exists
    elif SHARING == "tile":
        index, stores = matrix * tl.num_programs(0) + tl.program_id(0), None
    else:
        index, stores = matrix, tl.program_id(0) == 0
    tl.store(scales + index, scale, stores)
    encoded = encode(x, step, below, F) + (x - x)
    if zero_points is not None:
        zero_point = choose_zero_point(step, below, F) + (step - step)
        tl.store(zero_points + index, zero_point, stores)
        encoded += zero_point
    if global_scales is not None:
        tl.store(global_scales + matrix, global_scale, tl.program_id(0) == 0)
    patterns = bit_patterns(tl.where(encoded == encoded, encoded, 0.0), F)
    tl.store(codes + matrix * rows * WIDTH + start + offsets, patterns, mask)


@cache
def _measure_plan(dtype: torch.dtype, width: int, per_row: bool, listed: bool) -> tuple[Tiling, Launcher]:
    tiling = Tiling.of_rows(width, MEASURE_TILE, MEASURE_TILE)
    return tiling, tiling.launcher(measure_kernel, PER_ROW=per_row)


@cache
def _quantize_plan(
    format: Format, dtype: torch.dtype, columns: int, listed: bool, given: bool, with_codes: bool, codes_only: bool
) -> tuple[Tiling, Launcher]:
    """The flags say which of the pointers are None, which Triton compiles in."""
    sharing, tiling = tiling_for(format, columns, given)
    constants = {"F": Numerics.of(format), "SHARING": sharing, "LARGEST": largest_value(dtype)}
    groups = columns // tiling.width if with_codes and sharing == "row" else 1
    return tiling, tiling.launcher(fake_quantize_kernel, **constants, GROUPS=groups)


@cache
def _encode_plan(
    format: Format, dtype: torch.dtype, columns: int, listed: bool, given: bool
) -> tuple[Tiling, Launcher]:
    sharing, tiling = tiling_for(format, columns, given)
    return tiling, tiling.launcher(encode_kernel, F=Numerics.of(format), SHARING=sharing)


def _long_rows(x: Matrices, format: Format, columns: int) -> Tensor | None:
    """The extents of rows or groups that are too long for one program to measure."""
    if format.granularity == "tensor" or (width := format.block(1, columns)[1]) <= LONGEST_ROW:
        return None
    return measure((x if isinstance(x, Tensor) else torch.stack(tuple(x))).reshape(-1, width), per_row=True)


def measure(x: Matrices, per_row: bool = False, into: Tensor | None = None) -> Tensor:
    first, table = locate(x)
    count, one = (1, x) if isinstance(x, Tensor) else (len(x), x[0])
    width = one.shape[-1] if per_row else any_width(one.shape[-1])
    rows = one.numel() // width
    if into is None:
        into = torch.zeros((count, rows if per_row else 1, 1, 2), dtype=torch.float32, device=first.device)
    tiling, launch = _measure_plan(first.dtype, width, per_row, table is not None)
    launch(tiling.grid(rows, count), first, table, into, rows)
    return into


def fake_quantize(
    x: Matrices,
    format: Format,
    whole: Tensor | None = None,
    blocks: Tensor | None = None,
    in_place: bool = False,
    codes: Codes | None = None,
    codes_only: bool = False,
) -> Tensor:
    first, table = locate(x)
    if isinstance(x, Tensor):
        count, one, result = 1, x, first if in_place or codes_only else torch.empty_like(first)
    else:
        count, one, result = len(x), x[0], first.new_empty((len(x), *x[0].shape))
    columns = one.shape[-1]
    if columns > LONGEST_ROW and blocks is None:
        blocks = _long_rows(x, format, columns)
    flags = table is not None, blocks is not None, codes is not None, codes_only
    tiling, launch = _quantize_plan(format, first.dtype, columns, *flags)
    rows, values = one.numel() // tiling.width, None if codes_only else result
    launch(tiling.grid(rows, count), first, table, values, whole, blocks, *codes or (None, None), rows)
    return one.copy_(result) if in_place and first is not one else result


def encode_matrices(x: Matrices, format: Format, whole: Tensor | None = None, blocks: Tensor | None = None) -> Encoded:
    first, table = locate(x)
    stack, (rows, columns) = ((), x.shape) if isinstance(x, Tensor) else ((len(x),), x[0].shape)
    height, width = format.block(rows, columns)
    codes = first.new_empty((*stack, rows, columns), dtype=torch.uint8)
    scale = first.new_empty((*stack, -(-rows // height), columns // width), dtype=torch.float32)
    zero_point = None if format.symmetric else torch.empty_like(scale)
    scales = Scales(scale, zero_point, scale.new_empty((*stack, 1, 1)) if format.has_global_scale else None)
    blocks = _long_rows(x, format, columns) if blocks is None else blocks
    tiling, launch = _encode_plan(format, first.dtype, columns, table is not None, blocks is not None)
    rows = rows * columns // tiling.width
    launch(tiling.grid(rows, prod(stack)), first, table, whole, blocks, codes, *scales, rows)
    return Encoded(format, codes, scales)
