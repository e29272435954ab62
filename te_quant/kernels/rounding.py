"""The arithmetic of `te_quant.formats.reference`, as Triton device functions.

Kernels that use these must be compiled with `enable_fp_fusion=False`: a product fused into a sum
would skip a rounding that the definition makes.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from te_quant.formats import Format
from te_quant.formats.grids import ELEMENTS, SCALE_TYPES, SMALLEST_SCALE

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@dataclass(frozen=True)
class Numerics:
    """A `Format` spelled out as constants. Triton keys its cache of compiled kernels on their values."""

    bits: int
    integer: bool
    symmetric: bool
    signed: bool
    mantissa_bits: int
    min_exponent: int
    lowest: float
    highest: float
    divisor: float
    scale_type: str
    scale_mantissa_bits: int
    scale_min_exponent: int
    smallest_scale: float
    largest_scale: float

    @staticmethod
    def of(format: Format) -> "Numerics":
        element, scale = ELEMENTS[format.element], SCALE_TYPES[format.scale_type]
        return Numerics(
            element.bits,
            format.is_integer,
            format.symmetric,
            format.grid == "signed",
            element.mantissa_bits,
            element.min_exponent,
            *format.code_range,
            format.divisor,
            format.scale_type,
            scale.mantissa_bits,
            scale.min_exponent,
            *format.scale_range,
        )


@triton.jit
def extent_bits(x, AXIS: tl.constexpr, TWO_SIDED: tl.constexpr):
    """The extent as integers, which order as the floats do and rank NaN above everything."""
    bits = x.to(tl.int32, bitcast=True)
    if TWO_SIDED:
        below = tl.maximum(tl.max(bits ^ -0x80000000, AXIS, keep_dims=AXIS is not None), 0)
        above = tl.maximum(tl.max(bits, AXIS, keep_dims=AXIS is not None), 0)
    else:
        below = tl.max(bits & 0x7FFFFFFF, AXIS, keep_dims=AXIS is not None)
        above = below
    return below, above


@triton.jit
def round_to_integer(x):
    return (x + 12582912.0) - 12582912.0


@triton.jit
def round_to_grid(x, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr):
    """Add and subtract a number whose last bit is worth one step of the grid around `x`."""
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (MIN_EXPONENT + 127) << 23)
    rounder = (exponent + (((23 - MANTISSA_BITS) << 23) | (1 << 22))).to(tl.float32, bitcast=True)
    return (x + rounder) - rounder


@triton.jit
def choose_scales(below, above, whole, F: tl.constexpr):
    """The scale, the global scale and the distance between codes 0 and 1. `whole` points at the tensor's extent."""
    size = tl.maximum(below, above, _KEEP_NAN) if F.symmetric else below + above
    scale, global_scale = tl.div_rn(size, F.divisor), 1.0
    if F.scale_type == "e4m3":
        amax = tl.maximum(tl.load(whole), tl.load(whole + 1), _KEEP_NAN)
        global_scale = tl.maximum(tl.div_rn(amax, F.divisor * F.largest_scale), _SMALLEST_SCALE) + (amax - amax)
        scale = tl.div_rn(scale, global_scale)
    smallest = tl.full((), F.smallest_scale, tl.float32)
    scale = tl.minimum(tl.maximum(scale, smallest), F.largest_scale)
    if F.scale_type == "e8m0":
        rounded_up = ((scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        scale = tl.where(scale > smallest, rounded_up, scale)
    elif F.scale_type != "float32":
        scale = round_to_grid(scale, F.scale_mantissa_bits, F.scale_min_exponent)
    scale += size - size
    if F.signed:
        scale = tl.where(above > below, -scale, scale)
    step = scale
    if F.scale_type == "e4m3":
        scale += global_scale - global_scale
        step = scaled_step(scale, global_scale)
    return scale, global_scale, step


@triton.jit
def choose_zero_point(step, below, F: tl.constexpr):
    return round_to_integer(tl.minimum(tl.div_rn(below, step), F.highest))


@triton.jit
def encode(x, step, below, F: tl.constexpr):
    """The codes of `x`, less their zero point."""
    if F.lowest == -F.highest:
        limit = tl.abs(F.highest * step)
        x = tl.clamp(x, -limit, limit)
    else:
        zero_point = 0.0
        if not F.symmetric:
            zero_point = choose_zero_point(step, below, F)
        first, last = (F.lowest - zero_point) * step, (F.highest - zero_point) * step
        x = tl.minimum(tl.maximum(x, tl.minimum(first, last)), tl.maximum(first, last))
    reciprocal = tl.div_rn(1.0, step)
    quotient = x * reciprocal
    if F.scale_type != "e8m0":
        # One Newton step gives the correctly rounded x / step, at a third of a division's cost.
        quotient = tl.fma(tl.fma(quotient, -step, x), reciprocal, quotient)
    return round_to_integer(quotient) if F.integer else round_to_grid(quotient, F.mantissa_bits, F.min_exponent)


@triton.jit
def bit_patterns(codes, F: tl.constexpr):
    """What `Encoded` holds for these codes, which include their zero point."""
    if F.integer:
        patterns = codes.to(tl.int32) + (1 << (F.bits - 1) if F.symmetric else 0)
    else:
        # With the grid's least exponent moved to float32's, subnormal codes become subnormal numbers.
        fields = (codes * 2.0 ** (-126 - F.min_exponent)).to(tl.int32, bitcast=True)
        patterns = (fields & 0x7FFFFFFF) >> (23 - F.mantissa_bits) | tl.where(codes < 0, 1 << (F.bits - 1), 0)
    return patterns.to(tl.uint8)


@triton.jit
def decode(codes, step, LARGEST: tl.constexpr):
    return tl.clamp(tl.fma(codes, step, 0.0), -LARGEST, LARGEST, _KEEP_NAN)


@triton.jit
def scaled_step(scale, global_scale):
    """For every E4M3 scale and every global scale, this is the correctly rounded scale / (1 / global_scale)."""
    step = scale * global_scale
    return tl.fma(tl.fma(step, -tl.div_rn(1.0, global_scale), scale), global_scale, step)
