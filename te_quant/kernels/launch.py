"""Launching kernels with little host time, on one tensor or on a list of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16

_captured: set[Tensor] = set()
"""Tables that a CUDA graph reads at each replay, and that must therefore outlive the cache."""


class Launcher:
    """A kernel with its compile-time arguments bound.

    Triton inspects every argument of every launch, which takes longer than most of our kernels run.
    A launcher goes through that once per device. In return, every call must pass the same types,
    integers must be marked `do_not_specialize`, and pointers either `aligned` or exempted.
    """

    def __init__(self, kernel: Any, constants: dict[str, Any], **options: Any) -> None:
        self.kernel = kernel
        self.constants = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self.options = {"enable_fp_fusion": True} | options  # Triton's default depends on its release
        self._compiled: dict[int, Any] = {}

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        device = arguments[0].get_device()
        compiled = self._compiled.get(device)
        if compiled is not None and device == torch._C._cuda_getDevice():
            stream, no_hooks = torch._C._cuda_getCurrentRawStream(device), (None, None, None)
            compiled.run(
                *grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *arguments, *self.constants
            )
        else:
            with torch.cuda.device(device):
                self._compiled[device] = self.kernel[grid](*arguments, *self.constants, **self.options)


def current_stream(x: Tensor) -> int:
    return 0 if x.is_cpu else torch._C._cuda_getCurrentRawStream(x.get_device())


def is_aligned(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0


def aligned(x: Tensor) -> Tensor:
    """`x`, copied if the kernels' wide loads could not read it where it is."""
    return x if is_aligned(x) else x.detach().clone(memory_format=torch.contiguous_format)


def addresses(matrices: Sequence[Tensor]) -> Tensor:
    """A table on the device through which one launch reaches separate tensors."""
    table = _table(tuple(map(Tensor.data_ptr, matrices)), matrices[0].device)
    if table.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(table)
    return table


@lru_cache(maxsize=8192)
def _table(pointers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(pointers, dtype=torch.int64, device=device)


def locate(x: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The `first` and `table` arguments of `matrix_start`, for one tensor or for a list of matrices."""
    if isinstance(x, Tensor):
        return aligned(x), None
    if all(map(is_aligned, x)):
        return x[0], addresses(x)
    return torch.stack(tuple(x)), None


@triton.jit
def matrix_start(first, table, index, size):
    """The address of matrix `index`: from the table if there is one, else `size` elements apart."""
    if table is None:
        start = first + index.to(tl.int64) * size
    else:
        start = tl.multiple_of(tl.load(table + index).to(first.dtype), 16)
    return start
