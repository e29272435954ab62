"""The autograd function of a layer of experts on our own kernels: one launch for each of its three GEMMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.kernels.grouped_gemm import matmul, wgrad
from te_quant.quantizer import Quantizers


class _Call(NamedTuple):
    quantizers: Quantizers
    splits: Tensor
    fused: bool
    overwrite: bool


def grouped_forward(
    quantizers: Quantizers,
    x: Tensor,
    splits: Tensor | Sequence[int],
    weights: list[Tensor],
    biases: list[Tensor],
    *,
    fused: bool,
    overwrite: bool,
) -> Tensor:
    """With `fused`, weight gradients go into each weight's `main_grad`, replacing it if `overwrite` is set."""
    counts = torch.as_tensor(splits, dtype=torch.int64).contiguous().to(x.device, non_blocking=True)
    return _GroupedFunction.apply(x, _Call(quantizers, counts, fused, overwrite), *weights, *biases)


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, *parameters: Tensor) -> Tensor:
        experts, quantizers = len(call.splits), call.quantizers
        weights, biases = parameters[:experts], parameters[experts:]
        weight = quantizers.weight(weights)
        rows = quantizers.activation("input", x).reshape(-1, x.shape[-1])
        operand = weights if weight is None else weight.value()
        y = matmul(rows, operand, call.splits, transpose=True, biases=torch.stack(biases) if biases else None)
        ctx.call, ctx.weights, ctx.weight = call, weights, weight
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[2 : 2 + experts]) else None)
        return quantizers.activation("output", y.view(*x.shape[:-1], y.shape[-1]).detach(), in_place=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, weights, (rows,) = ctx.call, ctx.weights, ctx.saved_tensors
        experts, dy = len(weights), grad.reshape(-1, grad.shape[-1]).contiguous()
        dx = None
        if ctx.needs_input_grad[0]:
            dx = matmul(dy, weights if ctx.weight is None else ctx.weight.value(), call.splits, transpose=False)
            dx = dx.view(*grad.shape[:-1], dx.shape[-1])
        dweights = [None] * experts if rows is None else _weight_gradients(call, weights, rows, dy)
        dbiases: Sequence[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 2 - experts)
        if any(ctx.needs_input_grad[2 + experts :]):
            # A bias is the weight of an input that is always one. Sixteen of those make the smallest tile.
            ones = dy.new_ones((len(dy), 16))
            dbiases = _gradients(call, ones, dy, experts)[..., 0].contiguous().unbind()
        return dx, None, *dweights, *dbiases


def _gradients(call: _Call, x: Tensor, dy: Tensor, experts: int) -> Tensor:
    stack = dy.new_empty((experts, dy.shape[1], x.shape[1]))
    wgrad(x, dy, call.splits, stack, accumulate=False)
    return stack


def _weight_gradients(call: _Call, weights: Sequence[Any], x: Tensor, dy: Tensor) -> Sequence[Tensor | None]:
    if not call.fused:
        return _gradients(call, x, dy, len(weights)).unbind()
    trained = [weight for weight in weights if weight.requires_grad]
    discarded = None if len(trained) == len(weights) else torch.empty_like(trained[0].main_grad)
    main_grads: list[Any] = [weight.main_grad if weight.requires_grad else discarded for weight in weights]
    overwrite = call.overwrite or getattr(trained[0], "overwrite_main_grad", False)
    wgrad(x, dy, call.splits, main_grads, accumulate=not overwrite)
    if not hasattr(trained[0], "grad_added_to_main_grad"):
        return [None] * len(weights)
    # Megatron's DDP needs some gradient to start its reduction, and ignores its values once told so.
    for weight in trained:
        weight.grad_added_to_main_grad = True
    return torch.empty_like(weights[0]).expand(len(weights), -1, -1).unbind()
