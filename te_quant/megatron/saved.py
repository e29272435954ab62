"""A saved Megatron checkpoint as the source of an export: one process reads it a layer at a time."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.export.source import Cache, Quantized, Source, encode_weight, extent_of, formats_of
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.checkpoint import read_recipe
from te_quant.megatron.entries import refuse_if_tied, source_of
from te_quant.megatron.loading import Pretrained
from te_quant.megatron.mapping import EMBEDDING, Part, plain_name
from te_quant.megatron.origin import find_origin, find_step
from te_quant.megatron.stored_tensors import StoredTensors
from te_quant.patches.layer import Layer
from te_quant.preparation import link_fused
from te_quant.quantizer import CHOSEN, Quantizers
from te_quant.recipe import Formats, Recipe
from te_quant.selection import Selection
from te_quant.structure import Experts, Place
from te_quant.weights.checkpoint import Location

_MODEL = re.compile(r"(embedding|decoder|output_layer|mtp)\.")
_STACKED_LAYERS = re.compile(r"decoder\.layers\.(?=\D)")

Read = Callable[[], Tensor]


def saved_source(
    checkpoint: Path, source: Location | None, device: torch.device, zero_centred_gamma: bool = False
) -> Source:
    """`checkpoint` is one saved step, or a folder of them, of which the latest is taken."""
    step = find_step(checkpoint)
    stored = StoredTensors(step, device)
    if (recipe := read_recipe(step)) is None:
        raise QuantizationError(f"{step} is not quantized; train or calibrate it with a recipe first.")
    blueprint, settings = find_origin(step, source)
    if settings is not None:
        zero_centred_gamma = settings.get("layernorm_zero_centered_gamma", False)
    found = _parts(stored, zero_centred_gamma)
    if settings is None:  # nothing says what the model was but its tensors
        assert source is not None
        Pretrained(source).require([part for part, _ in found.values()])
    layers = _layers(stored, recipe, blueprint, found)
    parts = {name: part for name, (part, _) in found.items()} | {name: layer.part for name, layer in layers.items()}

    def fetch(part: Part) -> Tensor | Quantized | Cache:
        return layers[part.name].fetch() if part.name in layers else found[part.name][1]().to(part.dtype)

    return source_of(blueprint, sorted(parts.values(), key=lambda part: part.position), lambda: fetch)


def _parts(stored: StoredTensors, zero_centred: bool) -> dict[str, tuple[Part, Read]]:
    """Megatron stores each tensor as one rank would hold it, stacked over experts, and over layers that are alike."""
    found = {}
    for key in filter(_MODEL.match, stored.shapes):
        shape, stacked = list(stored.shapes[key]), _STACKED_LAYERS.match(key)
        numbers = range(shape.pop(0)) if stacked else [None]
        experts = shape.pop(0) if ".experts.experts." in key else 0
        dtype = torch.float32 if key.endswith("expert_bias") else stored.dtype(key)
        for layer in numbers:
            name = plain_name(_STACKED_LAYERS.sub(rf"\g<0>{layer}.", key).replace(".experts.experts.", ".experts."))
            centred = zero_centred and name.endswith("norm.weight")
            part = Part(name, tuple(shape), dtype, experts=experts, zero_centred=centred)
            found[name] = part, partial(stored.read, key, layer)
    return dict(sorted(found.items(), key=lambda item: item[1][0].position))


class _SavedLayer(Layer):
    """A layer whose weight and chosen scales stay on disk until they are encoded."""

    def __init__(self, place: Place, quantizers: Quantizers, part: Part, read: Read, stored: StoredTensors) -> None:
        super().__init__(place, quantizers)
        self.part, self.read, self.stored = part, read, stored
        self.experts = Experts(0, part.experts, part.experts) if part.experts else None
        shared = self._held(*(f"{kind}_extent" for kind in quantizers.calibrated_kinds))
        quantizers.hold(**{name: tensor[0] for name, tensor in shared.items()})
        self.part = replace(part, formats=formats_of(self))

    def _held(self, *names: str) -> dict[str, Tensor]:
        keys = {name: f"te_quant.{self.name}.{name}" for name in names}
        return {name: self.stored.read(key) for name, key in keys.items() if key in self.stored.shapes}

    def weights(self) -> Tensor | list[Tensor]:
        return list(self.read()) if self.part.experts else self.read()

    def device(self) -> torch.device:
        return self.stored.device

    def shape(self) -> tuple[int, int]:
        return self.part.shape[0], self.part.shape[1]

    def fetch(self) -> Quantized | Cache:
        if self.part.kv_cache:
            key, value = extent_of(self, "key"), extent_of(self, "value")
            assert key is not None and value is not None
            return Cache(key, value)
        self.quantizers.hold(**self._held(*CHOSEN))
        weight = encode_weight(self)
        self.quantizers.hold(**dict.fromkeys(CHOSEN))
        return Quantized(weight, extent_of(self, "input"))


def _layers(
    stored: StoredTensors, recipe: Recipe, blueprint: Blueprint, found: dict[str, tuple[Part, Read]]
) -> dict[str, _SavedLayer]:
    """By their parts' names. The checkpoint says which layers are quantized, and the recipe how."""
    layers, selection, parent = {}, Selection(recipe), cache(lambda name: Place(name, None))
    for key in stored.shapes:
        if not (name := re.fullmatch(r"te_quant\.(.*)\.chosen", key)):
            continue
        refuse_if_tied(name[1], blueprint)
        place = Place(name[1], nn.Module(), parent(name[1].rpartition(".")[0]))
        if place.leaf == "core_attention":
            part = Part(place.name, (), torch.float32, kv_cache=recipe.kv_cache)
            layers[part.name] = _SavedLayer(place, Quantizers(kv_cache=recipe.kv_cache), part, Tensor, stored)
        else:
            if f"{place.name}.weight" not in found:
                raise QuantizationError(f"the checkpoint has scales for {place.name}, but no weight under that name.")
            part, read = found[f"{place.name}.weight"]
            formats = selection.decide(place, is_linear=True)
            assert isinstance(formats, Formats)
            if part.name == EMBEDDING:
                formats = Formats(weights=formats.weights)
            layers[part.name] = _SavedLayer(place, Quantizers(**vars(formats)), part, read, stored)
    link_fused(list(layers.values()))
    return layers
