"""Reading and changing weights outside a forward pass."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from te_quant.errors import QuantizationError
from te_quant.quantizer import Quantizers
from te_quant.structure import Model, is_sharded, modules, walk
from te_quant.weights import fsdp, offload, zero
from te_quant.weights.whereabouts import comes_and_goes, is_away

_OPEN: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
"""The modules whose weights have been fetched, and whether those will be written back."""


def wait_for_weights(*modules: nn.Module) -> None:
    """Finish Megatron's overlapped gather of these modules' own parameters, and leave it to gather as it would."""
    buckets: dict[Any, None] = {}
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            if getattr(hook, "__qualname__", "").startswith("DistributedDataParallel._make_forward_pre_hook"):
                by_parameter = inspect.getclosurevars(hook).nonlocals["self"].param_to_bucket_group
                buckets |= {by_parameter[p]: None for p in module.parameters(recurse=False) if p in by_parameter}
    for bucket in buckets:
        # Between backward and the optimizer's step, a gather must not count as the one after that step.
        dispatched = bucket.param_gather_dispatched
        bucket.finish_param_sync(skip_next_bucket_dispatch=True)
        bucket.param_gather_dispatched = dispatched


@contextmanager
def weight_access(module: Model, *, write: bool = True, recurse: bool = True) -> Iterator[None]:
    """A context, without grad, in which the module's weights are whole and up to date, and can be changed in place.

    Offloaded and sharded weights are fetched, and on leaving are written back, unless `write` is off. Without
    `recurse`, those of submodules stay where they are. If weights are sharded, or Megatron overlaps their gather,
    all data-parallel ranks must enter it. An optimizer's master copies do not see a change until they are refreshed.
    """
    places = walk(module)
    wanted = [place for place in places if recurse or place.parent is None]
    for place in wanted:
        if write and _OPEN.get(place.module) is False:
            raise QuantizationError(f"{place.label}: its weights were fetched with write=False; leave that context.")
    fetched = [place.module for place in wanted if place.module not in _OPEN]
    fetched = [each for each in fetched if comes_and_goes(each) or offload.TIES in vars(each)]
    with ExitStack() as stack:
        if fetched:
            offload.note_ties(places)
            for fetch in (offload.brought_in, zero.gathered, fsdp.unsharded):
                stack.enter_context(fetch(fetched, write))
        for each in fetched:
            _OPEN[each] = write
            stack.callback(_OPEN.pop, each)
        for place in wanted:
            if any(parameter.is_meta for parameter in place.module.parameters(recurse=False)):
                raise QuantizationError(f"{place.label}: its weights are on the meta device; load them first.")
        wait_for_weights(*(place.module for place in wanted))
        for place in places:
            if write and isinstance(place.module, Quantizers):
                stack.callback(place.module.site.weights_changed)
        with torch.no_grad():
            yield


@contextmanager
def runnable(model: Model) -> Iterator[None]:
    """A context in which any part of a sharded model can run without grad, even before `deepspeed.initialize`."""
    sharded = [module for module in modules(model) if is_sharded(module) and module._parameters]
    with ExitStack() as stack:
        stack.callback(fsdp.reshard, sharded)
        stack.enter_context(zero.without_backward_hooks(modules(model) if sharded else []))
        for module in sharded:
            access = stack.enter_context(ExitStack())

            def fetch(module: nn.Module, args: object, access: ExitStack = access) -> None:
                if is_away(module):  # the library's own hooks have had their turn
                    access.enter_context(weight_access(module, write=False, recurse=False))

            stack.enter_context(module.register_forward_pre_hook(fetch))
            stack.enter_context(module.register_forward_hook(lambda *_, a=access: a.close(), always_call=True))
        yield
