"""Where a recipe costs a model its accuracy.

Quantizing one layer at a time would take a forward pass for each. One backward pass serves them all: with g the
gradient of the loss on tokens drawn from the model's own predictions, a small change d to a layer's output adds
E[(g . d)^2] / 2 to the KL divergence. g . d is summed over runs of tokens before it is squared: single tokens
would miss errors that add up through attention, and whole sequences would be too few to average over.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from glob import escape
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.calibration import calibrate_model
from te_quant.calibration.observations import Watcher, watched_by
from te_quant.compression import require_unpacked
from te_quant.errors import QuantizationError
from te_quant.formats.reference import clipped
from te_quant.huggingface.evaluation import Track, require_head, score
from te_quant.huggingface.samples import batch_size
from te_quant.methods import GPTQ, Method
from te_quant.numerics import measure
from te_quant.patches.layer import Layer, layers
from te_quant.patches.swap import Override
from te_quant.preparation import attach
from te_quant.recipe import Recipe
from te_quant.switching import disabled, reuse_weights

RUN = 32


@dataclass(frozen=True)
class Figures:
    """Errors are norms over the norm of the unquantized tensor. None stands for a tensor that is not quantized.

    Attributes:
        output_error: of the layer's own output, given its unquantized input.
        divergence: an estimate of the model's, in nats a token, if this layer alone were quantized.
    """

    name: str
    weights: int
    divergence: float
    output_error: float = 0.0
    weight_error: float | None = None
    weight_clipping: float | None = None
    input_error: float | None = None
    input_clipping: float | None = None


@dataclass(frozen=True)
class Assessment:
    """`skip` has patterns to add, for the layers in `skipped`. The two divergences are measured."""

    layers: list[Figures]
    divergence: float
    skip: list[str]
    skipped: list[str]
    divergence_with_skip: float


def assess(
    model: Any,
    recipe: Recipe,
    method: Method,
    samples: Tensor,
    windows: Tensor,
    top: int,
    track: Track,
) -> Assessment:
    """Quantize the model on the `samples`, and compare it with its original on the `windows`."""
    require_unpacked(model)
    require_head(model)
    attach(model.requires_grad_(False), recipe)
    # GPTQ rounds the weights themselves. What other methods do to them must reach the original too.
    original = deepcopy(model, {} if isinstance(method, GPTQ) else {id(each): each for each in model.parameters()})

    def forward_loop(model: Any) -> None:
        for batch in track(samples.split(batch_size(samples, model.device)), "Calibrating"):
            model(batch.to(model.device), use_cache=False)

    calibrate_model(model, forward_loop if method.needs_data(recipe) else None, method)
    probes = [_Probe(*pair) for pair in zip(layers(model), layers(original), strict=True)]
    with disabled(original), reuse_weights(model):
        _probe(original, probes, track(windows, "Probing layers"))
        figures = {probe.layer: probe.figures(windows[:, 1:].numel()) for probe in probes}
        worst = _costliest(figures, top)
        divergences = [score(model, track(windows, "Scoring"), original).divergence or 0.0]
        with ExitStack() as restore:
            for probe in probes:
                if any(probe.layer in served for served in worst.values()):
                    restore.callback(Override(probe.layer.module, "forward", probe.twin.module.forward).undo)
            divergences.append(score(model, track(windows, "Scoring without the worst"), original).divergence or 0.0)
    skip = [escape(name) for names in worst for name in names]
    skipped = [layer.name for own in worst.values() for layer in own]
    return Assessment(list(figures.values()), divergences[0], skip, skipped, divergences[1])


def _probe(original: Any, probes: Sequence["_Probe"], windows: Iterable[Tensor]) -> None:
    generator = torch.Generator(original.device).manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad():
        for probe in probes:
            hooks.enter_context(probe.twin.module.register_forward_hook(probe.compare, with_kwargs=True))
        for window in windows:
            logits = original(window[None, :-1].to(original.device), use_cache=False).logits[0].float()
            if not logits.isfinite().all():
                raise QuantizationError(
                    f"{original.name_or_path}: its logits hold NaN or infinity; check its weights, or use float32."
                )
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()


def _costliest(figures: dict[Layer, Figures], count: int) -> dict[tuple[str, ...], list[Layer]]:
    """Serving stacks need one format for fused layers and for all a layer's experts, so those go together."""
    served: dict[tuple[str, ...], list[Layer]] = {}
    for layer in figures:
        experts = "".join(layer.name.rpartition("experts")[:2]) if layer.experts else ""
        names = [experts] if experts else sorted(each.name for each in (layer, *layer.fused))
        served.setdefault(tuple(names), []).append(layer)

    def cost(names: tuple[str, ...]) -> float:
        own = [figures[layer] for layer in served[names]]
        return sum(row.divergence for row in own) / sum(row.weights for row in own)

    # A recipe that skips everything is refused.
    return {names: served[names] for names in sorted(served, key=cost, reverse=True)[: min(count, len(served) - 1)]}


class _Probe(Watcher):
    """Adds up what quantizing does to one layer. `twin` is that layer in the original."""

    def __init__(self, layer: Layer, twin: Layer) -> None:
        self.layer, self.twin = layer, twin
        self.sums: dict[str, Any] = {}
        self.effects: list[Tensor] = []

    def _add(self, name: str, *values: Tensor | int) -> None:
        self.sums[name] = [a + b for a, b in zip(self.sums.get(name, (0, 0)), values, strict=True)]

    def _add_rounding(self, kind: str, x: Tensor, rounded: Tensor, *extents: Tensor | None) -> None:
        self._add(f"{kind}_error", _square(rounded.float() - x), _square(x))
        self._add(f"{kind}_clipping", clipped(x, self.layer.quantizers.formats[kind], *extents).sum(), x.numel())

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        quantizers = layer.quantizers
        if kind == "input" and kind in quantizers.formats and x.numel():
            whole = quantizers.calibrated_extent(kind, x.device) if quantizers.formats[kind].calibrated else measure(x)
            self._add_rounding(kind, x, quantizers.rounded(kind, x), whole)

    def compare(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        run = partial(self.layer.module, *args, **kwargs)
        with torch.no_grad(), ExitStack() as restore:
            own = layers(self.layer.module)
            if "input" in self.layer.quantizers.formats:
                with watched_by(dict.fromkeys(own) | {self.layer: [self]}):
                    run()
            # The module's other GEMM runs unquantized, on the original's weight.
            for other in (each for each in own if each is not self.layer):
                restore.enter_context(watched_by({other: None}))
                parameters, name = other.module._parameters, other.parameter
                restore.callback(parameters.__setitem__, name, parameters[name])
                parameters[name] = module._parameters[name]
            change = run() - output
            self._add("output_error", _square(change), _square(output))
        output.requires_grad_().register_hook(partial(self._add_effect, change))
        return output.clone() if output.is_leaf else output  # the model may change it in place

    def _add_effect(self, change: Tensor, grad: Tensor) -> None:
        by_token = (grad.float() * change).sum(-1).flatten()
        self.effects.append(_square(nn.functional.pad(by_token, (0, -len(by_token) % RUN)).view(-1, RUN).sum(1)))

    @torch.no_grad()
    def figures(self, tokens: int) -> Figures:
        layer, originals = self.layer, self.twin.matrices()
        if weight := layer.quantizers.weight(layer.weights()):  # type: ignore[arg-type]
            for index, value in enumerate(weight.value().view(len(originals), *layer.shape())):
                extents = (None if extent is None else extent[index] for extent in (weight.whole, weight.blocks))
                self._add_rounding("weight", originals[index], value, *extents)
        found: dict[str, Any] = {"divergence": float(sum(self.effects)) / (2 * tokens)}
        for name, (part, whole) in self.sums.items():
            found[name] = (float(part) / (float(whole) or 1)) ** (0.5 if name.endswith("error") else 1)
        return Figures(layer.name, len(originals) * prod(layer.shape()), **found)


def _square(x: Tensor) -> Tensor:
    return x.float().square().sum()
