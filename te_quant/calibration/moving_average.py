"""Calibrated scales that follow the activations while a model trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from te_quant.calibration.observations import LayerObserver, Observations
from te_quant.collectives import reduce_max
from te_quant.errors import QuantizationError
from te_quant.preparation import RECIPE, prepared_layers
from te_quant.structure import Model, modules, ranks

DECAY = 0.9


@contextmanager
def moving_scales(model: Model, decay: float = DECAY) -> Iterator[None]:
    """A context for one step's forward and backward passes, which every rank must enter.

    On leaving, each calibrated range moves the share 1 - `decay` of the way to the largest values of that step.
    """
    layers = [layer for layer in prepared_layers(model) if layer.quantizers.calibrated_kinds]
    recipes = (vars(module)[RECIPE] for module in modules(model) if RECIPE in vars(module))
    require_movable(bool(layers) or any(recipe.is_calibrated for recipe in recipes), decay)  # a stage may have none
    observations = Observations(layers)
    for layer in layers:
        if layer.switches.follower is not None:
            raise QuantizationError("moving_scales is open already; enter it once for each step.")
    try:
        for layer in layers:
            layer.switches.follower = _Follower(observations, layer)
        yield
    finally:
        for layer in layers:
            layer.switches.follower = None
    peers, slots = ranks(model), [(layer, kind) for layer in layers for kind in layer.quantizers.calibrated_kinds]
    observations.reduce(peers.stage)
    seen = torch.stack([observations.shared_extent(*slot) for slot in slots] or [torch.ones(2, device="cpu")])
    overflowed, idle = reduce_max(torch.stack([~seen.isfinite().all(), ~seen.any()]).float(), peers.pipeline).tolist()
    if idle:
        raise QuantizationError(
            "no quantized layer ran inside moving_scales; put it around a step, with no CUDA graph."
        )
    on_device = cache(seen.to)
    for row, ((layer, kind), ran) in enumerate(zip(slots, seen.any(1).tolist(), strict=False)):
        if ran and not overflowed:  # on the way to an overflow, finite values are far too large as well
            held = layer.quantizers.calibrated_extent(kind, layer.device())
            held.lerp_(on_device(held.device)[row], 1 - decay)


def require_movable(is_calibrated: bool, decay: float) -> None:
    if not (isinstance(decay, int | float) and 0 <= decay < 1):
        raise QuantizationError(f"the decay of a moving average must be at least 0 and below 1, not {decay!r}.")
    if not is_calibrated:
        raise QuantizationError(
            "the recipe has no calibrated scale that could follow a moving average; leave that out."
        )


class _Follower(LayerObserver):
    def see(self, kind: str, x: Tensor) -> None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise QuantizationError(f"{self.layer.name}: scales cannot move inside a CUDA graph; use one or the other.")
        super().see(kind, x)
