"""How each tensor of a Megatron model, taken over all ranks, divides into Hugging Face tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats import Format
from te_quant.megatron.architectures import ARCHITECTURES
from te_quant.megatron.blueprint import Blueprint
from te_quant.recipe import Formats

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"

_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}


def plain_name(name: str) -> str:
    """A tensor's name in Megatron's local layer spec, where no norm is part of the linear layer after it."""
    for fused, plain in _FUSED_NORMS.items():
        name = name.replace(fused, plain)
    return name


@dataclass(frozen=True)
class Part:
    """One tensor of a Megatron model, or the same tensor of all a layer's experts, or an attention's KV-cache scales.

    Attributes:
        name: has the global layer number, and no expert's.
        shape: of what one rank holds, for one expert.
        shards: how many ranks divide it, along `axis`.
        experts: their number over all ranks, or 0.
        zero_centred: it is a norm's gamma, less one.
        stage: the pipeline rank that holds it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: int = 1
    axis: int = 0
    experts: int = 0
    zero_centred: bool = False
    formats: Formats = field(default_factory=Formats)
    kv_cache: Format | None = None
    stage: int = 0

    @property
    def layer(self) -> int | None:
        return int(found[0]) if (found := _LAYER.search(self.name)) else None

    @property
    def position(self) -> tuple[float, str]:
        """An order that no parallel layout and no layer spec changes."""
        outside = -1 if self.name == EMBEDDING else float("inf")
        return outside if self.layer is None else self.layer, self.name


class Counterparts(NamedTuple):
    """The Hugging Face tensors in a part. Its rows go through them in turn, `sizes` at a time, `turns` times.

    Each name has a "*" for the expert's number, if there are experts. `rows` says how many each has, which is
    fewer than its share where Megatron pads the vocabulary.
    """

    names: list[str]
    sizes: list[int]
    turns: int
    rows: list[int]
    columns: tuple[int, ...]

    def shapes(self, experts: int) -> dict[str, tuple[int, ...]]:
        return {
            name.replace("*", str(expert)): (rows, *self.columns)
            for expert in range(experts or 1)
            for name, rows in zip(self.names, self.rows, strict=True)
        }

    def cut(self, whole: Tensor, index: int, dim: int, height: int = 1) -> Tensor:
        """One counterpart's rows. Along `dim`, `whole` has an entry for each `height` rows."""
        start, size, rows = (-(-n // height) for n in (sum(self.sizes[:index]), self.sizes[index], self.rows[index]))
        turns = whole.unflatten(dim, (self.turns, -1))
        return turns.narrow(dim + 1, start, size).flatten(dim, dim + 1).narrow(dim, 0, rows)


def counterparts(part: Part, blueprint: Blueprint) -> Counterparts:
    names, settings = hf_names(part, blueprint), blueprint.settings
    rows, *columns = (size * part.shards if axis == part.axis else size for axis, size in enumerate(part.shape))
    module = part.name.rpartition(".")[0]
    sizes, turns = [rows], 1
    if module.endswith("linear_qkv"):  # each query group holds its query heads, its key head and its value head
        turns, head = settings["num_query_groups"], settings["kv_channels"]
        sizes = [settings["num_attention_heads"] // turns * head, head, head]
    elif module.endswith("linear_fc1") and settings["gated_linear_unit"]:  # each rank holds gate rows, then up rows
        sizes, turns = [part.shape[0] // 2] * 2, part.shards
    if len(names) != len(sizes):
        raise QuantizationError(f"{module} holds {len(sizes)} projection(s), but maps to {', '.join(names)}.")
    kept = [blueprint.vocabulary] if part.name in (EMBEDDING, OUTPUT_LAYER) else [size * turns for size in sizes]
    if rows != turns * sum(sizes) or rows < sum(kept):
        raise QuantizationError(
            f"{part.name} has {rows} rows, and {blueprint.label} needs {sum(kept)}; build the model from that config."
        )
    return Counterparts(names, sizes, turns, kept, tuple(columns))


def hf_names(part: Part, blueprint: Blueprint) -> list[str]:
    key, leaf = _LAYER.sub("*", part.name), ""
    if key not in blueprint.names:
        key, dot, leaf = key.rpartition(".")
        leaf = dot + leaf
    if key not in blueprint.names or leaf not in ("", ".weight", ".bias"):
        raise QuantizationError(
            f"{part.name} has no counterpart in {blueprint.label}; build the Megatron model without it, or name one "
            "with te_quant.megatron.register_architecture."
        )
    names = blueprint.names[key]
    return [name.replace("*", str(part.layer), 1) + leaf for name in ([names] if isinstance(names, str) else names)]


def megatron_patterns(model_type: str, layers: Sequence[str]) -> list[str] | None:
    """A recipe's patterns for these layers of a model of transformers, if Megatron has them all."""
    table = ARCHITECTURES[model_type].names if model_type in ARCHITECTURES else {}
    ours = {name: key for key, names in table.items() for name in ([names] if isinstance(names, str) else names)}
    found = []
    for layer in layers:
        general = re.sub(r"\.\d+\.", ".*.", layer, count=1)
        key = "decoder.layers.*.mlp.experts" if table and ".experts." in layer else ours.get(general)
        if key is None:
            return None
        found.append(key.replace("*", "".join(re.findall(r"\d+", layer)[:1])))
    return list(dict.fromkeys(found))


def require_whole(parts: list[Part], blueprint: Blueprint) -> None:
    found = {part.name for part in parts} | {f"decoder.layers.{part.layer}" for part in parts}
    layers = [f"decoder.layers.{layer}" for layer in range(blueprint.settings["num_layers"])]
    for name in (EMBEDDING, *layers, *([] if blueprint.tied else [OUTPUT_LAYER])):
        if name not in found:
            raise QuantizationError(
                f"the Megatron model lacks {name}, which {blueprint.label} has; pass all of each rank's chunks."
            )
