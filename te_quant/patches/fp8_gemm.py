"""Dense GEMMs on FP8 codes, in the place of Transformer Engine's and so inside its communication."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import Codes
from te_quant.patches.te_releases import fp8_caster
from te_quant.quantizer import QuantizedWeight, Quantizers

SMALLEST_PRODUCT = 2**32
"""Tokens x inputs x outputs. Below this, a GEMM takes less time than its launch."""

_PER_TENSOR = Format("e4m3"), Format("e4m3", calibrated=True)
_PER_BLOCK = Format("e4m3", "block", block_shape=(128, 128)), Format("e4m3", "group", 128)
_OPERANDS = _PER_TENSOR, _PER_BLOCK, (Format("e4m3", "row"), Format("e4m3", "token"))


@cache
def is_hopper(device: torch.device) -> bool:
    """Other GPUs with FP8 have other kernels and other scale layouts."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def _fits(operands: tuple[Format | None, Format | None], outputs: int, inputs: int, dtype: torch.dtype) -> bool:
    if operands not in _OPERANDS or not (
        dtype == torch.bfloat16 or (dtype == torch.float16 and operands == _PER_TENSOR)
    ):
        return False
    return (outputs % 128, inputs % 512) == (0, 0) if operands == _PER_BLOCK else (outputs % 16, inputs % 16) == (0, 0)


def input_codes(quantizers: Quantizers, weight: QuantizedWeight | None, x: Tensor) -> Codes | None:
    """Room for the codes of `x`, if multiplying codes is possible here, and faster."""
    if weight is None or weight.format.element != "e4m3" or not isinstance(matrix := weight.weights, Tensor):
        return None
    format, (outputs, inputs) = quantizers.formats.get("input"), matrix.shape
    if not _fits((weight.format, format), outputs, inputs, x.dtype) or weight.pre_scale is not None:
        return None
    if format is None or x.numel() * outputs < SMALLEST_PRODUCT or x.numel() % (16 * inputs) or not is_hopper(x.device):
        return None
    return Codes.room_for(x, format)


def is_plain(gemm: Any, options: dict[str, Any]) -> bool:
    """Whether this is TE 2's own GEMM, with no communication overlapped inside it."""
    return "out_dtype" in options and options.get("ub") is None and gemm.__module__.startswith("transformer_engine.")


def fprop(x: Tensor, codes: Codes, weight: Codes, bias: Tensor | None) -> Tensor:
    """`x` gives the shape and the type, and `codes` the values."""
    rows = codes.codes.view(-1, x.shape[-1])
    y = torch._scaled_mm(rows, weight.codes.T, codes.scales, weight.scales.t(), out_dtype=x.dtype)
    if bias is not None:
        y += bias
    return y.view(*x.shape[:-1], -1).detach()


class Gradients:
    """Both backward GEMMs in FP8, with the output gradient in E5M2 under a scale of its own.

    TE casts and multiplies, because its GEMM can add to `main_grad` and PyTorch's cannot. The weight
    and the saved input are on the E4M3 grid already, so casting them gives their codes back.
    """

    def __init__(self, weight: QuantizedWeight, x: Codes) -> None:
        self.weight, self.input_scale = weight, x.scales
        self._output: tuple[Tensor, Any] | None = None

    @staticmethod
    def wanted(quantizers: Quantizers, dtype: torch.dtype) -> bool:
        """Not in FP16: E5M2 saturates, which would hide an overflow from loss scaling."""
        formats = quantizers.formats
        return (
            quantizers.fp8_gradients
            and dtype == torch.bfloat16
            and (formats["weight"], formats["input"]) == _PER_TENSOR
        )

    def _cast_output(self, dy: Tensor) -> Any:
        if self._output is None or self._output[0] is not dy:
            self._output = dy, fp8_caster(dy.device)(dy)
        return self._output[1]

    def dgrad(self, gemm: Any, dy: Tensor, *args: Any, **options: Any) -> Any:
        weight = self.weight.derived("transposed", lambda: self._cast_weight(dy.device))
        return gemm(weight, self._cast_output(dy), *args, **options)

    def _cast_weight(self, device: torch.device) -> Any:
        return fp8_caster(device, self.weight.codes().scales)(self.weight.value())

    def wgrad(self, gemm: Any, x: Tensor, dy: Tensor, *args: Any, bias: Tensor | None = None, **options: Any) -> Any:
        grad, _, *others = gemm(fp8_caster(x.device, self.input_scale)(x), self._cast_output(dy), *args, **options)
        return grad, None if bias is None else dy.flatten(0, -2).sum(0), *others

    def finish(self) -> None:
        self._output = None
