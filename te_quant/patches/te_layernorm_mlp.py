"""Transformer Engine's `LayerNormMLP`, whose two GEMMs are the layers `fc1` and `fc2`."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.patches.swap import once
from te_quant.patches.te_function import ForModule, patch_of
from te_quant.patches.te_layernorm_linear import TELayerNormLinear
from te_quant.quantizer import Quantizers

_patch = once(lambda: patch_of("_LayerNormMLP"))

_HIDDEN_OUTPUT = "the output of fc1 never leaves Transformer Engine; give fc1 no output format"


def layernorm_mlp(fc1: Quantizers, fc2: Quantizers) -> AbstractContextManager[Any]:
    """A context in which this thread's `te.LayerNormMLP` layers are quantized."""
    if "output" in fc1.formats:
        raise QuantizationError(f"{_HIDDEN_OUTPUT}.")
    return _patch()((fc1, fc2))


class TELayerNormMLP(TELayerNormLinear):
    classes = ("transformer_engine.LayerNormMLP",)
    patch = staticmethod(_patch)

    @staticmethod
    def gemms(module: Any) -> tuple[str, str]:
        return "fc1", "fc2"

    def parts(self) -> list[Tensor]:
        return [getattr(self.module, f"{self.place.gemm}_weight")]

    def biases(self) -> list[Tensor]:
        return [getattr(self.module, f"{self.place.gemm}_bias")] if self.module.use_bias else []

    def find_split(self) -> str | None:
        return {"fc1": "column", "fc2": "row"}[self.place.leaf] if self.module.set_parallel_mode else None

    @property
    def is_gated(self) -> bool:
        return self.place.gemm == "fc1" and self.shape()[0] != self.module.fc2_weight.shape[1]

    def refusal(self) -> str | None:
        return _HIDDEN_OUTPUT if self.place.gemm == "fc1" and "output" in self.quantizers.formats else super().refusal()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with _patch()(ForModule(self.module, (self.sibling("fc1"), self.sibling("fc2")))):
            return self.plain(*args, **kwargs)
