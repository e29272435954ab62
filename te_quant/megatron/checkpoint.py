"""The recipe and all held scales in Megatron's distributed checkpoints.

Megatron's own handling would drop a grouped layer's buffers and stack the others over all layers, so
a prepared model's `sharded_state_dict` describes them itself, under keys that no layout changes.
docs/checkpoints.md defines the format.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.patches.layer import Layer, layers
from te_quant.patches.swap import Override
from te_quant.preparation import ATTACHMENT, attach, prepared_layers
from te_quant.quantizer import CHILD, CHOSEN
from te_quant.recipe import Recipe
from te_quant.structure import Model, Place, is_from, megatron_group, modules, walk

RECIPE_KEY = "te_quant.recipe"
RECIPE_BYTES = 2**16

_LOADED = "_te_quant_loaded"


def attach_with_checkpointing(model: Model, recipe: Recipe) -> None:
    """Attach quantizers, and take over their part of `sharded_state_dict` in the outermost modules that have one."""
    encoded = _encode(recipe)
    attach(model, recipe)
    for place in walk(model):
        if _has_shards(place) and not any(map(_has_shards, place.ancestors())):
            vars(place.module)[ATTACHMENT] = _Checkpointing(place.module, recipe, encoded)


def _has_shards(place: Place) -> bool:
    return is_from(place.module, "megatron") and hasattr(place.module, "sharded_state_dict")


def read_recipe(path: str | os.PathLike[str]) -> Recipe | None:
    """The recipe in a distributed checkpoint, or None if it is not quantized. Needs no model and no process group."""
    return _open(path)[1]


@contextmanager
def loading_from(model: Model, path: str | os.PathLike[str]) -> Iterator[None]:
    """A context in which the model's `sharded_state_dict` asks for exactly the scales that this checkpoint holds.

    The checkpoint may be unquantized, or hold scales that a method chose. If it was made under
    another recipe, this raises before anything is loaded.
    """
    prepared_layers(model)
    adapters = [vars(module)[ATTACHMENT] for module in modules(model) if ATTACHMENT in vars(module)]
    keys, stored = _open(path)
    for adapter in adapters:
        adapter.require(stored)
    try:
        for adapter in adapters:
            adapter.stored_keys = keys
        yield
    finally:
        for adapter in adapters:
            adapter.stored_keys = None


def _open(path: str | os.PathLike[str]) -> tuple[set[str], Recipe | None]:
    """A checkpoint's keys and its recipe."""
    from te_quant.megatron.stored_tensors import StoredTensors

    stored = StoredTensors(Path(path))
    key = min((key for key in stored.shapes if key.endswith(RECIPE_KEY)), default=None)
    return set(stored.shapes), None if key is None else _decode(stored.read(key))


def _encode(recipe: Recipe) -> Tensor:
    """Every recipe takes the same space, so that any model can read it in order to compare."""
    packed = zlib.compress(recipe.to_json().encode())
    if len(packed) > RECIPE_BYTES:
        raise QuantizationError(f"the recipe compresses to over {RECIPE_BYTES} bytes; use wildcards to shorten it.")
    return torch.frombuffer(bytearray(packed.ljust(RECIPE_BYTES, b"\0")), dtype=torch.uint8)


def _decode(stored: Tensor) -> Recipe:
    try:
        return Recipe.from_json(zlib.decompress(bytes(stored.tolist())))
    except zlib.error as error:
        raise QuantizationError(f"the checkpoint's recipe is damaged: {error}.") from error


class _Checkpointing:
    def __init__(self, root: nn.Module, recipe: Recipe, encoded: Tensor) -> None:
        self.root, self.recipe, self.encoded = root, recipe, encoded
        self.stored_keys: set[str] | None = None
        self.plain = Override(root, "sharded_state_dict", self.sharded_state_dict)
        self.hook = root.register_load_state_dict_pre_hook(_unpack)

    def undo(self) -> None:
        self.plain.undo()
        self.hook.remove()

    def require(self, stored: Recipe | None) -> None:
        if stored is not None and stored != self.recipe:
            fields = [name for name in vars(stored) if getattr(stored, name) != getattr(self.recipe, name)]
            differences = "; ".join(f"{f}: {getattr(stored, f)} there, {getattr(self.recipe, f)} here" for f in fields)
            raise QuantizationError(
                f"the checkpoint was made under another recipe ({differences}). Prepare the model with "
                "te_quant.megatron.read_recipe(path), or load the weights first and quantize them afresh."
            )

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        state = self.plain(prefix, sharded_offsets, metadata)
        state = {key: value for key, value in state.items() if CHILD not in key.split(".")}
        if self.stored_keys is not None and prefix + RECIPE_KEY not in self.stored_keys:
            if any(key.endswith(RECIPE_KEY) for key in self.stored_keys):
                raise QuantizationError(f"the checkpoint holds its scales under another prefix than {prefix!r}.")
            return state
        pipeline, tensor, data = (_rank(megatron_group([self.root], name)) for name in ("pp", "tp", "dp_cp"))
        if not getattr(self.root, "vp_stage", None):
            shard = _shard(self.encoded.clone(), sharded_offsets, [], (pipeline, tensor, data))
            state[prefix + _LOADED] = _factory(prefix + "te_quant", {"recipe": [shard]}, self._merge_recipe)
        paths = {module: path for path, module in self.root.named_modules()}
        for layer in layers(self.root):
            key = ".".join(filter(None, (f"{prefix}te_quant", layer.place.shared_name)))
            shards = _LayerShards(layer, self.root, sharded_offsets, self._tensors(layer, key))
            state[f"{prefix}{paths[layer.quantizers]}.{_LOADED}"] = _factory(key, shards.split(), shards.merge)
        return state

    def _tensors(self, layer: Layer, key: str) -> dict[str, Tensor]:
        """What the layer holds, or room for what the checkpoint at hand holds."""
        held = {name: tensor.clone() for name, tensor in layer.quantizers.named_buffers()}
        if self.stored_keys is None:
            return held
        room = {
            name: torch.empty(shape, device=layer.device()).float() for name, shape in layer.chosen_shapes().items()
        }
        return {name: tensor for name, tensor in (room | held).items() if f"{key}.{name}" in self.stored_keys}

    def _merge_recipe(self, loaded: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        self.require(_decode(loaded["recipe"][0]) if "recipe" in loaded else None)
        return {}


def _unpack(module: nn.Module, state_dict: dict[str, Any], prefix: str, *details: Any) -> None:
    """Turn what the factories merged into the buffers' own entries."""
    for key in [key for key in state_dict if key.startswith(prefix) and key.endswith(_LOADED)]:
        state_dict.update({key.removesuffix(_LOADED) + name: tensor for name, tensor in state_dict.pop(key).items()})


def _rank(group: Any) -> int:
    return 0 if group is None else group.rank()


def _shard(data: Tensor, outer: Any, axes: list[tuple[int, int, int]], replica: tuple[int, ...]) -> Any:
    """`axes` holds (axis, this shard's place on it, the number of shards on it)."""
    from megatron.core.dist_checkpointing import ShardedTensor

    offsets = [(axis + len(outer), place, count) for axis, place, count in axes]
    return ShardedTensor.from_rank_offsets(
        "", data.contiguous(), *outer, *offsets, replica_id=replica, prepend_axis_num=len(outer)
    )


def _factory(key: str, shards: dict[str, list[Any]], merge: Any) -> Any:
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensorFactory

    def build(key: str, *unused: Any) -> dict[str, Any]:
        named = {name: [replace(part, key=f"{key}.{name}") for part in parts] for name, parts in shards.items()}
        # A lenient load drops the tensors that a checkpoint lacks, and fails if nothing is left to merge.
        return {**named, _LOADED: LocalNonpersistentObject(True)}

    return ShardedTensorFactory(key, next(iter(shards.values()))[0].data, build, merge)


class _LayerShards:
    """One layer's held tensors, each stored with a leading axis over all experts."""

    def __init__(self, layer: Layer, root: nn.Module, outer: Any, tensors: dict[str, Tensor]) -> None:
        self.layer, self.root, self.outer, self.tensors = layer, root, outer, tensors

    def split(self) -> dict[str, list[Any]]:
        layer, experts = self.layer, self.layer.experts
        around = [layer.module, *(place.module for place in layer.place.ancestors())]
        routed = layer.place.megatron_experts() is not None
        tensor, data = (
            megatron_group(around, name) for name in (("expt_tp", "expt_dp") if routed else ("tp", "dp_cp"))
        )
        rank, size = _rank(tensor), 1 if tensor is None else tensor.size()
        expert_axis = [(0, experts.first // experts.local, experts.total // experts.local)] if experts else []
        # Multi-token prediction keeps a copy of the embedding on a later pipeline stage.
        copy = int(layer.name.startswith("embedding.") and not getattr(self.root, "pre_process", True))
        chosen = torch.tensor([*(name in self.tensors for name in CHOSEN), False], dtype=torch.uint8, device="cpu")
        shards = {}
        for name, held in {"chosen": chosen, **self.tensors}.items():
            values = held if name.startswith("weight") else held.expand(experts.local if experts else 1, -1)
            axis = self._divided_axis(name) if size > 1 else None
            if axis is None:
                shards[name] = [_shard(values, self.outer, expert_axis, (copy, rank, _rank(data)))]
                continue
            parts = values.chunk(2 if layer.is_gated else 1, axis)  # each rank holds its gate rows, then its up rows
            places = [(axis, index * size + rank, len(parts) * size) for index in range(len(parts))]
            shards[name] = [
                _shard(part, self.outer, [*expert_axis, place], (copy, 0, _rank(data)))
                for part, place in zip(parts, places, strict=True)
            ]
        return shards

    def _divided_axis(self, name: str) -> int | None:
        if name != "weight_block_extent" or self.layer.split is None:
            return None
        if self.layer.split == "column":
            return 1
        return None if self.layer.quantizers.formats["weight"].granularity == "row" else 2

    def merge(self, loaded: dict[str, Any]) -> dict[str, Tensor]:
        stored = loaded["chosen"][0][0].tolist() if "chosen" in loaded else ()
        if missed := [
            name for name, is_stored in zip(CHOSEN, stored, strict=False) if is_stored and name not in loaded
        ]:
            raise QuantizationError(
                f"{self.layer.name}: the checkpoint holds its {' and '.join(missed)}, which this load would lose; "
                "call sharded_state_dict inside te_quant.megatron.loading_from(model, path)."
            )
        merged = {name: torch.cat(loaded[name], 1) for name in self.tensors if name in loaded}
        return {name: tensor if name.startswith("weight") else tensor[0] for name, tensor in merged.items()}
