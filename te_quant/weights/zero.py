"""Weights that DeepSpeed's ZeRO-3 has partitioned. DeepSpeed is imported only for a model that has some."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from te_quant.collectives import reduce_max, spanning
from te_quant.errors import QuantizationError
from te_quant.numerics import measure


def is_partitioned(parameter: Any) -> bool:
    """Whether its values are elsewhere just now."""
    return hasattr(parameter, "ds_status") and parameter.ds_status.name != "AVAILABLE"


@contextmanager
def gathered(modules: Sequence[nn.Module], write: bool) -> Iterator[None]:
    """The modules' own parameters, whole. With `write`, each rank then keeps its part of the first rank's values."""
    owners: dict[Any, nn.Module] = {p: module for module in modules for p in module.parameters(recurse=False)}
    # A tied weight may be whole already, and DeepSpeed refuses to gather one twice.
    parameters = [p for p in owners if hasattr(p, "ds_id") and "te_quant_gathered" not in vars(p)]
    if not parameters:
        yield
        return
    from deepspeed import zero

    for parameter in parameters:
        if parameter.ds_status.name == "INFLIGHT" or parameter.ds_active_sub_modules:
            _end_prefetch(owners[parameter])
    with ExitStack() as restore:
        for parameter in parameters:  # one by one: given several, 0.18 waits only for the last, which gloo may reorder
            restore.enter_context(zero.GatheredParameters([parameter], modifier_rank=0 if write else None))
            parameter.te_quant_gathered = True
            restore.callback(delattr, parameter, "te_quant_gathered")
        yield
        if write and any(map(is_partitioned, parameters)):
            raise QuantizationError(
                "DeepSpeed partitioned the weights again inside weight_access, which drops changes to them; "
                "run the model outside it."
            )


def _end_prefetch(module: nn.Module) -> None:
    """A forward pass without a backward pass leaves behind what DeepSpeed fetched for that."""
    for hook in map(inspect.unwrap, module._forward_pre_hooks.values()):
        if getattr(hook, "__name__", "") == "_pre_forward_module_hook":
            inspect.getclosurevars(hook).nonlocals["self"].partition_all_parameters()


@contextmanager
def without_backward_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Even without grad they replace each input and output by an alias, and calibration follows tensors by identity."""
    with ExitStack() as restore:
        for hooks in (hooks for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks)):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__name__", "") in ("_pre_backward_module_hook", "_post_backward_module_hook"):
                    restore.callback(hooks.__setitem__, key, hook)
                    hooks[key] = lambda *args: None
        yield


def measure_partitioned(name: str, parameter: Any) -> Tensor:
    """The whole weight's extent, from each rank's part. Gathering it would upset a forward pass's prefetching."""
    if not is_partitioned(parameter):
        return measure(parameter)
    part, group = parameter.ds_tensor, parameter.ds_process_group
    if part.final_location == "nvme":
        raise QuantizationError(
            f"{name}: its weight is on NVMe when the layers that share its scale need it; "
            "offload parameters to the CPU, or use a format without a scale for the whole tensor."
        )
    unpadded = part.detach()[: max(parameter.ds_numel - group.rank() * len(part), 0)]
    row = parameter.new_zeros((1, 16))  # the part may be in CPU memory, and has a length that no kernel is built for
    if len(unpadded):
        row[0, 0], row[0, 1] = unpadded.aminmax()
    return reduce_max(measure(row), spanning(group))
