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
    weights: list[Tensor]
    trains_weights: bool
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
    trains_weights = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    call = _Call(quantizers, counts, weights, trains_weights, fused, overwrite)
    # Each weight in the graph costs a node and a hook, which over many experts take longer than the GEMMs.
    in_graph = trains_weights and (quantizers.switches.gradient_hooks or not fused or not x.requires_grad)
    return _GroupedFunction.apply(x, call, torch.stack(biases) if biases else None, *(weights if in_graph else ()))


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, biases: Tensor | None, *weights_in_graph: Tensor) -> Tensor:
        ctx.call, ctx.weight = call, call.quantizers.weight(call.weights)
        rows = call.quantizers.activation("input", x).reshape(-1, x.shape[-1])
        y = matmul(rows, _operand(ctx), call.splits, transpose=True, biases=biases)
        ctx.save_for_backward(rows if call.trains_weights else None)
        return call.quantizers.activation("output", y.view(*x.shape[:-1], y.shape[-1]).detach(), in_place=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, (rows,), dy = ctx.call, ctx.saved_tensors, grad.reshape(-1, grad.shape[-1]).contiguous()
        needs_dx, _, needs_dbiases, *weights_in_graph = ctx.needs_input_grad
        dx = dbiases = None
        if needs_dx:
            dx = matmul(dy, _operand(ctx), call.splits, transpose=False)
            dx = dx.view(*grad.shape[:-1], dx.shape[-1])
        if needs_dbiases:
            # A bias is the weight of an input that is always one. Sixteen of those make the smallest tile.
            dbiases = _gradients(call, dy.new_ones((len(dy), 16)), dy)[..., 0]
        if rows is not None and not call.fused:
            return dx, None, dbiases, *_gradients(call, rows, dy)
        if rows is not None:
            _accumulate(call, rows, dy)
        return dx, None, dbiases, *(_dummy_gradients(call.weights) if weights_in_graph else ())


def _operand(ctx: Any) -> Tensor | list[Tensor]:
    return ctx.call.weights if ctx.weight is None else ctx.weight.value()


def _gradients(call: _Call, x: Tensor, dy: Tensor) -> Tensor:
    stack = dy.new_empty((len(call.weights), dy.shape[1], x.shape[1]))
    wgrad(x, dy, call.splits, stack, accumulate=False)
    return stack


def _accumulate(call: _Call, x: Tensor, dy: Tensor) -> None:
    weights: list[Any] = call.weights
    trained = next(weight for weight in weights if weight.requires_grad)
    main_grads = [w.main_grad if w.requires_grad else torch.empty_like(trained.main_grad) for w in weights]
    overwrite = call.overwrite or getattr(trained, "overwrite_main_grad", False)
    wgrad(x, dy, call.splits, main_grads, accumulate=not overwrite)


def _dummy_gradients(weights: list[Any]) -> Sequence[Tensor | None]:
    """Megatron's DDP needs some gradient to start its reduction, and ignores its values once told so."""
    watched = [weight for weight in weights if hasattr(weight, "grad_added_to_main_grad")]
    if not watched:
        return [None] * len(weights)
    for weight in watched:
        weight.grad_added_to_main_grad = True
    return torch.empty_like(weights[0]).expand(len(weights), -1, -1).unbind()
