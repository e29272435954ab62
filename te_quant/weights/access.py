"""Reading and changing weights outside a forward pass."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from te_quant.errors import QuantizationError
from te_quant.quantizer import Quantizers
from te_quant.structure import Model, walk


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
def weight_access(module: Model) -> Iterator[None]:
    """A context, without grad, in which the module's weights are up to date and can be read and changed.

    With Megatron's overlapped parameter gather, all data-parallel ranks must enter it. An optimizer's
    master copies do not see a change until its `reload_model_params` is called.
    """
    places = walk(module)
    for place in places:
        if any(parameter.is_meta for parameter in place.module.parameters(recurse=False)):
            raise QuantizationError(f"{place.label}: its weights are on the meta device; load them first.")
    wait_for_weights(*(place.module for place in places))
    try:
        with torch.no_grad():
            yield
    finally:
        for place in places:
            if isinstance(place.module, Quantizers):
                place.module.site.weights_changed()
