"""RMSNorm and the quantizer of its output in one pass, with one program for each token."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import Codes, largest_value
from te_quant.kernels.launch import Launcher, aligned
from te_quant.kernels.rounding import Numerics
from te_quant.kernels.tiles import Tiling, own_tile, quantize_tile


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["whole"])
def norm_kernel(
    inputs,
    gain,
    rsigmas,
    result,
    whole,
    codes,
    scales,
    rows: tl.int64,
    EPS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    F: tl.constexpr,
    SHARING: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
):
    tile = own_tile(rows, WIDTH, ROWS, COLUMNS, PADDED_ROWS, PADDED_COLUMNS)
    _, _, start, offsets, mask = tile
    x = tl.load(inputs + start + offsets, mask, 0.0).to(tl.float32)
    rsigma = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) * (1 / (ROWS * COLUMNS)) + EPS))
    tl.store(rsigmas + tl.program_id(0), rsigma)
    x = x * rsigma * (tl.load(gain + offsets, mask, 0.0).to(tl.float32) + ZERO_CENTERED)
    x = x.to(inputs.dtype.element_ty).to(tl.float32)  # a serving stack quantizes the norm's 16-bit output
    quantize_tile(x, result, whole, None, codes, scales, 0, rows, tile, F, ROWS, SHARING, LARGEST, WIDTH)


@cache
def _plan(
    format: Format, dtype: torch.dtype, columns: int, eps: float, zero_centered: bool, as_codes: bool
) -> tuple[Tiling, Launcher]:
    width = format.group_size or columns
    tiling, sharing = Tiling(width, columns // width, width), "matrix" if format.granularity == "tensor" else "row"
    constants = {"F": Numerics.of(format), "SHARING": sharing, "LARGEST": largest_value(dtype)}
    return tiling, tiling.launcher(norm_kernel, **constants, EPS=eps, ZERO_CENTERED=float(zero_centered))


def quantized_rms_norm(
    x: Tensor, gain: Tensor, eps: float, zero_centered: bool, format: Format, whole: Tensor | None, codes: Codes | None
) -> tuple[Tensor, Tensor]:
    """The quantized output, and each token's reciprocal deviation. With `codes`, `x` comes back for the output."""
    tokens = x.numel() // x.shape[-1]
    rsigmas, result = x.new_empty(tokens, dtype=torch.float32), torch.empty_like(x) if codes is None else None
    tiling, launch = _plan(format, x.dtype, x.shape[-1], eps, zero_centered, codes is not None)
    outputs = rsigmas, result, whole, *(codes or (None, None))
    launch((tokens, 1, 1), aligned(x), aligned(gain), *outputs, tokens * tiling.rows)
    return x if result is None else result, rsigmas
