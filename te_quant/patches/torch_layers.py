"""Layers that read `self.weight` in plain PyTorch: `nn.Linear`, `Conv1D`, embeddings and Megatron's routers."""

from typing import Any, ClassVar

from torch import Tensor, nn

from te_quant.patches.layer import Layer, ParallelLayer
from te_quant.patches.stand_in import stand_in
from te_quant.structure import class_name, is_a


class TorchLinear(Layer):
    classes: ClassVar[tuple[str, ...]] = ("torch.Linear",)

    def refusal(self) -> str | None:
        author = next(cls for cls in type(self.module).__mro__ if "forward" in vars(cls))
        if class_name(author) not in self.classes or "forward" in vars(self.module):
            return f"{type(self.module).__name__} has its own forward pass, which te_quant cannot see into"
        return None

    def run(self, input: Tensor) -> Tensor:
        self.switches.path = "PyTorch"
        with stand_in(self.quantizers, self.matrices()[0]) as weight:
            output = nn.functional.linear(self.quantize("input", input), weight, self.module.bias)
        return self.quantize("output", output)


class Conv1D(TorchLinear):
    """GPT-2's linear layer, which stores its weight as [in, out]."""

    classes = ("transformers.Conv1D",)

    def weights(self) -> Tensor:
        return self.module.weight.T

    def run(self, x: Tensor) -> Tensor:
        return super().run(x)


class Embedding(ParallelLayer):
    """Its input is token ids, so only its weight is quantized."""

    classes: ClassVar[tuple[str, ...]] = ("torch.Embedding", "megatron.VocabParallelEmbedding")
    observed: ClassVar[tuple[str, ...]] = ()

    def find_split(self) -> str | None:
        return "column" if is_a(self.module, "megatron.VocabParallelEmbedding") else None

    def refusal(self) -> str | None:
        if getattr(self.module, "max_norm", None) is not None:
            return "max_norm would renormalize the quantized copy and not the weight; turn it off"
        return None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.switches.path = "PyTorch"
        # An instance attribute hides the parameter from the module's code, and from nothing else.
        with stand_in(self.quantizers, self.module._parameters["weight"]) as weight:
            vars(self.module)["weight"] = weight
            try:
                return self.plain(*args, **kwargs)
            finally:
                vars(self.module).pop("weight", None)


class Router(Embedding):
    """Its output is a choice of experts, so only its weight and input are quantized."""

    classes = ("megatron.Router",)
    observed = ("input",)

    def run(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().run(self.quantize("input", input), *args, **kwargs)
