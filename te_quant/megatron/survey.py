"""Which parts a running Megatron model has, on this rank and on the other pipeline stages."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_quant.collectives import spanning
from te_quant.errors import QuantizationError
from te_quant.megatron.mapping import Part, plain_name
from te_quant.patches.families import family_of
from te_quant.quantizer import CHILD, Quantizers
from te_quant.structure import Model, Place, chunks, is_a, megatron_group, unwrap, walk


class Grid(NamedTuple):
    """The process groups that divide a model's weights."""

    tp: Any
    expt_tp: Any
    ep: Any
    pp: Any

    @staticmethod
    def of(model: Model) -> "Grid":
        return Grid(*(megatron_group([unwrap(chunks(model)[0])], name) for name in Grid._fields))

    def tensor(self, part: Part) -> Any:
        return self.expt_tp if part.experts else self.tp


@dataclass
class Holding:
    """What this rank has of a part: a tensor for each of its experts or else one, and the modules that own them."""

    part: Part
    tensors: list[Tensor] = field(default_factory=list)
    modules: list[Any] = field(default_factory=list)


def holdings(model: Model, grid: Grid) -> dict[str, Holding]:
    """By the part's name: every parameter, and every buffer that a checkpoint would hold."""
    found: dict[str, Holding] = {}
    for place in walk(model):
        module = place.module
        if place.leaf == CHILD:
            continue
        buffers = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
        grouped = is_a(module, "transformer_engine.GroupedLinear")
        for leaf, tensor in (module._parameters | buffers).items():
            if tensor is None or tensor.numel() == 0:
                continue
            name = plain_name(f"{place.pattern_name}.{leaf.rstrip('0123456789') if grouped else leaf}".lstrip("."))
            if name not in found:
                found[name] = Holding(_describe(name, leaf, tensor, place, grid))
            found[name].tensors.append(tensor)
            if module not in found[name].modules[-1:]:
                found[name].modules.append(module)
    return found


def _describe(name: str, leaf: str, tensor: Tensor, place: Place, grid: Grid) -> Part:
    if type(tensor) not in (torch.nn.Parameter, Tensor) or tensor.dim() > 2:
        raise QuantizationError(
            f"{name} is a {tensor.dim()}-D {type(tensor).__name__}; build the model with plain parameters, "
            "one for each expert."
        )
    experts, family = place.experts(), family_of(place.module)
    part = Part(
        name,
        tuple(tensor.shape),
        torch.float32 if leaf == "expert_bias" else tensor.dtype,  # as the router has it from its first pass on
        experts=experts.total if experts else 0,
        zero_centred=name.endswith("norm.weight") and getattr(place.module, "zero_centered_gamma", False),
        stage=grid.pp.rank(),
    )
    split = family and family(place, Quantizers()).split
    if (split == "column" and not leaf.startswith("layer_norm")) or (split == "row" and tensor.dim() == 2):
        return replace(part, shards=grid.tensor(part).size(), axis=int(split == "row"))
    return part


def on_all_stages(parts: list[Part], grid: Grid) -> list[Part]:
    """These parts and those of the other pipeline stages, in order."""
    stages: list[Any] = [parts] * grid.pp.size()
    for group in spanning(grid.pp):
        dist.all_gather_object(stages, parts, group)
    return sorted((part for stage in stages for part in stage), key=lambda part: part.position)
