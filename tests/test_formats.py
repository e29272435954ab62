"""The plain definition, against the formats' own value tables and worked examples."""

import pytest
import torch

import te_quant as tq
from te_quant import Format
from te_quant.formats import reference
from tests.support.samples import FORMATS, awkward, same_bits


def value_table(exponent_bits, mantissa_bits, bias, count):
    """The first `count` non-negative values of a small float, by code."""
    fields = [divmod(code, 2**mantissa_bits) for code in range(2 ** (exponent_bits + mantissa_bits))]
    values = [((e > 0) + m / 2**mantissa_bits) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    return torch.tensor(values[:count], dtype=torch.float64)


TABLES = {
    "e2m1": value_table(2, 1, 1, 8),
    "e2m3": value_table(2, 3, 1, 32),
    "e3m2": value_table(3, 2, 3, 32),
    "e4m3": value_table(4, 3, 7, 127),
    "e5m2": value_table(5, 2, 15, 124),
}


def with_extent(x, format, below, above):
    return reference.fake_quantize(x, format, torch.tensor([below, above], dtype=torch.float32))


@pytest.mark.parametrize("element", TABLES)
def test_floats_round_to_nearest_with_ties_to_even_codes_and_saturate(element):
    table = TABLES[element]
    largest = float(table[-1])
    middles = ((table[:-1] + table[1:]) / 2).float()
    even = torch.where(torch.arange(len(middles)) % 2 == 0, table[:-1], table[1:])
    cases = [
        (table, table),
        (middles, even),
        (middles.nextafter(torch.tensor(0.0)), table[:-1]),
        (middles.nextafter(torch.tensor(1e9)), table[1:]),
        (torch.tensor([largest * 1.01, largest * 1e6]), table[[-1, -1]]),
    ]
    for x, expected in cases:
        for sign in (1, -1):
            assert with_extent(sign * x.float(), Format(element), largest, 0).tolist() == (sign * expected).tolist()


@pytest.mark.parametrize(
    ("options", "x", "expected"),
    [
        ({}, [7.5, -7.5, 0.5, 1.5, 2.5, -2.5], [7, -8, 0, 2, 2, -2]),
        ({"grid": "narrow"}, [7, -7, 0.5, 1.5, 6.5], [7, -7, 0, 2, 6]),
        ({"grid": "signed"}, [8, -7.75, 0.5, 1.5], [8, -7, 0, 2]),
        ({"grid": "signed"}, [-8, 7.75, 0.5, 1.5], [-8, 7, 0, 2]),
        ({"symmetric": False}, [-3, 12, 0.5, 1.5, 0], [-3, 12, 0, 2, 0]),
        ({"symmetric": False}, [15, 2.5, 3.5], [15, 2, 4]),
        ({"symmetric": False}, [-15, -2.5, -3.5], [-15, -2, -4]),
    ],
)
def test_integer_grids(options, x, expected):
    assert tq.fake_quantize(torch.tensor(x).float(), Format("int4", **options)).tolist() == expected


def test_ties_stay_ties_under_a_scale_that_is_no_power_of_two():
    for scale in torch.arange(128, 256) / 128:
        x = torch.tensor([7, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5]) * scale
        assert (tq.fake_quantize(x, Format("int4", grid="narrow")) / scale).tolist() == [7, 0, 2, 2, 4, 4, 6, 6]


def test_default_integer_scales_are_exact_in_both_16_bit_types():
    amax = torch.logspace(-12, 8, 5000)
    scale = reference.choose_scales(Format("int4", "group", 128), torch.stack([amax, amax], -1)).scale
    assert torch.equal(scale.bfloat16().float(), scale)
    assert torch.equal(scale.half().float(), scale)
    usual = (amax > 1e-3) & (amax < 1e5)
    assert torch.equal(scale[usual], (amax / 7.5).bfloat16().float()[usual])


@pytest.mark.parametrize("scale_type", ["bfloat16", "float16"])
def test_codes_are_chosen_with_the_stored_scale(scale_type):
    x = torch.randn(64, 32)
    scale = (x.abs().amax(1, True) / 127.5).to(getattr(torch, scale_type)).float()
    expected = (x / scale).round().clamp(-128, 127) * scale
    assert torch.equal(tq.fake_quantize(x, Format("int8", "row", scale_type=scale_type)), expected)


def test_mx_scales_round_up_so_that_nothing_clips():
    amax = torch.tensor([6.0, 6.0000005, 3.0, 5.9, 12.1, 0.0, 1e-44, 6 * 2.0**-127, 7 * 2.0**-127])
    scale = reference.choose_scales(Format.of("mxfp4"), torch.stack([amax, amax], -1)).scale
    assert scale.double().log2().tolist() == [0, 1, -1, 0, 2, -127, -127, -127, -126]


def test_nvfp4_block_scales_are_e4m3_under_one_global_scale():
    x = torch.zeros(4, 16)
    x[:, 0] = torch.tensor([2688, 6 * 17.0, 6 * 2.0**-8, 2.0**-9])
    x[1, 1] = 16 * 2.5
    result = tq.fake_quantize(x, "nvfp4")
    assert result[:, 0].tolist() == [2688, 6 * 16, 6 * 2.0**-8, 2.0**-9]
    assert result[1, 1] == 16 * 2


def test_each_granularity_shares_its_scale_where_it_says():
    x = torch.randn(6, 8) * torch.logspace(-2, 2, 48).view(6, 8)
    for format, height, width in [
        (Format("e4m3", "row"), 1, 8),
        (Format("e4m3", "group", 4), 1, 4),
        (Format("e4m3", "block", block_shape=(4, 2)), 4, 2),
    ]:
        parts = [[tq.fake_quantize(part, "fp8") for part in rows.split(width, 1)] for rows in x.split(height)]
        assert torch.equal(tq.fake_quantize(x, format), torch.cat([torch.cat(row, 1) for row in parts]))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_zeros_stay_zero_and_finite_values_stay_finite(format):
    assert same_bits(tq.fake_quantize(torch.zeros(4, 384), format), torch.zeros(4, 384))
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        x = awkward(8, 384, dtype)
        x[7, :2] = torch.tensor([0.45, -0.45], dtype=torch.float64) * torch.finfo(dtype).max
        x[7, 2] = -torch.finfo(dtype).max if format.symmetric else 0
        assert tq.fake_quantize(x, format).isfinite().all()


@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_nan_and_infinity_come_out_as_nan_even_under_a_held_scale(format, bad):
    x = torch.randn(4, 384)
    x[1, 5] = float(bad)
    assert tq.fake_quantize(x, format)[1, 5].isnan()
    held = with_extent(x, format, 1, 1)
    assert held[1, 5].isnan()
    assert held[:, 256:][3].isfinite().all()


def test_gradient_goes_straight_through():
    x = torch.randn(3, 5, 32, requires_grad=True)
    grad = torch.randn_like(x)
    tq.fake_quantize(x, "mxfp4").backward(grad)
    assert torch.equal(x.grad, grad)


@pytest.mark.parametrize("shape", [(), (0,), (0, 32), (3, 0), (2, 0, 32)])
def test_scalars_and_empty_tensors(shape):
    assert torch.equal(tq.fake_quantize(torch.full(shape, 448.0), "fp8"), torch.full(shape, 448.0))


@pytest.mark.parametrize(
    ("x", "format", "message"),
    [
        (torch.ones(2, 576), "int4", "576 columns do not divide into groups of 128; use group_size=64 or 32"),
        (torch.ones(2, 32), "nvfp5", "unknown format 'nvfp5' .did you mean 'nvfp4'"),
        (torch.ones(2, 32, dtype=torch.int64), "fp8", "torch.int64"),
        (torch.ones(2, 2, 2), Format("e4m3", "block", block_shape=(2, 2)), "need a matrix"),
        ([1.0], "fp8", "takes a tensor"),
    ],
)
def test_bad_input(x, format, message):
    with pytest.raises(tq.QuantizationError, match=message):
        tq.fake_quantize(x, format)
