"""A model of transformers, prepared or packed, as the source of an export."""

import json
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from te_quant.errors import QuantizationError
from te_quant.export.source import (
    Cache,
    Entry,
    Module,
    Outline,
    Quantized,
    Source,
    encode_weight,
    extent_of,
    formats_of,
)
from te_quant.formats.encoded import Encoded
from te_quant.huggingface.kv_cache import QuantizedCache
from te_quant.huggingface.names import Matrix, Names, each_expert, matrices, own_class
from te_quant.packed_layers import PackedGemm
from te_quant.patches.layer import Layer, layers
from te_quant.preparation import prepared_layers
from te_quant.quantizer import Quantizers
from te_quant.recipe import Formats
from te_quant.structure import Model, Place, chunks, is_a, ranks, unwrap, walk
from te_quant.weights import weight_access
from te_quant.weights.checkpoint import locate
from te_quant.weights.fsdp import reshard, shards
from te_quant.weights.offload import note_ties
from te_quant.weights.whereabouts import identity


def huggingface_source(model: Model) -> Source:
    """Without the files that lie beside the weights. Any module will do, though only transformers' have a config."""
    if len(found := chunks(model)) > 1:
        raise QuantizationError("only a Megatron model can be exported in chunks; pass the whole model.")
    reader = _Reader(unwrap(found[0]))
    return Source(reader.outline(), reader.entries, groups=ranks(model).all)


def with_files(source: Source, model: Model, origin: Any) -> Source:
    """`origin` is a checkpoint or a tokenizer. By default it is the checkpoint that the model was loaded from."""
    root: Any = unwrap(chunks(model)[0])
    if not is_a(root, "transformers.PreTrainedModel"):
        raise QuantizationError(
            f"{type(root).__name__} has no config to export; pass a model of transformers or Megatron, or use "
            "export_tensors."
        )
    is_location = isinstance(origin, str | PathLike)
    location = origin if is_location else root.name_or_path
    try:
        folder = locate(location, weights=False) if location else None
    except QuantizationError as error:
        if origin is None or is_location:
            raise QuantizationError(f"{error} Pass the tokenizer, or a folder that has it, as source.") from error
        folder = None
    generation = json.loads(root.generation_config.to_json_string()) if root.can_generate() else None
    documents = {"generation_config.json": generation} if generation else {}
    tokenizer, loaded_from = None if is_location else origin, Path(root.name_or_path) if root.name_or_path else None
    return replace(source, folder=folder, tokenizer=tokenizer, documents=documents, loaded_from=loaded_from)


class _Reader:
    def __init__(self, model: Any) -> None:
        note_ties(walk(model))
        reshard(list(model.modules()))
        self.model, self.names, self.matrices = model, Names(model), list(matrices(model))
        self.layers = {(layer.module, layer.parameter): layer for layer in layers(model)}
        if not any(isinstance(module, PackedGemm | QuantizedCache) for module in model.modules()):
            prepared_layers(model)
        for layer in self.layers.keys() - {(matrix.place.module, matrix.parameter) for matrix in self.matrices}:
            raise QuantizationError(
                f"{self.layers[layer].name}: no Hugging Face checkpoint holds such a layer; skip it."
            )
        self.quantized = {matrix.key: matrix for matrix in self.matrices if self._formats(matrix)}
        is_pretrained = is_a(model, "transformers.PreTrainedModel")
        tied = model.get_expanded_tied_weights_keys(all_submodels=True) if is_pretrained else {}
        self.unties = not self.quantized.keys().isdisjoint([*tied, *tied.values()])
        # Only what a reader of the exported config ties again may be left out.
        self.tied = set() if self.unties else {*tied, *tied.values()}

    def _layer(self, matrix: Matrix) -> Layer | None:
        return self.layers.get((matrix.place.module, matrix.parameter))

    def _formats(self, matrix: Matrix) -> Formats:
        if not isinstance(gemm := matrix.weight, PackedGemm):
            return formats_of(layer) if (layer := self._layer(matrix)) else Formats()
        pieces, formats = [piece for pieces in gemm.matrices for piece in pieces], gemm.quantizers.formats
        if any(piece.order is not None or piece.weight.format != pieces[0].weight.format for piece in pieces):
            raise QuantizationError(
                f"{matrix.key}: it was loaded with sorted columns or several formats, which no export can hold; "
                "quantize the original model."
            )
        for kind in gemm.quantizers.calibrated_kinds:
            gemm.quantizers.calibrated_extent(kind, gemm.device)
        return Formats(weights=pieces[0].weight.format, inputs=formats.get("input"), outputs=formats.get("output"))

    def outline(self) -> Outline:
        modules: dict[str, Module] = {}
        aliases = {}
        for matrix in self.matrices:
            formats = self._formats(matrix)
            for name, rows in (self.names.require_pieces if formats else self.names.pieces)(matrix).items():
                if name in modules:
                    raise QuantizationError(
                        f"{matrix.key}: checkpoints join it with other layers, which export cannot."
                    )
                _require_whole_blocks(matrix, rows, formats)
                module = Module((len(rows), matrix.shape[1]), formats, matrix.kind)
                modules |= dict.fromkeys(each_expert(name, matrix.experts), module)
                if name != matrix.place.name and is_a(matrix.place.module, "torch.Linear", "torch.Embedding"):
                    aliases[name] = matrix.place.name
        caches = [module for module in self.model.modules() if isinstance(module, QuantizedCache)]
        return Outline(self._config(), modules, caches[0].quantizers.formats["key"] if caches else None, aliases)

    def _config(self) -> dict[str, Any]:
        weights = [matrix.weight for matrix in self.quantized.values()] or list(self.model.parameters())
        casts = [shard.record.mp_policy.param_dtype for shard in shards(list(self.model.modules()))]
        config = {"dtype": str(next(filter(None, casts), weights[0].dtype)).removeprefix("torch.")}
        if not is_a(self.model, "transformers.PreTrainedModel"):
            return config
        architecture = own_class(self.model).__name__
        config = json.loads(self.model.config.to_json_string()) | config | {"architectures": [architecture]}
        if self.unties:
            for part in (config, config.get("text_config", {})):
                part["tie_word_embeddings"] = False
        return config

    def entries(self) -> Iterator[Entry]:
        written: set[Hashable] = set()
        for place in walk(self.model):
            if isinstance(place.module, QuantizedCache):
                assert place.parent is not None
                yield place.parent.name, Cache(*place.module.extents())
            elif not any(isinstance(around.module, _OURS) for around in (place, *place.ancestors())):
                yield from self._entries_of(place, written)

    def _entries_of(self, place: Place, written: set[Hashable]) -> list[Entry]:
        """A list, so that `weight_access` and its lack of grad end before the caller's code runs."""
        module, entries = place.module, []
        packed = {name: child for name, child in module._modules.items() if isinstance(child, PackedGemm)}
        buffers = {
            name: value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set
        }
        own = [name for name, value in {**packed, **module._parameters, **buffers}.items() if value is not None]
        identities = {name: identity(module, name) for name in own}
        with weight_access(module, write=False, recurse=False) if own else nullcontext():
            for name in own:
                key, tensor = f"{place.name}.{name}".lstrip("."), getattr(module, name)
                if key in self.quantized:
                    entries += self._quantized_entries(self.quantized[key])
                elif identities[name] not in written or key not in self.tied:
                    written.add(identities[name])
                    entries += self.names.tensors(key, tensor.detach()).items()
        return entries

    def _quantized_entries(self, matrix: Matrix) -> list[Entry]:
        pieces = self.names.pieces(matrix)
        if layer := self._layer(matrix):
            stored, extent = [encode_weight(layer)], extent_of(layer, "input")
        else:
            stored, extent = _unpack(matrix), matrix.weight.quantizers._buffers.get("input_extent")
        if len(stored) < len(pieces):
            stored = [stored[0].rows(rows) for rows in pieces.values()]
        return [(name, Quantized(weight, extent, matrix.experts)) for name, weight in zip(pieces, stored, strict=True)]


_OURS = (PackedGemm, QuantizedCache, Quantizers)


def _unpack(matrix: Matrix) -> list[Encoded]:
    """Each piece, as a stack if there are experts."""
    pieces = [[piece.weight.encoded() for piece in same] for same in zip(*matrix.weight.matrices, strict=True)]
    return [Encoded.join(same, torch.stack) if matrix.experts else same[0] for same in pieces]


def _require_whole_blocks(matrix: Matrix, rows: range, formats: Formats) -> None:
    if formats.weights and formats.weights.block_shape and rows.start % (height := formats.weights.block_shape[0]):
        raise QuantizationError(
            f"{matrix.key}: checkpoints split it at row {rows.start}, inside a block of {height} rows; "
            "use a smaller group_size, or skip this layer."
        )
