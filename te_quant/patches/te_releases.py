"""All that differs between Transformer Engine's releases, found by name and never by version number."""

import inspect
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.patches.swap import once

SUPPORTED = "1.9 to 2.22"

_FILES = {"_Linear": "linear", "_LayerNormLinear": "layernorm_linear", "_GroupedLinear": "grouped_linear"}


@dataclass(frozen=True)
class Layout:
    """Where one of TE's autograd functions lives, and how it is called. Positions leave out ctx."""

    namespace: Any
    function: str
    input: int
    weight: int
    """For grouped layers, where the weights begin. Biases follow them, or nothing does."""
    gemm: tuple[Any, str]
    norm: tuple[Any, str] | None
    has_plain_kernels: bool
    """Whether the dense GEMM and the norms can be called as `dense_function` does, which is from 2.10 on."""

    @property
    def module_class(self) -> Any:
        return getattr(self.namespace, self.function[1:])

    def in_fp8_autocast(self) -> bool:
        return self.namespace.FP8GlobalStateManager.is_fp8_enabled()


@once
def layout(function: str) -> Layout:
    namespace = import_module(f"transformer_engine.pytorch.module.{_FILES[function]}")
    grouped = function == "_GroupedLinear"

    def unknown(what: str) -> QuantizationError:
        version = getattr(import_module("transformer_engine"), "__version__", "")
        return QuantizationError(
            f"Transformer Engine {version} has {what}, which te_quant does not know; it supports releases {SUPPORTED}."
        )

    def find(*candidates: tuple[Any, str]) -> tuple[Any, str]:
        for owner, name in candidates:
            if owner is not None and name in vars(owner):
                return owner, name
        raise unknown(f"no {candidates[0][1]} in {namespace.__name__}")

    find((namespace, function))
    find((namespace, "FP8GlobalStateManager"))
    names = list(inspect.signature(getattr(namespace, function).forward).parameters)[1:]
    weight = "weights_and_biases" if grouped else "weight"
    if "inp" not in names or weight not in names:
        raise unknown(f"the signature {function}.forward({', '.join(names)})")
    if grouped:
        gemm = find((namespace, "general_grouped_gemm"), (namespace, "grouped_gemm"))
    else:  # in 1.x, LayerNormLinear's `tex` is a Python package of GEMMs
        gemm = find((namespace, "general_gemm"), (namespace, "gemm"), (vars(namespace).get("tex"), "gemm"))
    norm = None
    if function == "_LayerNormLinear":
        norm = find((namespace, "apply_normalization"), (namespace, "_apply_normalization"))
    plain = gemm[1] == "general_gemm" and "workspace" not in inspect.signature(getattr(*gemm)).parameters
    return Layout(namespace, function, names.index("inp"), names.index(weight), gemm, norm, plain)


def delays_wgrad(module: Any) -> bool:
    store = vars(module).get("wgrad_store")  # from 2.3
    return store is not None and bool(store.delay_wgrad_compute())


def offloads_activations() -> bool:
    return bool(layout("_Linear").namespace.is_cpu_offload_enabled())


def has_single_grouped_weight(module: Any) -> bool:
    return getattr(module, "single_grouped_weight", False) or getattr(module, "single_grouped_bias", False)  # from 2.14


@cache
def fp8_classes() -> tuple[Any, Any, Any]:
    """TE's holder of FP8 data, its cast with a dynamic scale, and its enum of types."""
    if (holder := getattr(import_module("transformer_engine.pytorch"), "Float8TensorStorage", None)) is None:
        raise QuantizationError("fp8_gradients needs Transformer Engine 2.9 or later.")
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
