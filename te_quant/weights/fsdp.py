"""Weights that FSDP2 has sharded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.structure import FSDP_MARK, is_a


class Shard(NamedTuple):
    """FSDP's record of one parameter, the group that it is gathered with, and a module that holds it."""

    record: Any
    group: Any
    module: nn.Module
    name: str


def shards(modules: Sequence[nn.Module]) -> list[Shard]:
    """Of the modules' own parameters. A module does not know which of those around it was sharded, so ask them all."""
    wanted = {module for module in modules if FSDP_MARK in vars(module) and module._parameters}
    if not wanted:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    states: dict[Any, None] = dict.fromkeys(state() for state in _module_state_mapping.values())
    found = []
    for state in states:
        if is_a(state, "torch.FullyShardedDataParallel") and not wanted.isdisjoint(state.modules()):
            raise QuantizationError("FullyShardedDataParallel flattens the weights; shard the model with fully_shard.")
        for group in _groups(state) if is_a(state, "torch.FSDPState") else ():
            for record in group.fsdp_params:
                info = record._module_info
                holders = zip(
                    [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True
                )
                found += [Shard(record, group, module, name) for module, name in holders if module in wanted]
    return found


def _groups(state: Any) -> list[Any]:
    """Earlier releases of torch have at most one."""
    return list(filter(None, vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])))


def reshard(modules: Sequence[nn.Module]) -> None:
    """A forward pass leaves the root's parameters whole, where an optimizer would take them for the real ones."""
    for group in dict.fromkeys(shard.group for shard in shards(modules)):
        group._to_sharded()


@contextmanager
def unsharded(modules: Sequence[nn.Module], write: bool) -> Iterator[None]:
    """The modules' own parameters, whole, and without `write` in the type that a forward pass casts them to.

    With `write`, each rank then keeps its part of the first rank's values.
    """
    if write:
        reshard(modules)
    wholes: dict[Any, Tensor] = {}
    with ExitStack() as restore:
        for record, _, module, name in shards(modules):
            restore.callback(module._parameters.__setitem__, name, module._parameters[name])
            if record not in wholes:
                wholes[record] = _gather(record, None if write else record.mp_policy.param_dtype)
                if write:
                    restore.callback(_scatter, module, name, record.sharded_param)
            module._parameters[name] = wholes[record]  # type: ignore[assignment]
        yield


@torch.no_grad()
def _gather(record: Any, dtype: torch.dtype | None) -> Tensor:
    sharded = record.sharded_param
    local = sharded.to_local().to(record.device, dtype if sharded.is_floating_point() else None)
    layout = {"shape": sharded.shape, "stride": sharded.stride()}
    whole = type(sharded).from_local(local, sharded.device_mesh, sharded.placements, **layout).full_tensor()
    return nn.Parameter(whole.wait() if is_a(whole, "torch.AsyncCollectiveTensor") else whole, sharded.requires_grad)


@torch.no_grad()
def _scatter(module: nn.Module, name: str, sharded: Any) -> None:
    from torch.distributed.tensor import distribute_tensor

    whole = getattr(module, name)  # which may be a new parameter by now
    sharded.to_local().copy_(distribute_tensor(whole.detach(), sharded.device_mesh, sharded.placements).to_local())
