"""Megatron-Core: checkpoints, the mapping to Hugging Face, distillation, the script hook, and a small training loop.

Importing this package does not import Megatron, so that `cpu_mode` can be set up first.
"""

from te_quant.megatron.architectures import register_architecture
from te_quant.megatron.checkpoint import loading_from, read_recipe
from te_quant.megatron.distillation import distill
from te_quant.megatron.hook import QuantizationHook, add_arguments, training_callbacks
from te_quant.megatron.loading import load_hf

__all__ = [
    "QuantizationHook",
    "add_arguments",
    "distill",
    "load_hf",
    "loading_from",
    "read_recipe",
    "register_architecture",
    "training_callbacks",
]
