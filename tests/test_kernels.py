"""Each Triton kernel against its plain twin: on the GPU if there is one, else in Triton's interpreter."""

import subprocess
import sys

import pytest
import torch

import te_quant as tq
from te_quant import Format, numerics
from te_quant.formats import reference
from tests.support.machine import DEVICE, GPU
from tests.support.samples import FORMATS, FP8_OPERANDS, awkward, relative_error, same_bits

pytestmark = [pytest.mark.usefixtures("triton_kernels"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

NVFP4, INT8_ROWS = Format.of("nvfp4"), Format("int8", "row")
BLOCKS = Format("e4m3", "block", block_shape=(16, 32))


def plain(x, format, whole=None, blocks=None):
    x = x.cpu() if isinstance(x, torch.Tensor) else [matrix.cpu() for matrix in x]
    whole = reference.measure(x) if whole is None else whole.cpu()
    return reference.fake_quantize(x, format, whole, None if blocks is None else blocks.cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_fake_quantize_matches_bit_for_bit(format, dtype):
    x = awkward(2000 if GPU else 27, 384, dtype)
    assert same_bits(tq.fake_quantize(x.to(DEVICE), format), plain(x, format))
    for bad in ("nan", "-inf"):
        x[9, 7] = float(bad)
        assert same_bits(tq.fake_quantize(x[:20].to(DEVICE), format), plain(x[:20], format))
    x[9, 7], x[10, 200] = torch.finfo(dtype).max, torch.finfo(dtype).min
    assert same_bits(tq.fake_quantize(x[:20].to(DEVICE), format), plain(x[:20], format))


@pytest.mark.parametrize("format", [format for format in FORMATS if format.has_tensor_scale], ids=str)
def test_every_bfloat16_value_under_held_scales(format):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(-1, 128)[:: 1 if GPU else 5]
    for extent in ([0.0, 0.0], [3.0, 0.7], [2688.0, 1e4], [1e-20, 0.0]):
        whole = torch.tensor(extent, device=DEVICE)
        assert same_bits(numerics.round_trip(every.to(DEVICE), format, whole), plain(every, format, whole))


@needs_gpu
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_definition_gives_the_same_bits_on_the_gpu(format):
    x = awkward(8192, 384, torch.float32).cuda()
    on_gpu = reference.fake_quantize(x, format, reference.measure(x))
    assert same_bits(on_gpu, plain(x, format))
    assert same_bits(tq.fake_quantize(x, format), on_gpu)


@pytest.mark.parametrize("format", [Format.of("fp8"), NVFP4, INT8_ROWS, BLOCKS], ids=str)
def test_experts_get_their_own_scales_in_one_stack(format):
    experts = [(torch.randn(40, 64) * 10**power).bfloat16().to(DEVICE) for power in (-2, 0, 1)]
    assert same_bits(numerics.round_trip(experts, format), torch.stack([plain(matrix, format) for matrix in experts]))


@pytest.mark.parametrize("format", [NVFP4, INT8_ROWS, BLOCKS], ids=str)
def test_held_block_extents(format):
    experts = list(torch.randn(2, 40, 64, device=DEVICE))
    height, width = format.block(40, 64)
    blocks = torch.rand(2, -(-40 // height), 64 // width, 2, device=DEVICE)
    assert same_bits(numerics.round_trip(experts, format, None, blocks), plain(experts, format, None, blocks))


@pytest.mark.parametrize("format", [Format.of("fp8"), INT8_ROWS], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 3, 577), (2, 14336), (2, 40000)])
def test_odd_shapes(shape, format):
    x = torch.randn(shape).bfloat16()
    assert same_bits(tq.fake_quantize(x.to(DEVICE), format), plain(x, format))


@pytest.mark.parametrize("format", FP8_OPERANDS, ids=str)
def test_codes_and_scales_for_an_fp8_gemm(format):
    x = awkward(200, 384, torch.bfloat16)
    x[9, 7] = float("inf") if format.granularity != "tensor" else 0
    got, expected = reference.Codes.room_for(x.to(DEVICE), format), reference.Codes.room_for(x, format)
    values = numerics.round_trip(x.to(DEVICE), format, codes=got)
    assert same_bits(values, reference.fake_quantize(x, format, reference.measure(x), codes=expected))
    torch.testing.assert_close(got.codes.float().cpu(), expected.codes.float(), rtol=0, atol=0, equal_nan=True)
    assert same_bits(got.scales, expected.scales)
    alone, source = reference.Codes.room_for(values, format), x.to(DEVICE, copy=True)
    numerics.round_trip(source, format, codes=alone, codes_only=True)
    assert same_bits(alone.codes.float(), got.codes.float())
    assert same_bits(source, x)


def test_strided_unaligned_and_in_place():
    storage = torch.randn(64 * 64 + 1, device=DEVICE).bfloat16()
    for x in (storage[:-1].view(64, 64), storage[1:].view(64, 64), storage[:-1].view(64, 64).T):
        expected = plain(x, NVFP4)
        assert same_bits(tq.fake_quantize(x, NVFP4), expected)
        assert same_bits(numerics.round_trip([x, x], NVFP4)[1], expected)
        assert numerics.round_trip(x, NVFP4, in_place=True) is x
        assert same_bits(x, expected)


@pytest.mark.parametrize("per_row", [False, True])
def test_measure(per_row):
    x = awkward(70, 300, torch.bfloat16)
    experts = [x, x * 2, -x.abs()]
    for tensors in (x, experts):
        on_device = x.to(DEVICE) if tensors is x else [matrix.to(DEVICE) for matrix in experts]
        assert same_bits(numerics.measure(on_device, per_row), reference.measure(tensors, per_row))


def test_measure_widens_an_extent_and_keeps_nan():
    extent = torch.tensor([5.0, 1.0], device=DEVICE)
    numerics.measure(torch.tensor([[-2.0, 3.0]], device=DEVICE), into=extent)
    assert extent.tolist() == [5, 3]
    for nan in (float("nan"), -float("nan")):
        extent = numerics.measure(torch.tensor([[nan, 3.0]], device=DEVICE))
        assert numerics.measure(torch.tensor([[-9.0, 9.0]], device=DEVICE), into=extent).isnan().any()


@needs_gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16)
    x[-1, -1] = 100
    for format in (NVFP4, INT8_ROWS):
        assert same_bits(tq.fake_quantize(x, format)[-8:], plain(x[-8:], format))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("splits", "inputs", "outputs"),
    [([130, 0, 1, 256, 37], 128, 144), ([0, 0, 9], 72, 24), ([3, 200], 256, 512), ([5], 16, 8), ([0, 0], 16, 8)],
)
def test_grouped_gemms(splits, inputs, outputs, dtype):
    from te_quant.kernels.grouped_gemm import matmul, wgrad

    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    x, dy, biases = random(sum(splits), inputs), random(sum(splits), outputs), random(len(splits), outputs)
    weights, counts = [random(outputs, inputs) for _ in splits], torch.tensor(splits, device=DEVICE)
    parts = list(zip(x.double().split(splits), dy.double().split(splits), weights, biases, strict=True))
    tolerance = torch.finfo(dtype).eps / 2
    for operand in (weights, torch.stack(weights)):
        y = matmul(x, operand, counts, transpose=True, biases=biases)
        assert relative_error(y, torch.cat([x @ w.double().T + b for x, _, w, b in parts])) <= tolerance
        dx = matmul(dy, operand, counts, transpose=False)
        assert relative_error(dx, torch.cat([dy @ w.double() for _, dy, w, _ in parts])) <= tolerance

    expected = torch.stack([dy.T @ x for x, dy, _, _ in parts])
    unaligned = torch.empty(expected.numel() + 1, device=DEVICE)[1:].view_as(expected)
    for grads in ([torch.empty(outputs, inputs, device=DEVICE) for _ in splits], list(unaligned)):
        for grad in grads:
            grad.fill_(float("nan"))
        wgrad(x, dy, counts, grads, accumulate=False)
        wgrad(x, dy, counts, grads, accumulate=True)
        assert relative_error(torch.stack(grads), 2 * expected) < 1e-5
    grads = torch.ones_like(expected, dtype=dtype)
    wgrad(x, dy, counts, grads, accumulate=True)
    assert relative_error(grads, expected + 1) <= tolerance


@needs_gpu
def test_grouped_gemms_on_more_than_2_to_the_31_elements():
    from te_quant.kernels.grouped_gemm import matmul, wgrad

    x = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16)
    weights, counts = torch.randn(2, 16, 4096, device="cuda", dtype=torch.bfloat16), torch.tensor([2**19, 8]).cuda()
    y, grads = matmul(x, weights, counts, transpose=True), torch.empty(2, 16, 4096, device="cuda")
    wgrad(x, y, counts, grads, accumulate=False)
    assert relative_error(y[-8:], x[-8:].double() @ weights[1].double().T) < 4e-3
    assert (
        relative_error(matmul(y, weights, counts, transpose=False)[-8:], y[-8:].double() @ weights[1].double()) < 4e-3
    )
    assert relative_error(grads[1], y[-8:].double().T @ x[-8:].double()) < 1e-5


@pytest.mark.skipif(GPU, reason="the other tests compile them")
def test_kernels_compile_for_sm_90_once_for_any_token_count():
    subprocess.run([sys.executable, "-m", "tests.support.compile_kernels"], check=True)
