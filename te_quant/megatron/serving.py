"""A running Megatron model as the source of an export: each rank encodes its shards, and all gather the codes."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_quant.collectives import spanning, together
from te_quant.export.source import Cache, Quantized, Source, encode_weight, extent_of, formats_of
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Scales
from te_quant.megatron.blueprint import BLUEPRINT, Blueprint, settings_of
from te_quant.megatron.entries import Fetch, refuse_if_tied, source_of
from te_quant.megatron.mapping import Part
from te_quant.megatron.survey import Grid, Holding, holdings, on_all_stages
from te_quant.patches.layer import Layer
from te_quant.preparation import prepared_layers
from te_quant.quantizer import CHILD
from te_quant.structure import Model, chunks, ranks, unwrap
from te_quant.weights import weight_access
from te_quant.weights.checkpoint import Location

_ALIGNMENT = 16


def megatron_source(model: Model, source: Location | None = None) -> Source:
    """Every rank must call it and consume the entries, and every rank gets all of them.

    `source` gives the config and the tokenizer. By default it is what `load_hf` read, and if that never ran,
    the config is made from the model's own settings.
    """
    settings, grid, peers = settings_of(model), Grid.of(model), ranks(model).all
    with together(peers):
        blueprint = vars(unwrap(chunks(model)[0])).get(BLUEPRINT) if source is None else Blueprint.read(source)
        blueprint = blueprint or Blueprint.describing(settings)
        blueprint.require(settings)
        held, layers = holdings(model, grid), prepared_layers(model)
        for layer in layers:
            _mark_quantized(layer, held, blueprint, grid)
    parts = on_all_stages([holding.part for holding in held.values()], grid)
    device = next(parameter.device for chunk in chunks(model) for parameter in chunk.parameters())

    def begin() -> Fetch:
        with weight_access(model):  # once, because it gathers whole buckets of parameters
            return lambda part: _fetch(part, held.get(part.name), grid, device)

    return source_of(blueprint, parts, begin, peers)


def _mark_quantized(layer: Layer, held: dict[str, Holding], blueprint: Blueprint, grid: Grid) -> None:
    name, formats = layer.place.pattern_name, formats_of(layer)
    refuse_if_tied(name, blueprint)
    if kv_cache := layer.quantizers.formats.get("key"):
        held[name] = Holding(Part(name, (), torch.float32, kv_cache=kv_cache, stage=grid.pp.rank()), [], [layer.module])
    else:
        held[f"{name}.weight"].part = replace(held[f"{name}.weight"].part, formats=formats)


class _Field(NamedTuple):
    """One of the tensors that a rank sends for a part. Tensor-parallel ranks divide it along `axis`, or all hold it."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    axis: int | None = None

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return self.size + -self.size % _ALIGNMENT


def _fields(part: Part, grid: Grid) -> dict[str, _Field]:
    """What `_own` returns on the stage that has the part, which the other stages must know without being told."""
    if part.kv_cache:
        return {"key_extent": _Field((2,)), "value_extent": _Field((2,))}
    experts = (part.experts // grid.ep.size(),) if part.experts else ()
    axis = len(experts) + part.axis
    if (format := part.formats.weights) is None:
        return {"tensor": _Field((*experts, *part.shape), part.dtype, axis)}
    (rows, columns), (height, width) = part.shape, format.block(*part.shape)
    shared = format.granularity == "tensor" or (format.granularity == "row" and part.axis == 1)
    scale = _Field((*experts, -(-rows // height), columns // width), axis=None if shared else axis)
    fields = {
        "codes": _Field((*experts, rows, columns), torch.uint8, axis),
        "scale": scale,
        "zero_point": None if format.symmetric else scale,
        "global_scale": _Field((*experts, 1, 1)) if format.has_global_scale else None,
        "input_extent": _Field((2,)) if part.formats.inputs and part.formats.inputs.calibrated else None,
    }
    return {name: field for name, field in fields.items() if field is not None}


def _own(holding: Holding) -> dict[str, Tensor]:
    part = holding.part
    if part.formats.weights is None and not part.kv_cache:
        tensor = torch.stack(holding.tensors) if part.experts else holding.tensors[0].detach()
        return {"tensor": tensor.to(part.dtype)}
    layers = [getattr(module, CHILD).site for module in holding.modules]
    found = {f"{kind}_extent": extent_of(layers[0], kind) for kind in ("input", "key", "value")}
    if not part.kv_cache:
        weights = [encode_weight(layer) for layer in layers]
        sequential = part.experts and weights[0].codes.dim() == 2
        weight = Encoded.join(weights, torch.stack) if sequential else weights[0]
        found |= {"codes": weight.codes, **weight.scales._asdict()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


@torch.no_grad()
def _fetch(part: Part, holding: Holding | None, grid: Grid, device: torch.device) -> Tensor | Quantized | Cache:
    tensors = {} if holding is None else _own(holding)
    if grid.pp.size() > 1 or part.shards > 1 or (part.experts and grid.ep.size() > 1):
        tensors = _exchange(part, tensors, grid, device)
    if part.kv_cache:
        return Cache(**tensors)
    if (format := part.formats.weights) is None:
        return tensors["tensor"]
    scales = Scales(tensors["scale"], tensors.get("zero_point"), tensors.get("global_scale"))
    return Quantized(Encoded(format, tensors["codes"], scales), tensors.get("input_extent"))


def _exchange(part: Part, own: dict[str, Tensor], grid: Grid, device: torch.device) -> dict[str, Tensor]:
    """All fields and all experts travel as one message: across the stages, then over TP, then over EP."""
    fields = _fields(part, grid)
    message = torch.empty(sum(field.room for field in fields.values()), dtype=torch.uint8, device=device)
    for name, view in _views(message, fields).items() if own else ():
        view.copy_(own.pop(name))
    for group in spanning(grid.pp):
        dist.broadcast(message, group=group, group_src=part.stage)
    message = _gather(message, grid.tensor(part) if part.shards > 1 else None)
    message = _gather(message, grid.ep if part.experts else None)
    whole = {}
    for name, view in _views(message, fields).items():  # as [EP rank, TP rank, ...]
        axis = fields[name].axis
        joined = view[:, 0] if axis is None else view.movedim(1, axis + 1).flatten(axis + 1, axis + 2)
        whole[name] = joined.flatten(0, 1) if part.experts and name != "input_extent" else joined[0]
    return whole


def _gather(message: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    if group is None or group.size() == 1:
        return message[None]
    gathered = message.new_empty(group.size(), *message.shape)
    dist.all_gather_into_tensor(gathered.view(-1), message.view(-1), group)
    return gathered


def _views(message: Tensor, fields: dict[str, _Field]) -> dict[str, Tensor]:
    rooms = message.split([field.room for field in fields.values()], -1)
    return {
        name: room[..., : field.size].view(field.dtype).unflatten(-1, field.shape)
        for (name, field), room in zip(fields.items(), rooms, strict=True)
    }
