"""Reaching weights wherever they live."""

from te_quant.weights.access import wait_for_weights, weight_access

__all__ = ["wait_for_weights", "weight_access"]
