"""A weight for inference, in no more memory than its bits and its scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.encoded import Encoded
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Scales
from te_quant.formats.stored_scales import SCALE_DTYPES, restore_scale, store_scale
from te_quant.numerics import fits_our_kernels, kernels, rows_at_a_time, uses_triton

RUN = 16
MOST_TOKENS = 128
"""Beyond this many, unpacking the weight once for cuBLAS is faster than multiplying by its codes."""


class PackedWeight(nn.Module):
    """One [out, in] matrix, laid out as `te_quant.kernels.packed_gemm` describes.

    Codes of 3 or 6 bits, and rows or groups that do not divide into its tiles, lie as a stream of bits for each
    row, which only PyTorch unpacks.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None

    def __init__(self, encoded: Encoded) -> None:
        super().__init__()
        self.format, self.shape = encoded.format, encoded.shape
        self.bits, (rows, columns) = ELEMENTS[self.format.element].bits, self.shape
        runs, width = 16 // self.bits, self.format.block(rows, columns)[1]
        self.tiled = not (16 % self.bits or columns % (runs * RUN) or width % RUN) and rows * columns < runs * 2**31
        codes, (scale, zero_point, global_scale) = encoded.codes, encoded.scales
        buffers = {
            "codes": _tiles(codes, self.bits) if self.tiled else pack_bits(codes[None], self.bits),
            "scale": store_scale(scale.T, SCALE_DTYPES[self.format.scale_type]),
            "zero_point": None if zero_point is None else pack_bits(zero_point.T.flatten().to(torch.uint8), self.bits),
            "global_scale": global_scale,
        }
        for name, tensor in buffers.items():
            if tensor is not None and not (
                self.tiled and name == "codes"
            ):  # a view would keep all that it was cut from
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            self.register_buffer(name, tensor)

    def extra_repr(self) -> str:
        return "{}x{}, {}".format(*self.shape, self.format)

    def encoded(self) -> Encoded:
        return Encoded(self.format, self._unpack(self.codes), self._scales())

    def _unpack(self, words: Tensor) -> Tensor:
        return _untile(words, self.bits) if self.tiled else unpack_bits(words[0], self.bits, self.shape[1])

    def _scales(self) -> Scales:
        if self.scale.is_meta:  # a CPU's GEMM would take it, and return whatever lay in memory
            raise QuantizationError("a packed weight is on the meta device; offload without offload_buffers=True.")
        scale, zero_point = restore_scale(self.scale), self.zero_point
        if zero_point is not None:
            zero_point = unpack_bits(zero_point, self.bits, scale.numel()).view(scale.shape).T.float().contiguous()
        return Scales(scale.T.contiguous(), zero_point, self.global_scale)

    def value(self, dtype: torch.dtype) -> Tensor:
        if self.tiled and uses_triton(self.codes):
            return kernels("packed_gemm").unpack(tuple(self._buffers.values()), self.format, self.shape, dtype)
        return self.encoded().value(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        buffers: tuple[Any, ...] = tuple(self._buffers.values())
        if (
            self.tiled
            and fits_our_kernels(x)
            and 0 < x.numel() <= MOST_TOKENS * self.shape[1]
            and (x.device, x.shape[-1]) == (buffers[0].device, self.shape[1])
            and not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        ):
            return kernels("packed_gemm").linear(x, buffers, self.format, self.shape, bias)
        return nn.functional.linear(x, self.value(x.dtype), bias)

    def embedding(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows with these numbers. No other codes are unpacked."""
        rows, (height, width) = ids.flatten(), self.format.block(*self.shape)
        scale, zero_point, global_scale = self._scales()
        scales = Scales(scale[rows // height], None if zero_point is None else zero_point[rows // height], global_scale)
        by_row = replace(self.format, granularity="group", group_size=width, block_shape=None)
        codes = self._unpack(self.codes.index_select(1, rows))
        return Encoded(by_row, codes, scales).value(dtype).view(*ids.shape, self.shape[1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model from device to device, but keep the types."""
        for name, buffer in self._buffers.items():
            if buffer is not None:
                moved = fn(buffer)
                self._buffers[name] = moved if moved.dtype == buffer.dtype else buffer.to(moved.device)
        return self


def _tiles(codes: Tensor, bits: int) -> Tensor:
    """[tile, row, 16] words. Eight codes move as one int64, since copying them one by one would take most of a load."""
    runs, (rows, columns) = 16 // bits, codes.shape
    words, step = codes.new_empty((columns // (runs * RUN), rows, RUN), dtype=torch.int16), rows_at_a_time(codes)
    for part, room in zip(codes.split(step), words.split(step, 1), strict=True):
        lanes = part.flatten().contiguous().view(torch.int64).view(len(part), -1, runs, RUN // 8).permute(2, 1, 0, 3)
        while len(lanes) > 2:
            lanes = torch.add(lanes[::2], lanes[1::2], alpha=2 ** (16 // len(lanes)))
        low, high = lanes.contiguous().view(torch.uint8).short()
        torch.add(low, high, alpha=256, out=room)
    return words


def _untile(words: Tensor, bits: int) -> Tensor:
    lanes = words.view(torch.int64).transpose(0, 1).contiguous()[:, :, None]
    shifts = torch.arange(0, 16, bits, device=words.device)[:, None]
    return (lanes >> shifts).bitwise_and_((2**bits - 1) * 0x0001000100010001).view(torch.int16).flatten(1).byte()
