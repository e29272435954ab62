"""A weight for inference, in no more memory than its bits and its scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.encoded import Encoded
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Scales
from te_quant.formats.stored_scales import SCALE_DTYPES, restore_scale, store_scale


class PackedWeight(nn.Module):
    """One [out, in] matrix. How it lies in memory is known to this file alone."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None

    def __init__(self, encoded: Encoded) -> None:
        super().__init__()
        self.format, self.shape = encoded.format, encoded.shape
        self.bits = ELEMENTS[self.format.element].bits
        scale, zero_point, global_scale = encoded.scales
        buffers = {
            "codes": pack_bits(encoded.codes, self.bits),
            "scale": store_scale(scale, SCALE_DTYPES[self.format.scale_type]),
            "zero_point": None if zero_point is None else pack_bits(zero_point.flatten().to(torch.uint8), self.bits),
            "global_scale": global_scale,
        }
        for name, tensor in buffers.items():  # a view would keep all of what it was cut from
            self.register_buffer(name, None if tensor is None else tensor.clone(memory_format=torch.contiguous_format))

    def extra_repr(self) -> str:
        return "{}x{}, {}".format(*self.shape, self.format)

    def encoded(self) -> Encoded:
        return Encoded(self.format, unpack_bits(self.codes, self.bits, self.shape[1]), self._scales())

    def _scales(self) -> Scales:
        scale, zero_point = restore_scale(self.scale), self.zero_point
        if zero_point is not None:
            zero_point = unpack_bits(zero_point, self.bits, scale.numel()).view(scale.shape).float()
        return Scales(scale, zero_point, self.global_scale)

    def value(self, dtype: torch.dtype) -> Tensor:
        return self.encoded().value(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, self.value(x.dtype), bias)

    def embedding(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows with these numbers. No other codes are unpacked."""
        rows, (height, width) = ids.flatten(), self.format.block(*self.shape)
        scale, zero_point, global_scale = self._scales()
        scales = Scales(scale[rows // height], None if zero_point is None else zero_point[rows // height], global_scale)
        by_row = replace(self.format, granularity="group", group_size=width, block_shape=None)
        codes = unpack_bits(self.codes.index_select(0, rows), self.bits, self.shape[1])
        return Encoded(by_row, codes, scales).value(dtype).view(*ids.shape, self.shape[1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model from device to device, but keep the types."""
        for name, buffer in self._buffers.items():
            if buffer is not None:
                moved = fn(buffer)
                self._buffers[name] = moved if moved.dtype == buffer.dtype else buffer.to(moved.device)
        return self
