"""One weight's tensors, from its name and a recipe, without a model."""

import re
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.export.source import Module, Outline, Quantized
from te_quant.export.tensors import check, lay_out
from te_quant.formats.reference import Matrices
from te_quant.numerics import encode, measure
from te_quant.preparation import FUSED
from te_quant.recipe import Formats, Recipe
from te_quant.selection import Selection, special_kind
from te_quant.structure import Place

_EMBEDDING = re.compile(r"embed_(tokens|in|positions)|embeddings?$|^w[tp]e$")
_MEGATRON_NAME = re.compile(r"^decoder\.|linear_(qkv|proj|fc)")


def pack_weight(
    name: str, weight: Matrices, recipe: Recipe, format: str, fused_with: Sequence[Matrices] | None
) -> dict[str, Tensor]:
    if _MEGATRON_NAME.search(name):
        raise QuantizationError(f"{name} is Megatron's name; pack takes those of Hugging Face, or use export_tensors.")
    is_stack = not isinstance(weight, Tensor) or weight.dim() == 3
    if "*" in name and not is_stack:
        raise QuantizationError(
            f"{name}: the '*' stands for the experts' numbers; pass their [experts, out, in] stack."
        )
    if is_stack and "*" not in name and (".experts." in name or not isinstance(weight, Tensor)):
        raise QuantizationError(f"{name}: name a stack of experts as checkpoints do, like experts.*.up_proj.weight.")
    experts = range(len(weight)) if "*" in name else range(0)
    module, matrices = name.removesuffix(".weight"), _matrices(weight, bool(experts))
    one = matrices if isinstance(matrices, Tensor) else matrices[0]
    if module == name and one.dim() == 2 and name.endswith("_proj"):
        raise QuantizationError(f"{name} names a module; name its tensor, {name}.weight.")
    outline = _outline(module, one.shape, one.dtype, recipe, format) if module != name and one.dim() == 2 else None
    if outline is None:
        return {name.replace("*", str(expert)): weight[expert].detach() for expert in experts} or {name: one.detach()}
    (described,) = outline.modules.values()
    weights, whole = described.formats.weights, None
    assert weights is not None
    if weights.has_tensor_scale:
        leaf = module.rpartition(".")[2]
        others = [other for names in FUSED if leaf in names for other in names if other != leaf]
        if others and fused_with is None:
            raise QuantizationError(
                f"{name}: it is served under one scale with {' and '.join(others)}; "
                "pass those weights as fused_with, or use export_tensors."
            )
        whole = measure(matrices)
        for other in fused_with or ():
            measure(_matrices(other, bool(experts)), into=whole)
    return dict(lay_out((module, Quantized(encode(matrices, weights, whole), None, experts)), outline, format))


def _matrices(weight: Matrices, is_stack: bool) -> Matrices:
    return list(weight) if is_stack else weight


@lru_cache(maxsize=2**17)
def _outline(name: str, shape: torch.Size, dtype: torch.dtype, recipe: Recipe, format: str) -> Outline | None:
    """A model of this one module, or None if the recipe leaves it alone."""
    for pattern in (*recipe.only, *recipe.skip, *recipe.include, *(rule.pattern for rule in recipe.rules)):
        if _MEGATRON_NAME.search(pattern):
            raise QuantizationError(
                f"the pattern {pattern!r} names Megatron's modules, and pack sees Hugging Face's names; "
                "use those names or a role, or use export_tensors."
            )
    name = name.replace("*", "0")
    is_embedding = _EMBEDDING.search(name.rpartition(".")[2]) is not None
    stand_in = nn.Embedding(1, 1, device="meta") if is_embedding else nn.Identity()
    beside_experts = Place("", SimpleNamespace(experts=None))  # whatever has a router's name is taken for one
    place = Place(name, stand_in, beside_experts)
    if isinstance(formats := Selection(recipe).decide(place, is_linear=True), str):
        return None
    if formats.weights and (misfit := formats.weights.misfit(shape[1], "input features")):
        raise QuantizationError(f"{name}: {misfit}, or skip this layer.")
    kind: Any = "embedding" if is_embedding else "router" if special_kind(place) == "a router" else "linear"
    module = Module((shape[0], shape[1]), Formats(weights=formats.weights) if is_embedding else formats, kind)
    outline = Outline({"dtype": str(dtype).removeprefix("torch.")}, {name: module})
    check(outline, format)
    return outline
