"""`LayerNormMLP` and the models built from it, against float64 on quantized operands."""

import copy

import pytest
import torch
import transformer_engine
import transformer_engine.pytorch as te
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import te_quant as tq
from te_quant import patches
from te_quant.formats import reference
from te_quant.patches.te_releases import layout
from tests.support.machine import DEVICE, GPU
from tests.support.samples import relative_error
from tests.support.te_extension import ACTIVATIONS
from tests.te.layers import needs, rounded, snapshot
from tests.te.test_layers import RECOMPUTE

WIDTH, MXFP4 = 128, tq.Format.of("mxfp4")
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
# TE has three ways to apply an activation: in fc1's GEMM, together with fc1's bias, and on its own.
activations = pytest.mark.parametrize("activation", ["gelu", "bias-gelu", "swiglu"])
pytestmark = pytest.mark.filterwarnings("ignore")


class Mlp:
    """Both weights are square unless it is gated, so that nothing can tell them apart by shape."""

    def __init__(self, recipe, activation="swiglu", dtype=torch.float32, fused=False, **options):
        self.activation, self.dtype, self.recipe = activation.removeprefix("bias-"), dtype, tq.Recipe.of(recipe)
        self.module = te.LayerNormMLP(
            WIDTH, WIDTH, activation=self.activation, params_dtype=dtype, fuse_wgrad_accumulation=fused, **options
        )
        self.module.bias_gelu_nvfusion = activation == "bias-gelu"
        self.x = torch.randn(16, 2, WIDTH, device=DEVICE).to(dtype).requires_grad_()
        self.dy, self.tensors = torch.randn_like(self.x), dict(self.module.named_parameters()) | {"x": self.x}
        for name, parameter in self.module.named_parameters():
            parameter.data.normal_(std=0.1 if name.startswith("fc") else 1)
            if fused and name in ("fc1_weight", "fc2_weight"):
                parameter.main_grad = torch.zeros(parameter.shape, device=DEVICE)
        tq.quantize(self.module, self.recipe, (lambda _: self(self.dy)) if self.recipe.is_calibrated else None)
        self.seen = {}
        for name, quantizers in self.module.te_quant.items():
            quantizers.activation = self.recording(name, quantizers.activation)

    def recording(self, name, activation):
        def record(kind, x, *args, **kwargs):
            self.seen[name, kind] = x.detach().clone()
            return activation(kind, x, *args, **kwargs)

        return record

    def __call__(self, x=None, **kwargs):
        return self.module(self.x if x is None else x, **kwargs)

    def check(self, y):
        """A code can hinge on the last bit of a GEMM's input. That is checked, and then taken as it was."""
        tensors = {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in self.tensors.items()}
        # cuBLAS's GELU uses the GPU's approximate tanh.
        tolerance = max(TOLERANCE[self.dtype], 1e-3 if GPU and self.activation == "gelu" else 0)

        def linear(name, x):
            weight, quantizers = tensors[f"{name}_weight"], self.module.te_quant._modules.get(name)
            if quantizers is not None:
                seen = self.seen[name, "input"].cpu().view(x.shape)
                assert relative_error(seen, x) < tolerance
                extent = quantizers.extent("input") if quantizers.calibrated_kinds else None
                x = rounded(
                    x + (seen - x).detach(), self.recipe.inputs, self.dtype, None if extent is None else extent.cpu()
                )
                weight = rounded(weight, self.recipe.weights, self.dtype)
            return functional.linear(
                x, weight, None if name == "fc2" and not self.module.apply_bias else tensors.get(f"{name}_bias")
            )

        gain = tensors["layer_norm_weight"] + self.module.zero_centered_gamma
        if self.module.normalization == "RMSNorm":
            normalized = functional.rms_norm(tensors["x"], [WIDTH], gain, 1e-5)
        else:
            normalized = functional.layer_norm(tensors["x"], [WIDTH], gain, tensors["layer_norm_bias"], 1e-5)
        expected = linear("fc2", ACTIVATIONS[self.activation](linear("fc1", normalized)))
        expected.backward(self.dy.cpu().double())
        errors = {"y": relative_error(y, expected)}
        for name, tensor in self.tensors.items():
            if tensor.requires_grad and tensors[name].grad is not None:
                errors[name] = relative_error(getattr(tensor, "main_grad", tensor.grad), tensors[name].grad)
        assert max(errors.values()) < tolerance, errors

    def run_and_check(self):
        y = self()
        y.backward(self.dy.clone())
        self.check(y)
        return y


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@activations
@pytest.mark.parametrize("preset", ["nvfp4", "fp8", "int8", "w4a16"])
def test_both_gemms_are_quantized(preset, activation, dtype):
    mlp = Mlp(preset, activation, dtype, fused=dtype == torch.bfloat16)
    y = mlp.run_and_check()
    with torch.no_grad():
        assert relative_error(mlp(), y) < TOLERANCE[dtype]
    assert {layer.name: layer.path for layer in tq.report(mlp.module)} == dict.fromkeys(
        ("fc1", "fc2"), "Transformer Engine's GEMM"
    )


@pytest.mark.skipif(transformer_engine.__version__.startswith("1."), reason="needs Transformer Engine 2")
@activations
def test_forward_on_fp8_codes(activation, fp8_gemms):
    mlp = Mlp("fp8", activation, torch.bfloat16)
    with tq.reuse_weights(mlp.module):
        mlp.run_and_check()
    assert [layer.path == "FP8 GEMM" for layer in tq.report(mlp.module)] == [activation != "gelu", True]


@pytest.mark.parametrize("skipped", ["fc1", "fc2"])
def test_one_gemm_can_be_skipped(skipped):
    mlp = Mlp(tq.Recipe.preset("nvfp4", skip=[skipped]), "relu")
    mlp.run_and_check()
    assert tq.report(mlp.module)[skipped].left_out


@pytest.mark.parametrize("frozen", ["x", "fc1_weight", "fc2_weight"])
def test_frozen_weights_and_inputs_without_grad(frozen):
    mlp = Mlp("mxfp4", "relu", bias=False)
    mlp.tensors[frozen].requires_grad_(False)
    mlp.run_and_check()


def test_the_first_microbatch_overwrites_main_grad():
    mlp = Mlp("mxfp4", fused=True)
    for name in ("fc1_weight", "fc2_weight"):
        mlp.tensors[name].main_grad.fill_(1)
    y = mlp(is_first_microbatch=True)
    y.backward(mlp.dy.clone())
    mlp.check(y)


@pytest.mark.parametrize("how", RECOMPUTE)
def test_full_recomputation(how):
    mlp = Mlp("nvfp4", "relu")
    y = RECOMPUTE[how](mlp)
    y.backward(mlp.dy.clone())
    mlp.check(y)


@activations
@pytest.mark.parametrize(
    "options", [["checkpoint"], ["delay_wgrad_compute"], ["checkpoint", "delay_wgrad_compute"]], ids="+".join
)
def test_its_own_recomputation_and_delayed_weight_gradients(options, activation):
    for option in options:
        needs(te.LayerNormMLP, option)
    mlp = Mlp("nvfp4", activation, fused=True, bias=False, **dict.fromkeys(options, True))
    y = mlp()
    y.backward(mlp.dy.clone())
    if "delay_wgrad_compute" in options:
        assert not mlp.module.fc2_weight.main_grad.any()
        mlp.module.backward_dw()
    mlp.check(y)


def test_recomputation_inside_its_backward_leaves_other_layers_alone():
    plain, quantized = (te.LayerNormMLP(32, 32, activation="relu") for _ in range(2))
    model = torch.nn.Sequential(te.LayerNormLinear(32, 32), plain, tq.quantize(quantized, "mxfp4"))
    x = torch.randn(8, 32, device=DEVICE, requires_grad=True)
    tensors = [x, *model.parameters()]
    expected = torch.autograd.grad(model(x).square().sum(), tensors)
    recomputed = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), tensors)
    torch.testing.assert_close(recomputed, expected)


def test_the_returned_bias_and_norm_output_are_not_quantized():
    options = {"normalization": "RMSNorm", "zero_centered_gamma": True}
    mlp = Mlp("mxfp4", return_bias=True, return_layernorm_output=True, **options)
    if transformer_engine.__version__.startswith("2.1."):  # it adds the bias that it returns
        mlp.module.fc2_bias.data.zero_()
    y, bias, normalized = mlp()
    assert torch.equal(bias, mlp.module.fc2_bias)
    assert (
        relative_error(normalized, functional.rms_norm(mlp.x, [WIDTH], mlp.module.layer_norm_weight + 1, 1e-5)) < 1e-5
    )
    y.backward(mlp.dy.clone())
    mlp.check(y)


def test_only_the_second_output_can_be_quantized():
    module, x = te.LayerNormMLP(32, 32), torch.randn(8, 32, device=DEVICE)
    expected = tq.fake_quantize(module(x), "mxfp4")
    with pytest.raises(tq.QuantizationError, match=r"^fc1: .*give fc1 no output format"):
        tq.prepare(module, tq.Recipe(outputs="mxfp4"))
    assert torch.equal(tq.quantize(module, tq.Recipe(outputs="mxfp4", only=["fc2"]))(x), expected)


def test_the_patch_on_its_own_is_exact():
    mlp, before = Mlp("mxfp4"), snapshot()
    expected, plain = mlp(), tq.remove(copy.deepcopy(mlp.module))
    with patches.layernorm_mlp(*(patches.Quantizers("mxfp4", "mxfp4") for _ in range(2))):
        misfit = patches.Quantizers(tq.Format("int4", "group", 96))
        with pytest.raises(tq.QuantizationError, match="groups of 96"), patches.layernorm_mlp(misfit, misfit):
            plain(mlp.x)
        assert torch.equal(plain(mlp.x), expected)
    assert not torch.equal(plain(mlp.x), expected)
    assert snapshot() == before


def with_quantized_gemms(monkeypatch):
    """The straight-through estimator at its plainest: TE's GEMMs round whatever is not a gradient."""

    def rounding(gemm):
        def rounded_gemm(first, second, *args, **options):
            second = second if options.get("layout", "TN") != "TN" else reference.fake_quantize(second, MXFP4)
            return gemm(reference.fake_quantize(first, MXFP4), second, *args, **options)

        return rounded_gemm

    for owner, name in {layout(function).gemms[0] for function in ("_Linear", "_LayerNormLinear", "_LayerNormMLP")}:
        monkeypatch.setattr(owner, name, rounding(getattr(owner, name)))


def transformer_layer(**options):
    return lambda: te.TransformerLayer(64, 128, 2, hidden_dropout=0, attention_dropout=0, **options)


@pytest.mark.parametrize(
    ("build", "gemms"),
    [
        (transformer_layer(), 4),
        (transformer_layer(fuse_qkv_params=True, parallel_attention_mlp=True, activation="swiglu"), 4),
        (transformer_layer(layer_type="decoder", output_layernorm=True), 7),
        (transformer_layer(apply_residual_connection_post_layernorm=True), 4),
        (lambda: te.MultiheadAttention(64, 2, attention_dropout=0), 2),
    ],
    ids=["plain", "parallel", "decoder", "post-norm", "attention"],
)
def test_models_of_te_are_quantized_throughout(build, gemms, monkeypatch):
    model, x = build(), torch.randn(16, 2, 64, device=DEVICE, requires_grad=True)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)

    def results():
        y = model(x, **({"encoder_output": x * 2} if gemms == 7 else {}))
        return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *model.parameters()], allow_unused=True)

    with monkeypatch.context() as patch:
        with_quantized_gemms(patch)
        expected = results()
    with tq.reuse_weights(tq.quantize(model, "mxfp4")):
        torch.testing.assert_close(results(), expected)
    assert [bool(row.path) for row in tq.report(model)] == [True] * gemms


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@activations
def test_fp8_gradients_stay_near_the_16_bit_ones(activation, fp8_gemms):
    gradients = []
    for fp8_gradients in (False, True):
        torch.manual_seed(0)
        mlp = Mlp(tq.Recipe.preset("fp8", fp8_gradients=fp8_gradients), activation, torch.bfloat16)
        gradients.append(torch.autograd.grad(mlp(), list(mlp.tensors.values()), mlp.dy))
    assert 0.02 < max(map(relative_error, *gradients)) < 0.15


@pytest.mark.parametrize("method", ["smoothquant", "awq", "gptq"])
def test_methods_that_change_weights(method):
    model, x = transformer_layer(activation="swiglu", zero_centered_gamma=True)(), torch.randn(64, 4, 64, device=DEVICE)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(std=0.1)[::13] *= 50 if name.endswith("layer_norm_weight") else 1
    expected, recipe = model(x).detach(), tq.Recipe.preset("w4a16", group_size=32)
    rounded_error = relative_error(tq.quantize(copy.deepcopy(model), recipe)(x), expected)
    tq.quantize(model, recipe, lambda model: model(x), method=method)
    if method != "smoothquant":
        assert relative_error(model(x), expected) < rounded_error
    if method != "gptq":
        assert not any(row.notes for row in tq.report(model) if "mlp" in row.name)
        assert relative_error(tq.remove(model)(x), expected) < 1e-4
