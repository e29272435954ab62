"""Reading and changing weights outside a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from te_quant.errors import QuantizationError
from te_quant.quantizer import Quantizers
from te_quant.structure import Model, walk


def wait_for_weights(module: nn.Module) -> None:
    """Finish Megatron's overlapped gather of this module's own parameters, as its forward pass would."""
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "__qualname__", "").startswith("DistributedDataParallel._make_forward_pre_hook"):
            hook(module)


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
    for place in places:
        wait_for_weights(place.module)
    try:
        with torch.no_grad():
            yield
    finally:
        for place in places:
            if isinstance(place.module, Quantizers):
                place.module.site.weights_changed()
