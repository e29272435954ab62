"""Multiplying by a packed weight, and unpacking one.

Codes lie in 16-bit words as [tile, row, 16]. A word holds one code from each of the tile's runs of 16
columns, so one shift of a block of words gives a block of neighbouring columns, as a tensor core wants it.
Scales and zero points lie as [block column, block row].
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import largest_value
from te_quant.hardware import is_hopper
from te_quant.kernels.launch import Launcher, aligned, current_stream
from te_quant.kernels.rounding import Numerics, decode, scaled_step

Buffers = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""The words, the scales, the zero points and the global scale."""


class Blocks(NamedTuple):
    """A program multiplies `rows` of the weight by `tokens`, `tiles` at a time, over 1/`splits` of the columns."""

    rows: int
    tokens: int
    splits: int
    tiles: int
    warps: int
    stages: int
    ahead: int = 0
    unroll: int = 0


@triton.jit
def _load_scales(
    scales,
    zero_points,
    global_scale,
    run,
    row,
    F: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The step, and the code that stands for zero. Beyond the matrix, they are those of its edge."""
    column, row = tl.minimum(run * 16, INPUTS - 1), row if OUTPUTS % 128 == 0 else tl.minimum(row, OUTPUTS - 1)
    index = column // WIDTH * ((OUTPUTS + HEIGHT - 1) // HEIGHT) + row // HEIGHT
    step = tl.load(scales + index)
    if F.scale_type == "e8m0":
        step = tl.maximum(step.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif global_scale is not None:
        step = scaled_step(step.to(tl.float32), tl.load(global_scale))
    if zero_points is None:
        zero = 1 << (F.bits - 1)
    else:
        byte = tl.load(zero_points + index // (8 // F.bits)).to(tl.int32)
        zero = (byte >> index % (8 // F.bits) * F.bits) & ((1 << F.bits) - 1)
    return step, zero


@triton.jit
def _values(words, shift, step, zero, F: tl.constexpr, LARGEST: tl.constexpr):
    """In float32. Adding to an exponent field is cheaper than converting an integer."""
    codes = words.to(tl.int32) >> shift
    if F.integer:
        numbers = (codes & ((1 << F.bits) - 1) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)
    else:
        sign, size = (codes >> (F.bits - 1)) << 31, (codes & ((1 << (F.bits - 1)) - 1)) << (23 - F.mantissa_bits)
        numbers = (sign | size).to(tl.float32, bitcast=True) * 2.0 ** (126 + F.min_exponent)
    return decode(numbers, step.to(tl.float32), LARGEST)


@triton.constexpr_function
def _pair_program(dtype, shift, bits):
    """Two integer codes become the mantissas of 128s (BF16) or 1024s (FP16), from which the zero point is taken."""
    name, base = ("bf16x2", 0x4300) if dtype == tl.bfloat16 else ("f16x2", 0x6400)
    return (
        f"{{ .reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 t, t, {((1 << bits) - 1) * 0x10001}, {base * 0x10001}, 0xEA;"
        f" sub.rn.{name} t, t, $2; mul.rn.{name} $0, t, $3; }}"
    )


@triton.constexpr_function
def _short(shift, mode):
    if mode == 3 or mode == 4:
        return "mov.b32 $0, $1;"
    tail = "mov.b32 $0, t;" if mode == 2 else "mov.b32 z, 0x43084308; sub.rn.bf16x2 $0, t, z;"
    return f"{{ .reg .b32 t, z; shr.u32 t, $1, {shift}; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; {tail} }}"


@triton.jit
def _values_in_pairs(words, SHIFT: tl.constexpr, step, zero, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """The same values at two instructions each, where `step` is exact in DTYPE."""
    base = ((128.0 if tl.bfloat16 == DTYPE else 1024.0) + zero + tl.zeros(step.shape, tl.float32)).to(DTYPE)
    return tl.inline_asm_elementwise(
        _pair_program(DTYPE, SHIFT, BITS), "=r,r,r,r", [words, base, step.to(DTYPE)], base.dtype, is_pure=True, pack=2
    )


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bias", "global_scale"])
def matmul_kernel(
    x,
    words,
    scales,
    zero_points,
    global_scale,
    bias,
    y,
    shares,
    arrivals,
    tokens: tl.int32,
    F: tl.constexpr,
    LARGEST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILES: tl.constexpr,
    AHEAD: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """The weight is the left operand, which a tensor core takes from registers."""
    dtype: tl.constexpr = x.dtype.element_ty
    runs: tl.constexpr = 16 // F.bits
    count: tl.constexpr = INPUTS // (16 * runs)
    share: tl.constexpr = (count + SPLITS * TILES - 1) // (SPLITS * TILES) * TILES
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    word, depth, first = tl.arange(0, 16 * TILES)[None, :], tl.arange(0, 16 * TILES)[:, None], tl.program_id(2) * share
    words += ((first + word // 16) * OUTPUTS + row) * 16 + word % 16
    x += token * INPUTS + (first + depth // 16) * 16 * runs + depth % 16
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    rows_exist = True if OUTPUTS % ROWS == 0 else row < OUTPUTS
    if UNROLL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    if UNROLL:
        tl.extra.cuda.gdc_wait()
    for done in range(0, share, TILES):
        exists = True if share * SPLITS == count else first + done < count
        packed = tl.load(words, rows_exist & exists, 0)
        part = tl.zeros((ROWS, TOKENS), tl.float32)
        for run in tl.static_range(runs):
            if run == 0 or WIDTH % (16 * runs) != 0:
                step, zero = _load_scales(
                    scales,
                    zero_points,
                    global_scale,
                    (first + done) * runs + run,
                    row,
                    F,
                    OUTPUTS,
                    INPUTS,
                    HEIGHT,
                    WIDTH,
                )
            inputs = tl.load(x + 16 * run, (token < tokens) & exists, 0.0)
            if AHEAD:
                weight = tl.inline_asm_elementwise(
                    _short(run * 4, AHEAD), "=r,r", [packed], tl.bfloat16, is_pure=True, pack=2
                )
                part = tl.dot(weight, inputs, part)
            else:
                if PAIRS:
                    weight = _values_in_pairs(packed, run * F.bits, step, zero, F.bits, dtype)
                else:
                    weight = _values(packed, run * F.bits, step, zero, F, LARGEST).to(dtype)
                total = tl.dot(weight, inputs, total)
        if AHEAD == 4:
            total += part
        elif AHEAD:
            total += part * step.to(tl.float32)
        words += TILES * OUTPUTS * 16
        x += TILES * 16 * runs

    if UNROLL >= 2:
        tl.extra.cuda.gdc_launch_dependents()
    offsets, mask, is_last = token * OUTPUTS + row, (token < tokens) & rows_exist, True
    if SPLITS > 1 and UNROLL < 3:  # the last program to arrive adds up the shares, always in one order
        tl.store(shares + tl.program_id(2) * tokens * OUTPUTS + offsets, total, mask)
        tl.debug_barrier()
        arrivals += tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        is_last = tl.atomic_add(arrivals, 1) == SPLITS - 1
    if is_last:
        if SPLITS > 1 and UNROLL < 3:
            tl.store(arrivals, 0)
            total = tl.zeros((ROWS, TOKENS), tl.float32)
            for split in tl.static_range(SPLITS):
                total += tl.load(shares + split * tokens * OUTPUTS + offsets, mask, cache_modifier=".cg")
        if bias is not None:
            total += tl.load(bias + row, row < OUTPUTS).to(tl.float32)
        tl.store(y + offsets, total.to(dtype), mask)


@triton.jit(do_not_specialize_on_alignment=["global_scale"])
def unpack_kernel(
    words,
    scales,
    zero_points,
    global_scale,
    result,
    F: tl.constexpr,
    LARGEST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
):
    runs: tl.constexpr = 16 // F.bits
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    run, word = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[None, :, None], tl.arange(0, 16)[None, None, :]
    mask = (row < OUTPUTS) & (run < INPUTS // 16)
    step, zero = _load_scales(scales, zero_points, global_scale, run, row, F, OUTPUTS, INPUTS, HEIGHT, WIDTH)
    packed = tl.load(words + (run // runs * OUTPUTS + row) * 16 + word, mask, 0)
    values = _values(packed, run % runs * F.bits, step, zero, F, LARGEST)
    tl.store(result + row.to(tl.int64) * INPUTS + run * 16 + word, values.to(result.dtype.element_ty), mask)


UNPACK_ROWS, UNPACK_RUNS = 32, 8


def _constants(format: Format, shape: tuple[int, int], dtype: torch.dtype) -> dict[str, object]:
    sizes = zip(("OUTPUTS", "INPUTS", "HEIGHT", "WIDTH"), (*shape, *format.block(*shape)), strict=True)
    return {"F": Numerics.of(format), "LARGEST": largest_value(dtype), **dict(sizes)}


def choose_blocks(outputs: int, tokens: int) -> Blocks:
    if tokens <= 16:
        return Blocks(64, 16, 4, 2, warps=4, stages=4)
    return Blocks(64, 64, 1, 2, warps=4, stages=4)


@cache
def _matmul_launcher(
    format: Format, shape: tuple[int, int], blocks: Blocks, dtype: torch.dtype, device: torch.device, bias: object
) -> Launcher:
    numerics, width = Numerics.of(format), format.block(*shape)[1]
    tiles = blocks.tiles
    while width % (tiles * 256 // numerics.bits) and tiles > 1:  # a split's tiles share one scale
        tiles //= 2
    exact = format.scale_type in ("half", str(dtype).removeprefix("torch."))
    pairs = format.is_integer and exact and (numerics.bits < 8 or dtype == torch.float16) and is_hopper(device)
    sizes = {
        "ROWS": blocks.rows,
        "TOKENS": blocks.tokens,
        "SPLITS": blocks.splits,
        "TILES": tiles,
        "AHEAD": blocks.ahead,
        "UNROLL": blocks.unroll,
    }
    constants = _constants(format, shape, dtype) | sizes | {"PAIRS": pairs}
    return Launcher(
        matmul_kernel, constants, num_warps=blocks.warps, num_stages=blocks.stages, launch_pdl=blocks.unroll > 0
    )


@cache
def _unpack_launcher(format: Format, shape: tuple[int, int], dtype: torch.dtype) -> Launcher:
    constants = _constants(format, shape, dtype) | {"ROWS": UNPACK_ROWS, "RUNS": UNPACK_RUNS}
    return Launcher(unpack_kernel, constants, enable_fp_fusion=False)


@cache
def _arrivals(device: torch.device, stream: int) -> Tensor:
    """A counter for each block of results. A launch leaves them at zero, so those on one stream can share them."""
    with torch.inference_mode(False):
        return torch.zeros(4096, dtype=torch.int32, device=device)


def linear(x: Tensor, buffers: Buffers, format: Format, shape: tuple[int, int], bias: Tensor | None) -> Tensor:
    """For a few tokens in a 16-bit type."""
    y, tokens = x.new_empty((*x.shape[:-1], shape[0])), x.numel() // shape[1]
    blocks = choose_blocks(shape[0], tokens)
    launch = _matmul_launcher(format, shape, blocks, x.dtype, x.device, None if bias is None else bias.dtype)
    grid, shares, arrivals = (-(-tokens // blocks.tokens), -(-shape[0] // blocks.rows), blocks.splits), None, None
    if blocks.splits > 1:
        shares = x.new_empty((blocks.splits, tokens, shape[0]), dtype=torch.float32)
        arrivals = _arrivals(x.device, current_stream(x))
    launch(grid, aligned(x), *buffers, bias, y, shares, arrivals, tokens)
    return y


def unpack(buffers: Buffers, format: Format, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    result = buffers[0].new_empty(shape, dtype=dtype)
    grid = -(-shape[0] // UNPACK_ROWS), -(-shape[1] // (16 * UNPACK_RUNS)), 1
    _unpack_launcher(format, shape, dtype)(grid, *buffers, result)
    return result
