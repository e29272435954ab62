"""A quantized tensor that takes a weight's place in code that we do not control."""

from typing import Any

import torch
from torch import Tensor

from te_quant.quantizer import Quantizers

_GRADIENT_ATTRIBUTES = ("main_grad", "grad_added_to_main_grad", "zero_out_wgrad")


def stand_in(quantizers: Quantizers, weight: Tensor, fused: bool = False) -> Tensor:
    """The quantized weight, whose gradient goes straight through to `weight`.

    With `fused`, the caller adds the gradient to `main_grad` itself and returns a dummy.
    """
    quantized = quantizers.weight(weight)
    if quantized is None:
        return weight
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return quantized.value()
    result = _StandIn.apply(weight, quantized.value(), fused)
    if fused:
        vars(result).update({name: vars(weight)[name] for name in _GRADIENT_ATTRIBUTES if name in vars(weight)})
    return result


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, value: Tensor, fused: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.fused_weight = weight if fused else None
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if hasattr(ctx.fused_weight, "grad_added_to_main_grad"):
            # The caller set this on the stand-in. Without it, Megatron's DDP would add the dummy.
            ctx.fused_weight.grad_added_to_main_grad = True
        return grad, None, None
