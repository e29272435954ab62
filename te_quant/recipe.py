"""Recipes: which layers get which formats."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Never

from te_quant.documents import read_bytes, user_path
from te_quant.errors import QuantizationError, require_one_of
from te_quant.formats import Format
from te_quant.formats.format import NAMED_FORMATS
from te_quant.jsonable import Jsonable

FORMAT_VERSION = 1
LARGEST_FILE = 2**20

_FP8, _INT4, _NVFP4 = NAMED_FORMATS["fp8"], NAMED_FORMATS["int4"], NAMED_FORMATS["nvfp4"]
_CALIBRATED_FP8 = replace(_FP8, calibrated=True)

PRESETS: dict[str, tuple[Format, Format | None]] = {
    "fp8": (_FP8, _CALIBRATED_FP8),
    "fp8-dynamic": (Format("e4m3", "row"), Format("e4m3", "token")),
    "fp8-block": (Format("e4m3", "block", block_shape=(128, 128)), Format("e4m3", "group", 128)),
    "int8": (Format("int8", "row"), Format("int8", "token")),
    "w8a16": (Format("int8", "row"), None),
    "w4a16": (_INT4, None),
    "w4a8": (_INT4, Format("e4m3", "token")),
    "nvfp4": (_NVFP4, replace(_NVFP4, calibrated=True)),
    "nvfp4a16": (_NVFP4, None),
    "mxfp4": (NAMED_FORMATS["mxfp4"], NAMED_FORMATS["mxfp4"]),
    "mxfp8": (NAMED_FORMATS["mxfp8"], NAMED_FORMATS["mxfp8"]),
}


@dataclass(frozen=True)
class Formats(Jsonable):
    """The formats of one layer's tensors. None leaves a tensor unquantized; a format's name will do."""

    _: KW_ONLY
    weights: Format | None = None
    inputs: Format | None = None
    outputs: Format | None = None

    def __post_init__(self) -> None:
        for name in ("weights", "inputs", "outputs"):
            object.__setattr__(self, name, _as_format(getattr(self, name)))
        if self.weights and (self.weights.calibrated or self.weights.granularity == "token"):
            raise QuantizationError(
                f"weights cannot be {self.weights}: their scales follow the weights, per tensor, row, group or block."
            )
        for format in (self.inputs, self.outputs):
            if format and format.granularity in ("row", "block"):
                raise QuantizationError(f"activations cannot be {format}: use one scale per tensor, token or group.")

    def __bool__(self) -> bool:
        return any((self.weights, self.inputs, self.outputs))


@dataclass(frozen=True)
class Rule(Formats):
    """Other formats for the selected layers that match a pattern."""

    pattern: str

    def __post_init__(self) -> None:
        super().__post_init__()
        _as_patterns("pattern", [self.pattern])


@dataclass(frozen=True, kw_only=True)
class Recipe(Formats):
    """Formats for a model's linear layers, and which layers get them.

    A pattern is a wildcard over module names with global layer numbers, which also covers
    everything inside the modules that it names, or a role: "experts", "attention" or "mlp".

    Attributes:
        kv_cache: the format of attention's keys and values.
        fp8_gradients: dense TE layers with the formats of "fp8" run their backward GEMMs in FP8 too.
        only: if not empty, quantize just the layers that match.
        skip: leave the layers that match alone, whatever else matches them.
        include: also quantize these embeddings, routers, output layers, and towers beside a language model.
        rules: per-layer formats. The last rule that matches a layer decides.
    """

    kv_cache: Format | None = None
    fp8_gradients: bool = False
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        kv_cache: object = self.kv_cache
        object.__setattr__(self, "kv_cache", _CALIBRATED_FP8 if kv_cache == "fp8" else _as_format(kv_cache))
        for name in ("only", "skip", "include"):
            object.__setattr__(self, name, _as_patterns(name, getattr(self, name)))
        if not isinstance(self.rules, list | tuple):
            raise QuantizationError(f"rules must be a list of rules, not {self.rules!r}.")
        rules = tuple(rule if isinstance(rule, Rule) else Rule.from_dict(rule) for rule in self.rules)
        object.__setattr__(self, "rules", rules)
        if self.kv_cache and not (self.kv_cache.calibrated and self.kv_cache.granularity == "tensor"):
            raise QuantizationError(f'the KV cache cannot be {self.kv_cache}: use "fp8", calibrated per tensor.')
        if not isinstance(self.fp8_gradients, bool):
            raise QuantizationError(f"fp8_gradients must be true or false, not {self.fp8_gradients!r}.")
        if self.fp8_gradients and PRESETS["fp8"] not in [(part.weights, part.inputs) for part in (self, *rules)]:
            raise QuantizationError('fp8_gradients needs layers with the formats of the "fp8" preset.')
        if not self:
            raise QuantizationError("the recipe quantizes nothing: give weights, inputs, outputs or kv_cache a format.")

    def __bool__(self) -> bool:
        return super().__bool__() or self.kv_cache is not None or any(self.rules)

    @property
    def is_calibrated(self) -> bool:
        """Whether it has a scale that is calibrated on data."""
        formats = [self.kv_cache, *(format for part in (self, *self.rules) for format in (part.inputs, part.outputs))]
        return any(format.calibrated for format in formats if format)

    @staticmethod
    def preset(
        name: str,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        grid: str | None = None,
        kv_cache: Format | str | None = None,
        fp8_gradients: bool = False,
        only: Iterable[str] = (),
        skip: Iterable[str] = (),
        include: Iterable[str] = (),
        rules: "Mapping[str, str | Recipe] | None" = None,
        **unknown: Never,
    ) -> "Recipe":
        """A named recipe, adjusted.

        `group_size`, `symmetric` and `grid` change integer weights; `group_size` also sizes the blocks of
        "fp8-block". `rules` maps patterns to the presets or recipes whose formats those layers get.
        """
        require_one_of("preset", name, PRESETS)
        for option in unknown:
            require_one_of("option", option, list(Recipe.preset.__kwdefaults__ or ()))
        weights, inputs = PRESETS[name]
        if group_size is not None and weights.block_shape and inputs:
            weights = replace(weights, block_shape=(group_size, group_size))
            inputs, group_size = replace(inputs, group_size=group_size), None
        asked = {"group_size": group_size, "symmetric": symmetric, "grid": grid}
        changes: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
        if changes and not weights.is_integer:
            raise QuantizationError(
                f"{' and '.join(changes)} can only be set for integer weights, and {name} has {weights}; "
                "build a Recipe from Formats to change those."
            )
        weights = replace(weights, **changes, granularity=weights.granularity if group_size is None else "group")
        others = {pattern: Recipe.of(other) for pattern, other in (rules or {}).items()}
        return Recipe.from_dict(
            {
                "weights": weights,
                "inputs": inputs,
                "kv_cache": kv_cache,
                "fp8_gradients": fp8_gradients,
                "only": only,
                "skip": skip,
                "include": include,
                "rules": [Rule(p, weights=r.weights, inputs=r.inputs, outputs=r.outputs) for p, r in others.items()],
            }
        )

    @staticmethod
    def of(recipe: "Recipe | str") -> "Recipe":
        """The recipe itself, or the preset that has this name."""
        return recipe if isinstance(recipe, Recipe) else Recipe.preset(recipe)

    @staticmethod
    def from_argument(argument: str, **options: Any) -> "Recipe":
        """What a command line names: a JSON file, or a preset with the options of `preset`."""
        if not argument.lower().endswith(".json"):
            return Recipe.preset(argument, **options)
        if options:
            raise QuantizationError(
                f"{argument}: a recipe file takes no other options; put {', '.join(options)} in it."
            )
        content = read_bytes(user_path(argument), LARGEST_FILE)
        try:
            return Recipe.from_json(content)
        except QuantizationError as error:
            raise QuantizationError(f"{argument}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **super().to_dict()}

    @classmethod
    def from_dict(cls, values: object) -> "Recipe":
        if isinstance(values, dict):
            values = dict(values)
            if (version := values.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise QuantizationError(
                    f"the recipe has format version {version!r}, and this te_quant reads version {FORMAT_VERSION}."
                )
        return super().from_dict(values)


def _as_format(value: object) -> Format | None:
    if value is None:
        return None
    return Format.of(value) if isinstance(value, Format | str) else Format.from_dict(value)


def _as_patterns(name: str, value: object) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise QuantizationError(f"{name} takes patterns such as 'decoder.layers.0.*' or 'experts', not {value!r}.")
    return patterns
