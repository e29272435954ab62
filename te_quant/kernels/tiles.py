"""How the quantizing kernels divide a tensor among their programs, and what each does with its tile."""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from te_quant.formats import Format
from te_quant.kernels.launch import Launcher
from te_quant.kernels.rounding import (
    choose_scales,
    decode,
    encode,
    extent_bits,
)

QUANTIZE_TILE = 2048
MEASURE_TILE = 16384
LONGEST_ROW = 32768  # of those that one program can hold in registers


class Tiling(NamedTuple):
    """Memory read as rows of `width` values, in tiles of `rows` x `columns`."""

    width: int
    rows: int
    columns: int

    @staticmethod
    def of_rows(width: int, size: int, longest: int) -> "Tiling":
        columns = min(width, longest)
        return Tiling(width, max(size // triton.next_power_of_2(columns), 1), columns)

    def grid(self, rows: int, matrices: int) -> tuple[int, int, int]:
        return -(-rows // self.rows) * -(-self.width // self.columns), matrices, 1

    def launcher(self, kernel: object, **constants: object) -> Launcher:
        padded = triton.next_power_of_2(self.rows), triton.next_power_of_2(self.columns)
        constants.update(WIDTH=self.width, ROWS=self.rows, COLUMNS=self.columns)
        constants.update(PADDED_ROWS=padded[0], PADDED_COLUMNS=padded[1])
        warps = min(max(padded[0] * padded[1] // 1024, 4), 16)
        # Such a tile would take all of a multiprocessor's registers, and then nothing hides its loads.
        registers = 64 if padded[0] * padded[1] == 16384 else None
        return Launcher(kernel, constants, num_warps=warps, maxnreg=registers, enable_fp_fusion=False)


def tiling_for(format: Format, columns: int, given: bool) -> tuple[str, Tiling]:
    if format.block_shape:
        return "tile", Tiling(columns, *format.block_shape)
    if format.granularity == "tensor":
        return "matrix", Tiling.of_rows(any_width(columns), QUANTIZE_TILE, QUANTIZE_TILE)
    longest = QUANTIZE_TILE if given else LONGEST_ROW
    return "row", Tiling.of_rows(format.group_size or columns, QUANTIZE_TILE, longest)


def any_width(columns: int) -> int:
    """Where rows do not matter, one width serves most tensors, and so does one compiled kernel."""
    return gcd(columns, 64)


@triton.jit
def own_tile(
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
):
    """This program's row numbers and which of them exist; its tile's start, offsets and mask."""
    per_row: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first_row = (tl.program_id(0) // per_row).to(tl.int64) * ROWS
    first_column = tl.program_id(0) % per_row * COLUMNS
    row, column = tl.arange(0, PADDED_ROWS)[:, None], tl.arange(0, PADDED_COLUMNS)[None, :]
    exists = row < tl.minimum(rows - first_row, ROWS).to(tl.int32)
    mask = exists
    if COLUMNS != PADDED_COLUMNS or WIDTH % COLUMNS != 0:
        mask = exists & (column < COLUMNS) & (first_column + column < WIDTH)
    return first_row + row, exists, first_row * WIDTH + first_column, row * WIDTH + column, mask


@triton.jit
def tile_scales(x, whole, blocks, matrix, rows, row, exists, F: tl.constexpr, SHARING: tl.constexpr):
    """SHARING says what has one scale: the "matrix", each "row" or each "tile"."""
    if whole is not None:
        whole += 2 * matrix
    if SHARING == "matrix":
        below, above = tl.load(whole), tl.load(whole + 1)
    elif blocks is None:
        below, above = extent_bits(x, 1 if SHARING == "row" else None, F.signed or not F.symmetric)
        below, above = below.to(tl.float32, bitcast=True), above.to(tl.float32, bitcast=True)
    elif SHARING == "row":
        blocks += 2 * (matrix * rows + row)
        below, above = tl.load(blocks, exists, 0.0), tl.load(blocks + 1, exists, 0.0)
    else:
        blocks += 2 * (matrix * tl.num_programs(0) + tl.program_id(0))
        below, above = tl.load(blocks), tl.load(blocks + 1)
    scale, global_scale, step = choose_scales(below, above, whole, F)
    return below, scale, global_scale, step


@triton.jit
def quantize_tile(
    x,
    result,
    whole,
    blocks,
    codes,
    scales,
    matrix,
    rows,
    tile,
    F: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Store the values, the E4M3 codes with their scales, or both."""
    row, exists, start, offsets, mask = tile
    below, _, _, step = tile_scales(x, whole, blocks, matrix, rows, row, exists, F, SHARING)
    encoded = encode(x, step, below, F)
    if SHARING == "matrix" or blocks is not None:
        encoded += x - x  # NaN unless finite. A scale that was taken from x has seen to that already.
    if result is not None:
        y = decode(encoded, step, LARGEST)
        tl.store(result + matrix * rows * WIDTH + start + offsets, y.to(result.dtype.element_ty), mask)
    if codes is not None:
        tl.store(codes + start + offsets, encoded.to(codes.dtype.element_ty), mask)
        if SHARING == "row":
            tl.store(scales + row % GROUPS * (rows // GROUPS) + row // GROUPS, step, exists)
        elif SHARING == "tile":
            tl.store(scales + tl.program_id(0), step)
        else:
            tl.store(scales, step, tl.program_id(0) == 0)
