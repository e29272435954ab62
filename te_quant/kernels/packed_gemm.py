"""Multiplying by a packed weight, and unpacking one.

Codes lie in 16-bit words as [tile, row, 16]. A word holds one code from each of the tile's runs of 16
columns, so one shift of a block of words gives a block of neighbouring columns, as a tensor core wants it.
Scales and zero points lie as [block column, block row].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from math import gcd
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

UNPACK_ROWS, UNPACK_RUNS = 32, 8
SLOTS = 20480


@dataclass(frozen=True)
class Sizes:
    """Of the weight, and of a block that shares a scale."""

    outputs: int
    inputs: int
    height: int
    width: int


class Blocks(NamedTuple):
    """One program multiplies `rows` of the weight by `tokens`, over 1/`splits` of the columns."""

    rows: int
    tokens: int
    splits: int
    stages: int


@triton.jit
def _scale_index(run, row, S: tl.constexpr):
    """Beyond the matrix, that of its edge."""
    column, row = tl.minimum(run * 16, S.inputs - 1), row if S.outputs % 128 == 0 else tl.minimum(row, S.outputs - 1)
    return column // S.width * ((S.outputs + S.height - 1) // S.height) + row // S.height


@triton.jit
def _load_ahead(scales, HOPPER: tl.constexpr):
    """16-bit scales get a register each. Triton would put two in one, and so wait for them long before their use."""
    if HOPPER and scales.dtype.element_ty.primitive_bitwidth == 16:
        stored = tl.inline_asm_elementwise("ld.global.u16 $0, [$1];", "=r,l", [scales], tl.uint32, False, 1)
    else:
        stored = tl.load(scales)
    return stored


@triton.jit
def _step(stored, scales, global_scale, F: tl.constexpr):
    if stored.dtype == tl.uint32:
        kind: tl.constexpr = "bf16" if scales.dtype.element_ty == tl.bfloat16 else "f16"
        program: tl.constexpr = "{ .reg .b16 h; cvt.u16.u32 h, $1; cvt.f32." + kind + " $0, h; }"
        stored = tl.inline_asm_elementwise(program, "=r,r", [stored], tl.float32, True, 1)
    elif F.scale_type == "e8m0":
        stored = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif global_scale is not None:
        stored = scaled_step(stored.to(tl.float32), global_scale)
    return stored.to(tl.float32)


@triton.jit
def _load_zero(zero_points, index, F: tl.constexpr):
    """The integer code that stands for zero."""
    if zero_points is None:
        zero = 1 << (F.bits - 1)
    else:
        byte = tl.load(zero_points + index // (8 // F.bits)).to(tl.int32)
        zero = (byte >> index % (8 // F.bits) * F.bits) & ((1 << F.bits) - 1)
    return zero


@triton.jit
def _numbers(words, shift, zero, F: tl.constexpr):
    """What the codes stand for, in steps. Filling in a float's fields is cheaper than converting an integer."""
    codes = words.to(tl.int32) >> shift
    if F.integer:
        numbers = (codes & ((1 << F.bits) - 1) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)
    else:
        sign, size = (codes >> (F.bits - 1)) << 31, (codes & ((1 << (F.bits - 1)) - 1)) << (23 - F.mantissa_bits)
        numbers = (sign | size).to(tl.float32, bitcast=True) * 2.0 ** (126 + F.min_exponent)
    return numbers


@triton.constexpr_function
def _pair_program(dtype, shift, bits, integer):
    """Integer codes become the mantissas of 128s (BF16) or 1024s (FP16), from which the zero point is taken.

    E2M1 codes become the sign and the lowest exponents of the type, and are then multiplied up.
    """
    name, base, mantissa_bits = ("bf16x2", 0x4300, 7) if dtype == tl.bfloat16 else ("f16x2", 0x6400, 10)
    if integer:
        steps = f"shr.u32 t, $1, {shift}; lop3.b32 t, t, {((1 << bits) - 1) * 0x10001}, {base * 0x10001}, 0xEA; sub"
    else:
        steps = f"shl.b32 t, $1, {12 - shift}; and.b32 sign, t, 0x80008000; shr.u32 t, t, {13 - mantissa_bits}; "
        steps += f"lop3.b32 t, t, {(7 << mantissa_bits - 1) * 0x10001}, sign, 0xEA; mul"
    return f"{{ .reg .b32 t, sign; {steps}.rn.{name} $0, t, $2; }}"


@triton.jit
def _numbers_in_pairs(words, SHIFT: tl.constexpr, zero, F: tl.constexpr, DTYPE: tl.constexpr):
    """`_numbers` in three instructions for two integer codes, or five for two of E2M1."""
    if F.integer:
        operand = (128.0 if tl.bfloat16 == DTYPE else 1024.0) + zero
    else:
        operand = 2.0**126 if tl.bfloat16 == DTYPE else 2.0**14
    operand = (operand + tl.zeros(words.shape, tl.float32)).to(DTYPE)
    program: tl.constexpr = _pair_program(DTYPE, SHIFT, F.bits, F.integer)
    return tl.inline_asm_elementwise(program, "=r,r,r", [words, operand], operand.dtype, True, 2)


@triton.jit
def _prefetch(words, scales, first, share, F: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr):
    """The first step's words and all the scales, into the L2 cache, which no write can leave stale."""
    runs: tl.constexpr = 16 // F.bits
    lane, row = tl.arange(0, 2 * ROWS), tl.program_id(1) * ROWS
    exists = (lane < TILES) & (first + lane < S.inputs // (16 * runs))
    _unless_zero(
        "cp.async.bulk.prefetch.L2.global [$1], $2",
        words + ((first + lane) * S.outputs + row) * 16,
        tl.where(exists, 32 * tl.minimum(ROWS, S.outputs - row), 0),
    )
    run = lane * (S.width // 16)
    _unless_zero("prefetch.global.L2 [$1]", scales + _scale_index(first * runs + run, row, S), run < share * runs)


@triton.jit
def _unless_zero(INSTRUCTION: tl.constexpr, address, number):
    program: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p " + INSTRUCTION + "; mov.u32 $0, 0; }"
    tl.inline_asm_elementwise(program, "=r,l,r", [address, number.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def _add_halves(total, slots, mask):
    """The program that finds its partner's sum in a slot has the result. That takes one trip to memory, not three."""
    bits = total.to(tl.int32, bitcast=True)
    marked = tl.where(bits == 0, -0x80000000, bits).to(tl.float32, bitcast=True)  # zero bits mean empty
    # As floats, because Triton 3.9 fails to compile the same exchange of integers.
    other = tl.atomic_xchg(slots.to(tl.pointer_type(tl.float32)), marked, mask, sem="relaxed")
    mask &= other.to(tl.int32, bitcast=True) != 0
    tl.store(slots, 0, mask)
    return total + other, mask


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
    slots,
    tokens: tl.int32,
    F: tl.constexpr,
    S: tl.constexpr,
    HOPPER: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILES: tl.constexpr,
):
    """The weight is the left operand, which a tensor core takes from registers. Scales multiply each group's sums."""
    dtype: tl.constexpr = x.dtype.element_ty
    runs: tl.constexpr = 16 // F.bits
    count: tl.constexpr = S.inputs // (16 * runs)
    share: tl.constexpr = (count + SPLITS * TILES - 1) // (SPLITS * TILES) * TILES
    runs_per_scale: tl.constexpr = runs if S.width % (16 * runs) == 0 else 1 + (S.width % 32 == 0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    word, depth, first = tl.arange(0, 16 * TILES)[None, :], tl.arange(0, 16 * TILES)[:, None], tl.program_id(2) * share
    if HOPPER:  # the launch overlaps the end of the kernel before, which leaves the memory idle
        _prefetch(words, scales, first, share, F, S, ROWS, TILES)
        tl.extra.cuda.gdc_wait()
    words += ((first + word // 16) * S.outputs + row) * 16 + word % 16
    x += token * S.inputs + (first + depth // 16) * 16 * runs + depth % 16
    rows_exist = True if S.outputs % ROWS == 0 else row < S.outputs
    whole = None if global_scale is None else tl.load(global_scale)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    upcoming = _load_ahead(scales + _scale_index(first * runs, row, S), HOPPER)
    for done in range(0, share, TILES):
        exists = True if share * SPLITS == count else first + done < count
        packed = tl.load(words, rows_exist & exists, 0)
        for group in tl.static_range(0, runs, runs_per_scale):
            at = (first + done) * runs + group
            step, zero = _step(upcoming, scales, whole, F), _load_zero(zero_points, _scale_index(at, row, S), F)
            upcoming = _load_ahead(scales + _scale_index(at + runs_per_scale * TILES, row, S), HOPPER)
            if HOPPER and global_scale is not None:  # an opaque copy, or Triton lays the weight out for 8-bit values
                step = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [step], tl.float32, False, 1)
            sums = tl.zeros((ROWS, TOKENS), tl.float32)
            for run in tl.static_range(group, group + runs_per_scale):
                if HOPPER and (F.bits < 8 or (F.integer and dtype == tl.float16)):
                    numbers = _numbers_in_pairs(packed, run * F.bits, zero, F, dtype)
                else:
                    numbers = _numbers(packed, run * F.bits, zero, F).to(dtype)
                inputs = tl.load(x + 16 * run, (token < tokens) & exists, 0.0)
                if global_scale is None:
                    sums = tl.dot(numbers, inputs, sums)
                else:  # the weight as training rounded it, since 4-bit inputs of later layers magnify any difference
                    total = tl.dot((numbers.to(tl.float32) * step).to(dtype), inputs, total)
            if global_scale is None:
                total += sums * step
        words += TILES * S.outputs * 16
        x += TILES * 16 * runs
    if HOPPER:
        tl.extra.cuda.gdc_launch_dependents()

    offsets, mask, is_last = token * S.outputs + row, (token < tokens) & rows_exist, True
    if SPLITS == 2 and shares is None:
        total, mask = _add_halves(total, slots + offsets, mask)
    elif SPLITS > 1:  # the last program to arrive adds up the shares, always in one order
        tl.store(shares + tl.program_id(2) * tokens * S.outputs + offsets, total, mask)
        tl.debug_barrier()
        arrivals = slots + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        is_last = tl.atomic_add(arrivals, 1) == SPLITS - 1
    if is_last:
        if shares is not None:
            tl.store(arrivals, 0)
            total = tl.zeros((ROWS, TOKENS), tl.float32)
            for split in tl.static_range(SPLITS):
                total += tl.load(shares + split * tokens * S.outputs + offsets, mask, cache_modifier=".cg")
        if bias is not None:
            total += tl.load(bias + row, row < S.outputs).to(tl.float32)
        tl.store(y + offsets, total.to(dtype), mask)


@triton.jit(do_not_specialize_on_alignment=["global_scale"])
def unpack_kernel(
    words,
    scales,
    zero_points,
    global_scale,
    result,
    F: tl.constexpr,
    S: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
):
    runs: tl.constexpr = 16 // F.bits
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    run, word = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[None, :, None], tl.arange(0, 16)[None, None, :]
    mask = (row < S.outputs) & (run < S.inputs // 16)
    whole = None if global_scale is None else tl.load(global_scale)
    index = _scale_index(run, row, S)
    step, zero = _step(tl.load(scales + index), scales, whole, F), _load_zero(zero_points, index, F)
    packed = tl.load(words + (run // runs * S.outputs + row) * 16 + word, mask, 0)
    values = decode(_numbers(packed, run % runs * F.bits, zero, F), step, LARGEST)
    tl.store(result + row.to(tl.int64) * S.inputs + run * 16 + word, values.to(result.dtype.element_ty), mask)


def choose_blocks(sizes: Sizes, tokens: int, tiles: int) -> Blocks:
    """`tokens` is a power of two. Columns are split until each of an H100's multiprocessors has a few programs."""
    if tokens <= 8:  # under small groups, each step waits for more scales
        rows_in_all, most = (480 * 64, 8) if sizes.width >= 128 else (480 * 128, 14)
    else:
        rows_in_all, most = 128 * (336 if tokens == 16 else 224 if tokens <= 64 else 112), 7
    splits = max(min(round(rows_in_all / sizes.outputs), sizes.inputs // 512, most), 1)
    # Triton fetches the inputs ahead only if each thread gets four bytes of them.
    rows = min(128 if tokens > 8 else 64 if max(splits, tiles) > 2 else 32, 4 * tokens * tiles)
    return Blocks(rows, tokens, splits, stages=3)


@cache
def _matmul_plan(
    format: Format, shape: tuple[int, int], tokens: int, device: torch.device, *types: object
) -> tuple[Blocks, Launcher]:
    """`types` holds whatever else Triton compiles in: dtypes, and what decides which pointers are None."""
    numerics, sizes = Numerics.of(format), Sizes(*shape, *format.block(*shape))
    # A step takes up to 128 columns, all under one scale unless it is a single tile.
    tiles = next(n for n in (4, 2, 1) if n == 1 or gcd(sizes.width, 128) % (n * 256 // numerics.bits) == 0)
    blocks = choose_blocks(sizes, tokens, tiles)
    constants: dict[str, object] = {"F": numerics, "S": sizes, "HOPPER": is_hopper(device), "TILES": tiles}
    constants |= {"ROWS": blocks.rows, "TOKENS": blocks.tokens, "SPLITS": blocks.splits}
    # Only with 16 rows for each warp does Triton unpack in the tensor core's own layout.
    options = {"num_warps": blocks.rows // 16, "num_stages": blocks.stages, "launch_pdl": is_hopper(device)}
    return blocks, Launcher(matmul_kernel, constants, **options)


@cache
def _spare_slots(device: torch.device) -> Iterator[Tensor]:
    """Made ahead, because zeros that were made while a CUDA graph is captured would exist only once it has run."""
    return cycle(torch.zeros((128, SLOTS), dtype=torch.int32, device="cpu").to(device).unbind())


@cache
def _slots(device: torch.device, stream: int) -> Tensor:
    """Where the programs of a launch meet. It leaves them at zero, so those on one stream can share them."""
    return next(_spare_slots(device))


def linear(x: Tensor, buffers: Buffers, format: Format, shape: tuple[int, int], bias: Tensor | None) -> Tensor:
    """For a few tokens in a 16-bit type."""
    y, tokens = x.new_empty((*x.shape[:-1], shape[0])), x.numel() // shape[1]
    padded = max(1 << (tokens - 1).bit_length(), 8)
    fits, types = y.numel() <= SLOTS, (x.dtype, None if bias is None else bias.dtype)
    blocks, launch = _matmul_plan(format, shape, padded, x.device, fits, *types)
    shares, slots = None, _slots(x.device, current_stream(x))
    if blocks.splits > (2 if fits else 1):
        shares = x.new_empty((blocks.splits, tokens, shape[0]), dtype=torch.float32)
    grid = -(-tokens // blocks.tokens), -(-shape[0] // blocks.rows), blocks.splits
    launch(grid, aligned(x), *buffers, None if bias is None else bias.contiguous(), y, shares, slots, tokens)
    return y


@cache
def _unpack_launcher(format: Format, shape: tuple[int, int], dtype: torch.dtype) -> Launcher:
    constants = {"F": Numerics.of(format), "S": Sizes(*shape, *format.block(*shape)), "LARGEST": largest_value(dtype)}
    return Launcher(unpack_kernel, constants | {"ROWS": UNPACK_ROWS, "RUNS": UNPACK_RUNS}, enable_fp_fusion=False)


def unpack(buffers: Buffers, format: Format, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    result = buffers[0].new_empty(shape, dtype=dtype)
    grid = -(-shape[0] // UNPACK_ROWS), -(-shape[1] // (16 * UNPACK_RUNS)), 1
    _unpack_launcher(format, shape, dtype)(grid, *buffers, result)
    return result
