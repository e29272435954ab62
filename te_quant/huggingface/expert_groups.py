"""Quantizing an MoE decoder layer with a few of its experts in memory at a time.

The layer runs up to its experts, and what they are handed is recorded. Each group of experts then runs on the rows
that are routed to it. The layer runs again, with the sum of the groups' outputs in the experts' place.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.calibration import calibrate_block
from te_quant.calibration.blocks import Block
from te_quant.calibration.changes import Changes
from te_quant.calibration.observations import Watcher, watched_by
from te_quant.calibration.ranges import calibrate_ranges
from te_quant.export.shards import load_tensors, save_tensors
from te_quant.export.unfinished import Unfinished
from te_quant.huggingface.parts import Parts, choose_without_data
from te_quant.huggingface.routing import Outputs, Replayed, Routed, no_outputs, record
from te_quant.methods import GPTQ, Method
from te_quant.patches.fused_experts import FusedExperts
from te_quant.patches.layer import Layer, Outcome
from te_quant.quantizer import CHOSEN
from te_quant.reporting import LayerReport
from te_quant.structure import Experts, Ranks
from te_quant.switching import reuse_weights

ACTIVATION_COPIES = 6
"""The layer's inputs and outputs, two recordings, and a sum in float32."""


def divisible_experts(parts: Parts, layer: nn.Module) -> Any:
    """The decoder layer's module of experts, if it has just one, and that holds only quantized stacks."""
    found = [module for module in layer.modules() if FusedExperts.takes(module)]
    return found[0] if len(found) == 1 and parts.layers.keys() >= {*parts.shell.keys(found[0])} else None


@dataclass
class _Group(Block):
    """Its calls are those of `Routed` batches, and it passes nothing on."""

    method: Method

    def advance(self) -> None:
        if not isinstance(self.method, GPTQ):  # the other methods watch this pass
            self.run()


class _Renumbered(Watcher):
    """Shows a group's tensors to whoever watches the layers, as if all their experts were there."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.observers: dict[Layer, Any] = {layer: layer.switches.observer for layer in layers}

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        self.observers[layer].see(kind, x)

    def count(self, layer: Layer, tokens: Tensor | list[int]) -> None:
        assert layer.experts is not None
        first, local, total = layer.experts
        self.observers[layer].count(nn.functional.pad(torch.as_tensor(tokens), (first, total - first - local)))


class DividedLayer:
    """`block` has no calls if there is no data. The caller loads and writes all of it but the experts."""

    def __init__(self, parts: Parts, block: Block, size: int, method: Method, run: Unfinished) -> None:
        self.parts, self.method, self.run = parts, method, run
        self.module = divisible_experts(parts, block.module)
        self.keys, total = parts.shell.keys(self.module), self.module.num_experts
        self.layers = parts.layers_of(self.keys)
        self.block = replace(block, layers=[layer for layer in block.layers if layer not in self.layers])
        self.groups = [range(first, min(first + size, total)) for first in range(0, total, size)]
        self.reports: list[LayerReport] = []
        self._idle: tuple[int, ...] = ()
        self._outputs: Outputs = []

    def quantize(self) -> None:
        """Calibrate the whole layer, write its experts, and pass its outputs on."""
        routed = self._calibrate_around_experts()
        if self.method.changes_weights and any(layer.quantizers.calibrated_kinds for layer in self.layers):
            self._calibrate_with_shared_scales(routed)
        else:
            for group in self.groups:
                with self._only(group):
                    self._calibrate(group, routed)
                    self._write(group)
        if self._outputs:
            with reuse_weights(self.block.module):
                Replayed(**vars(self.block), experts=self.module, outputs=self._outputs).advance()

    def _calibrate_around_experts(self) -> list[Routed]:
        """The other layers, and the ranges of the experts' inputs. Returns what the experts are calibrated on."""
        if not self.block.calls:
            choose_without_data(self.block.layers, self.method)
            return []
        with watched_by(dict.fromkeys(self.block.layers)):
            routed = record(self.block, self.module, self.parts.shell.name(self.module))
        outputs = no_outputs(routed)

        def run_groups() -> None:
            for group in self.groups:
                with self._only(group), watched_by(dict.fromkeys(self.layers, (_Renumbered(self.layers),))):
                    self._add(group, outputs)

        calibrate_ranges(self.layers, Ranks(), run_groups, self.method)
        self._idle = self.layers[0].idle_experts
        # GPTQ passes on the outputs of the quantized layer, which must wait for the experts.
        block = Replayed(**vars(self.block), experts=self.module, outputs=outputs)
        block.states = list(block.states) if isinstance(self.method, GPTQ) else block.states
        calibrate_block(block, self.method, Ranks(), Changes())
        if not isinstance(self.method, GPTQ):
            return routed
        block.states.clear()
        outputs.clear()
        again = record(self.block, self.module, self.parts.shell.name(self.module))
        self._outputs = no_outputs(again)
        return again if self.method.true_sequential else routed

    def _calibrate_with_shared_scales(self, routed: list[Routed]) -> None:
        """A method that changes weights changes the input scale that all groups share, so they wait on disk for it."""
        shell, extents, outcomes = self.parts.shell, [], []
        for group in self.groups:
            with self._only(group):
                self._calibrate(group, routed)
                held = {key: self.parts.layers[key].quantizers.held() for key in self.keys}
                tensors = {f"{key}/{name}": x for key in held for name in CHOSEN if (x := held[key][name]) is not None}
                tensors |= {key: shell.model.get_parameter(key) for key in self.keys}
                save_tensors({key: x.contiguous() for key, x in tensors.items()}, self.run.scratch / str(group.start))
                outcomes.append([layer.outcome for layer in self.layers])
                if not set(group) <= set(self._idle):
                    extents.append([held[key].get("input_extent") for key in self.keys])
                del held, tensors
        for layer, own in zip(self.layers, zip(*extents, strict=True), strict=True):
            if own[0] is not None:
                layer.quantizers.hold(input_extent=torch.stack([extent.cpu() for extent in own]).amax(0))
        for group, group_outcomes in zip(self.groups, outcomes, strict=True):
            tensors = load_tensors(path := self.run.scratch / str(group.start), shell.device)
            with self._only(group, shell.holding({key: tensors.pop(key) for key in self.keys})):
                for key, layer, outcome in zip(self.keys, self.layers, group_outcomes, strict=True):
                    layer.quantizers.hold(**{name: tensors.pop(f"{key}/{name}", None) for name in CHOSEN})
                    layer.outcome = outcome
                self._write(group)
            path.unlink()

    def _calibrate(self, group: range, routed: list[Routed]) -> None:
        for layer in self.layers:
            layer.quantizers.hold(**dict.fromkeys(CHOSEN))
            layer.outcome = Outcome()
        if not self.method.changes_weights:
            choose_without_data(self.layers, self.method)
            return
        batches = [batch for batch in routed if batch.places(group).any()] or routed[:1]
        calls: Any = [lambda module, batch: batch.run(module, group)[1]] * len(batches)
        kinds = [layer.quantizers.calibrated_kinds for layer in self.layers]
        for layer in self.layers if set(group) <= set(self._idle) else ():
            layer.quantizers.calibrated_kinds = []  # no token, no scale: it keeps that of the others
        calibrate_block(_Group(self.module, self.layers, calls, batches, self.method), self.method, Ranks(), Changes())
        for layer, own in zip(self.layers, kinds, strict=True):
            layer.quantizers.calibrated_kinds = own

    def _write(self, group: range) -> None:
        with reuse_weights(self.module):
            self._add(group, self._outputs)
        self.run.write(f"layer-{self.run.finished:03d}-experts-{group.start:03d}", self.parts.entries(self.keys))
        idle = tuple(expert for expert in self._idle if expert in group)
        for row in self.parts.reports(self.module, self.keys):
            self.reports.append(replace(row, name=f"{row.name}[{group.start}:{group.stop}]", idle_experts=idle))

    def _add(self, group: range, outputs: Outputs) -> None:
        for batch, total in outputs:
            if batch.places(group).any():
                rows, output = batch.run(self.module, group)
                total.index_put_((rows,), output.float(), accumulate=True)

    @contextmanager
    def _only(self, group: range, weights: AbstractContextManager[None] | None = None) -> Iterator[None]:
        """A context in which the module consists of these experts, as one rank's does under expert parallelism."""
        total = self.module.num_experts

        def resize(experts: range) -> None:
            self.module.num_experts = len(experts)
            for layer in self.layers:
                layer.experts = Experts(experts.start, len(experts), total)

        with weights or self.parts.shell.loaded(self.keys, slice(group.start, group.stop)):
            resize(group)
            try:
                yield
            finally:
                resize(range(total))
