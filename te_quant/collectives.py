"""The ways in which ranks agree: on a maximum or a sum, on a tensor's columns, and on whether anything went wrong."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_quant.errors import QuantizationError

Groups = Sequence["dist.ProcessGroup"]

_ALL_WELL = "ok"


def spanning(*groups: "dist.ProcessGroup | None") -> Groups:
    """Those of the groups that hold more than this rank."""
    return [group for group in groups if group is not None and group.size() > 1]


def reduce_max(values: Tensor, groups: Groups) -> Tensor:
    """The elementwise maximum of float32 values without sign bits over all the groups, in place.

    They travel as integers, which keep their order and rank NaN above all: a float maximum may drop it.
    """
    _reduce(values.view(torch.int32), dist.ReduceOp.MAX, groups)
    return values


def reduce_sum(values: Tensor, groups: Groups) -> Tensor:
    _reduce(values, dist.ReduceOp.SUM, groups)
    return values


def _reduce(values: Tensor, operation: Any, groups: Groups) -> None:
    for group in groups:
        on_wire = values if values.is_cuda or dist.get_backend(group) != "nccl" else values.cuda()
        dist.all_reduce(on_wire, operation, group)
        if on_wire is not values:
            values.copy_(on_wire)


def gather_columns(x: Tensor, groups: Groups) -> Tensor:
    """All ranks' parts, side by side in the last dimension."""
    for group in groups:
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group)
        x = torch.cat(parts, -1)
    return x


def own_columns(x: Tensor, groups: Groups, dim: int = -1) -> Tensor:
    for group in reversed(groups):
        x = x.chunk(group.size(), dim)[group.rank()]
    return x


@contextmanager
def together(groups: Groups) -> Iterator[None]:
    """An error in this block on any rank of the grid that the groups span is raised on all of them.

    The verdict travels through the job's key-value store and not by a collective. So a rank that
    failed waits for nobody, which matters when its peers are stuck in a collective that it never joined.
    """
    try:
        yield
    except BaseException as error:
        failure = f"rank {dist.get_rank()} failed with {type(error).__name__}: {error}" if groups else None
        with suppress(dist.DistError):  # the store may have gone with the rank that failed first
            for first in {_verdict(group, failure) for group in groups} - {failure}:
                error.add_note(f"Before that, {first}")
        raise
    failure = None
    for group in groups:
        failure = _verdict(group, failure)
    if failure:
        raise QuantizationError(failure)


def _verdict(group: "dist.ProcessGroup", failure: str | None) -> str | None:
    """Tell the group of a failure, or wait until all have arrived or one has failed. The first failure counts.

    Frameworks that rebuild their groups hand out proxies, which have ranks but no store of their own.
    """
    members, world = dist.get_process_group_ranks(group), dist.group.WORLD
    assert world is not None
    store, place = world.get_group_store(), f"te_quant/{sha256(str(members).encode()).hexdigest()}"
    meeting = f"{place}/{store.add(f'{place}/rank {dist.get_rank()}', 1)}"
    if failure or store.add(f"{meeting}/arrived", 1) == len(members):
        verdict = store.compare_set(f"{meeting}/verdict", "", failure or _ALL_WELL).decode()
    else:
        verdict = store.get(f"{meeting}/verdict").decode()
    return None if verdict == _ALL_WELL else verdict
