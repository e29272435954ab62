"""The autograd function of a layer of experts on our own kernels: one launch for each of its three GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_quant.kernels.grouped_gemm import fp8_matmul, matmul, wgrad
from te_quant.numerics import encode
from te_quant.patches import fp8_gemm
from te_quant.patches.direct import Weights, without_padding
from te_quant.quantizer import Quantizers


def grouped_forward(
    quantizers: Quantizers, x: Tensor, splits: Tensor | Sequence[int], weights: Weights, biases: Tensor | None
) -> Tensor:
    # Always a copy: the caller may refill its tensor before backward runs.
    counts = torch.as_tensor(splits, dtype=torch.int64).clone().to(x.device, non_blocking=True)
    return _GroupedFunction.apply(x, (quantizers, counts, weights), biases, *weights.in_graph(quantizers, x))


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        call: tuple[Quantizers, Tensor, Weights],
        biases: Tensor | None,
        *in_graph: Tensor,
    ) -> Tensor:
        quantizers, ctx.counts, ctx.weights = call
        rows, weight = x.reshape(-1, x.shape[-1]), quantizers.weight(matrices := ctx.weights.matrices())
        ctx.operand = ctx.weights.matrices if weight is None else weight.value_later(ctx.weights.matrices)
        codes = fp8_gemm.expert_input_codes(quantizers, weight, rows)
        rows = quantizers.activation("input", rows, codes=codes)
        quantizers.switches.path = "grouped Triton GEMM" if codes is None else "grouped Triton GEMM in FP8"
        if codes is None or weight is None:
            y = matmul(rows, matrices if weight is None else weight.value(), ctx.counts, transpose=True, biases=biases)
        else:
            stack = weight.derived("stack", lambda: encode(weight.weights, weight.format, weight.whole, weight.blocks))
            y = fp8_matmul(codes, stack, ctx.counts, biases, x.dtype)
        if "output" in quantizers.formats:
            y = without_padding(y, ctx.counts)
        ctx.save_for_backward(rows if ctx.weights.trained else None)
        return quantizers.activation("output", y.view(*x.shape[:-1], y.shape[-1]).detach(), in_place=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, (rows,), dy = ctx.weights, ctx.saved_tensors, grad.reshape(-1, grad.shape[-1]).contiguous()
        needs_dx, _, needs_dbiases, *in_graph = ctx.needs_input_grad
        weights.require_unchanged()
        dx = dbiases = None
        if needs_dx:
            dx = matmul(dy, ctx.operand(), ctx.counts, transpose=False)
            dx = dx.view(*grad.shape[:-1], dx.shape[-1])
        if needs_dbiases:
            # A bias is the weight of an input that is always one. Sixteen of those make the smallest tile.
            dbiases = _gradients(dy.new_ones((len(dy), 16)), dy, ctx.counts)[..., 0]
        if rows is not None and not weights.fused:
            stack = _gradients(rows, dy, ctx.counts)
            return dx, None, dbiases, *([stack] if weights.is_stack else stack)
        if rows is not None:
            wgrad(rows, dy, ctx.counts, weights.main_grads(), accumulate=not weights.overwrite)
        return dx, None, dbiases, *(weights.dummy_gradients() if in_graph else ())


def _gradients(x: Tensor, dy: Tensor, counts: Tensor) -> Tensor:
    stack = dy.new_empty((len(counts), dy.shape[1], x.shape[1]))
    wgrad(x, dy, counts, stack, accumulate=False)
    return stack
