"""GEMMs on FP8 codes, against float64 on the quantized operands."""

from contextlib import nullcontext

import pytest
import torch
import transformer_engine

import te_quant as tq
from te_quant.patches import fp8_gemm
from tests.support.machine import GPU
from tests.te.layers import Case
from tests.te.test_layers import HAS_PLAIN_KERNELS, RECOMPUTE

kinds = pytest.mark.parametrize("kind", ["linear", "norm"])
pytestmark = [
    pytest.mark.usefixtures("fp8_gemms", "route"),
    pytest.mark.parametrize("through", ["te", "ours"]),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(transformer_engine.__version__.startswith("1."), reason="needs Transformer Engine 2"),
]


def path(case, through):
    name, directly, _ = tq.report(case.module).layers[0].path.partition(", called directly")
    assert bool(directly) == (through == "ours" and HAS_PLAIN_KERNELS)
    return name


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(
    ("preset", "dtype"),
    [("fp8", torch.bfloat16), ("fp8", torch.float16), ("fp8-dynamic", torch.bfloat16), ("fp8-block", torch.bfloat16)],
    ids=str,
)
@kinds
def test_forward_on_codes_with_straight_through_gradients(kind, preset, dtype, reuse, through):
    norm = {"normalization": "RMSNorm"} if kind == "norm" and reuse else {}
    case = Case(kind, dtype, shape=(256, 512), fused=reuse, bias=reuse, **norm).quantize(preset)
    with tq.reuse_weights(case.module) if reuse else nullcontext():
        y = case.run_and_check()
        with torch.no_grad():
            assert torch.equal(case(), y)
    assert path(case, through) == "FP8 GEMM"


@pytest.mark.parametrize("preset", ["fp8", "fp8-dynamic", "fp8-block"])
def test_nan_reaches_the_output(preset, through):
    case = Case("linear", torch.bfloat16, shape=(256, 512)).quantize(preset)
    case.x.data[0, 0, 0] = float("inf")
    assert case()[0, 0].isnan().all()
    assert path(case, through) == "FP8 GEMM"


@pytest.mark.parametrize(("preset", "shape"), [("fp8", (24, 256)), ("fp8-block", (160, 256)), ("mxfp8", (256, 512))])
def test_other_shapes_and_formats_keep_the_16_bit_gemm(preset, shape, through):
    case = Case("linear", torch.bfloat16, shape=shape).quantize(preset)
    case.run_and_check()
    assert path(case, through) in ("Transformer Engine's GEMM", "PyTorch's GEMM")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@kinds
def test_fp8_gradients_round_the_output_gradient_to_e5m2(kind, fused, recompute, through):
    case = Case(kind, torch.bfloat16, fused=fused).quantize(tq.Recipe.preset("fp8", fp8_gradients=True))
    case.dy.view(-1)[0] = 7  # a power-of-two scale, under which TE's multiplication is our division
    with tq.reuse_weights(case.module) if fused else nullcontext():
        for _ in range(2):
            y = RECOMPUTE["non-reentrant"](case) if recompute else case()
            y.backward(case.dy.clone())
    assert path(case, through) == "FP8 GEMMs with FP8 gradients"
    torch.testing.assert_close(case.module.bias.grad, 2 * case.dy.sum((0, 1)))
    case.module.bias.requires_grad_(False)
    case.dy = tq.fake_quantize(case.dy, tq.Format("e5m2"))
    case.check(y, passes=2)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("preset", ["fp8", "fp8-dynamic"])
def test_busy_experts_multiply_codes(preset, bias, through, monkeypatch):
    monkeypatch.setattr(fp8_gemm, "FEWEST_EXPERT_TOKENS", 16)
    case = Case("grouped", torch.bfloat16, splits=(20, 0, 131), fused=True, bias=bias).quantize(preset)
    with tq.reuse_weights(case.module) if bias else nullcontext():
        case.run_and_check()
    assert (tq.report(case.module).layers[0].path == "grouped Triton GEMM in FP8") == (through == "ours")


@kinds
def test_a_moving_scale_sees_the_input_before_it_is_quantized(kind, through):
    case = Case(kind, torch.bfloat16, shape=(256, 512), **{"normalization": "RMSNorm"} if kind == "norm" else {})
    quantizers = case.quantize("fp8").module.te_quant
    tq.calibrate(case.module, lambda module: case())
    seen = quantizers.input_extent.clone()
    quantizers.hold(input_extent=seen / 2)
    with tq.moving_scales(case.module, decay=0.5):
        case().sum().backward()
    torch.testing.assert_close(quantizers.input_extent, 0.75 * seen)
    assert path(case, through) == "FP8 GEMM"
