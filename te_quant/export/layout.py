"""What every checkpoint format answers: what it cannot hold, how it lays a layer out, and how that is read back."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from te_quant.export.source import Module, Outline
from te_quant.export.stored import Stored
from te_quant.formats import Format
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Scales
from te_quant.selection import OUTPUT_LAYERS

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Config(dict[str, Any]):
    """A checkpoint's `quantization_config`. It is hashed by identity, so that what it yields can be cached."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Loaded(NamedTuple):
    """A layer as a checkpoint holds it.

    Attributes:
        input_scale: if `inputs` is calibrated, its per-tensor or global scale.
        order: for each column of the weight, the input feature that it multiplies, if not its own.
    """

    weight: Encoded
    inputs: Format | None = None
    input_scale: Tensor | None = None
    order: Tensor | None = None


class Layout(Protocol):
    """A checkpoint format. Each is one file with these names."""

    @property
    def CACHE_SCALES(self) -> tuple[str, ...]:
        """The names of the key and the value scale, below their attention's. Empty if the format has none."""

    def refusal(self, module: Module, dtype: torch.dtype) -> str | None:
        """Why the format cannot hold this quantized module, and the remedy."""

    def configs(self, outline: Outline) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The `quantization_config` of config.json, and other JSON files by name."""

    def write(
        self, weight: Encoded, inputs: Format | None, scales: Scales | None, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """A module's tensors by the last part of their names. A stack of experts gives stacks.

        `scales` are those of a calibrated input, [1, 1] for each matrix. Nothing here may read the device.
        """

    def read(self, config: Config, stored: Stored) -> Loaded | None:
        """The module, or None if it is not quantized."""


def with_any_expert(name: str) -> str:
    """The name with a "*" for its expert's number."""
    return _EXPERT_NUMBER.sub("*", name)


def regex(name: str) -> str:
    return re.escape(name).replace(r"\.\*\.", r"\.\d+\.").replace(r"\*", ".*") + "$"


def for_all_experts(names: Iterable[str], outline: Outline) -> list[str]:
    """The names, with one "*" in place of the numbers wherever every expert is among them."""
    chosen = dict.fromkeys(names)
    incomplete = {with_any_expert(name) for name in outline.modules if name not in chosen}
    general = {name: with_any_expert(name) for name in chosen}
    return list(dict.fromkeys(name if shared in incomplete else shared for name, shared in general.items()))


def unquantized(outline: Outline) -> list[str]:
    """Wildcards for the modules that are left out. vLLM asks about experts by the module that holds them all."""
    in_use = {with_any_expert(name).partition(".*.")[0] for name in outline.quantized}
    plain = for_all_experts((name for name, module in outline.modules.items() if not module.formats), outline)
    holders = {name: name.partition(".*.")[0] for name in plain}
    return list(
        dict.fromkeys(name if holder == name or holder in in_use else f"{holder}*" for name, holder in holders.items())
    )


def is_output_layer(name: str) -> bool:
    return name.rpartition(".")[2] in OUTPUT_LAYERS
