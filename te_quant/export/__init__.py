"""Checkpoints for serving stacks, one file for each format."""

from te_quant.export.folder import require_free, write_export
from te_quant.export.tensors import LAYOUTS, check

__all__ = ["LAYOUTS", "check", "require_free", "write_export"]
