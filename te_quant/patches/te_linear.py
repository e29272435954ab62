"""Transformer Engine's `Linear`."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch

from te_quant.patches.dense_function import dense_forward
from te_quant.patches.layer import ParallelLayer
from te_quant.patches.swap import once
from te_quant.patches.te_function import ForModule, patch_of
from te_quant.patches.te_releases import has_fp8_classes
from te_quant.quantizer import Quantizers

_patch = once(lambda: patch_of("_Linear", dense_forward))


def linear(quantizers: Quantizers) -> AbstractContextManager[Quantizers]:
    """A context in which this thread's `te.Linear` layers are quantized."""
    return _patch()(quantizers)


class TELinear(ParallelLayer):
    classes: ClassVar[tuple[str, ...]] = ("transformer_engine.Linear",)
    patch = staticmethod(_patch)

    def parts(self) -> list[torch.Tensor]:
        """With `parameters_split`, the weight is several parameters."""
        return [getattr(self.module, name) for name in self.module.weight_names]

    def weights(self) -> Any:
        parts = self.parts()
        return parts[0] if len(parts) == 1 else torch.cat([part.detach() for part in parts])

    def assign(self, expert: int, matrix: torch.Tensor) -> None:
        for part, rows in zip(self.parts(), matrix.split([len(part) for part in self.parts()]), strict=True):
            part.detach().copy_(rows)

    def biases(self) -> list[torch.Tensor]:
        return [getattr(self.module, name) for name in self.module.bias_names] if self.module.use_bias else []

    def refusal(self) -> str | None:
        self.patch()  # an unknown release raises
        if getattr(self.module, "primary_weights_in_fp8", False):
            return "its parameters are stored in FP8; build the model without FP8 parameters"
        if self.quantizers.fp8_gradients and not has_fp8_classes():
            return "fp8_gradients needs Transformer Engine 2.9 or later; turn it off"
        return None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self.patch()(ForModule(self.module, self.quantizers)):
            return self.plain(*args, **kwargs)
