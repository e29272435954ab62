"""Quantization-aware training and calibration inside Transformer Engine and Megatron-Core."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from te_quant import megatron, methods, patches
    from te_quant.api import (
        calibrate,
        compress,
        export,
        export_tensors,
        fake_quantize,
        init_quantized_weights,
        load,
        pack,
        prepare,
        quantize,
        remove,
        report,
    )
    from te_quant.calibration.moving_average import moving_scales
    from te_quant.distillation import distillation_loss
    from te_quant.errors import QuantizationError
    from te_quant.formats import Format
    from te_quant.huggingface.layerwise import quantize_checkpoint as quantize_checkpoint
    from te_quant.recipe import Recipe, Rule
    from te_quant.switching import disabled, reuse_weights
    from te_quant.weights import weight_access

__version__ = "0.1.0"

__all__ = [
    "Format",
    "QuantizationError",
    "Recipe",
    "Rule",
    "calibrate",
    "compress",
    "disabled",
    "distillation_loss",
    "export",
    "export_tensors",
    "fake_quantize",
    "init_quantized_weights",
    "load",
    "megatron",
    "methods",
    "moving_scales",
    "pack",
    "patches",
    "prepare",
    "quantize",
    "remove",
    "report",
    "reuse_weights",
    "weight_access",
]

_HOMES = {
    "quantize_checkpoint": "huggingface.layerwise",  # not in __all__, because it needs transformers
    "Format": "formats",
    "QuantizationError": "errors",
    "Recipe": "recipe",
    "Rule": "recipe",
    "disabled": "switching",
    "distillation_loss": "distillation",
    "moving_scales": "calibration.moving_average",
    "reuse_weights": "switching",
    "weight_access": "weights",
}


def __getattr__(name: str) -> object:
    """Names load on first use, so that the command line can answer without importing torch."""
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'te_quant' has no attribute {name!r}")
    if name in ("megatron", "methods", "patches"):
        return import_module(f"te_quant.{name}")
    globals()[name] = getattr(import_module(f"te_quant.{_HOMES.get(name, 'api')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Python would bind the subpackage `export` here when it is first imported, and so hide the function."""
        if name != "export" or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
