"""Transformer Engine's `GroupedLinear`.

TE launches each GEMM once per expert. Where it can, this patch replaces the module's whole forward
pass by one launch per GEMM. Everywhere else TE's own function runs, on quantized operands.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from te_quant.patches.direct import Weights, asks_for_more, is_ordinary, without_padding
from te_quant.patches.layer import Layer
from te_quant.patches.swap import once
from te_quant.patches.te_function import patch_of, refuse_fp8_autocast
from te_quant.patches.te_linear import TELinear
from te_quant.patches.te_releases import Layout, values_of
from te_quant.quantizer import Quantizers

Splits = Tensor | list[int]

LARGEST_PRODUCT = 2**36
"""Tokens x inputs x outputs of the average expert. Above this, cuBLAS's faster GEMMs hide TE's launches."""


_patch = once(lambda: patch_of("_GroupedLinear", _grouped_forward))


def grouped_linear(quantizers: Quantizers) -> AbstractContextManager[Quantizers]:
    """A context in which this thread's `te.GroupedLinear` layers are quantized, each expert with its own scales."""
    return _patch()(quantizers)


class TEGroupedLinear(TELinear):
    classes = ("transformer_engine.GroupedLinear",)
    patch = staticmethod(_patch)

    def weights(self) -> list[Tensor]:
        return Weights.of(_parameters(self.module, "weight")).matrices()

    assign = Layer.assign

    def biases(self) -> list[Tensor]:
        return [values_of(bias).flatten() for bias in _parameters(self.module, "bias")] if self.module.use_bias else []

    def refusal(self) -> str | None:
        if getattr(self.module, "num_virtual_experts", 0):
            return "it has virtual experts, whose weights change between microbatches; turn them off"
        return super().refusal()

    def run(self, inp: Tensor, m_splits: Splits, *args: Any, **kwargs: Any) -> Any:
        observer, format = self.switches.observer, self.quantizers.formats.get("input")
        if observer is not None:
            observer.count(m_splits)
        watched = observer is not None or self.switches.follower is not None
        sets_a_scale = watched or (format is not None and format.has_tensor_scale and not format.calibrated)
        if sets_a_scale and isinstance(m_splits, Tensor) and m_splits.device == inp.device:
            inp = without_padding(inp, m_splits)
        return super().run(inp, m_splits, *args, **kwargs)


@cache
def _names(kind: str, count: int) -> list[str]:
    return [f"{kind}{index}" for index in range(count)]


def _parameters(module: Any, kind: str) -> list[Tensor]:
    """One for each expert, or from 2.14 on maybe one for all."""
    if (single := module._parameters.get(kind)) is not None:
        return [single]
    return list(map(module._parameters.__getitem__, _names(kind, module.num_gemms)))


def _grouped_forward(
    te: Layout,
    quantizers: Quantizers,
    module: Any,
    inp: Tensor,
    m_splits: Splits,
    is_first_microbatch: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The module's result, or None if TE must run it."""
    parameters = _parameters(module, "weight")
    if args or asks_for_more(kwargs) or not _takes_one_launch(module, inp, m_splits, parameters[0]):
        return None
    refuse_fp8_autocast(te, quantizers)
    from te_quant.patches.grouped_function import grouped_forward

    biases = _parameters(module, "bias") if module.use_bias else []
    weights = Weights.of(parameters, module.fuse_wgrad_accumulation, is_first_microbatch)
    output = grouped_forward(quantizers, inp, m_splits, weights, torch.stack(biases) if module.apply_bias else None)
    if module.return_bias:
        return output, biases or [getattr(module, name) for name in _names("bias", module.num_gemms)]
    return output


def _takes_one_launch(module: Any, x: Tensor, splits: Splits | Sequence[int], weight: Tensor) -> bool:
    if not is_ordinary(module, x, weight) or "bias" in module._parameters or len(splits) != module.num_gemms:
        return False
    if isinstance(splits, Tensor):
        if not splits.is_cpu:
            return True
        splits = splits.tolist()
    if x.numel() * weight.shape[-2] > LARGEST_PRODUCT * module.num_gemms:
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph cannot hold the copy of the counts
        return False
    return min(splits) >= 0 and sum(splits) * x.shape[-1] == x.numel()
