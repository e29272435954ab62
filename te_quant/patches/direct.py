"""What our own autograd functions share, which stand in for a TE module's whole forward pass.

They exist for host time: TE's Python code takes longer than many of its GEMMs run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.numerics import fits_our_kernels
from te_quant.patches.te_releases import delays_wgrad, is_grouped_tensor, offloads_activations, values_of
from te_quant.quantizer import Quantizers


def fits_our_gemms(x: Tensor, weight: Tensor) -> bool:
    return fits_our_kernels(x) and (weight.dtype, weight.device, weight.shape[-1]) == (x.dtype, x.device, x.shape[-1])


def is_ordinary(module: Any, x: Tensor, weight: Any) -> bool:
    """Whether a call needs none of TE's other machinery. Malformed calls go to TE too, which words the error."""
    return (
        (type(weight) is torch.nn.Parameter or is_grouped_tensor(weight))
        and fits_our_gemms(x, weight)
        and vars(weight).keys().isdisjoint(("__fsdp_param__", "zero_out_wgrad"))
        and not (delays_wgrad(module) or offloads_activations())
    )


def asks_for_more(options: dict[str, Any]) -> bool:
    """Whether any of a TE module's further arguments is set, such as `fp8_output` or `out`."""
    return bool(options) and any(value is not None and value is not False for value in options.values())


def without_padding(x: Tensor, counts: Tensor) -> Tensor:
    """Counts on the device may cover fewer rows than there are. The rest can hold anything, and must set no scale."""
    padding = torch.arange(x.shape[:-1].numel(), device=x.device) >= counts.sum()
    return x.masked_fill(padding.view(*x.shape[:-1], 1), 0)


def require_version(tensor: Tensor, version: int | None) -> None:
    """The check that autograd makes only of the tensors that it saves itself."""
    if tensor._version != version:
        raise RuntimeError("a weight or an input was modified by an inplace operation between forward and backward.")


class Weights(NamedTuple):
    """A layer's weights in one call, and where their gradients go."""

    tensors: list[Any]
    """The parameters: one matrix, one for each expert, or one stack of all experts."""
    trained: bool
    fused: bool
    """Gradients go into each weight's `main_grad`, and replace it if `overwrite` is set."""
    overwrite: bool
    version: int | None

    @staticmethod
    def of(tensors: list[Tensor], fused: bool = False, is_first_microbatch: bool | None = None) -> "Weights":
        trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        overwrite = bool(is_first_microbatch) or getattr(tensors[0], "overwrite_main_grad", False)
        version = tensors[0]._version if torch.is_grad_enabled() else None
        return Weights(tensors, trained, fused, overwrite, version)

    @property
    def is_stack(self) -> bool:
        return self.tensors[0].dim() == 3

    def matrices(self) -> list[Tensor]:
        return list(values_of(self.tensors[0])) if self.is_stack else self.tensors

    def require_unchanged(self) -> None:
        require_version(self.tensors[0], self.version)

    def in_graph(self, quantizers: Quantizers, x: Tensor) -> list[Tensor]:
        """Each weight in the graph costs a node and a hook, which over many experts take longer than the GEMMs."""
        needed = quantizers.switches.gradient_hooks or not self.fused or not x.requires_grad
        return self.tensors if self.trained and needed else []

    def main_grads(self) -> list[Tensor]:
        trained = next(tensor for tensor in self.tensors if tensor.requires_grad)
        if self.is_stack:
            return list(trained.main_grad.view(trained.shape))
        return [w.main_grad if w.requires_grad else torch.empty_like(trained.main_grad) for w in self.tensors]

    def dummy_gradients(self) -> Sequence[Tensor | None]:
        """Megatron's DDP needs some gradient to start its reduction, and ignores its values once told so."""
        watched = [tensor for tensor in self.tensors if hasattr(tensor, "grad_added_to_main_grad")]
        if not watched:
            return [None] * len(self.tensors)
        for tensor in watched:
            tensor.grad_added_to_main_grad = True
        first = watched[0]
        dummy = torch.empty(first.shape, dtype=first.dtype, device=first.device)
        return dummy.expand(len(self.tensors), *first.shape).unbind() if len(self.tensors) > 1 else (dummy,)
