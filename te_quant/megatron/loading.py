"""Filling a Megatron model from a Hugging Face checkpoint."""

import re
from copy import copy
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.collectives import together
from te_quant.errors import QuantizationError
from te_quant.megatron.architectures import MOE
from te_quant.megatron.blueprint import BLUEPRINT, Blueprint, settings_of
from te_quant.megatron.mapping import EMBEDDING, OUTPUT_LAYER, Part, counterparts, hf_names, require_whole
from te_quant.megatron.survey import Grid, Holding, holdings, on_all_stages
from te_quant.patches.layer import layers
from te_quant.structure import Model, chunks, ranks, unwrap
from te_quant.weights import weight_access
from te_quant.weights.checkpoint import Checkpoint, Location

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def load_hf(model: Model, path: Location, *, optimizer: Any = None) -> None:
    """Fill a `GPTModel`, or this rank's list of its chunks, from a Hugging Face folder or a name on the Hub.

    Every rank must call it, and reads its own share. The model may be wrapped or prepared; held scales are let go.
    If an optimizer has made master copies of the weights, pass it. `export` takes `path` as the model's source.
    """
    settings, grid, peers = settings_of(model), Grid.of(model), ranks(model).all
    with together(peers):
        pretrained = Pretrained(path)
        pretrained.blueprint.require(settings)
        held = holdings(model, grid)
        if optimizer is None and any(hasattr(holding.tensors[0], "main_param") for holding in held.values()):
            raise QuantizationError("the optimizer's master copies would put the old weights back; pass optimizer.")
    parts = on_all_stages([holding.part for holding in held.values()], grid)
    with together(peers):
        pretrained.require(parts)
    with together(peers), weight_access(model):
        for holding in held.values():
            _fill(holding, pretrained, grid)
    for layer in layers(model):
        layer.quantizers.hold(**dict.fromkeys(name for name, _ in layer.quantizers.named_buffers()))
    for chunk in chunks(model):
        vars(unwrap(chunk))[BLUEPRINT] = pretrained.blueprint
    if optimizer is not None:
        optimizer.reload_model_params()


class _Stored(NamedTuple):
    """Where a tensor lies. In a stack of experts, that is one of them, from a row on."""

    key: str
    shape: tuple[int, ...]
    expert: tuple[int, ...] = ()
    first_row: int = 0


class Pretrained:
    """A checkpoint's tensors, with each expert's apart even if they were saved stacked, as transformers holds them."""

    def __init__(self, path: Location) -> None:
        self.checkpoint = checkpoint = Checkpoint(path)
        self.blueprint = Blueprint(checkpoint.config, checkpoint.folder)
        if checkpoint.config.get("quantization_config"):
            raise QuantizationError(f"{checkpoint.folder} is quantized already; start from its 16-bit original.")
        checkpoint.require_room(self.blueprint.fewest_parameters())
        self.naming, self.stored = copy(self.blueprint), {}
        for key in filter(self._is_used, checkpoint):
            shape, (module, _, leaf) = checkpoint.shape(key), key.rpartition(".")
            if len(shape) != 3 or leaf not in _STACKS:
                self.stored[key] = _Stored(key, shape)
                continue
            self.naming.names, rows = {**self.blueprint.names, **MOE}, shape[1] // len(_STACKS[leaf])
            for expert in range(shape[0]):
                for index, name in enumerate(_STACKS[leaf]):
                    stored = _Stored(key, (rows, shape[2]), (expert,), index * rows)
                    self.stored[f"{module}.{expert}.{name}.weight"] = stored

    def _is_used(self, key: str) -> bool:
        """Layers for multi-token prediction follow the model's own, and only speculative decoding runs them."""
        first, layer = self.blueprint.settings["num_layers"], re.match(r"model\.layers\.(\d+)\.", key)
        if layer and int(layer[1]) - first in range(self.checkpoint.config.get("num_nextn_predict_layers") or 0):
            return False
        return not any(fnmatchcase(key, pattern) for pattern in self.blueprint.ignored)

    def require(self, parts: list[Part]) -> None:
        """Raise unless these parts and the checkpoint's tensors pair off, in name and in shape."""
        checkpoint, unused = self.checkpoint, dict(self.stored)
        require_whole(parts, self.blueprint)
        for part in parts:
            if self.blueprint.tied and part.name == OUTPUT_LAYER:
                continue
            for name, shape in counterparts(part, self.naming).shapes(part.experts).items():
                if (stored := unused.pop(name, None)) is None:
                    raise QuantizationError(f"{checkpoint.path} lacks {name}, which the model's {part.name} needs.")
                if stored.shape != shape:
                    raise QuantizationError(
                        f"{checkpoint.file(stored.key)}: {name} has shape {stored.shape}, and the model's {part.name} "
                        f"needs {shape}; the weights and the config do not belong together."
                    )
        if self.blueprint.tied:
            self._require_tied(parts[0], unused)
        for stored in unused.values():
            raise QuantizationError(
                f"{checkpoint.file(stored.key)}: {stored.key} has no counterpart in the Megatron model; map it or "
                "ignore it with te_quant.megatron.register_architecture."
            )

    def _require_tied(self, embedding: Part, unused: dict[str, _Stored]) -> None:
        """Some checkpoints hold a tied weight twice."""
        (first,), (last,) = (hf_names(replace(embedding, name=name), self.naming) for name in (EMBEDDING, OUTPUT_LAYER))
        if unused.pop(last, None) and not torch.equal(self.checkpoint[first], self.checkpoint[last]):
            raise QuantizationError(
                f"{self.checkpoint.file(last)}: {last} differs from {first}, to which the config ties it; "
                "set tie_word_embeddings to false."
            )

    def read(self, name: str, first_row: int, rows: int, columns: tuple[slice, ...]) -> Tensor:
        key, _, expert, offset = self.stored[name]
        return self.checkpoint.part(key, (*expert, slice(offset + first_row, offset + first_row + rows), *columns))


def _fill(holding: Holding, pretrained: Pretrained, grid: Grid) -> None:
    part = holding.part
    if pretrained.blueprint.tied and part.name == OUTPUT_LAYER:  # the last pipeline stage has a copy
        part = replace(part, name=EMBEDDING)
    theirs = counterparts(part, pretrained.naming)
    size = part.shape[part.axis]
    start = size * grid.tensor(part).rank() if part.shards > 1 else 0
    start, columns = (0, (slice(start, start + size),)) if part.axis else (start, ())
    # Whose each of Megatron's rows is. A rank's rows of any one counterpart are neighbours there.
    owners = torch.tensor(theirs.sizes, device="cpu")
    owners = torch.repeat_interleave(owners).repeat(theirs.turns)
    before, own = owners[:start], owners[start : start + part.shape[0]]
    device, dtype, shares = holding.tensors[0].device, torch.float32 if part.zero_centred else part.dtype, []
    for index, name in enumerate(theirs.names):
        first_row = int((before == index).sum())
        if len(rows := (own == index).nonzero()[: max(theirs.rows[index] - first_row, 0), 0]):
            shares.append((name, first_row, rows.to(device)))
    for expert, tensor in enumerate(holding.tensors, grid.ep.rank() * len(holding.tensors)):
        values = torch.zeros(part.shape, dtype=dtype, device=device)
        for name, first_row, rows in shares:
            values[rows] = pretrained.read(name.replace("*", str(expert)), first_row, len(rows), columns).to(values)
        if tensor.dtype != part.dtype:
            tensor.data = tensor.data.to(part.dtype)
        tensor.copy_(values - 1 if part.zero_centred else values)
