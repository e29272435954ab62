"""The two ways in which ranks agree: on a maximum, and on whether anything went wrong."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
    for group in groups:
        on_wire = values if values.is_cuda or dist.get_backend(group) != "nccl" else values.cuda()
        dist.all_reduce(on_wire.view(torch.int32), dist.ReduceOp.MAX, group)
        if on_wire is not values:
            values.copy_(on_wire)
    return values


@contextmanager
def together(groups: Groups) -> Iterator[None]:
    """An error in this block on any rank of the grid that the groups span is raised on all of them.

    The verdict travels through the groups' key-value stores and not by a collective. So a rank that
    failed waits for nobody, which matters when its peers are stuck in a collective that it never joined.
    """
    try:
        yield
    except BaseException as error:
        for group in groups:
            _verdict(group, f"rank {dist.get_rank()} failed with {type(error).__name__}: {error}")
        raise
    failure = None
    for group in groups:
        failure = _verdict(group, failure)
    if failure:
        raise QuantizationError(failure)


def _verdict(group: "dist.ProcessGroup", failure: str | None) -> str | None:
    """Tell the group of a failure, or wait until all have arrived or one has failed."""
    store = group.get_group_store()
    meeting = f"te_quant/{store.add(f'te_quant/rank {group.rank()}', 1)}"
    if failure or store.add(f"{meeting}/arrived", 1) == group.size():
        store.set(f"{meeting}/verdict", failure or _ALL_WELL)
        return failure
    verdict = store.get(f"{meeting}/verdict").decode()
    return None if verdict == _ALL_WELL else verdict
