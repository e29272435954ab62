"""Layers for inference that multiply by packed weights. The modules that hold them keep their classes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.packed import PackedWeight
from te_quant.patches.fused_experts import run_experts
from te_quant.patches.layer import quantize_activation
from te_quant.quantizer import Quantizers
from te_quant.structure import Model, is_a, modules
from te_quant.weights.offload import forward_name


class Piece(nn.Module):
    """Some or all rows of a weight. `order` gives the input feature of each column, where GPTQ has sorted them."""

    order: Tensor | None

    def __init__(self, weight: PackedWeight, order: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("order", order)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.weight.linear(x if self.order is None else x.index_select(-1, self.order), bias)


class PackedGemm(nn.Module):
    """Takes the place of a weight parameter, with the layer's input and output quantizers.

    `matrices` has one entry, or one for each expert. An entry has several pieces where a checkpoint
    stores a weight as several modules, as it does an expert's gate and up projections.
    """

    matrices: Any
    _like: Tensor

    def __init__(self, matrices: Sequence[Sequence[Piece]], quantizers: Quantizers, replaced: Tensor) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(map(nn.ModuleList, matrices))
        self.quantizers, self.shape = quantizers, replaced.shape
        like = torch.empty(0, dtype=replaced.dtype, device=next(self.buffers()).device)
        self.register_buffer("_like", like, persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """That of the weight that this replaces, which model code reads. It follows casts of the model."""
        return self._like.dtype

    @property
    def device(self) -> torch.device:
        return self._like.device

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _multiply(self.matrices[0], self._quantize("input", x), bias)
        return self._quantize("output", y)

    def grouped(self, x: Tensor, counts: Tensor, biases: Tensor | None) -> Tensor:
        """For rows that are sorted by expert, with this many for each."""
        if self.quantizers.switches.observer is not None:
            self.quantizers.switches.observer.count(counts)
        outputs = [
            _multiply(self.matrices[expert], rows, None if biases is None else biases[expert])
            for expert, rows in enumerate(self._quantize("input", x).split(counts.tolist()))
            if len(rows) or (expert == 0 and not len(x))
        ]
        return self._quantize("output", torch.cat(outputs))

    def _quantize(self, kind: str, x: Tensor) -> Tensor:
        quantizers = self.quantizers
        idle = kind not in quantizers.formats and quantizers.switches.observer is None
        return x if idle else quantize_activation(quantizers, kind, x)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        """The module's own forward pass runs, and its one use of the weight ends up here."""
        if function is nn.functional.linear:
            x, weight, *bias = args
            return weight.forward(x, *bias, **kwargs or {})
        if function is torch.addmm:  # Conv1D
            bias, x, weight = args
            return weight.forward(x, bias)
        if function is nn.functional.embedding:
            ids, weight, *_ = args
            return weight.matrices[0][0].weight.embedding(ids, weight.dtype)
        name = next((arg.quantizers.site.name for arg in args if isinstance(arg, cls)), "a packed layer")
        raise QuantizationError(f"{name}: the model passes its packed weight to {function.__name__}; skip this layer.")


def _multiply(pieces: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    if len(pieces) == 1:
        return pieces[0].forward(x, bias)
    y = torch.cat([piece.forward(x) for piece in pieces], -1)
    return y if bias is None else y + bias


class _ExpertsForward:
    """The forward pass of fused experts, one or both of whose weights are packed."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self.module, self._multiply, hidden_states, top_k_index, top_k_weights)

    def _multiply(self, gemm: str, x: Tensor, counts: Tensor) -> Tensor:
        weight = getattr(self.module, gemm)
        biases = getattr(self.module, f"{gemm}_bias") if self.module.has_bias else None
        if isinstance(weight, PackedGemm):
            return weight.grouped(x, counts, biases)
        stack, parts = weight.mT if self.module.is_transposed else weight, x.split(counts.tolist())
        return torch.cat(
            list(map(nn.functional.linear, parts, stack, [None] * len(parts) if biases is None else biases))
        )


class _LinearForward:
    """ZeRO-3 replaces `F.linear` for good, with a function that knows only tensors."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, input: Tensor) -> Tensor:
        return self.module.weight.forward(input, self.module.bias)


def install(module: nn.Module, parameter: str, gemm: PackedGemm) -> None:
    """Put a packed weight in the place of one of a module's parameters."""
    del module._parameters[parameter]
    module.add_module(parameter, gemm.train(module.training))
    if len(gemm.shape) == 3:
        vars(module)[forward_name(module)] = _ExpertsForward(module)
    elif type(module).forward is nn.Linear.forward:
        vars(module)[forward_name(module)] = _LinearForward(module)


def forbid_save_pretrained(model: Model) -> None:
    """transformers would write a checkpoint that loads with random weights in place of the packed ones."""
    for module in modules(model):
        if is_a(module, "transformers.PreTrainedModel"):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise QuantizationError("save_pretrained cannot write packed weights; use te_quant.export.")
