"""Measuring and fake-quantizing tensors: Triton kernels on CUDA, the plain definition elsewhere."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats import Format, encoded, reference
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Codes, Matrices

_CPU_ELEMENTS = 2**18
TRITON_DEVICES = {"cuda"}
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def uses_triton(x: Tensor) -> bool:
    # Not `is_cuda`, which is true of every tensor while Megatron runs on the CPU.
    return x.device.type in TRITON_DEVICES


def fits_our_kernels(x: Tensor) -> bool:
    """Whether this is a 16-bit operand on a GPU, to be multiplied as it is."""
    return type(x) is Tensor and uses_triton(x) and x.dtype in DTYPES[:2] and not torch.is_autocast_enabled()


def rows_at_a_time(x: Tensor, multiple: int = 1) -> int:
    """Of [..., row, column]: all on a GPU, and on a CPU so few that their intermediates stay in the cache."""
    rows = x.shape[-2]
    return max(rows, 1) if uses_triton(x) else max(_CPU_ELEMENTS * rows // max(x.numel() * multiple, 1), 1) * multiple


@cache
def kernels(file: str = "quantize") -> Any:
    return import_module(f"te_quant.kernels.{file}")


def measure(x: Matrices, per_row: bool = False, into: Tensor | None = None) -> Tensor:
    """Extents as [matrix, row or 1, 1, 2]; see `reference.measure`. An empty tensor reaches nowhere."""
    one = x if isinstance(x, Tensor) else x[0]
    if one.numel() == 0:
        shape = (1 if one is x else len(x), one.shape[:-1].numel() if per_row else 1, 1, 2)
        return one.new_zeros(shape, dtype=torch.float32) if into is None else into
    return (kernels() if uses_triton(one) else reference).measure(x, per_row, into)


def round_trip(
    x: Matrices,
    format: Format,
    whole: Tensor | None = None,
    blocks: Tensor | None = None,
    in_place: bool = False,
    codes: Codes | None = None,
    codes_only: bool = False,
) -> Tensor:
    """`reference.fake_quantize`, without gradient. Extents that are not given are taken from `x`."""
    one = x if isinstance(x, Tensor) else x[0]
    _require_fit(one, format)
    if one.numel() == 0:
        return x.detach() if isinstance(x, Tensor) else torch.stack(tuple(x)).detach()
    backend = kernels() if uses_triton(one) else reference
    if whole is None and format.has_tensor_scale:
        whole = backend.measure(x)
    return backend.fake_quantize(x, format, whole, blocks, in_place, codes, codes_only)


def encode(x: Matrices, format: Format, whole: Tensor | None = None, blocks: Tensor | None = None) -> Encoded:
    """The codes and scales behind `round_trip`, of one matrix or of a stack of experts."""
    one = x if isinstance(x, Tensor) else x[0]
    _require_fit(one, format)
    if whole is None and format.has_tensor_scale:
        whole = measure(x)
    return (kernels() if uses_triton(one) else encoded).encode_matrices(x, format, whole, blocks)


def decoded(codes: Codes, format: Format, dtype: torch.dtype) -> Tensor:
    """The values that `round_trip` gives together with these codes."""
    return (kernels("decode") if uses_triton(codes.codes) else reference).values_of_codes(codes, format, dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor, keep: bool = True) -> None:
    """Add a product of 16- or 32-bit matrices to a float32 one, or without `keep` replace that."""
    if left.device.type == "cuda" and left.itemsize == 2:
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=int(keep), out=total)
    else:
        total.addmm_(left.float(), right.float(), beta=int(keep))


def _require_fit(x: Tensor, format: Format) -> None:
    if x.dtype not in DTYPES:
        raise QuantizationError(f"cannot quantize a tensor of {x.dtype}; cast it to a 16- or 32-bit float.")
    if x.shape[-1] % format.width_multiple:
        raise QuantizationError(f"{format.misfit(x.shape[-1], 'columns')}.")


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`, with the gradient of the identity."""
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, function)
    return function(x)
