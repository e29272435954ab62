"""Megatron-Core: distributed checkpoints, the training-script hook, and a small training loop.

Importing this package does not import Megatron, so that `cpu_mode` can be set up first.
"""

from te_quant.megatron.checkpoint import loading_from, read_recipe
from te_quant.megatron.hook import QuantizationHook, add_arguments, training_callbacks

__all__ = ["QuantizationHook", "add_arguments", "loading_from", "read_recipe", "training_callbacks"]
