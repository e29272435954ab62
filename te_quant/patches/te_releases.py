"""All that differs between Transformer Engine's releases, found by name and never by version number."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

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
    return Layout(namespace, function, names.index("inp"), names.index(weight), gemm, norm)


def delays_wgrad(module: Any) -> bool:
    store = getattr(module, "wgrad_store", None)  # from 2.3
    return store is not None and bool(store.delay_wgrad_compute())


def offloads_activations() -> bool:
    return bool(import_module("transformer_engine.pytorch.cpu_offload").is_cpu_offload_enabled())


def has_single_grouped_weight(module: Any) -> bool:
    return getattr(module, "single_grouped_weight", False) or getattr(module, "single_grouped_bias", False)  # from 2.14


def fp8_caster(device: torch.device, scale: torch.Tensor | None = None) -> Any:
    """TE's cast of a tensor and its transpose: to E4M3 under `scale`, or without one to E5M2 under its own."""
    tensors, types = (
        import_module("transformer_engine.pytorch.tensor.float8_tensor"),
        layout("_Linear").namespace.tex.DType,
    )
    if not hasattr(tensors, "Float8CurrentScalingQuantizer"):
        raise QuantizationError("fp8_gradients needs Transformer Engine 2.2 or later.")
    if scale is None:
        caster = tensors.Float8CurrentScalingQuantizer(types.kFloat8E5M2, device)
    else:
        multiplier = scale.reciprocal().view(1)
        caster = tensors.Float8Quantizer(multiplier, torch.empty_like(multiplier), types.kFloat8E4M3)
    caster.internal = True  # a plain object and not a tensor subclass, which is slow to make
    return caster
