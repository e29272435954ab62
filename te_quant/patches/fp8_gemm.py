"""Dense GEMMs on FP8 codes, in the place of Transformer Engine's and so inside its communication."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import Codes
from te_quant.hardware import is_hopper
from te_quant.patches.te_releases import fp8_classes
from te_quant.quantized_weight import QuantizedWeight
from te_quant.quantizer import Quantizers

SMALLEST_PRODUCT = 2**36
"""Tokens x the square of a weight's shorter side, which is about the size of a model's smallest GEMM.

Below this the model waits for the host, which an FP8 GEMM and its codes would only keep busier.
"""
FEWEST_EXPERT_TOKENS = 1024
"""Of the average expert. With fewer, too little is gained to pay for keeping the codes beside the values."""

_PER_TENSOR = Format("e4m3"), Format("e4m3", calibrated=True)
_PER_BLOCK = Format("e4m3", "block", block_shape=(128, 128)), Format("e4m3", "group", 128)
_PER_ROW = Format("e4m3", "row"), Format("e4m3", "token")
_OPERANDS = _PER_TENSOR, _PER_BLOCK, _PER_ROW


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
    # FP8 gradients change the result, so that they apply must not hinge on a shard's size.
    wanted = _pays(x, matrix) or (x.numel() > 0 and has_fp8_gradients(quantizers, x.dtype))
    return _room(quantizers, weight, x, matrix) if wanted and x.numel() % (16 * matrix.shape[1]) == 0 else None


def expert_input_codes(quantizers: Quantizers, weight: QuantizedWeight | None, x: Tensor) -> Codes | None:
    """Likewise for the grouped Triton GEMM, which scales only its finished sums."""
    if weight is None or weight.format not in (_PER_TENSOR[0], _PER_ROW[0]):
        return None
    busy = len(x) >= FEWEST_EXPERT_TOKENS * len(weight.weights)
    return _room(quantizers, weight, x, weight.weights[0]) if busy and _pays(x, weight.weights[0]) else None


def _pays(x: Tensor, matrix: Tensor) -> bool:
    return x.numel() // x.shape[-1] * min(matrix.shape) ** 2 >= SMALLEST_PRODUCT


def _room(quantizers: Quantizers, weight: QuantizedWeight, x: Tensor, matrix: Tensor) -> Codes | None:
    format = quantizers.formats.get("input")
    if format is None or not is_hopper(x.device):
        return None
    return Codes.room_for(x, format) if _fits((weight.format, format), *matrix.shape, x.dtype) else None


def is_te(gemm: Any) -> bool:
    """Whether no other library, such as Megatron in its batch-invariant mode, has replaced TE's GEMM."""
    return gemm.__module__.startswith("transformer_engine.")


def is_plain(gemm: Any, options: dict[str, Any]) -> bool:
    """Whether this is TE 2's own GEMM, with no communication and no activation inside it."""
    return "out_dtype" in options and options.get("ub") is None and not options.get("gelu") and is_te(gemm)


def fprop(x: Tensor, codes: Codes, weight: QuantizedWeight, bias: Tensor | None, keep_value: bool) -> Tensor:
    """`x` gives the shape and the type, and `codes` the values.

    The sums stay in the tensor cores, as those of TE's own FP8 forward pass do, unless blocks must be scaled.
    """
    rows, (matrix, scales) = codes.codes.view(-1, x.shape[-1]), weight.codes(keep_value)
    fast = weight.format.block_shape is None
    y = torch._scaled_mm(rows, matrix.T, codes.scales, scales.t(), out_dtype=x.dtype, use_fast_accum=fast)
    if bias is not None and bias.numel():  # TE 2.1 passes an empty one for none
        y += bias
    return y.view(*x.shape[:-1], -1).detach()


def has_fp8_gradients(quantizers: Quantizers, dtype: torch.dtype) -> bool:
    """Not in FP16: E5M2 saturates, which would hide an overflow from loss scaling."""
    return quantizers.fp8_gradients and dtype == torch.bfloat16


def cast_gradient(dy: Tensor) -> Any:
    """`dy` and its transpose in E5M2, under a scale of its own, as TE's GEMM takes them."""
    _, caster_class, types = fp8_classes()
    caster = caster_class(types.kFloat8E5M2, dy.device)
    caster.internal = True  # a plain object and not a tensor subclass, which is slow to make
    return caster(dy)


def with_transpose(codes: Codes) -> Any:
    """E4M3 codes and their transpose, as TE's GEMM takes them."""
    storage_class, _, types = fp8_classes()
    data, scale = codes.codes.view(torch.uint8), codes.scales.view(1)
    storage = storage_class(data=data, fp8_scale_inv=scale, fp8_dtype=types.kFloat8E4M3)
    storage.update_usage(rowwise_usage=True, columnwise_usage=True)
    return storage
