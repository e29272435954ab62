"""Scales in the types that they are stored in."""

import torch
from torch import Tensor

SCALE_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
}


def store_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 stands for E8M0, which is a float32's exponent field."""
    return scale.to(torch.float8_e8m0fnu).view(dtype) if dtype == torch.uint8 else scale.to(dtype)


def restore_scale(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
