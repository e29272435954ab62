"""Transformer Engine's `LayerNormLinear`, whose input quantizer sees the norm's output."""

from contextlib import AbstractContextManager
from typing import ClassVar

from te_quant.patches.dense_function import dense_forward
from te_quant.patches.swap import once
from te_quant.patches.te_function import patch_of
from te_quant.patches.te_linear import TELinear
from te_quant.quantizer import Quantizers

_patch = once(lambda: patch_of("_LayerNormLinear", dense_forward))


def layernorm_linear(quantizers: Quantizers) -> AbstractContextManager[Quantizers]:
    """A context in which this thread's `te.LayerNormLinear` layers are quantized."""
    return _patch()(quantizers)


class TELayerNormLinear(TELinear):
    classes: ClassVar[tuple[str, ...]] = ("transformer_engine.LayerNormLinear",)
    patch = staticmethod(_patch)

    def may_return_norm_output(self) -> bool:
        return self.module.return_layernorm_output
