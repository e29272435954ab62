"""Attaching quantizers to a model, all or none, and taking them off."""

from collections import defaultdict
from dataclasses import replace

import torch

from te_quant.collectives import reduce_max, together
from te_quant.errors import QuantizationError
from te_quant.patches.attention import Attention
from te_quant.patches.families import bypass, family_of, gemm_places, has_matrix
from te_quant.patches.layer import Layer, layers
from te_quant.patches.router_probabilities import move_probabilities
from te_quant.patches.torch_layers import Embedding, Router
from te_quant.quantizer import CHILD, Quantizers
from te_quant.recipe import Formats, Recipe
from te_quant.selection import Selection, unmatched
from te_quant.structure import Model, Place, Ranks, chunks, megatron_ranks, modules, unwrap
from te_quant.weights.offload import TIES, note_ties

RECIPE = "_te_quant_recipe"
LEFT_OUT = "_te_quant_left_out"
ATTACHMENT = "_te_quant_attachment"
"""Where an integration keeps what it changed on a module: anything with an `undo` method."""

# Separate modules that serving stacks run as one GEMM.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("linear_q_down_proj", "linear_kv_down_proj"),
)


def attach(model: Model, recipe: Recipe) -> None:
    """Check everything on every rank, and only then change the model."""
    chosen, left_out = plan(model, recipe)
    note_ties(gemm_places(model))
    for layer in chosen:
        layer.attach()
        move_probabilities(layer)
    for place, reason in left_out.items():
        vars(place.module).setdefault(LEFT_OUT, {})[place.gemm] = reason
    for chunk in chunks(model):
        vars(unwrap(chunk))[RECIPE] = recipe


def plan(model: Model, recipe: Recipe) -> tuple[list[Layer], dict[Place, str]]:
    """The layers that the recipe selects, not yet attached, and why the others are left out."""
    ranks = megatron_ranks(model) or Ranks()
    places, selection = gemm_places(model), Selection(recipe)
    with together(ranks.all):
        chosen, left_out = _choose(places, selection)
    facts = [
        *selection.used.values(),
        any(not isinstance(layer, Attention) for layer in chosen),
        any(isinstance(layer, Attention) for layer in chosen),
    ]
    flags = torch.tensor(facts, dtype=torch.float32, device="cpu")
    *used, any_linear, any_attention = reduce_max(flags, ranks.pipeline).tolist()
    for (key, pattern), was_used in zip(selection.used, used, strict=True):
        if not was_used:
            raise QuantizationError(unmatched(key, pattern, [*(layer.place for layer in chosen), *left_out]))
    if recipe.kv_cache and not any_attention:
        raise QuantizationError("kv_cache is set, but the model has no Megatron attention; leave kv_cache out.")
    if not any_linear and (Formats.__bool__(recipe) or any(recipe.rules)):
        raise QuantizationError("the recipe selects no layer of this model; check its only and skip patterns.")

    link_fused(chosen)
    return chosen, left_out


def detach(model: Model) -> None:
    for layer in layers(model):
        layer.detach()
    for module in modules(model):
        for note in (RECIPE, LEFT_OUT, TIES):
            vars(module).pop(note, None)
        if ATTACHMENT in vars(module):
            vars(module).pop(ATTACHMENT).undo()


def prepared_layers(model: Model) -> list[Layer]:
    """The quantized layers. A pipeline stage may have none, but a model that was never prepared is an error."""
    found = layers(model)
    if not found and not any(RECIPE in vars(module) or LEFT_OUT in vars(module) for module in modules(model)):
        raise QuantizationError("the model has no quantizers; call te_quant.prepare or te_quant.quantize first.")
    return found


def _choose(places: list[Place], selection: Selection) -> tuple[list[Layer], dict[Place, str]]:
    chosen: list[Layer] = []
    left_out: dict[Place, str] = {}
    for place in places:
        if RECIPE in vars(place.module) or CHILD in place.module._modules:
            raise QuantizationError(f"{place.label} is already quantized; call te_quant.remove(model) first.")
        if selection.recipe.kv_cache and Attention.is_at(place):
            attention = Attention(place, Quantizers(kv_cache=selection.recipe.kv_cache))
            if refusal := attention.refusal():
                raise QuantizationError(f"{place.label}: {refusal}.")
            chosen.append(attention)
        family = family_of(place.module)
        if family is None and not has_matrix(place.module):
            continue
        problem = bypass(place)
        formats = selection.decide(place, is_linear=bool(family or problem))
        if isinstance(formats, str):
            left_out[place] = formats
            continue
        if family is not None and not problem:
            if family in (Embedding, Router):
                formats = replace(formats, outputs=None, inputs=formats.inputs if family is Router else None)
            layer = family(place, Quantizers(**vars(formats), fp8_gradients=selection.recipe.fp8_gradients))
            problem = layer.refusal() or _misfit(layer)
            chosen.append(layer)
        if problem:
            raise QuantizationError(f"{place.label}: {problem}, or skip this layer.")
    return chosen, left_out


def _misfit(layer: Layer) -> str | None:
    """Why the layer's formats do not fit its shape or its sharding, and the remedy."""
    formats, (rows, columns) = layer.quantizers.formats, layer.shape()
    sharded = bool(layer.groups("weight", per_row=False))
    for kind, format in formats.items():
        side, width, split = ("output", rows, "column") if kind == "output" else ("input", columns, "row")
        where = " on each tensor-parallel rank" if sharded and layer.split == split else ""
        if misfit := format.misfit(width, f"{side} features{where}"):
            return misfit
        if kind != "weight" and format.has_tensor_scale and not format.calibrated and layer.place.megatron_experts():
            return f"experts share one {kind} scale over all ranks, so it cannot be dynamic; set calibrated=True"
    if "weight" in formats and formats["weight"].block_shape and sharded and layer.split == "column":
        height = formats["weight"].block_shape[0]
        if (part := rows // 2 if layer.is_gated else rows) % height:
            return (
                f"{part} output features on each tensor-parallel rank do not divide into blocks of {height}; "
                "use smaller blocks or less tensor parallelism"
            )
    if "output" in formats and sharded and layer.split == "row" and layer.experts:
        return "with expert tensor parallelism its output is a partial sum; leave the outputs unquantized"
    return None


def link_fused(chosen: list[Layer]) -> None:
    sets = defaultdict(list)
    for layer in chosen:
        for names in FUSED:
            if layer.place.leaf in names and not isinstance(layer, Embedding):
                sets[layer.place.parent, names, layer.quantizers.formats.get("weight")].append(layer)
    for fused in sets.values():
        for layer in fused:
            layer.fused = [other for other in fused if other is not layer]
