"""The experts of transformers, whose weights are 3-D parameters: `gate_up_proj` or `up_proj`, and `down_proj`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.patches.direct import Weights, fits_our_gemms
from te_quant.patches.layer import Layer, quantize_activation
from te_quant.patches.stand_in import stand_in
from te_quant.quantizer import Quantizers
from te_quant.structure import Experts, Place
from te_quant.weights.whereabouts import whole_or_meta

Multiply = Callable[[str, Tensor, Tensor], Tensor]
"""Takes a GEMM's name, its input rows sorted by expert, and each expert's number of rows."""


class FusedExperts(Layer):
    shardable = True

    def __init__(self, place: Place, quantizers: Quantizers) -> None:
        super().__init__(place, quantizers)
        self.experts = Experts(0, self.module.num_experts, self.module.num_experts)

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        """transformers gives these to every class whose forward pass one of its own GEMM back ends may replace."""
        return vars(module).keys() >= {"has_gate", "has_bias", "is_transposed"} and "down_proj" in module._parameters

    @staticmethod
    def gemms(module: Any) -> tuple[str, str]:
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

    def weights(self) -> list[Tensor]:
        return list(self._stack(self.place.leaf).detach())

    def assign(self, expert: int, matrix: Tensor) -> None:
        self._stack(self.place.leaf).detach()[expert].copy_(matrix)

    def biases(self) -> list[Tensor]:
        return list(getattr(self.module, f"{self.place.gemm}_bias")) if self.module.has_bias else []

    def _stack(self, gemm: str) -> Tensor:
        weight = whole_or_meta(getattr(self.module, gemm))
        return weight.mT if self.module.is_transposed else weight

    def refusal(self) -> str | None:
        if getattr(self.module, "_is_expert_parallel", False):
            return "its experts are spread over ranks by transformers; turn its expert parallelism off"
        return None

    def run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self.module, self._multiply, hidden_states, top_k_index, top_k_weights)

    def _multiply(self, gemm: str, x: Tensor, counts: Tensor) -> Tensor:
        quantizers, stack = self.sibling(gemm), self._stack(gemm)
        biases = getattr(self.module, f"{gemm}_bias") if self.module.has_bias else None
        if quantizers.switches.observer is not None:
            quantizers.switches.observer.count(counts)
        if fits_our_gemms(x, stack):
            from te_quant.patches.grouped_function import grouped_forward

            return grouped_forward(quantizers, x, counts, Weights.of([stack]), biases)
        quantizers.switches.path = "PyTorch"
        parts = quantize_activation(quantizers, "input", x).split(counts.tolist())
        with stand_in(quantizers, stack) as weights:
            outputs = list(map(nn.functional.linear, parts, weights, [None] * len(parts) if biases is None else biases))
        return quantize_activation(quantizers, "output", torch.cat(outputs))


class _Dispatch(torch.autograd.Function):
    """Each token's row, once for each of its experts. The gradient of plain indexing would sort the indices again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, copies: int) -> Tensor:
        ctx.order, ctx.copies = order, copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        by_token = torch.empty_like(grad).index_copy_(0, ctx.order, grad)
        return by_token.unflatten(0, (-1, ctx.copies)).sum(1), None, None


def run_experts(module: Any, multiply: Multiply, x: Tensor, chosen: Tensor, probabilities: Tensor) -> Tensor:
    """The module's forward pass, with `multiply` for its two GEMMs. Nothing here reads the device."""
    first, second = FusedExperts.gemms(module)
    experts, order = chosen.flatten().sort(stable=True)
    counts = experts.new_zeros(module.num_experts).index_add_(0, experts, torch.ones_like(experts))
    hidden = multiply(first, _Dispatch.apply(x, order, chosen.shape[-1]), counts)
    y = multiply(second, module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), counts)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts)
    y = torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, y.shape[-1])
    return (y * probabilities.unsqueeze(-1)).sum(-2).to(x.dtype)
