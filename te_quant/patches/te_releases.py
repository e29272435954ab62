"""All that differs between Transformer Engine's releases, found by name and never by version number."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import takewhile
from typing import Any

from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats.reference import Matrices
from te_quant.patches.swap import once
from te_quant.structure import is_a

SUPPORTED = "1.9 to 2.22"

FUNCTIONS = {
    "_Linear": ("linear", ["weight"]),
    "_LayerNormLinear": ("layernorm_linear", ["weight"]),
    "_LayerNormMLP": ("layernorm_mlp", ["fc1_weight", "fc2_weight"]),
    "_GroupedLinear": ("grouped_linear", ["weights_and_biases"]),
}
"""TE's autograd functions, each with its file and its names for its weights."""

Name = tuple[Any, str]
"""An attribute and its owner."""


@dataclass(frozen=True)
class Layout:
    """Where one of TE's autograd functions lives, and how it is called. Positions leave out ctx."""

    namespace: Any
    function: str
    input: int
    weights: tuple[int, ...]
    """For grouped layers, where the weights begin. Biases follow them, or nothing does."""
    gemms: tuple[Name, ...]
    norm: Name | None
    activation: tuple[Name, Name] | None
    """An MLP's table of activation functions, and its GELU with a bias."""
    has_plain_kernels: bool
    """Whether the dense GEMM and the norms can be called as `dense_function` does, which is from 2.10 on."""

    @property
    def module_class(self) -> Any:
        return getattr(self.namespace, self.function[1:])

    @cached_property
    def recomputes(self) -> bool:
        """Whether backward can run part of the forward pass again by itself, as `LayerNormMLP`'s can from 2.11."""
        return "checkpoint" in inspect.signature(self.module_class).parameters

    def in_fp8_autocast(self) -> bool:
        return self.namespace.FP8GlobalStateManager.is_fp8_enabled()

    def weights_among(self, args: Sequence[Any]) -> list[Matrices]:
        """The weight of each of the function's GEMMs."""
        if self.function != "_GroupedLinear":
            return [args[position] for position in self.weights]
        tensors = args[self.weights[0] :]
        if is_grouped_tensor(tensors[0]):  # from 2.19; until then, TE splits it before the call
            return [list(values_of(tensors[0]))]
        return [list(takewhile(lambda x: x is not None and x.dim() == 2 and not is_grouped_tensor(x), tensors))]


@once
def layout(function: str) -> Layout:
    file, weights = FUNCTIONS[function]
    namespace = import_module(f"transformer_engine.pytorch.module.{file}")

    def unknown(what: str) -> QuantizationError:
        version = getattr(import_module("transformer_engine"), "__version__", "")
        return QuantizationError(
            f"Transformer Engine {version} has {what}, which te_quant does not know; it supports releases {SUPPORTED}."
        )

    def find(*candidates: str | Name) -> Name:
        for owner, name in ((namespace, name) if isinstance(name, str) else name for name in candidates):
            if owner is not None and name in vars(owner):
                return owner, name
        raise unknown(f"no {candidates[0]} in {namespace.__name__}")

    find(function)
    find("FP8GlobalStateManager")
    names = list(inspect.signature(getattr(namespace, function).forward).parameters)[1:]
    if not {"inp", *weights} <= {*names}:
        raise unknown(f"the signature {function}.forward({', '.join(names)})")
    if function == "_GroupedLinear":
        gemms = [find("general_grouped_gemm", "grouped_gemm")]
        if (native := "general_grouped_gemm_for_grouped_tensor") in vars(namespace):  # from 2.17
            gemms.append(find(native))
    else:  # in 1.x, the `tex` of the layers with a norm is a Python package of GEMMs
        gemms = [find("general_gemm", "gemm", (vars(namespace).get("tex"), "gemm"))]
    norm = find("apply_normalization", "_apply_normalization") if "Norm" in function else None
    activation = (find("_act_func"), find("bias_gelu_fused")) if function == "_LayerNormMLP" else None
    plain = gemms[0][1] == "general_gemm" and "workspace" not in inspect.signature(getattr(*gemms[0])).parameters
    positions = tuple(map(names.index, weights))
    return Layout(namespace, function, names.index("inp"), positions, tuple(gemms), norm, activation, plain)


def delays_wgrad(module: Any) -> bool:
    store = vars(module).get("wgrad_store")  # from 2.3
    return store is not None and bool(store.delay_wgrad_compute())


def offloads_activations() -> bool:
    namespace = layout("_Linear").namespace
    if "is_cpu_offload_enabled" in vars(namespace):
        return bool(namespace.is_cpu_offload_enabled())
    return bool(import_module("transformer_engine.pytorch.cpu_offload").CPUOffloadEnabled)


def is_grouped_tensor(x: object) -> bool:
    """From 2.14, the weights or the biases of all experts can be one parameter of this type."""
    return is_a(x, "transformer_engine.GroupedTensor", "transformer_engine.GroupedTensorStorage")


def values_of(stack: Any) -> Tensor:
    """A stack of experts' weights as a plain tensor that shares its memory."""
    return stack.rowwise_data.view(stack.shape) if is_grouped_tensor(stack) else stack.detach()


def as_operand(value: Tensor, weight: Any) -> Any:
    """`value` in the form and the type in which TE hands its GEMM `weight`. Under autocast, it has cast that."""
    if isinstance(weight, list | tuple):
        return list(value.to(weight[0].dtype))
    if not is_grouped_tensor(weight):
        return value.to(weight.dtype)
    return weight.make_grouped_tensor_from_rowwise_data(
        num_tensors=len(value), tensor_shape=value.shape[1:], rowwise_data=value.to(weight.rowwise_data.dtype)
    )


def has_fp8_classes() -> bool:
    return hasattr(import_module("transformer_engine.pytorch"), "Float8TensorStorage")  # from 2.9


@cache
def fp8_classes() -> tuple[Any, Any, Any]:
    """TE's holder of FP8 data, its cast with a dynamic scale, and its enum of types."""
    holder = import_module("transformer_engine.pytorch").Float8TensorStorage
    tensors = import_module("transformer_engine.pytorch.tensor.float8_tensor")
    return holder, tensors.Float8CurrentScalingQuantizer, layout("_Linear").namespace.tex.DType


def norm_forward(te: Layout, module: Any, x: Tensor, gain: Tensor, shift: Tensor | None) -> tuple[Tensor, ...]:
    """The output, the mean and the reciprocal deviation. Only where `te.has_plain_kernels`."""
    settings = x.dtype, module.normalization, module.fwd_ln_sm_margin, module.zero_centered_gamma
    y, *statistics = te.namespace.apply_normalization(x.flatten(0, -2), None, gain, shift, module.eps, None, *settings)
    return y.view(x.shape), *statistics


def norm_backward(te: Layout, module: Any, dy: Any, x: Tensor, gain: Tensor, mean: Tensor, rsigma: Tensor) -> tuple:
    """The gradients of the input, the gain and the shift."""
    tex, rows = te.namespace.tex, (dy.flatten(0, -2), x.flatten(0, -2))
    settings = gain, module.bwd_ln_sm_margin, module.zero_centered_gamma
    if module.normalization == "RMSNorm":
        (dx, dgain), dshift = tex.rmsnorm_bwd(*rows, rsigma, *settings), None
    else:
        dx, dgain, dshift = tex.layernorm_bwd(*rows, mean, rsigma, *settings)
    return dx.view(x.shape), dgain, dshift
