"""What a number format is, and its plain PyTorch definition."""

from te_quant.formats.format import Format

__all__ = ["Format"]
