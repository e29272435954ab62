"""Products of 16-bit matrices on a CPU that has no instructions for them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def quick_products(x: Tensor | None) -> AbstractContextManager[object]:
    """For work on the device of `x`.

    PyTorch's own loops for such a CPU take 8 to 70 times as long as its float32 GEMM. Both sum in float32.
    """
    return _InFloat32() if x is not None and x.device.type == "cpu" and slow_dtypes() else nullcontext()


@cache
def slow_dtypes() -> frozenset[torch.dtype]:
    """Those that PyTorch does not hand to oneDNN."""
    return frozenset(
        dtype
        for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
        if not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
    )


class _InFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (nn.functional.linear, torch.bmm) and not kwargs and _are_slow([x for x in args if x is not None]):
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _are_slow(operands: Sequence[Any]) -> bool:
    return (
        all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == operands[0].dtype for x in operands)
        and operands[0].dtype in slow_dtypes()
        and not torch.is_autocast_enabled("cpu")
    )
