"""Running Megatron-Core, which is written for CUDA alone, on a machine without a GPU.

This changes torch for the rest of the process. Call `enable` before importing Megatron.
"""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like"),
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _StreamOrEvent:
    cuda_stream = 0
    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or self


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with any CUDA device among its arguments replaced by the CPU."""

    @wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if type(device := kwargs.get("device")) is int or _is_cuda(device):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*("cpu" if _is_cuda(arg) else arg for arg in args), **kwargs)

    return redirected


def _all_gather(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
    if async_op or len({part.shape for part in parts}) == 1:
        return dist.distributed_c10d.all_gather(parts, own, group, async_op)
    for rank, part in enumerate(parts):
        dist.broadcast(part.copy_(own) if rank == dist.get_rank(group) else part, group=group, group_src=rank)
    return None


def _reduce_scatter(own: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
    dist.all_reduce(total := torch.cat(parts), group=group)
    own.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


@cache
def enable() -> None:
    """Make the CPU answer to everything that Megatron asks of CUDA."""
    with torch.device("meta"):  # its first use lists torch's factories, which must not be the wrappers below
        torch.empty(0)
    # Megatron compiles small helpers, and neither compiler can see through the wrappers below.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import_module("torch._dynamo")
    _replace(torch.jit, script=lambda function, *args, **kwargs: function)

    # Wrappers and not a TorchFunctionMode, which is off during backward.
    _replace(torch, **{name: on_cpu(getattr(torch, name)) for name in _FACTORIES})
    _replace(torch.Tensor, **{name: on_cpu(getattr(torch.Tensor, name)) for name in ("to", "new_empty", "new_zeros")})
    convert = torch.Tensor.type

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return convert(tensor, *args, **kwargs) if args or kwargs else convert(tensor).replace(".", ".cuda.", 1)

    same = lambda tensor, *args, **kwargs: tensor  # noqa: E731
    _replace(
        torch.Tensor, cuda=same, pin_memory=same, is_cuda=property(_always(True)), record_stream=_nothing, type=type_
    )
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    properties = SimpleNamespace(major=8, minor=0, multi_processor_count=1, name="cpu", total_memory=2**34)
    _replace(
        torch.cuda,
        is_available=_always(True),
        device_count=_always(1),
        current_device=_always(0),
        get_device_capability=_always((properties.major, properties.minor)),
        get_device_properties=_always(properties),
        is_current_stream_capturing=_always(False),
        Stream=_StreamOrEvent,
        Event=_StreamOrEvent,
        **dict.fromkeys(("synchronize", "set_device", "_lazy_init"), _nothing),
        **dict.fromkeys(("current_stream", "default_stream"), _always(_StreamOrEvent())),
        **dict.fromkeys(("stream", "device"), _always(nullcontext())),
    )

    # A CUDA build of torch would believe the above, and its optimizers would ask the driver.
    _replace(torch.accelerator, current_accelerator=_always(None))
    # Experts under both EP and TP exchange parts of different sizes, which NCCL can and gloo cannot.
    _replace(dist, all_gather=_all_gather, reduce_scatter=_reduce_scatter)

    # The CPU's generator stands in for CUDA's, so Megatron's own tracker of random states still works.
    _replace(torch.cuda.random, get_rng_state=lambda *args, **kwargs: torch.get_rng_state())
    _replace(
        torch.cuda,
        _lazy_call=lambda function, **kwargs: function(),
        default_generators=(torch.default_generator,),
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=_nothing,
        get_rng_state=torch.cuda.random.get_rng_state,
        set_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )
