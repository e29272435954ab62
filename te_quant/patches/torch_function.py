"""The one autograd function of `nn.Linear` and `Conv1D`."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from te_quant.formats.reference import Codes
from te_quant.patches import fp8_gemm
from te_quant.patches.direct import Weights, fits_our_gemms
from te_quant.patches.layer import Layer
from te_quant.quantizer import Quantizers


def linear(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`weight` is the parameter, which if `transposed` is [in, out]."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, (layer, Weights.of([weight]), transposed))
    return _forward(layer, x, weight.T if transposed else weight, bias)[0]


def _forward(layer: Layer, x: Tensor, matrix: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """The output, and the two operands that made it."""
    quantizers = layer.quantizers
    weight = quantizers.weight(matrix)
    codes = fp8_gemm.input_codes(quantizers, weight, x) if fits_our_gemms(x, matrix) else None
    operand, codes = _quantize_input(quantizers, layer.fused, x, codes)
    if codes is None or weight is None:
        layer.switches.path = "PyTorch"
        y = nn.functional.linear(operand, matrix if weight is None else weight.value(), bias).detach()
    else:
        layer.switches.path = "FP8 GEMM"
        y = fp8_gemm.fprop(x, codes, weight, bias, keep_value=True)
    return quantizers.activation("output", y, in_place=True), operand, weight


def _quantize_input(
    quantizers: Quantizers, fused: Sequence[Layer], x: Tensor, codes: Codes | None
) -> tuple[Tensor, Codes | None]:
    """The first of q, k and v offers its result to the others, each of which takes it at most once."""
    switches = quantizers.switches
    if not fused or "input" not in quantizers.formats or switches.observer is not None or x.is_inference():
        return quantizers.activation("input", x, codes=codes), codes
    terms = id(x), x._version, quantizers.input_signature()
    offer, switches.offered_input = switches.offered_input, None
    if offer and offer["terms"] == terms and (codes is None or offer["codes"] is not None):
        return offer["values"], codes and offer["codes"]
    values = quantizers.activation("input", x, codes=codes)
    made: dict[str, Any] = {"terms": terms, "values": values, "codes": codes}
    made["ends with"] = weakref.ref(x, _Withdrawal(fused))
    for other in fused:
        other.switches.offered_input = made
    return values, codes


class _Withdrawal:
    """Called when the input is freed, after which its id says nothing, and an offer would only hold memory."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def __call__(self, reference: object) -> None:
        for layer in self.layers:
            if (offer := layer.switches.offered_input) and offer["ends with"] is reference:
                layer.switches.offered_input = None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[Layer, Weights, bool]) -> Tensor:
        layer, ctx.weights, ctx.transposed = call
        ctx.switches = layer.switches
        matrix = (lambda: weight.T) if ctx.transposed else (lambda: weight)
        y, operand, quantized = _forward(layer, x, matrix(), bias)
        ctx.operand = matrix if quantized is None else quantized.value_later(matrix)
        ctx.save_for_backward(operand if ctx.weights.trained else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        ctx.weights.require_unchanged()
        dx = dweight = None
        dy = grad.reshape(-1, grad.shape[-1])
        # Before the saved tensors are read: that may run the forward pass again, after which ZeRO-3 frees the weight.
        if needs_dx:
            operand = ctx.operand().to(grad.dtype)
            dx = dy.mm(operand).view(*grad.shape[:-1], operand.shape[1])
        if needs_dweight:
            (x,) = ctx.saved_tensors
            rows = x.reshape(-1, x.shape[-1]).to(dy.dtype)
            operands, (weight,) = (rows.T, dy) if ctx.transposed else (dy.T, rows), ctx.weights.tensors
            if ctx.switches.reusing and _only_accumulates(weight, dy.dtype):
                weight.grad.addmm_(*operands)
            else:
                dweight = torch.mm(*operands)
        return dx, dweight, dy.sum(0) if needs_dbias else None, None


def _only_accumulates(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether autograd would just add this gradient to an earlier microbatch's, which the GEMM can do on the way."""
    return (
        weight.is_leaf
        and type(weight.grad) is Tensor
        and (weight.grad.dtype, weight.grad.layout, weight.grad.requires_grad) == (dtype, torch.strided, False)
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        and torch.autograd._is_checkpoint_valid()  # which is false in `autograd.grad`, and with `inputs`
    )
