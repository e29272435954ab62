"""Transformer Engine's `LayerNormLinear`, whose input quantizer sees the norm's output."""

from contextlib import AbstractContextManager
from typing import Any

from te_quant.patches.dense_function import forward_target
from te_quant.patches.swap import Swap, once
from te_quant.patches.te_function import function_target
from te_quant.patches.te_linear import TELinear
from te_quant.quantizer import Quantizers


@once
def _swap() -> Swap[Quantizers]:
    return Swap(function_target("_LayerNormLinear"), forward_target("_LayerNormLinear"))


def layernorm_linear(quantizers: Quantizers) -> AbstractContextManager[Quantizers]:
    """A context in which this thread's `te.LayerNormLinear` layers are quantized."""
    return _swap()(quantizers)


class TELayerNormLinear(TELinear):
    classes = ("transformer_engine.LayerNormLinear",)
    function = "_LayerNormLinear"

    def may_return_norm_output(self) -> bool:
        return self.module.return_layernorm_output

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with layernorm_linear(self.quantizers):
            return self.plain(*args, **kwargs)
