"""Reading a model's structure: its modules' global names, their roles and their process groups.

Libraries are recognised by the names of their classes, so nothing here imports one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from te_quant.collectives import Groups, spanning
from te_quant.errors import QuantizationError

Model = nn.Module | Sequence[nn.Module]
"""A module, or this rank's pipeline chunks; wrapped or not."""

ROLES = {
    "experts": re.compile(r"(^|\.)experts(\.|$)"),
    "attention": re.compile(r"attn|attention"),
    "mlp": re.compile(r"(^|[._])(mlp|ffn|moe|feed_forward|experts)(\.|$)"),
}
FSDP_MARK = "_is_fsdp_managed_module"
_WRAPPERS = {
    "deepspeed.DeepSpeedEngine",
    "megatron._BaseDataParallel",
    "megatron.Float16Module",
    "torch.CheckpointWrapper",
    "torch.DistributedDataParallel",
    "torch.OptimizedModule",
}


def class_name(cls: type) -> str:
    """As "package.Class"."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


@cache
def _lineage(cls: type) -> frozenset[str]:
    return frozenset(map(class_name, cls.__mro__))


def is_a(thing: object, *classes: str) -> bool:
    """`isinstance`, for classes named as "package.Class"."""
    return not _lineage(type(thing)).isdisjoint(classes)  # type: ignore[arg-type]


def is_from(thing: object, package: str) -> bool:
    return any(name.startswith(f"{package}.") for name in _lineage(type(thing)))  # type: ignore[arg-type]


def chunks(model: Model) -> list[nn.Module]:
    found = list(model) if isinstance(model, list | tuple) else [model]
    if not found or not all(isinstance(chunk, nn.Module) for chunk in found):
        raise QuantizationError(f"expected a torch.nn.Module or a list of pipeline chunks, not {type(model).__name__}.")
    return found  # type: ignore[return-value]


def modules(model: Model) -> list[nn.Module]:
    """Every module of every chunk, once."""
    return list(dict.fromkeys(module for chunk in chunks(model) for module in chunk.modules()))


def unwrap(module: nn.Module) -> nn.Module:
    while is_a(module, *_WRAPPERS):
        module = next(module.children())
    return module


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 divides the module's own parameters among data-parallel ranks."""
    return FSDP_MARK in vars(module) or any(hasattr(parameter, "ds_id") for parameter in module._parameters.values())


class Experts(NamedTuple):
    """Which of a layer's `total` experts a module holds."""

    first: int
    local: int
    total: int


@dataclass(frozen=True, eq=False)
class Place:
    """A module in its model. Layers and experts in `name` are numbered over all ranks."""

    name: str
    module: Any
    parent: "Place | None" = None
    gemm: str | None = None
    """Which of the module's GEMMs this is, if it has several."""

    @property
    def label(self) -> str:
        return self.name or type(self.module).__name__

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @cached_property
    def pattern_name(self) -> str:
        """The name that patterns see. Megatron's experts go by one, whether they are grouped or not."""
        return re.sub(r"(^|\.)local_experts\.\d+", "", self.name).lstrip(".")

    @cached_property
    def shared_name(self) -> str:
        """The name that the same linear has in all experts of a layer."""
        return re.sub(r"((^|\.)experts)\.\d+", r"\1", self.pattern_name)

    def ancestors(self) -> Iterator["Place"]:
        """The places around this one, innermost first."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.ancestors()

    def inside(self, *classes: str) -> Any:
        """The nearest enclosing module of one of these classes, if there is one."""
        return next((place.module for place in self.ancestors() if is_a(place.module, *classes)), None)

    def has_role(self, role: str) -> bool:
        grouped = role != "attention" and is_a(self.module, "transformer_engine.GroupedLinear")
        return grouped or ROLES[role].search(self.name) is not None

    def is_in_tower(self) -> bool:
        """In a vision or audio encoder of a model of transformers, or in its projector. Text never reaches them.

        A model that has a `text_model` and does not generate, such as CLIP, has two towers of equal standing.
        """
        models = [around.module for around in self.ancestors() if is_a(around.module, "transformers.PreTrainedModel")]
        parts = {"language_model", *("text_model" for model in models if hasattr(model, "generate"))}
        return parts.isdisjoint(self.name.split(".")) and any(parts & model._modules.keys() for model in models)

    def megatron_experts(self) -> Any:
        return self.inside("megatron.TEGroupedMLP", "megatron.SequentialMLP")

    def experts(self) -> Experts | None:
        ranks = getattr(self.megatron_experts(), "ep_group", None)
        rank, size = (0, 1) if ranks is None else (ranks.rank(), ranks.size())
        if is_a(self.module, "transformer_engine.GroupedLinear"):
            return Experts(rank * self.module.num_gemms, self.module.num_gemms, size * self.module.num_gemms)
        for place in (self, *self.ancestors()):
            if place.leaf.isdigit() and place.parent and place.parent.leaf in ("experts", "local_experts"):
                return Experts(int(place.leaf), 1, size * len(place.parent.module))
        return None


def walk(model: Model) -> list[Place]:
    """Every module once, parents first, without wrappers."""
    found: dict[nn.Module, Place] = {}

    def visit(place: Place) -> None:
        if found.setdefault(place.module, place) is not place:
            return
        for key, wrapped in place.module.named_children():
            child = unwrap(wrapped)
            if (
                key.isdigit()
                and place.leaf == "layers"
                and is_from(child, "megatron")
                and hasattr(child, "layer_number")
            ):
                key = str(child.layer_number - 1)  # type: ignore[operator]
            elif key.isdigit() and place.leaf == "local_experts" and (experts := place.megatron_experts()):
                key = str(experts.ep_group.rank() * len(place.module) + int(key))
            visit(Place(f"{place.name}.{key}" if place.name else key, child, place))

    for chunk in chunks(model):
        visit(Place("", unwrap(chunk)))
    return list(found.values())


def megatron_group(around: Sequence[Any], name: str) -> "dist.ProcessGroup | None":
    """A process group as the first of these modules that knows it has it now, else as Megatron's globals do."""
    for module in around:
        if (group := getattr(vars(module).get("pg_collection"), name, None)) is not None:
            return group
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    if not parallel_state.model_parallel_is_initialized():
        return None
    return getattr(ProcessGroupCollection.use_mpu_process_groups([name]), name)


class Ranks(NamedTuple):
    """Groups that together span the ranks with this rank's layers, and the group across the stages."""

    stage: Groups = ()
    pipeline: Groups = ()

    @property
    def all(self) -> Groups:
        return [*self.stage, *self.pipeline]


def megatron_ranks(model: Model) -> Ranks | None:
    """Experts need no groups of their own: ETP x EP x expert DP are the same ranks as TP x DP x CP."""
    around = [module for module in modules(model) if is_from(module, "megatron")]
    if not around or not dist.is_initialized():
        return None
    tensor, data, pipeline = (megatron_group(around, name) for name in ("tp", "dp_cp", "pp"))
    return Ranks(spanning(tensor, data), spanning(pipeline))


def ranks(model: Model) -> Ranks:
    """The ranks that calibrate together. Without Megatron or DDP to say otherwise, that is all of them."""
    if not dist.is_initialized():
        return Ranks()
    if (found := megatron_ranks(model)) is not None:
        return found
    everything: list[Any] = modules(model)
    if any(map(is_sharded, everything)):  # even a lone rank must not cut a pass short, whose hooks release weights
        return Ranks([dist.group.WORLD])  # type: ignore[list-item]
    data = [module.process_group for module in everything if is_a(module, "torch.DistributedDataParallel")]
    tensor = [vars(module).get("tp_group") for module in everything]
    return Ranks(spanning(*dict.fromkeys(tensor + data)) if data else spanning(dist.group.WORLD))
