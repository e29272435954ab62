"""A quantized weight as its codes and scales, before any checkpoint format or kernel lays them out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats import reference
from te_quant.formats.format import Format
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Matrices, Scales


@dataclass(frozen=True, eq=False)
class Encoded:
    """One [out, in] matrix, or a stack of experts, in which case every tensor has one more dimension in front.

    Attributes:
        codes: uint8 bit patterns, one for each element. Integers are unsigned: symmetric ones are offset by
            2^(bits - 1). Floats are their sign, exponent and mantissa bits, and zero is positive.
        scales: float32. The scale and the zero point are [block rows, block columns], and the global scale [1, 1].
    """

    format: Format
    codes: Tensor
    scales: Scales

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[-2], self.codes.shape[-1]

    def value(self, dtype: torch.dtype) -> Tensor:
        """The weight that a forward pass in `dtype` multiplies by, bit for bit."""
        rows, columns = self.shape
        height, width = self.format.block(rows, columns)
        scales = self._scales(lambda scale: scale.repeat_interleave(height, -2)[..., :rows, :, None], _append_axis)
        numbers = _numbers(self.codes, self.format).unflatten(-1, (-1, width))
        largest = reference.largest_value(dtype)
        return reference.decode(numbers, scales).add_(0.0).clamp_(-largest, largest).flatten(-2).to(dtype)

    def rows(self, rows: slice | range | list[int]) -> "Encoded":
        """Some rows, with their scales. A slice copies nothing. 2-D blocks must stay whole."""
        chosen = range(self.shape[0])[rows] if isinstance(rows, slice) else rows
        codes = self.codes[..., _index(chosen), :]
        if self.format.granularity == "tensor":
            return Encoded(self.format, codes, self.scales)
        height = self.format.block(*self.shape)[0]
        if height > 1:
            blocks = [row // height for row in chosen[::height]]
            if list(chosen) != [block * height + row for block in blocks for row in range(height)][: len(chosen)]:
                raise QuantizationError(
                    f"its rows are served as separate layers, which do not begin at blocks of {height} rows; "
                    "use smaller blocks"
                )
            chosen = blocks
        return Encoded(self.format, codes, self._scales(lambda scale: scale[..., _index(chosen), :]))

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Encoded":
        """The same for each tensor: a move to a device, or a choice of experts."""
        return Encoded(self.format, function(self.codes), self._scales(function, function))

    def __getitem__(self, experts: int | slice) -> "Encoded":
        return self.apply(lambda tensor: tensor[experts])

    @staticmethod
    def join(parts: "list[Encoded]", function: Callable[[list[Tensor]], Tensor]) -> "Encoded":
        """`function` of the parts' codes, and of each of their scales. `torch.stack` makes a stack of experts."""
        fields = zip(*(part.scales for part in parts), strict=True)
        scale, zero_point, global_scale = (None if field[0] is None else function(list(field)) for field in fields)
        assert scale is not None
        return Encoded(parts[0].format, function([p.codes for p in parts]), Scales(scale, zero_point, global_scale))

    def _scales(self, local: Callable[[Tensor], Tensor], whole: Callable[[Tensor], Tensor] = Tensor.detach) -> Scales:
        scale, zero_point, global_scale = self.scales
        return Scales(
            local(scale),
            None if zero_point is None else local(zero_point),
            None if global_scale is None else whole(global_scale),
        )


def encode_matrices(x: Matrices, format: Format, whole: Tensor | None = None, blocks: Tensor | None = None) -> Encoded:
    """The codes and scales behind `reference.fake_quantize`. Several matrices come back as one stack.

    NaN and infinity have no code. They get that of zero, and the scales that they set are NaN.
    """
    values, scales = reference.split_into_blocks(x, format, whole, blocks)
    numbers = reference.encode(values, scales, format).add_(values - values).nan_to_num_(0.0)
    rows, columns = (x if isinstance(x, Tensor) else x[0]).shape
    codes = _bit_patterns(numbers, format).view(len(values), -1, columns)[:, :rows]
    scale, zero_point, global_scale = (None if part is None else part[:, :, 0, :, 0] for part in scales)
    assert scale is not None
    stack = Encoded(format, codes, Scales(scale, zero_point, global_scale))
    return stack[0] if isinstance(x, Tensor) else stack


def code_offset(format: Format) -> int:
    """What is added to an integer code to make it unsigned."""
    return 2 ** (ELEMENTS[format.element].bits - 1) if format.is_integer and format.symmetric else 0


def _numbers(codes: Tensor, format: Format) -> Tensor:
    if format.is_integer:
        return codes.float().sub_(code_offset(format))
    return _floats(format.element, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def _floats(element: str, device: torch.device) -> Tensor:
    """The number that each bit pattern stands for."""
    grid = ELEMENTS[element]
    fields = (divmod(pattern, 2**grid.mantissa_bits) for pattern in range(2 ** (grid.bits - 1)))
    sizes = [(m + (e > 0) * 2**grid.mantissa_bits) * 2.0 ** max(e - 1, 0) * grid.smallest for e, m in fields]
    sizes = [size if size <= grid.largest else float("nan") for size in sizes]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float32, device=device)


def _bit_patterns(numbers: Tensor, format: Format) -> Tensor:
    if format.is_integer:
        return numbers.add_(code_offset(format)).to(torch.uint8)
    # With the grid's least exponent moved to float16's, a pattern is a float16 without the bits that stay zero.
    grid = ELEMENTS[format.element]
    fields = numbers.mul_(2.0 ** (-14 - grid.min_exponent)).half().view(torch.int16)
    sign = (fields >> 15).bitwise_and_(1 << grid.bits - 1)
    return fields.bitwise_and_(0x7FFF).bitwise_right_shift_(10 - grid.mantissa_bits).bitwise_or_(sign).to(torch.uint8)


def _append_axis(x: Tensor) -> Tensor:
    return x[..., None]


def _index(rows: range | list[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
