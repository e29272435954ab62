"""Outputs and all gradients of Transformer Engine's layers, against float64 on quantized operands."""

from contextlib import ExitStack, nullcontext

import pytest
import torch
import transformer_engine
import transformer_engine.pytorch as te
from packaging.version import Version
from torch.utils.checkpoint import checkpoint

import te_quant as tq
from te_quant.patches import direct
from te_quant.recipe import PRESETS
from tests.support.machine import DEVICE, GPU
from tests.support.samples import relative_error
from tests.te.layers import INPUTS, OUTPUTS, TOLERANCE, Case

kinds = pytest.mark.parametrize("kind", ["linear", "norm", "grouped"])
both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["te", "ours"])
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.filterwarnings("ignore")]

ROUTES = [(torch.float32, "te"), (torch.bfloat16, "te"), (torch.bfloat16, "ours")]
HAS_PLAIN_KERNELS = Version(transformer_engine.__version__) >= Version("2.10")
RECOMPUTE = {
    "reentrant": lambda case: checkpoint(case, case.x, use_reentrant=True),
    "non-reentrant": lambda case: checkpoint(case, case.x, use_reentrant=False),
    "te": lambda case: te.checkpoint(case, case.x),
}


@pytest.mark.parametrize(("dtype", "through"), ROUTES, ids=str)
@kinds
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset(preset, kind, dtype, through):
    case = Case(kind, dtype, fused=dtype == torch.bfloat16).quantize(preset)
    y = case.run_and_check()
    assert relative_error(y, case.expected(quantized=False)[0]) > 1.5 * relative_error(y, case.expected()[0])
    with torch.no_grad():
        assert torch.equal(case(), y)
    path = "Transformer Engine's GEMM"
    if through == "ours":
        path = (
            "grouped Triton GEMM"
            if kind == "grouped"
            else "PyTorch's GEMM, called directly"
            if HAS_PLAIN_KERNELS
            else path
        )
    assert tq.report(case.module).layers[0].path == path


@pytest.mark.parametrize(("dtype", "through"), ROUTES, ids=str)
@pytest.mark.parametrize("how", RECOMPUTE)
@kinds
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_under_recomputation(preset, kind, how, dtype, through):
    if not GPU and through == "ours" and preset != "nvfp4":
        pytest.skip("the interpreter is slow, and has run this format above")
    case = Case(kind, dtype, fused=how == "te").quantize(preset)
    with tq.reuse_weights(case.module) if how != "reentrant" else nullcontext():
        y = RECOMPUTE[how](case)
        y.backward(case.dy.clone())
    case.check(y)


@kinds
def test_disabled_reaches_recomputation(kind):
    case = Case(kind).quantize("nvfp4")
    with tq.disabled(case.module):
        y = RECOMPUTE["reentrant"](case)
        y.backward(case.dy.clone())
    case.check(y, quantized=False)


def test_recomputation_inside_a_quantized_backward_leaves_other_layers_alone():
    plain, quantized = te.LayerNormLinear(32, 32), tq.quantize(te.LayerNormLinear(32, 32), "mxfp4")
    x = torch.randn(8, 32, device=DEVICE, requires_grad=True)
    model, tensors = torch.nn.Sequential(plain, quantized), [x, *plain.parameters(), *quantized.parameters()]
    expected = torch.autograd.grad(model(x).square().sum(), tensors)
    recomputed = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), tensors)
    torch.testing.assert_close(recomputed, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["te", "ours"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("experts", [1, 2, 4, 32])
def test_any_number_of_experts(experts, bias, dtype):
    splits = [(5 * index + 3) % 7 for index in range(experts)]
    case = Case("grouped", dtype, splits=splits, bias=bias).quantize("fp8-block")
    y = case.run_and_check()
    with torch.no_grad():
        assert torch.equal(case(), y)


@both_paths
@fused_or_not
def test_experts_without_any_token(fused, dtype):
    case = Case("grouped", dtype, fused=fused).quantize("nvfp4")
    case.splits, case.x, case.dy = [0, 0, 0], case.x[:0].detach().requires_grad_(), case.dy[:0]
    y = case()
    y.backward(case.dy)
    assert y.shape == (0, OUTPUTS)
    assert not any(case.gradients()[f"weight{index}"].any() for index in range(3))


@both_paths
@kinds
def test_fused_gradients_accumulate_and_tell_megatron_so(kind, dtype):
    case = Case(kind, dtype, fused=True).quantize("mxfp4")
    weights = [parameter for parameter in case.parameters.values() if hasattr(parameter, "main_grad")]
    for weight in weights:
        weight.grad_added_to_main_grad = False
    with tq.reuse_weights(case.module):
        outputs = [case(), case()]
        for y in outputs:
            y.backward(case.dy.clone())
    case.check(outputs[0], passes=2)
    assert all(weight.grad_added_to_main_grad and weight.grad is not None for weight in weights)


@both_paths
@kinds
def test_the_first_microbatch_overwrites_main_grad(kind, dtype):
    case = Case(kind, dtype, fused=True).quantize("w4a16")
    y = case(is_first_microbatch=True)
    y.backward(case.dy.clone())
    for parameter in case.parameters.values():
        if hasattr(parameter, "main_grad"):
            parameter.main_grad += 1
    case.check(y)


@both_paths
@pytest.mark.parametrize("frozen", ["weight", "x"])
@kinds
def test_frozen_weights_and_inputs_without_grad(kind, frozen, dtype):
    if (kind, frozen, dtype) == ("grouped", "weight", torch.float32) and Version(
        transformer_engine.__version__
    ) < Version("1.12"):
        pytest.skip("TE's own backward pass fails on frozen experts")
    case = Case(kind, dtype, bias=dtype.itemsize == 2 and HAS_PLAIN_KERNELS).quantize("mxfp4")
    for name, tensor in (case.parameters | {"x": case.x}).items():
        tensor.requires_grad_(not name.startswith(frozen))
    case.run_and_check()


@both_paths
@kinds
def test_returned_bias(kind, dtype):
    case = Case(kind, dtype, return_bias=True).quantize("mxfp4")
    if kind == "norm" and transformer_engine.__version__.startswith("2.1."):  # it adds the bias that it returns
        case.module.bias.data.zero_()
    y, bias = case()
    y.backward(case.dy.clone())
    case.check(y)
    assert torch.equal(bias[2], case.module.bias2) if kind == "grouped" else torch.equal(bias, case.module.bias)


@both_paths
@pytest.mark.parametrize("zero_centered_gamma", [False, True])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_a_returned_norm_output_is_not_quantized(normalization, zero_centered_gamma, dtype):
    options = {"normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
    case = Case("norm", dtype, return_layernorm_output=True, **options).quantize("nvfp4")
    y, normalized = case()
    assert torch.equal(normalized, case.gemm_input(case.x, grad=True))
    y.backward(case.dy.clone())
    case.check(y)


@both_paths
@pytest.mark.parametrize("zero_centered_gamma", [False, True])
def test_rms_norm(zero_centered_gamma, dtype):
    Case("norm", dtype, normalization="RMSNorm", zero_centered_gamma=zero_centered_gamma).quantize(
        "nvfp4"
    ).run_and_check()


@both_paths
@kinds
def test_strided_inputs_and_gradients(kind, dtype):
    case = Case(kind, dtype).quantize("nvfp4")
    case.x = case.x.detach().repeat_interleave(2, -1)[..., ::2].requires_grad_()
    y = case()
    y.backward(case.dy.repeat_interleave(2, -1)[..., ::2])
    case.check(y)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_token_counts_on_the_gpu_are_never_read_by_the_host():
    case = Case("grouped", torch.bfloat16, fused=True).quantize("nvfp4")
    counts = torch.tensor(case.splits, device="cuda")
    case().backward(case.dy)
    with ExitStack() as stack:
        torch.cuda.set_sync_debug_mode("error")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        y = case.module(case.x, counts)
        y.backward(case.dy)
    case.check(y, passes=2)


@both_paths
@kinds
def test_output_quantizer(kind, dtype):
    case = Case(kind, dtype).quantize(tq.Recipe(weights="nvfp4"))
    unrounded = case().detach()
    tq.quantize(tq.remove(case.module), tq.Recipe(weights="nvfp4", outputs="mxfp4"))
    y = case()
    y.backward(case.dy.clone())
    assert torch.equal(y, tq.fake_quantize(unrounded, "mxfp4"))
    case.check(unrounded)


@both_paths
@kinds
def test_inputs_alone(kind, dtype):
    Case(kind, dtype).quantize(tq.Recipe(inputs="fp8")).run_and_check()


@both_paths
@kinds
def test_weights_changed_through_data_are_seen_by_the_next_pass(kind, dtype):
    case = Case(kind, dtype).quantize("nvfp4a16")
    for scope in (nullcontext(), tq.reuse_weights(case.module)):
        with scope, torch.no_grad():
            case()
        for parameter in case.parameters.values():
            parameter.data.normal_(std=2)
    case.run_and_check()


@both_paths
@kinds
@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_nan_and_overflow_reach_the_loss_and_the_gradients(bad, kind, dtype):
    case = Case(kind, dtype).quantize("fp8")
    case.x.data.view(-1)[3] = float(bad)
    y = case()
    y.backward(case.dy)
    assert y.isnan().any()
    assert case.gradients()["weight0" if kind == "grouped" else "weight"].isnan().any()


@both_paths
@kinds
def test_delayed_weight_gradients_use_the_quantized_input(kind, dtype):
    if not hasattr(te.Linear, "backward_dw"):
        pytest.skip("Transformer Engine has these from 2.3 on")
    case = Case(kind, dtype, fused=True, bias=False, delay_wgrad_compute=True).quantize("nvfp4")
    y = case()
    y.backward(case.dy.clone())
    assert not any(gradient.any() for name, gradient in case.gradients().items() if name.startswith("weight"))
    case.module.backward_dw()
    case.check(y)


@both_paths
def test_split_parameters_share_one_scale(dtype):
    module = te.Linear(INPUTS, 48, bias=False, parameters_split=("query", "key", "value"), params_dtype=dtype)
    tq.quantize(module, "nvfp4a16").value_weight.data *= 10
    x = torch.randn(8, INPUTS, device=DEVICE).to(dtype)
    weight = tq.fake_quantize(torch.cat(list(module.parameters())), "nvfp4")
    assert relative_error(module(x), x.double() @ weight.double().T) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("state", ["autocast", "offloading", "zero_out_wgrad", "__fsdp_param__"])
@kinds
def test_states_that_only_te_handles_go_to_te(kind, state, dtype, monkeypatch):
    case = Case(kind, dtype).quantize("w4a16")
    if state == "offloading":
        monkeypatch.setattr(direct, "offloads_activations", lambda: True)
    for parameter in case.parameters.values():
        setattr(parameter, state, True)
    with torch.autocast("cuda", dtype, enabled=state == "autocast"), torch.no_grad():
        case()
    assert tq.report(case.module).layers[0].path == "Transformer Engine's GEMM"


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@kinds
def test_a_weight_changed_before_backward_is_an_error(kind, dtype):
    case = Case(kind, dtype).quantize("w4a16")
    y = case()
    with torch.no_grad():
        case.parameters["weight0" if kind == "grouped" else "weight"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(case.dy)


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
def test_token_counts_may_be_refilled_before_backward(dtype):
    case = Case("grouped", dtype).quantize("w4a16")
    counts = torch.tensor(case.splits, device=DEVICE)
    y = case.module(case.x, counts)
    counts.copy_(counts.roll(1))
    y.backward(case.dy)
    case.check(y)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_calibration_ignores_rows_beyond_the_token_counts():
    case = Case("grouped", torch.bfloat16)
    padded = torch.cat([case.x.detach(), case.x.new_full((8, INPUTS), torch.nan)])
    tq.quantize(case.module, "fp8", lambda module: module(padded, torch.tensor(case.splits, device="cuda")))
    assert tq.report(case.module).layers[0].scales["input"][0] == pytest.approx(case.x.abs().max().item() / 448)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@kinds
def test_autocast_quantizes_the_float32_weights(kind):
    case = Case(kind).quantize("w4a16")
    with torch.autocast("cuda", torch.bfloat16):
        y = case()
    y.backward(case.dy.bfloat16())
    expected, gradients = case.expected()
    assert relative_error(y, expected) < 1e-2
    assert all(relative_error(gradient, gradients[name]) < 1e-2 for name, gradient in case.gradients().items())


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", ["fp8", "fp8-block", "int8", "mxfp4"])
def test_rms_norm_and_its_quantizer_in_one_kernel(preset, dtype):
    Case("norm", dtype, normalization="RMSNorm", shape=(OUTPUTS, 384)).quantize(preset).run_and_check()


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["linear", "norm"])
def test_main_grad_may_have_the_type_of_the_weight(kind, dtype):
    case = Case(kind, dtype, fused=True).quantize("w4a16")
    case.module.weight.main_grad = case.module.weight.main_grad.to(dtype)
    case.run_and_check()


def test_the_output_quantizer_sees_the_bias_of_a_row_parallel_layer():
    module, x = te.Linear(32, 32, parallel_mode="row"), torch.randn(8, 32, device=DEVICE)
    module.bias.data.normal_()
    expected = tq.fake_quantize(module(x), "mxfp4")
    assert torch.equal(tq.quantize(module, tq.Recipe(outputs="mxfp4"))(x), expected)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_rows_beyond_the_token_counts_set_no_dynamic_scale():
    case = Case("grouped", torch.bfloat16).quantize(tq.Recipe(inputs="fp8", outputs="fp8"))
    padded = torch.cat([case.x.detach(), case.x.new_full((64, INPUTS), torch.nan)])
    torch.full((len(padded), OUTPUTS), torch.nan, dtype=case.dtype, device="cuda")  # for the output to be allocated in
    assert torch.equal(case.module(padded, torch.tensor(case.splits, device="cuda"))[: len(case.x)], case())


def test_fp8_gradients_are_refused_before_release_2_9():
    if Version(transformer_engine.__version__) >= Version("2.9"):
        pytest.skip("this release has them")
    with pytest.raises(tq.QuantizationError, match=r"^Linear: fp8_gradients needs Transformer Engine 2\.9"):
        tq.prepare(te.Linear(32, 32), tq.Recipe.preset("fp8", fp8_gradients=True))
