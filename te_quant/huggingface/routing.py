"""Running a decoder layer without its experts: noting what they are handed, and handing back what they made of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_quant.calibration.blocks import Block, Enough
from te_quant.errors import QuantizationError
from te_quant.patches.swap import Override
from te_quant.switching import reuse_weights


class Routed(NamedTuple):
    """What the experts are handed in one batch."""

    hidden: Tensor
    chosen: Tensor
    probabilities: Tensor

    def places(self, group: range) -> Tensor:
        return (self.chosen >= group.start) & (self.chosen < group.stop)

    def run(self, module: nn.Module, group: range) -> tuple[Tensor, Tensor]:
        """The rows that go to the group, once for each expert, and the weighted outputs."""
        rows, slots = self.places(group).nonzero(as_tuple=True)
        weights = self.probabilities[rows, slots, None]
        outputs = module(self.hidden[rows], self.chosen[rows, slots, None] - group.start, torch.ones_like(weights))
        return rows, outputs * weights


Outputs = list[tuple[Routed, Tensor]]
"""Each batch, with the float32 sum of its experts' outputs."""


def no_outputs(routed: list[Routed]) -> Outputs:
    return [(batch, torch.zeros_like(batch.hidden, dtype=torch.float32)) for batch in routed]


@contextmanager
def _in_place_of(experts: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    override = Override(experts, "forward", forward)
    try:
        yield
    finally:
        override.undo()


def record(block: Block, experts: nn.Module, name: str) -> list[Routed]:
    routed: list[Routed] = []

    def note(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed.append(Routed(hidden_states, top_k_index, top_k_weights))
        if len(routed) > 1:  # the first batch runs on, to show that there is no second call
            raise Enough
        return torch.zeros_like(hidden_states)

    with _in_place_of(experts, note), reuse_weights(block.module):
        block.run()
    if len(routed) != len(block.calls):
        raise QuantizationError(
            f"{name} is not called once in each pass, so it cannot go a few experts at a time; allow more memory."
        )
    return routed


@dataclass
class Replayed(Block):
    """A decoder layer whose experts' outputs are known."""

    experts: nn.Module
    outputs: Outputs

    def output(self, batch: int) -> Any:
        """They follow a change of their input, or folding scales into the norm before them would seem harmless."""
        routed, total = self.outputs[batch]
        gain = total.norm() / routed.hidden.float().norm().clamp(min=torch.finfo().tiny)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return (total + (hidden_states - routed.hidden).float() * gain).to(hidden_states.dtype)

        with _in_place_of(self.experts, forward):
            return super().output(batch)
