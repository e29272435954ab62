"""Max calibration: each held scale covers the largest value that the unquantized model produced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from te_quant.calibration.observations import Observations
from te_quant.collectives import together
from te_quant.errors import QuantizationError
from te_quant.patches.layer import Layer
from te_quant.preparation import prepared_layers
from te_quant.quantizer import CHOSEN
from te_quant.structure import Model, chunks, modules, ranks
from te_quant.weights import wait_for_weights

ForwardLoop = Callable[[Any], object]


def calibrate_max(model: Model, forward_loop: ForwardLoop | None) -> None:
    """No scale changes on any rank unless all of them can."""
    peers = ranks(model)
    with together(peers.all):
        layers = prepared_layers(model)
        observations = Observations(layers)
        if forward_loop is None:
            _require_no_data(layers)
        else:
            with _observing(model, observations), torch.no_grad():
                forward_loop(model)
    wait_for_weights(*(layer.module for layer in layers))
    for observer in observations.observers:
        observer.see_weights()
    observations.reduce(peers.stage)
    with together(peers.pipeline):  # within a stage, all ranks now hold the same table
        _check(layers, observations, ran=forward_loop is not None)
    for layer in layers:
        held: dict[str, torch.Tensor | None] = dict.fromkeys(CHOSEN)
        for kind in layer.quantizers.calibrated_kinds:
            sharing = [layer, *layer.fused] if kind == "input" else [layer]
            held[f"{kind}_extent"] = torch.stack([observations.get(other, kind) for other in sharing]).amax(0)
        layer.quantizers.hold(**held)
        if forward_loop is not None:
            layer.idle_experts = tuple((observations.get(layer, "tokens") == 0).nonzero().flatten().tolist())


def _require_no_data(layers: Sequence[Layer]) -> None:
    for layer in layers:
        for kind in layer.quantizers.calibrated_kinds:
            raise QuantizationError(
                f"{layer.name}: its {kind} scale is calibrated on data; pass forward_loop, a function that "
                "runs the model on a few batches."
            )


@contextmanager
def _observing(model: Model, observations: Observations) -> Iterator[None]:
    modes = [(module, module.training) for module in modules(model)]
    enabled = [observer.layer.switches.enabled for observer in observations.observers]
    try:
        for chunk in chunks(model):
            chunk.eval()
        for observer in observations.observers:
            observer.layer.switches.observer, observer.layer.switches.enabled = observer, True
        yield
    finally:
        for observer, was_enabled in zip(observations.observers, enabled, strict=True):
            observer.layer.switches.observer, observer.layer.switches.enabled = None, was_enabled
        for module, training in modes:  # parents first, so that a child's own mode has the last word
            if module.training != training:
                module.train(training)


def _check(layers: Sequence[Layer], observations: Observations, ran: bool) -> None:
    for layer in layers:
        name = layer.place.shared_name or layer.name
        if ran and not observations.get(layer, "ran").item():
            raise QuantizationError(
                f"{name}: the forward loop never reached this layer; give it data that does, or skip the layer."
            )
        for kind in observations.kinds(layer):
            below, above = observations.get(layer, kind).tolist()
            if not below + above < float("inf"):
                raise QuantizationError(
                    f"{name}: calibration found NaN or infinity in its {kind}; check the data and the weights."
                )
            if below + above == 0 and kind in layer.quantizers.calibrated_kinds:
                raise QuantizationError(
                    f"{name}: its {kind} was empty or all zero throughout calibration, which gives no scale; "
                    "use real data, or skip the layer."
                )
