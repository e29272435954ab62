"""The Triton kernels on packed codes, against float64 on the fake-quantized weight."""

import pytest
import torch

import te_quant as tq
from te_quant import Format
from te_quant.formats import reference
from te_quant.formats.encoded import encode_matrices
from te_quant.packed import PackedWeight
from tests.support.machine import DEVICE, GPU
from tests.support.samples import FORMATS, awkward, relative_error, same_bits

pytestmark = pytest.mark.usefixtures("triton_kernels")
WEIGHT_FORMATS = [*FORMATS, Format("int2", "group", 16, symmetric=False), Format("int4", "group", 64, symmetric=False)]


def packed(weight, format):
    return PackedWeight(encode_matrices(weight, format, reference.measure(weight))).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_the_kernels_multiply_by_the_very_weight_that_training_did(format, dtype):
    weight = awkward(72, 384, dtype)
    expected, layer = reference.fake_quantize(weight, format, reference.measure(weight)), packed(weight, format)
    assert same_bits(layer.value(dtype), expected)
    columns = torch.arange(384) if GPU else torch.arange(0, 384, 55)
    picked = [layer.linear(rows.to(DEVICE)) for rows in torch.eye(384, dtype=dtype)[columns].split(8)]
    # A CPU's GEMM flushes subnormal numbers.
    torch.testing.assert_close(torch.cat(picked).cpu(), expected.T[columns], rtol=0, atol=torch.finfo().tiny)


@pytest.mark.parametrize("tokens", [1, 9, 40, 70, 300])
@pytest.mark.parametrize(
    "shape", [(100, 576), (100, 1088), *([(4096, 14336), (14336, 4096)] if GPU else [(32, 1536)])], ids=str
)
@pytest.mark.parametrize("format", [Format("int4", "group", 64), Format.of("nvfp4")], ids=str)
def test_any_number_of_tokens_with_a_bias_and_strides(format, shape, tokens):
    weight, bias = (torch.randn(size, device=DEVICE).bfloat16() for size in (shape, shape[0]))
    x, layer = torch.randn(shape[1], 1, tokens, device=DEVICE).bfloat16().permute(2, 1, 0), packed(weight, format)
    y = layer.linear(x, bias)
    assert y.shape == (tokens, 1, shape[0])
    assert relative_error(y, x.double() @ tq.fake_quantize(weight, format).double().T + bias) < 4e-3
    assert all(torch.equal(layer.linear(x, bias), y) for _ in range(20 if GPU else 1))


def test_gradients_pass_through_a_packed_weight():
    weight, x = torch.randn(64, 128).bfloat16(), torch.randn(2, 128, device=DEVICE).bfloat16().requires_grad_()
    packed(weight, Format.of("int4")).linear(x).sum().backward()
    assert relative_error(x.grad[0], reference.fake_quantize(weight, Format.of("int4")).double().sum(0)) < 4e-3


def test_an_input_of_another_width_is_an_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        packed(torch.randn(64, 128), Format.of("int4")).linear(torch.ones(2, 64, device=DEVICE).bfloat16())


def test_halves_that_are_zero_still_meet():
    weight, x = torch.randn(14336 if GPU else 64, 1024).bfloat16(), torch.randn(1, 1024, device=DEVICE).bfloat16()
    layer, expected = packed(weight, Format.of("int4")), tq.fake_quantize(weight, "int4").double().to(DEVICE)
    for zeros in (slice(0), slice(512), slice(1024)):
        x[:, zeros] = 0
        torch.testing.assert_close(layer.linear(x).double(), x.double() @ expected.T, rtol=1e-2, atol=0.5)


def test_nvfp4_sums_in_float32():
    weight, x = (torch.randn(size, device=DEVICE).bfloat16() for size in ((64, 1024), (4, 1024)))
    exact = (x.double() @ tq.fake_quantize(weight, "nvfp4").double().T).bfloat16()
    assert (packed(weight, Format.of("nvfp4")).linear(x) == exact).float().mean() > 0.97
