"""What any model hands to the writers. All names are those of the model's Hugging Face checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.encoded import Encoded
from te_quant.numerics import encode, measure
from te_quant.patches.layer import Layer
from te_quant.recipe import Formats


class Module(NamedTuple):
    """A module with a weight matrix of `shape`, as [out, in]. Empty `formats` leave it unquantized."""

    shape: tuple[int, int]
    formats: Formats = Formats()
    kind: Literal["linear", "conv1d", "embedding", "router"] = "linear"


@dataclass(frozen=True)
class Outline:
    """All that is known before any tensor is, which is enough to refuse a recipe. It is the same on every rank.

    Attributes:
        config: the contents of `config.json`, with the "dtype" that the model computes in.
        modules: every linear layer, embedding and router, quantized or not, by its name without ".weight".
            Each expert is there under its own number, and so is an output layer that is tied to the embedding.
        kv_cache: the format of attention's keys and values.
        aliases: what transformers calls a module once it has loaded it, where that differs.
    """

    config: dict[str, Any]
    modules: Mapping[str, Module]
    kv_cache: Format | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config["dtype"])

    @property
    def quantized(self) -> dict[str, Module]:
        return {name: module for name, module in self.modules.items() if module.formats}


class Quantized(NamedTuple):
    """A module's weight, and its input's extent if that is calibrated.

    With `experts`, the weight is a stack, and the module's name has a "*" where each of these numbers goes.
    """

    weight: Encoded
    input_extent: Tensor | None = None
    experts: Sequence[int] = ()


class Cache(NamedTuple):
    """The calibrated extents of an attention module's keys and values."""

    key_extent: Tensor
    value_extent: Tensor


Entry = tuple[str, Tensor | Quantized | Cache]
"""A plain tensor under its own name, such as "model.norm.weight" or a quantized layer's bias; a `Quantized` under
its module's, such as "model.layers.0.mlp.up_proj"; or a `Cache` under its attention's, "model.layers.0.self_attn".
"""


@dataclass(frozen=True)
class Source:
    """A model on its way out.

    Attributes:
        entries: makes each tensor as it is asked for, and a tied weight only once. It may hold collectives.
        folder: the checkpoint that the model came from. Its tokenizer and other small files are copied.
        loaded_from: where the weights came from, if that is another folder. Neither is ever overwritten.
        tokenizer: anything with `save_pretrained`, which takes the place of the folder's tokenizer.
        groups: the process groups that span the ranks which export together. All of them consume `entries`,
            and the rank that is first in every group writes.
        documents: JSON files by name, which take the place of the folder's.
    """

    outline: Outline
    entries: Callable[[], Iterator[Entry]]
    folder: Path | None = None
    tokenizer: Any = None
    groups: Sequence[Any] = ()
    documents: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    loaded_from: Path | None = None


def formats_of(layer: Layer) -> Formats:
    """The layer's formats, for an outline. Raises if it lacks a scale."""
    quantizers = layer.quantizers
    for kind in quantizers.calibrated_kinds:
        extent_of(layer, kind)
    formats = quantizers.formats
    return Formats(weights=formats.get("weight"), inputs=formats.get("input"), outputs=formats.get("output"))


@contextmanager
def with_any_scales(layers: Iterable[Layer]) -> Iterator[None]:
    """A context in which layers that are yet to be calibrated can give an outline, for which any scales will do."""
    with ExitStack() as restore:
        for quantizers in (layer.quantizers for layer in layers):
            restore.callback(quantizers.hold, **quantizers.held())
            quantizers.hold(**{f"{kind}_extent": torch.ones(2, device="cpu") for kind in quantizers.calibrated_kinds})
        yield


def extent_of(layer: Layer, kind: str) -> Tensor | None:
    """The extent of the "input", "key" or "value", if its format is calibrated. Only a first use reads the device."""
    if kind not in layer.quantizers.calibrated_kinds:
        return None
    return layer.quantizers.calibrated_extent(kind, layer.device())


def encode_weight(layer: Layer) -> Encoded:
    """This rank's weight, or its stack of experts, in the codes and scales that a forward pass would use now.

    Call it inside `weight_access`, on all the layer's tensor-parallel ranks.
    """
    quantizers, weights = layer.quantizers, layer.weights()
    assert weights is not None
    weight = quantizers.weight(weights)
    assert weight is not None
    result = encode(weight.weights, weight.format, weight.whole, weight.blocks)
    if quantizers.weight_extent is None and quantizers.weight_block_extent is None:
        return result
    # A held scale says nothing of NaN among the weights, and neither can a code.
    extent = measure(weights).amax(-1).view(*result.codes.shape[:-2], 1, 1)
    return replace(result, scales=result.scales._replace(scale=result.scales.scale + (extent - extent)))
