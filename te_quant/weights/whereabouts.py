"""What can be said of weights without fetching them."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.structure import is_a, is_sharded
from te_quant.weights.fsdp import shards
from te_quant.weights.offload import offload_hook, tied_slots
from te_quant.weights.zero import is_partitioned


def comes_and_goes(module: nn.Module) -> bool:
    """Whether the module's own weights are offloaded or sharded between forward passes."""
    return is_sharded(module) or offload_hook(module) is not None


def is_away(module: nn.Module) -> bool:
    """Whether it takes `weight_access` to read the module's own weights just now."""
    return offload_hook(module) is not None or any(map(_is_part, module._parameters.values()))


def _is_part(parameter: Tensor | None) -> bool:
    return is_partitioned(parameter) or is_a(parameter, "torch.DTensor")


def shape_of(parameter: Any) -> Any:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def whole_or_meta(parameter: Tensor) -> Tensor:
    """A sharded parameter as an offloaded one is: with its whole shape, on the meta device."""
    return torch.empty(shape_of(parameter), dtype=parameter.dtype, device="meta") if _is_part(parameter) else parameter


def compute_device(module: nn.Module) -> torch.device:
    """Where the module's forward pass has its weights."""
    if hook := offload_hook(module):
        return torch.device(hook.execution_device)
    parameters = [parameter for parameter in module.parameters() if not parameter.is_meta]
    if parameters and is_a(parameters[0], "torch.DTensor") and (found := shards([module])):
        return found[0].record.device
    return parameters[0].device if parameters else torch.device("cpu")


def identity(module: nn.Module, name: str) -> Hashable:
    """The same for tied tensors, and for no others. Ask outside `weight_access`."""
    slot = tied_slots(module, name)[0]
    return slot if offload_hook(slot[0]) else id(getattr(*slot))
