"""Which modules a recipe selects, and with which formats."""

from fnmatch import fnmatchcase
from glob import has_magic
from itertools import accumulate
from typing import Any

from te_quant.errors import suggest
from te_quant.patches.families import family_of
from te_quant.patches.torch_layers import Embedding, Router
from te_quant.recipe import Formats, Recipe
from te_quant.structure import ROLES, Place

OUTPUT_LAYERS = ("output_layer", "lm_head", "embed_out")
_CLASSIFIERS = ("score", "classifier", "qa_outputs")
_ROUTERS = ("router", "gate", "shared_expert_gate")


def matches(pattern: str, place: Place) -> bool:
    if pattern in ROLES:
        return place.has_role(pattern)
    return fnmatchcase(place.pattern_name, pattern) or fnmatchcase(place.pattern_name, f"{pattern}.*")


def _is_general(pattern: str) -> bool:
    return pattern in ROLES or has_magic(pattern)


def special_kind(place: Place) -> str | None:
    """What the module is, if recipes leave its kind alone unless `include` names it."""
    family = family_of(place.module)
    if family is Embedding:
        return "an embedding"
    beside_experts = any(hasattr(around.module, "experts") for around in list(place.ancestors())[:2])
    if family is Router or (beside_experts and not set(place.name.split(".")[-2:]).isdisjoint(_ROUTERS)):
        return "a router"
    if place.leaf in OUTPUT_LAYERS or _is_head(place):
        return "the output layer"
    return "a layer outside the language model" if place.is_in_tower() else None


def _is_head(place: Place) -> bool:
    """Of a model of transformers, which knows its own."""
    model = place.inside("transformers.PreTrainedModel")
    if model is None:
        return False
    return model.get_output_embeddings() is place.module or any(
        model._modules.get(name) is place.module for name in _CLASSIFIERS
    )


class Selection:
    """Applies a recipe to one module after another, and keeps track of which patterns had an effect."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        lists = {"only": recipe.only, "skip": recipe.skip, "include": recipe.include}
        lists["rule"] = tuple(rule.pattern for rule in recipe.rules)
        self.used = {(key, pattern): False for key, patterns in lists.items() for pattern in patterns}
        self._general = {key: [each for each in patterns if _is_general(each)] for key, patterns in lists.items()}
        self._rules = {rule.pattern: (rank, rule) for rank, rule in enumerate(recipe.rules)}

    def _matching(self, key: str, place: Place) -> list[str]:
        """Plain names are looked up, so that a recipe can list thousands."""
        around = accumulate(place.pattern_name.split("."), "{}.{}".format) if self.used else ()
        found = [name for name in around if (key, name) in self.used]
        found += [pattern for pattern in self._general[key] if matches(pattern, place)]
        self.used.update({(key, pattern): True for pattern in found})
        return found

    def decide(self, place: Place, is_linear: bool) -> Formats | str:
        """The module's formats, or why it is left out."""
        skipped = self._matching("skip", place)
        if not is_linear:
            return f"{type(place.module).__name__} is not a linear layer"
        included = self._matching("include", place)
        if (kind := special_kind(place)) and not included:
            return f"{kind}; name it in include to quantize it"
        if not (self._matching("only", place) or included) and self.recipe.only:
            return "not matched by only"
        patterns = self._matching("rule", place)
        if skipped:
            return f"skipped by {skipped[0]!r}"
        formats: Any = max(map(self._rules.__getitem__, set(patterns)), default=(0, self.recipe))[1]
        formats = Formats(weights=formats.weights, inputs=formats.inputs, outputs=formats.outputs)
        return formats or "the recipe gives it no format"


def unmatched(key: str, pattern: str, places: list[Place]) -> str:
    """The message for a pattern that had no effect on any rank."""
    start = f"the {key} pattern {pattern!r} matches"
    for place in places:
        if matches(pattern, place) and (kind := special_kind(place)):
            if key == "include":
                return f"{start} only {place.label}, {kind} that is no linear layer and cannot be quantized."
            return f"{start} only {place.label}, which is {kind}; name it in include to quantize it."
    if key == "rule" and any(matches(pattern, place) for place in places):
        return f"{start} no layer that the recipe selects."
    names = [place.pattern_name for place in places]
    candidates = [*ROLES, *names, *(f"*.{place.leaf}" for place in places)]
    example = f", such as {names[len(names) // 2]!r}," if names else ""
    return (
        f"{start} no linear layer{suggest(pattern, candidates)}; a pattern is a wildcard over whole module "
        f"names{example} or one of the roles {', '.join(ROLES)}."
    )
