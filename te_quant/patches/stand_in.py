"""A quantized tensor that takes a weight's place in code that we do not control."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from te_quant.formats.reference import Matrices
from te_quant.patches.direct import require_version
from te_quant.quantized_weight import QuantizedWeight
from te_quant.quantizer import Quantizers

_GRADIENT_ATTRIBUTES = ("main_grad", "grad_added_to_main_grad", "zero_out_wgrad")


@contextmanager
def stand_in(quantizers: Quantizers, weight: Tensor, fused: bool = False) -> Iterator[Tensor]:
    """The quantized weight, whose gradient goes straight through to `weight`.

    A 3-D weight is a stack of experts. With `fused`, the code in the block adds the gradient to `main_grad` itself.
    """
    quantized = quantizers.weight(_matrices(weight))
    if quantized is None or not torch.is_grad_enabled():
        yield weight if quantized is None else quantized.value()
        return
    result = _StandIn.apply(weight, quantized.value(), fused)
    if fused:
        vars(result).update({name: vars(weight)[name] for name in _GRADIENT_ATTRIBUTES if name in vars(weight)})
    with _made_again_in_backward(quantized, weight, result.untyped_storage().data_ptr()):
        yield result


def _matrices(weight: Any) -> Matrices:
    return weight if weight.dim() == 2 else list(weight.detach())


def _made_again_in_backward(quantized: QuantizedWeight, weight: Tensor, address: int) -> AbstractContextManager[Any]:
    """Keep autograd from saving a copy for each microbatch in flight, unless another hook decides what is saved."""
    if quantized.kept is not None or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return nullcontext()
    value = quantized.value_later(lambda: _matrices(weight))
    views = 0
    waiting: list[Tensor] = []  # each expert saves a view, and one copy of the stack serves them all

    def pack(x: Tensor) -> Any:
        nonlocal views
        if x.untyped_storage().data_ptr() != address:
            return x.detach(), x._version, None
        views += 1
        return weight, weight._version, (x.shape, x.stride(), x.storage_offset())

    def unpack(saved: Any) -> Tensor:
        tensor, version, view = saved
        require_version(tensor, version)
        if view is None:
            return tensor
        if not waiting:
            waiting.extend([value()] * views)
        return waiting.pop().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, value: Tensor, fused: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.fused_weight = weight if fused else None
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        weight = ctx.fused_weight
        if hasattr(weight, "grad_added_to_main_grad"):
            # Megatron's DDP needs some gradient to start its reduction, and would add it unless told not to.
            weight.grad_added_to_main_grad = True
            if grad is None:
                grad = (
                    torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
                )
        return grad, None, None
