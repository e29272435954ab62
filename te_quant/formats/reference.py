"""The definition of every format, in plain PyTorch. The Triton kernels match it bit for bit.

Scales come from *extents*: float32 pairs that say how far values reach below and above zero. Both
numbers are at least zero, so the extent of a union is the elementwise maximum, on one rank or many.
"""

from collections.abc import Sequence
from math import frexp
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from te_quant.formats.format import Format
from te_quant.formats.grids import ELEMENTS, SCALE_TYPES, SMALLEST_SCALE, Grid

Matrices = Tensor | Sequence[Tensor]
"""One tensor, read as rows of its last dimension, or equal matrices that each get their own scales."""

_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF


class Scales(NamedTuple):
    """A value is (code - zero_point) * (scale * global_scale)."""

    scale: Tensor
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def step(self) -> Tensor:
        # compressed-tensors stores the reciprocal and divides by it. A product could differ from that in its last bit.
        return self.scale if self.global_scale is None else self.scale / self.global_scale.reciprocal()

    def are_finite(self) -> bool:
        """A global scale that is not makes the others NaN. This reads the device."""
        return bool(self.scale.sum(dtype=torch.float64).isfinite())


class Codes(NamedTuple):
    """One tensor's E4M3 codes and float32 scales, laid out as `torch._scaled_mm` wants them."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def room_for(x: Tensor, format: Format) -> "Codes":
        shape: tuple[int, ...] = ()
        if format.granularity != "tensor":
            rows, columns = x.numel() // x.shape[-1], x.shape[-1]
            height, width = format.block(rows, columns)
            shape = -(-rows // height), columns // width
        # A group's scale lies next to that of the same group in the next row.
        strides = (1, shape[0]) if format.group_size else (shape[1], 1) if shape else ()
        scales = torch.empty_strided(shape, strides, dtype=torch.float32, device=x.device)
        return Codes(x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales)


def choose_scales(format: Format, blocks: Tensor, whole: Tensor | None = None) -> Scales:
    """The scales for blocks with these extents, rounded to the type that they are stored in.

    `whole` is the tensor's extent, for formats with a global scale. It broadcasts against `blocks`.
    """
    below, above = blocks.unbind(-1)
    size = torch.maximum(below, above) if format.symmetric else below + above
    scale, global_scale = _divide(size, format.divisor), None
    if format.has_global_scale:
        assert whole is not None
        amax = whole.amax(-1)
        global_scale = _divide(amax, format.divisor * format.scale_range[1]).clamp(min=SMALLEST_SCALE)
        global_scale = global_scale + _nan_unless_finite(amax)
        scale = scale / global_scale
    scale = scale.clamp(*format.scale_range)
    if format.scale_type == "e8m0":
        rounded_up = ((scale.view(torch.int32) + _MANTISSA) & _EXPONENT).view(torch.float32)
        scale = torch.where(scale > format.scale_range[0], rounded_up, scale)
    elif format.scale_type != "float32":
        scale = _round_to_grid(scale, SCALE_TYPES[format.scale_type])
    scale = scale + _nan_unless_finite(size)
    if format.grid == "signed":
        scale = torch.where(above > below, -scale, scale)
    zero_point = None if format.symmetric else (below / scale).clamp(*format.code_range).round()
    return Scales(scale, zero_point, global_scale)


def extent_for(format: Format, scale: Tensor) -> Tensor:
    """An extent from which `choose_scales` gets this per-tensor or global scale, or else the nearest to it."""
    amax = scale * format.divisor * (format.scale_range[1] if format.has_global_scale else 1)
    bits = amax.view(torch.int32)
    # Several may do. Activations have 16 bits as a rule, so the shortest is most likely the one that was measured.
    shortest = (bits + 0x1000) & ~0x1FFF
    extents = torch.stack([shortest, *(bits + step for step in (0, -1, 1, -2, 2))]).view(torch.float32)
    extents = extents[:, None].expand(-1, 2)
    chosen = choose_scales(format, extents, extents)
    if chosen.global_scale is None:
        return extents[(chosen.scale - scale).abs().argmin()]
    return extents[(chosen.global_scale.reciprocal() - scale.reciprocal()).abs().argmin()]


def encode(x: Tensor, scales: Scales, format: Format) -> Tensor:
    """The codes of float32 values, as float32. Ties go to even, and large values saturate."""
    quotient = x / scales.step
    if scales.zero_point is not None:
        return quotient.round_().add_(scales.zero_point).clamp_(*format.code_range)
    quotient.clamp_(*format.code_range)
    return quotient.round_() if format.is_integer else _round_to_grid(quotient, ELEMENTS[format.element])


def decode(codes: Tensor, scales: Scales) -> Tensor:
    return (codes if scales.zero_point is None else codes - scales.zero_point) * scales.step


def measure(x: Matrices, per_row: bool = False, into: Tensor | None = None) -> Tensor:
    """Extents as [matrix, row or 1, 1, 2]. With `into`, those extents are widened in place."""
    stack = _stack(x)
    extent = _extent(stack, (2,) if per_row else (1, 2))
    return extent if into is None else torch.maximum(into, extent.view_as(into), out=into)


def split_into_blocks(
    x: Matrices, format: Format, whole: Tensor | None = None, blocks: Tensor | None = None
) -> tuple[Tensor, Scales]:
    """The values as float32 [matrix, block row, row, block column, column], and scales that broadcast to that.

    `whole` holds each matrix's extent, and is needed by formats with a tensor scale. `blocks`, as
    [matrix, block row, block column, 2], replaces the extents that would be taken from `x`.
    Zeros fill up the last row of 2-D blocks.
    """
    values = _stack(x).float()
    count, rows, columns = values.shape
    height, width = format.block(rows, columns)
    if rows % height:
        values = pad(values, (0, 0, 0, -rows % height))
    values = values.reshape(count, -1, height, columns // width, width)
    whole = None if whole is None else whole.view(count, 1, 1, 1, 1, 2)
    if format.granularity == "tensor":
        blocks = whole
    if blocks is not None:
        extents = blocks.view(count, -1, 1, columns // width, 1, 2)
    else:
        extents = (_extent if format.is_two_sided else _amax_extent)(values, (2, 4))
    return values, choose_scales(format, extents, whole)


def fake_quantize(
    x: Matrices,
    format: Format,
    whole: Tensor | None = None,
    blocks: Tensor | None = None,
    in_place: bool = False,
    codes: Codes | None = None,
    codes_only: bool = False,
) -> Tensor:
    """Round to the format and back. Several matrices come back as one stack.

    NaN and infinity give NaN, as does everything whose scale they would set. `codes` is filled in too;
    with `codes_only`, nothing else is, and `x` comes back as it was.
    """
    one = x if isinstance(x, Tensor) else x[0]
    values, scales = split_into_blocks(x, format, whole, blocks)
    largest = largest_value(one.dtype)
    encoded = encode(values, scales, format).add_(_nan_unless_finite(values))
    if codes is not None:
        codes.codes.copy_(encoded.flatten()[: one.numel()].view(one.shape))
        codes.scales.copy_(scales.step.view(codes.scales.shape))
    if codes_only:
        return one
    result = decode(encoded, scales).add_(0.0).clamp_(-largest, largest)  # adding zero turns -0.0 into 0.0
    result = result.reshape(len(values), -1)[:, : one.numel()].to(one.dtype)
    if one is not x:
        return result.reshape(-1, *one.shape).contiguous()
    return one.copy_(result.view(one.shape)) if in_place else result.view(one.shape).detach()


def clipped(x: Tensor, format: Format, whole: Tensor | None = None, blocks: Tensor | None = None) -> Tensor:
    """Which values lie beyond the last code by more than half of the step before it."""
    values, scales = split_into_blocks(x, format, whole, blocks)
    codes, grid = values / scales.step, ELEMENTS[format.element]
    codes = codes if scales.zero_point is None else codes + scales.zero_point
    step = 2.0 ** (max(frexp(grid.largest)[1] - 1, grid.min_exponent) - grid.mantissa_bits)
    return ((codes - codes.clamp(*format.code_range)).abs() > step / 2).flatten()[: x.numel()].view(x.shape)


def values_of_codes(codes: Codes, format: Format, dtype: torch.dtype) -> Tensor:
    rows, largest = codes.codes.flatten(0, -2).float(), largest_value(dtype)
    height, width = format.block(*rows.shape)
    steps = torch.atleast_2d(codes.scales).repeat_interleave(height, 0)[: len(rows)].repeat_interleave(width, 1)
    return (rows * steps).add_(0.0).clamp_(-largest, largest).to(dtype).view(codes.codes.shape)


def largest_value(dtype: torch.dtype) -> float:
    """Where results saturate: rounding up must not turn a finite value into infinity."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def _stack(x: Matrices) -> Tensor:
    return x.detach().reshape(1, -1, x.shape[-1]) if isinstance(x, Tensor) else torch.stack(tuple(x)).detach()


def _extent(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    sides = torch.stack((-x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)), -1)
    return sides.float().clamp_(min=0).abs_()  # abs clears the sign bit of -0.0 and of NaN


def _amax_extent(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Sizes order as their bits do, and a CPU finds the largest of a few integers far sooner than of floats."""
    amax = x.abs().view(torch.int32).amax(dims, keepdim=True).view(torch.float32)
    return amax[..., None].expand(*amax.shape, 2)


def _round_to_grid(x: Tensor, grid: Grid) -> Tensor:
    """In place."""
    power = (x.view(torch.int32) & _EXPONENT).view(torch.float32)
    spacing = power.clamp_(min=2.0**grid.min_exponent).mul_(2.0**-grid.mantissa_bits)
    return x.div_(spacing).round_().mul_(spacing)


def _divide(x: Tensor, divisor: float) -> Tensor:
    # On CUDA, PyTorch turns division by a Python number into multiplication by its reciprocal.
    return x / x.new_full((), divisor)


def _nan_unless_finite(x: Tensor) -> Tensor:
    return x - x
