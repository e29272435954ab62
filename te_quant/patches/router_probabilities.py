"""Multiplying by router probabilities where serving stacks do: after the experts' second GEMM.

Megatron multiplies before it. Unquantized the two are the same, but that GEMM's quantizers would
see, and be calibrated on, values that no serving stack ever sees.
"""

from typing import Any

import torch
from torch import Tensor

from te_quant.patches.layer import Layer


def move_probabilities(layer: Layer) -> None:
    """Rewire the experts around `layer`, if it is their second GEMM and quantizes an activation."""
    experts = layer.place.megatron_experts()
    if experts is None or layer.place.leaf != "linear_fc2" or experts.config.moe_apply_probs_on_input:
        return
    is_first_expert = layer.experts is not None and layer.experts.first % experts.num_local_experts == 0
    if is_first_expert and layer.quantizers.formats.keys() & {"input", "output"}:
        _LateProbabilities(layer, experts)


class _LateProbabilities:
    def __init__(self, layer: Layer, experts: Any) -> None:
        self.switches = layer.switches
        self.plain = layer.override(experts, "forward", self.forward)

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if not self.switches.enabled:
            return self.plain(permuted_local_hidden_states, tokens_per_expert, permuted_probs, **kwargs)
        ones = torch.ones_like(permuted_probs)
        output, bias = self.plain(permuted_local_hidden_states, tokens_per_expert, ones, **kwargs)
        return (output * permuted_probs.unsqueeze(-1)).to(output.dtype), bias
