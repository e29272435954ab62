"""Layers that read `self.weight` in plain PyTorch: `nn.Linear`, `Conv1D`, embeddings and Megatron's routers."""

from typing import Any, ClassVar

from torch import Tensor

from te_quant.patches.layer import Layer, ParallelLayer
from te_quant.patches.stand_in import stand_in
from te_quant.patches.torch_function import linear
from te_quant.structure import class_name, is_a
from te_quant.weights.offload import forward_name
from te_quant.weights.whereabouts import whole_or_meta


class TorchLinear(Layer):
    classes: ClassVar[tuple[str, ...]] = ("torch.Linear",)
    shardable = True

    def weights(self) -> Tensor:
        return whole_or_meta(self.module.weight)

    def refusal(self) -> str | None:
        author = next(cls for cls in type(self.module).__mro__ if "forward" in vars(cls))
        own = vars(self.module).get(forward_name(self.module))
        replaced = own is not None and getattr(own, "__func__", None) is not vars(author)["forward"]
        if class_name(author) not in self.classes or replaced:
            return (
                f"{type(self.module).__name__} has its own forward pass, which te_quant cannot see into; use nn.Linear"
            )
        return None

    def run(self, input: Tensor) -> Tensor:
        return linear(self, input, self.module.weight, self.module.bias, transposed=False)


class Conv1D(TorchLinear):
    """GPT-2's linear layer, which stores its weight as [in, out]."""

    classes = ("transformers.Conv1D",)

    def weights(self) -> Tensor:
        return super().weights().T

    def run(self, x: Tensor) -> Tensor:
        return linear(self, x, self.module.weight, self.module.bias, transposed=True)


class Embedding(ParallelLayer):
    """Its input is token ids, so only its weight is quantized."""

    classes: ClassVar[tuple[str, ...]] = ("torch.Embedding", "megatron.VocabParallelEmbedding")
    observed: ClassVar[tuple[str, ...]] = ()
    shardable = True

    def weights(self) -> Tensor:
        return whole_or_meta(self.module.weight)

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
