"""`Conv1D` and fused experts, against float64 on quantized operands."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional

import te_quant as tq
from te_quant.patches.layer import layers
from te_quant.patches.stand_in import stand_in
from tests.support.machine import DEVICE
from tests.support.samples import relative_error

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2}
MOES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 32},  # transposed, interleaved and with biases
}
EXPERTS = "model.layers.0.mlp.experts"


def build(name, dtype=torch.float32, **settings):
    config = transformers.AutoConfig.for_model(name, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, dtype).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model


def rounded(x, format, dtype):
    return x + (tq.fake_quantize(x.detach().to(dtype), format) - x).detach()


def test_conv1d_is_quantized_along_its_inputs():
    model = build("gpt2", vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    layer = tq.quantize(model, "mxfp4").transformer.h[0].attn.c_proj
    x = torch.randn(3, 5, 64, device=DEVICE, requires_grad=True)
    weight = rounded(layer.weight.T.double(), "mxfp4", x.dtype)
    expected, y = functional.linear(rounded(x.double(), "mxfp4", x.dtype), weight, layer.bias.double()), layer(x=x)
    tensors, dy = [x, layer.weight, layer.bias], torch.randn_like(y)
    torch.testing.assert_close(y, expected.float())
    torch.testing.assert_close(torch.autograd.grad(y, tensors, dy), torch.autograd.grad(expected, tensors, dy.double()))
    assert [layer.name for layer in tq.report(model) if layer.formats] == [
        f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    ]


def one_by_one(experts, x, chosen, probabilities, dtype):
    def linear(name, expert, x):
        weight = getattr(experts, name)[expert].double()
        weight = rounded(weight.T if experts.is_transposed else weight, "mxfp8", dtype)
        y = rounded(x.double(), "mxfp8", dtype) @ weight.T
        return (y + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else y).to(dtype)

    return torch.stack(
        [
            sum(p * linear("down_proj", e, experts._apply_gate(linear("gate_up_proj", e, row))) for e, p in pairs)
            for row, pairs in zip(x, map(zip, chosen, probabilities), strict=True)
        ]
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("name", MOES)
def test_every_fused_expert_is_quantized(name, dtype, tolerance, request):
    if dtype == torch.bfloat16:
        request.getfixturevalue("triton_kernels")
    model = tq.quantize(build(name, dtype, **SIZES, **MOES[name]), "mxfp8")
    experts, x = model.get_submodule(EXPERTS), torch.randn(12, 64, device=DEVICE).to(dtype).requires_grad_()
    probabilities, chosen = torch.rand(12, 4, device=DEVICE).to(dtype).requires_grad_().topk(2)
    y, expected = experts(x, chosen, probabilities), one_by_one(experts, x, chosen, probabilities, dtype)
    tensors, dy = [x, probabilities, *experts.parameters()], torch.randn_like(y)
    gradients = zip(torch.autograd.grad(y, tensors, dy), torch.autograd.grad(expected, tensors, dy), strict=True)
    assert all(relative_error(ours, theirs) < tolerance for ours, theirs in [(y, expected), *gradients])
    assert tq.report(model)[f"{EXPERTS}.down_proj"].path == ("grouped Triton GEMM" if tolerance > 1e-3 else "PyTorch")


@pytest.mark.parametrize("name", MOES)
def test_calibration_sees_what_transformers_computes(name):
    model, tokens, logits = build(name, **SIZES, **MOES[name]), torch.arange(2, device=DEVICE)[None], []
    keys, expected = list(model.state_dict()), model(tokens).logits
    tq.quantize(model, "fp8", lambda model: logits.append(model(tokens).logits))
    torch.testing.assert_close(logits[0], expected)
    first, second = (tq.report(model)[f"{EXPERTS}.{gemm}"] for gemm in ("gate_up_proj", "down_proj"))
    assert first.idle_experts == second.idle_experts != ()
    assert first.scales["input"] != second.scales["input"]

    twin = tq.prepare(tq.remove(copy.deepcopy(model)), "fp8")
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(tokens).logits, model(tokens).logits)
    assert list(tq.remove(model).state_dict()) == keys
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize(("skipped", "kept"), [("gate_up_proj", "down_proj"), ("down_proj", "gate_up_proj")])
def test_one_of_the_two_gemms_can_be_skipped(skipped, kept):
    model, tokens = build("qwen3_moe", **SIZES, **MOES["qwen3_moe"]), torch.arange(16, device=DEVICE)[None]
    twin = copy.deepcopy(model)
    weight = getattr(twin.get_submodule(EXPERTS), kept)
    weight.data = torch.stack([tq.fake_quantize(matrix, "nvfp4") for matrix in weight.data])
    tq.quantize(model, tq.Recipe.preset("nvfp4a16", only=["experts"], skip=[f"*.{skipped}"]))
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)
    assert tq.report(model)[f"{EXPERTS}.{skipped}"].left_out == f"skipped by '*.{skipped}'"


def test_backward_quantizes_each_stack_of_experts_once_and_keeps_no_copy(record_copies):
    model = tq.quantize(
        build("qwen3_moe", **SIZES, **MOES["qwen3_moe"]), tq.Recipe.preset("nvfp4a16", only=["experts"])
    )
    loss, copies = model(torch.arange(16, device=DEVICE)[None]).logits.sum(), record_copies()
    for passes in (1, 2):
        loss.backward(retain_graph=True)
        assert [copy.expired() for copy in copies] == [True] * 2 * passes


@pytest.mark.parametrize("name", MOES)
def test_backward_raises_if_a_stack_of_experts_has_changed(name):
    model = tq.quantize(build(name, **SIZES, **MOES[name]), tq.Recipe.preset("nvfp4a16", only=["experts"]))
    loss = model(torch.arange(16, device=DEVICE)[None]).logits.sum()
    model.get_submodule(EXPERTS).down_proj.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_raises_if_the_input_of_a_stand_in_has_changed():
    layer, x = tq.quantize(torch.nn.Linear(32, 32).to(DEVICE), "nvfp4a16"), torch.randn(4, 32, device=DEVICE)
    with stand_in(next(iter(layers(layer))).quantizers, layer.weight) as weight:
        loss = functional.linear(x, weight).sum()
    x.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_step_projection_of_mamba_is_refused():
    model = build("mamba", vocab_size=64, hidden_size=64, num_hidden_layers=1)
    with pytest.raises(tq.QuantizationError, match="dt_proj: Mamba's mixer reads its weight directly"):
        tq.prepare(model, "w8a16")
