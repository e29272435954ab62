"""The calibration methods, on tiny models of transformers."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import te_quant as tq
from te_quant import Format, QuantizationError, Recipe, cpu_products
from te_quant.methods import GPTQ, Percentile, SmoothQuant
from te_quant.patches.layer import layers
from tests.support.language_models import assert_same_outputs, fake_quantized_weights, logits, tiny
from tests.support.machine import DEVICE
from tests.support.samples import relative_error

BATCHES = torch.randint(96, (3, 4, 32), generator=torch.Generator().manual_seed(1)).to(DEVICE)
INT4 = Recipe.preset("w4a16", group_size=32)
INT8 = Recipe(weights=Format("int8", "row"), inputs=Format("int8", calibrated=True))


def forward_loop(model):
    for batch in BATCHES:
        model(batch)


def with_outliers(kind="llama", dtype=torch.float32, **changes):
    """Two layers whose norms make a few channels loud, as those of trained models do."""
    model = tiny(kind, dtype, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 2} | changes)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("weight") and (".layers." in name or ".h." in name):
            parameter.data[::29] = 12
    return model


def error(model, recipe, method):
    return relative_error(logits(tq.quantize(copy.deepcopy(model), recipe, forward_loop, method=method)), logits(model))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize(
    ("method", "recipe", "gain"),
    [("gptq", INT4, 0.6), ("awq", INT4, 0.9), ("smoothquant", INT8, 0.8)],
    ids=["gptq", "awq", "smoothquant"],
)
def test_it_loses_less_than_rounding(method, recipe, gain, kind):
    model = with_outliers(kind)
    assert error(model, recipe, method) < gain * error(model, recipe, "max")


@pytest.mark.parametrize(
    "recipe",
    ["fp8", "fp8-block", "nvfp4", "mxfp4", "w8a16", Recipe(weights=Format("int2", "group", 32, symmetric=False))],
    ids=lambda recipe: recipe if isinstance(recipe, str) else "int2",
)
def test_gptq_in_every_format_leaves_weights_that_round_to_themselves(recipe):
    model = with_outliers(dtype=torch.bfloat16)
    weights_only = Recipe(weights=Recipe.of(recipe).weights)
    assert error(model.float(), weights_only, "gptq") < 0.8 * error(model, weights_only, "max")
    tq.quantize(model.bfloat16(), recipe, forward_loop, method="gptq")
    assert all(torch.equal(value, model.get_parameter(name)) for name, value in fake_quantized_weights(model).items())


@pytest.mark.parametrize("method", ["mse", "percentile", "smoothquant", "awq", "gptq"])
def test_training_and_export_go_on_from_the_result(method, tmp_path):
    model = tq.quantize(with_outliers("mixtral", torch.bfloat16), "nvfp4", forward_loop, method=method)
    expected, optimizer = logits(model), torch.optim.SGD(model.parameters(), lr=0)
    model(BATCHES[0], labels=BATCHES[0]).loss.backward()
    optimizer.step()
    held = [layer.quantizers.weight_block_extent for layer in layers(model)]
    recalibrated = layers(tq.calibrate(copy.deepcopy(model), forward_loop))
    torch.testing.assert_close([layer.quantizers.weight_block_extent for layer in recalibrated], held)
    twin = tq.prepare(with_outliers("mixtral", torch.bfloat16), "nvfp4")
    twin.load_state_dict(model.state_dict())
    assert torch.equal(logits(twin), expected)
    tq.export(model, tmp_path / "out")
    assert_same_outputs(tq.load(tmp_path / "out", device=DEVICE), expected)


@pytest.mark.parametrize(
    ("kind", "unscaled"),
    [
        ("llama", {"o_proj"}),  # several heads share each value
        ("gemma", {"o_proj"}),  # its norms add one to their weights
        ("gpt2", {"c_proj"}),  # only that of the MLP, after GELU
        ("qwen3_moe", {"o_proj", "gate_up_proj"}),  # the router reads the same norm
    ],
)
@pytest.mark.parametrize("method", ["smoothquant", "awq"])
def test_folding_keeps_the_unquantized_model_as_it_was(method, kind, unscaled):
    model = with_outliers(kind)
    expected, before = logits(model), copy.deepcopy(dict(model.named_parameters()))
    tq.quantize(model, INT4, forward_loop, method=method)
    assert {layer.name.rpartition(".")[2] for layer in tq.report(model) if layer.notes} == unscaled
    assert any(not torch.equal(before[name], parameter) for name, parameter in model.named_parameters())
    assert relative_error(logits(tq.remove(model)), expected) < 1e-5


@pytest.mark.parametrize("kind", ["gemma", "olmo2"])
def test_a_producer_that_is_nearly_right_is_not_taken(kind):
    """Gemma's added one is small beside large gains, and a SiLU is nearly linear on small values."""
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, num_attention_heads=4, num_key_value_heads=4, pad_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    for name, parameter in model.named_parameters():
        if kind == "gemma" and name.endswith("layernorm.weight"):
            parameter.data.uniform_(25, 150)
    expected = logits(model)
    assert not tq.report(tq.quantize(model, INT4, forward_loop, method="smoothquant"))[
        "model.layers.0.mlp.down_proj"
    ].notes
    assert relative_error(logits(tq.remove(model)), expected) < 1e-4


def test_a_layer_may_add_to_its_input_in_place():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(32, 32, device=DEVICE)

        def forward(self, x):
            return x.add_(self.linear(x)) if in_place else x + self.linear(x)

    found, x = [], torch.randn(2, 256, 32, device=DEVICE)
    for in_place in (False, True):  # noqa: B007
        torch.manual_seed(0)
        blocks = nn.ModuleList([Block(), Block()])
        tq.quantize(blocks, INT4, lambda blocks: [blocks[1](blocks[0](rows.clone())) for rows in x], method="gptq")
        found.append(blocks.state_dict())
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("true_sequential", [False, True])
def test_each_layer_is_solved_for_the_inputs_that_it_will_get(true_sequential):
    model, inputs = with_outliers(), []
    weight = model.model.layers[1].mlp.down_proj.weight.detach().clone()
    tq.quantize(model, INT4, forward_loop, method=GPTQ(true_sequential=true_sequential))
    alone = nn.Linear(256, 128, bias=False, device=DEVICE)
    alone.weight.data.copy_(weight)
    with model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        forward_loop(model)
    tq.quantize(alone, INT4, lambda alone: list(map(alone, inputs)), method="gptq")
    same = (alone.weight == model.model.layers[1].mlp.down_proj.weight).float().mean()
    assert (same > 0.99) == true_sequential
    x = torch.cat(inputs).detach()
    assert tq.report(alone).layers[0].output_error == pytest.approx(relative_error(alone(x), x @ weight.T), rel=0.05)


def test_layers_that_form_no_chain_give_the_same_result():
    model = with_outliers()
    broken = copy.deepcopy(model)
    broken.model.layers[0].register_forward_hook(lambda module, args, output: output + 0)
    for each in (model, broken):
        tq.quantize(each, INT4, forward_loop, method="gptq")
    for name in ("model.layers.0.mlp.up_proj", "model.layers.1.self_attn.o_proj"):
        assert torch.equal(model.get_submodule(name).weight, broken.get_submodule(name).weight)


@pytest.mark.parametrize("chain", [True, False])
def test_an_included_output_layer_is_calibrated_and_rounded(chain):
    model = with_outliers(tie_word_embeddings=True)
    model.model.layers[0].register_forward_hook(lambda module, args, output: output if chain else output + 0)
    embedding = model.model.embed_tokens.weight.detach().clone()
    tq.quantize(model, Recipe.preset("fp8", include=["lm_head"]), forward_loop, method="gptq")
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert "outside the decoder layers" in tq.report(model)["lm_head"].notes[0]
    assert "input" in tq.report(model)["lm_head"].scales


def test_too_few_tokens_without_damping_give_a_reported_retry():
    layer, x = nn.Linear(256, 16, device=DEVICE), torch.randn(8, 256, device=DEVICE)
    tq.quantize(layer, "w4a16", lambda layer: layer(x), method=GPTQ(damping=0))
    assert tq.report(layer).layers[0].notes == ("damping raised to 0.001",)


def test_an_expert_with_too_few_tokens_is_rounded_and_reported():
    model = with_outliers("qwen3_moe", num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: (args[0], args[1].clamp(max=1), args[2]))
    before = experts.down_proj.detach().clone()
    tq.quantize(model, INT4, forward_loop, method=GPTQ(search_scales=False))
    assert [
        torch.equal(a, tq.fake_quantize(b, INT4.weights)) for a, b in zip(experts.down_proj, before, strict=True)
    ] == [False, False, True]
    assert tq.report(model)["model.layers.0.mlp.experts.down_proj"].notes[0].endswith("under 32 tokens: 2")


@pytest.mark.parametrize("method", ["smoothquant", "awq", "gptq"])
def test_a_failure_in_a_late_layer_names_it_and_loses_nothing(method):
    model = tq.quantize(with_outliers(), "nvfp4", forward_loop, method="mse")
    before = copy.deepcopy(model.state_dict())
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda module, args, output: output / 0)
    with pytest.raises(QuantizationError, match=r"^model\.layers\.1\.mlp\.down_proj: .*NaN or infinity in its input"):
        tq.calibrate(model, forward_loop, method=method)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_cpu_without_bf16_instructions_multiplies_in_float32(kind, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
                sizes[args[-1].dtype] += args[-1].numel() * args[-2].shape[-2]
            return func(*args, **kwargs or {})

    def run(slow):
        monkeypatch.setattr(cpu_products, "slow_dtypes", lambda: slow)
        model = copy.deepcopy(original)
        sizes.clear()
        with Products():
            tq.quantize(model, INT4, lambda model: [model.base_model(ids) for ids in BATCHES.cpu()], method="gptq")
        return sizes[torch.bfloat16], [row.output_error for row in tq.report(model) if not row.left_out]

    sizes, original = Counter(), with_outliers(kind, torch.bfloat16).cpu()
    (before, expected), (after, errors) = run(set()), run({torch.bfloat16})
    assert 0 < after < 0.1 * before  # the first call of the first layer is the model's own
    assert errors == pytest.approx(expected, rel=0.1)


def test_positive_zero_points():
    layer, x = nn.Linear(128, 16, device=DEVICE), torch.randn(256, 128, device=DEVICE)
    layer.weight.data.abs_()[3] = 0
    tq.quantize(
        layer, Recipe.preset("w4a16", symmetric=False), lambda layer: layer(x), method=GPTQ(positive_zero_points=True)
    )
    assert tq.compress(layer).weight.matrices[0][0].weight.encoded().scales.zero_point.min() == 1


@pytest.mark.parametrize(
    "format", [INT4.weights, Format.of("nvfp4"), Format("int4", "block", block_shape=(24, 32))], ids=str
)
def test_mse_lowers_the_error_of_weights_without_data(format):
    layer = nn.Linear(4096, 100, device=DEVICE)
    layer.weight.data.normal_()
    errors = [
        tq.report(tq.calibrate(layer, method=method)).layers[0].error
        for method in ("mse", "max")
        if tq.prepare(tq.remove(layer), Recipe(weights=format))
    ]
    assert errors[0] < 0.97 * errors[1]


def held_range(method, x, format):
    layer = tq.quantize(
        nn.Linear(64, 8, device=DEVICE),
        Recipe(inputs=format),
        lambda layer: list(map(layer, x.chunk(3))),
        method=method,
    )
    return layers(layer)[0].quantizers.extent("input").max().item()


def test_percentile_and_mse_clip_rare_values():
    x, format = torch.randn(3000, 64, device=DEVICE), Format("int4", calibrated=True)
    x[0, 0] = 40
    assert 1 <= held_range(Percentile(99), x, format) / x.abs().quantile(0.99) < 1.04
    assert held_range(Percentile(100), x, format) == 40
    # The best uniform quantizer of a normal distribution with 16 levels has a step of about a third.
    assert held_range("mse", x, format) / 7.5 == pytest.approx(0.34, rel=0.1)


def test_the_default_percentile_keeps_values_that_make_up_the_activation():
    x, format = torch.randn(9000, 64, device=DEVICE), Format("int8", calibrated=True)
    x[0, 0] = 20
    assert held_range("percentile", x, format) == held_range(Percentile(99.999), x, format) < 5
    x[0, 0] = 3000
    assert held_range(Percentile(99.999), x, format) < 5
    limit = held_range("percentile", x, format)
    assert 0.005 < relative_error(x.clamp(-limit, limit), x) ** 2 < 0.012
    x[0, 0] = 3.4e38
    assert 3e38 < held_range("percentile", x, format) < float("inf")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GPTQ(damping=None), "gptq's damping must be a number"),
        (lambda: GPTQ(damping=-1), "gptq's damping must be a number from 0 to 1"),
        (lambda: GPTQ(activation_order="yes"), "true or false"),
        (lambda: SmoothQuant(float("nan")), "alpha must be"),
        (
            lambda: tq.quantize(
                tiny(), "w4a16", lambda m: m.generate(BATCHES[0], min_new_tokens=2, max_new_tokens=2), method="gptq"
            ),
            "generation",
        ),
        (lambda: tq.quantize(tiny(), "w4a16", method="awq"), "awq needs data"),
        (lambda: tq.quantize(tiny(), "w4a16", lambda model: None, method="gptq"), "ran neither"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(QuantizationError, match=message):
        call()
