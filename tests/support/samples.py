"""Formats and tensors that several test files share."""

import torch

from te_quant import Format
from te_quant.formats.format import NAMED_FORMATS
from te_quant.recipe import PRESETS

PRESET_FORMATS = list(dict.fromkeys(format for pair in PRESETS.values() for format in pair if format))

FORMATS = [
    *dict.fromkeys([*NAMED_FORMATS.values(), *(format for format in PRESET_FORMATS if not format.calibrated)]),
    Format("e5m2"),
    Format("e2m3", "group", 32, scale_type="e8m0"),
    Format("int8", "group", 32, scale_type="e8m0", grid="narrow"),
    Format("int8", symmetric=False),
    Format("int8", "token", symmetric=False),
    Format("int4", "group", 48, symmetric=False, scale_type="float16"),
    Format("int4", "group", 32, grid="narrow", scale_type="bfloat16"),
    Format("int4", "group", 64, grid="signed"),
    Format("int2", "row"),
    Format("int2", "block", block_shape=(24, 96), symmetric=False),
    Format("e2m1", "block", block_shape=(16, 16), scale_type="e4m3"),
]
FP8_OPERANDS = [format for format in FORMATS if (format.element, format.scale_type) == ("e4m3", "float32")]


def awkward(rows, columns, dtype):
    """Rows of very different sizes, with zeros, one-signed rows, ties and the type's own extremes among them."""
    x = torch.randn(rows, columns) * torch.logspace(-3, 2, rows)[:, None]
    x[0] = 0
    x[1] = x[1].abs()
    x[2] = -x[2].abs()
    x[3] = torch.randint(-24, 25, (columns,)) / 4
    x[4] = torch.randint(-15, 16, (columns,)) * 0.375
    x[5] = torch.randn(columns) * torch.finfo(dtype).tiny
    x[6, ::2] = -0.0
    return x.to(dtype)


def same_bits(a, b):
    """Any NaN counts as the same; zeros of different sign do not."""
    a, b = a.detach().cpu(), b.detach().cpu()
    equal = ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
    return a.shape == b.shape and a.dtype == b.dtype and bool(equal.all())


def relative_error(got, expected):
    """Infinite for NaN, which `max` would otherwise pass over."""
    expected = expected.detach().double().cpu()
    error = (got.detach().double().cpu() - expected).norm() / expected.norm().clamp(min=1e-30)
    return float(error.nan_to_num(float("inf")))
