"""The public verbs, on plain PyTorch layers."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.formats import reference
from te_quant.recipe import PRESETS
from tests.support.machine import DEVICE

WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("q_proj", "k_proj", "v_proj")})
        self.mlp = nn.ModuleDict({"gate": nn.Linear(WIDTH, 3), "experts": nn.ModuleList(map(self.expert, range(3)))})
        self.dropout = nn.Dropout(0.0)

    @staticmethod
    def expert(index):
        return nn.ModuleDict({"down_proj": nn.Linear(WIDTH, WIDTH)})

    def forward(self, x):
        x = sum(projection(x) for projection in self.self_attn.values())
        weights = self.mlp["gate"](x).softmax(-1)
        return sum(self.mlp["experts"][i]["down_proj"](x * (i + 1)) * weights[..., i, None] for i in range(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(32, WIDTH), nn.Linear(WIDTH, 32)
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, tokens=None):
        return self.lm_head(self.layers(self.embed(torch.arange(32, device=DEVICE) if tokens is None else tokens)))


def run(model):
    return model()


@pytest.fixture
def model():
    return Model().to(DEVICE)


def fingerprint(model):
    return [(name, type(module), sorted(vars(module)), len(module._load_state_dict_pre_hooks), module.training)
            for name, module in model.named_modules()], list(model.state_dict()), model().tolist()  # fmt: skip


def quantized_names(model):
    return [layer.name for layer in tq.report(model) if layer.formats]


@pytest.mark.parametrize("preset", PRESETS)
def test_linear_is_the_straight_through_estimator(preset):
    layer, recipe = nn.Linear(WIDTH, 48).to(DEVICE), Recipe.preset(preset)
    x = torch.randn(3, 5, WIDTH, device=DEVICE, requires_grad=True)
    assert tq.quantize(layer, preset, lambda layer: layer(x)) is layer
    y, dy = layer(x), torch.randn(3, 5, 48, device=DEVICE)
    y.backward(dy)
    xq = (tq.fake_quantize(x, recipe.inputs) if recipe.inputs else x).double()
    wq = tq.fake_quantize(layer.weight, recipe.weights).double()
    expected = xq @ wq.T + layer.bias, dy.double() @ wq, dy.double().flatten(0, 1).T @ xq.flatten(0, 1)
    torch.testing.assert_close((y, x.grad, layer.weight.grad), [part.float() for part in expected])
    assert layer(x[:0]).shape == (0, 5, 48)


def test_prepare_keeps_parameters_keys_and_classes_and_remove_undoes_it(model):
    before, parameters, keys = fingerprint(model), list(model.parameters()), set(model.state_dict())
    tq.quantize(model, Recipe.preset("nvfp4", include=["embed"]), run)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert set(model.state_dict()) > keys
    assert type(model.layers[0].self_attn["q_proj"]) is nn.Linear
    assert model().tolist() != before[2]
    with tq.disabled(model), tq.disabled(model):
        assert model().tolist() == before[2]
    assert model().tolist() != before[2]
    assert fingerprint(tq.remove(model)) == before


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"only": ["layers.1.self_attn.q_proj"]}, ["layers.1.self_attn.q_proj"]),
        ({"only": ["attention"], "skip": ["layers.0", "*.[qk]_proj"]}, ["layers.1.self_attn.v_proj"]),
        ({"only": ["experts"], "skip": ["*.0.*", "*.2.*"]}, ["layers.1.mlp.experts.1.down_proj"]),
        ({"skip": ["attention", "experts", "layers.0"], "include": ["*.gate"]}, ["layers.1.mlp.gate"]),
        ({"skip": ["layers"], "include": ["embed", "lm_head"]}, ["embed", "lm_head"]),
    ],
)
def test_patterns(model, options, expected):
    assert quantized_names(tq.prepare(model, Recipe.preset("mxfp4", **options))) == expected


def test_the_last_matching_rule_decides(model):
    report = tq.report(tq.prepare(model, Recipe.preset("mxfp4", rules={"attention": "int8", "*.v_proj": "w4a16"})))
    names = "mlp.experts.0.down_proj", "self_attn.q_proj", "self_attn.v_proj"
    assert [report[f"layers.0.{name}"].formats["weight"].element for name in names] == ["e2m1", "int8", "int4"]
    assert "input" not in report["layers.0.self_attn.v_proj"].formats


def test_an_included_embedding_is_quantized_and_trained():
    model = tq.quantize(nn.Sequential(nn.Embedding(8, 32)).to(DEVICE), Recipe.preset("mxfp4", include=["0"]))
    rows = model(torch.tensor([1, 1, 5], device=DEVICE))
    rows.sum().backward()
    assert torch.equal(rows, tq.fake_quantize(model[0].weight, "mxfp4")[[1, 1, 5]])
    assert model[0].weight.grad[:, 0].tolist() == [0, 2, 0, 0, 0, 1, 0, 0]


def test_calibration_sees_the_unquantized_model_in_eval_mode_without_grad(model):
    seen, layer = [], model.layers[1].self_attn["q_proj"]
    layer.register_forward_pre_hook(
        lambda module, args: seen.append((args[0], module.training, torch.is_grad_enabled()))
    )
    model.layers[0].dropout.eval()
    model()
    tq.quantize(model, "fp8", lambda model: [model(part) for part in torch.arange(32, device=DEVICE).split(16)])
    assert [flags for _, *flags in seen[1:]] == [[False, False]] * 2
    assert (model.training, layer.training, model.layers[0].dropout.training) == (True, True, False)
    scale = tq.report(model)["layers.1.self_attn.q_proj"].scales["input"][0]
    assert scale == pytest.approx(seen[0][0].abs().max().item() / 448, rel=1e-5)


def test_calibrating_again_starts_afresh():
    layer, x = nn.Linear(16, 16).to(DEVICE), torch.ones(1, 16, device=DEVICE)
    tq.quantize(layer, "fp8", lambda layer: layer(x * 896))
    with tq.disabled(layer):
        tq.calibrate(layer, lambda layer: layer(x * -448))
    assert tq.report(layer).layers[0].scales["input"] == (1, 1)


def test_experts_share_an_input_scale_but_not_weight_scales_and_idle_ones_are_named(model):
    report = tq.report(tq.quantize(model, "fp8", run))
    experts = [report[f"layers.0.mlp.experts.{index}.down_proj"] for index in range(3)]
    assert len({expert.scales["input"] for expert in experts}) == 1
    assert len({expert.scales["weight"] for expert in experts}) == 3
    assert experts[0].idle_experts == (2,)
    assert "idle experts: 2" in str(report)


def test_separate_q_k_and_v_share_a_global_scale_from_prepare_on(model):
    projections = list(model.layers[0].self_attn.values())
    tq.prepare(model, "nvfp4a16")
    x = torch.randn(4, WIDTH, device=DEVICE)
    with tq.reuse_weights(model):
        projections[0](x)
        with tq.weight_access(projections[2]):
            projections[2].weight.data *= 10
        fused = tq.fake_quantize(torch.cat([projection.weight for projection in projections]), "nvfp4")
        for projection, weight in zip(projections, fused.chunk(3), strict=True):
            assert torch.equal(projection(x), functional.linear(x, weight, projection.bias))


def test_fused_weights_are_measured_once_unless_one_has_changed(monkeypatch):
    names, x, calls = ("q_proj", "k_proj", "v_proj"), torch.randn(2, 32), []
    model = tq.quantize(nn.ModuleDict({name: nn.Linear(32, 32) for name in names}), "nvfp4a16")
    monkeypatch.setattr("te_quant.quantizer.measure", lambda x: calls.append(1) or reference.measure(x))
    with tq.reuse_weights(model), torch.no_grad():
        model.q_proj(x), model.v_proj(x)
        assert len(calls) == 1
        model.k_proj.weight.mul_(8)
        inside = model.k_proj(x)
    assert torch.equal(inside, model.k_proj(x))


def test_reuse_weights_quantizes_each_weight_once(record_copies):
    layer, x = tq.quantize(nn.Linear(32, 8).to(DEVICE), "nvfp4a16"), torch.ones(1, 32, device=DEVICE)
    calls = record_copies()
    with tq.reuse_weights(layer):
        first = layer(x)
        with tq.reuse_weights(layer):
            layer(x)
        assert torch.equal(layer(x), first)
        assert len(calls) == 1
        layer.load_state_dict(nn.Linear(32, 8).state_dict())
        assert not torch.equal(layer(x), first)
    layer(x), layer(x)
    assert len(calls) == 4


@pytest.mark.parametrize("way", ["backward", "grad", "inputs", "hook", "after"])
def test_later_microbatches_add_their_gradient_in_the_gemm_only_where_nothing_else_wants_it(way):
    layer, xs, seen = tq.quantize(nn.Linear(32, 32).to(DEVICE), "mxfp4"), torch.randn(2, 4, 32).to(DEVICE), []
    first, second = (torch.autograd.grad(layer(x).square().sum(), layer.weight)[0] for x in xs)
    with tq.reuse_weights(layer), torch.profiler.profile() as profile:
        layer(xs[0]).square().sum().backward()
        loss = layer(xs[1]).square().sum()
        if way == "hook":
            layer.weight.register_hook(lambda grad: 2 * grad)
        if way == "after":
            layer.weight.register_post_accumulate_grad_hook(seen.append)
        if way == "grad":
            assert torch.equal(torch.autograd.grad(loss, layer.weight)[0], second)
        else:
            loss.backward(inputs=[layer.bias] if way == "inputs" else None)
    torch.testing.assert_close(layer.weight.grad, first + second * {"grad": 0, "inputs": 0, "hook": 2}.get(way, 1))
    assert any(event.name == "aten::addmm_" for event in profile.events()) == (way == "backward")
    assert len(seen) == (way == "after")


def test_microbatches_in_flight_hold_no_copy_of_the_weight(record_copies):
    layer, copies = tq.quantize(nn.Linear(32, 8).to(DEVICE), "nvfp4a16"), record_copies()
    outputs = [layer(torch.ones(1, 32, device=DEVICE, requires_grad=True)) for _ in range(3)]
    assert [copy.expired() for copy in copies] == [True] * 3
    sum(outputs).sum().backward()


def test_scales_travel_in_the_state_dict_and_stay_float32(model):
    tq.quantize(model, "nvfp4", run)
    scales = {key: value.clone() for key, value in model.state_dict().items() if "te_quant" in key}
    torch.save(model.bfloat16().state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        other = tq.prepare(Model().bfloat16(), "nvfp4")
    other.to_empty(device=DEVICE).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(), model())
    torch.testing.assert_close({key: other.state_dict()[key] for key in scales}, scales, rtol=0, atol=0)


def test_weights_that_come_without_scales_let_the_old_scales_go(model):
    tq.quantize(model, "nvfp4", run)
    model.load_state_dict({"lm_head.bias": torch.zeros(32)}, strict=False)
    model()
    model.load_state_dict(Model().state_dict())
    with pytest.raises(tq.QuantizationError, match="q_proj: its input scale is not calibrated"):
        model()


def test_chosen_scales_are_used_saved_and_let_go():
    layer, x = tq.quantize(nn.Linear(WIDTH, 4, bias=False).to(DEVICE), "w4a8"), torch.randn(8, WIDTH, device=DEVICE)
    unquantized, before = {"weight": layer.weight.detach().clone()}, layer(x)
    layer.te_quant.hold(weight_block_extent=torch.full((1, 4, 1, 2), 7.5 / 128, device=DEVICE))
    codes = (layer.weight * 128).round().clamp(-8, 7)
    torch.testing.assert_close(layer(x), tq.fake_quantize(x, Format("e4m3", "token")) @ codes.T / 128)
    other = tq.prepare(nn.Linear(WIDTH, 4, bias=False).to(DEVICE), "w4a8")
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    other.load_state_dict({key: x for key, x in other.state_dict().items() if "_extra_state" in key}, strict=False)
    other.load_state_dict(unquantized)
    assert torch.equal(other(x), before)
    with pytest.raises(RuntimeError, match=r"must have shape \(1, 4, 2, 2\)"):
        tq.prepare(tq.remove(other), Recipe.preset("w4a8", group_size=64)).load_state_dict(layer.state_dict())


def test_copies_compile_and_inference_mode(model):
    with torch.inference_mode():
        tq.quantize(model, "nvfp4", run)
        with tq.reuse_weights(model):
            expected = model().clone()
    twin = copy.deepcopy(tq.calibrate(model, run))
    tq.remove(model).lm_head.weight.data.zero_()
    assert torch.equal(twin(), expected)
    assert torch.equal(torch.compile(twin, backend="eager")(), expected)
    twin().sum().backward()
    assert twin.layers[0].self_attn["q_proj"].weight.grad.any()


def test_a_copy_made_inside_a_context_is_outside_it():
    layer, x = tq.quantize(nn.Linear(32, 8).to(DEVICE), "nvfp4a16"), torch.ones(1, 32, device=DEVICE)
    with tq.reuse_weights(layer), tq.disabled(layer):
        twin = copy.deepcopy(layer)
    for _ in range(2):
        assert torch.equal(twin(x), functional.linear(x, tq.fake_quantize(twin.weight, "nvfp4"), twin.bias))
        twin.weight.data.normal_()


def test_a_weight_that_is_read_without_calling_its_layer_is_caught(model):
    tq.quantize(model, "mxfp4")
    layer = model.layers[0].self_attn["q_proj"]
    assert "has not run" in str(tq.report(layer))
    (0 * layer.weight.sum()).backward()
    with tq.disabled(model):
        layer.weight.sum().backward()
    with pytest.raises(tq.QuantizationError, match="q_proj: the model reads its weight without calling it"):
        functional.linear(torch.ones(1, WIDTH, device=DEVICE), layer.weight).sum().backward()
    tq.remove(model)
    layer.weight.sum().backward()


def test_report(model):
    report = tq.report(tq.prepare(model, Recipe.preset("fp8", skip=["layers.1"])))
    attention = model.layers[0].self_attn
    weight = model.layers[0].mlp["experts"][0]["down_proj"].weight
    row = report["layers.0.mlp.experts.0.down_proj"]
    assert row.error == pytest.approx(((tq.fake_quantize(weight, "fp8") - weight).norm() / weight.norm()).item())
    amax = max(projection.weight.abs().max().item() for projection in attention.values())
    assert report["layers.0.self_attn.q_proj"].scales == {"weight": pytest.approx((amax / 448,) * 2)}
    assert [report[name].left_out.split(";")[0] for name in ("embed", "lm_head", "layers.0.mlp.gate")] == [
        "an embedding",
        "the output layer",
        "a router",
    ]
    assert all(text in str(report) for text in ("skipped by 'layers.1'", "not calibrated", "E4M3 per tensor"))


def poisoned(value):
    def forward_loop(model):
        model()
        model.layers[1](torch.full((1, WIDTH), value, device=DEVICE))
        model()

    return forward_loop


def failing(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("recipe", "forward_loop", "message"),
    [
        ("fp9", run, "unknown preset"),
        (Recipe.preset("fp8", skip=["*.q_prj"]), run, r"skip pattern '\*.q_prj' matches no .*mean '\*.q_proj'"),
        (Recipe.preset("fp8", only=["mlp", "lm_head"]), run, "lm_head, which is the output layer; name it in include"),
        (Recipe.preset("fp8", include=["head"]), run, "include pattern 'head' matches no"),
        (Recipe.preset("fp8", only=["mlp"], rules={"attention": "int8"}), run, "no layer that the recipe selects"),
        (Recipe.preset("fp8", skip=["*"]), run, "selects no layer"),
        (Recipe.preset("fp8", kv_cache="fp8"), run, "no Megatron attention"),
        (Recipe.preset("w4a16", group_size=96), None, "q_proj: 128 input .* groups of 96; use group_size=64 or 32, or"),
        ("nvfp4", None, "q_proj: its input scale is calibrated on data; pass forward_loop"),
        ("nvfp4", [1], "must be a function"),
        ("nvfp4", lambda model: model.layers[0](torch.ones(1, WIDTH, device=DEVICE)), "layers.1.* never reached"),
        ("nvfp4", lambda model: model(torch.zeros(0, dtype=torch.long, device=DEVICE)), "empty or all zero"),
        ("nvfp4", poisoned(float("nan")), "layers.1.self_attn.q_proj: calibration found NaN or infinity in its input"),
        ("mxfp4", poisoned(float("-inf")), "layers.1.self_attn.q_proj: calibration found NaN or infinity in its input"),
        ("nvfp4", failing, None),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(model, recipe, forward_loop, message):
    before = fingerprint(model)
    with pytest.raises(tq.QuantizationError if message else KeyboardInterrupt, match=message):
        tq.quantize(model, recipe, forward_loop)
    assert fingerprint(model) == before


def test_mistakes_on_a_quantized_model_leave_it_quantized(model):
    with pytest.raises(tq.QuantizationError, match="has no quantizers"):
        tq.calibrate(model, run)
    before = fingerprint(tq.quantize(model, "fp8", run))
    for mistake, message in [
        (lambda: tq.quantize(model, "fp8", run), "already quantized"),
        (lambda: tq.quantize(model.layers[1], "int8"), "already quantized"),
        (lambda: tq.calibrate(model, poisoned(float("nan"))), "NaN"),
        (lambda: tq.calibrate(model, run, method="min"), "unknown calibration method 'min'"),
        (lambda: tq.prepare("model", "fp8"), "expected a torch.nn.Module"),
    ]:
        with pytest.raises(tq.QuantizationError, match=message):
            mistake()
        assert fingerprint(model) == before


def test_a_weight_with_nan_is_found_without_data(model):
    model.layers[1].mlp["experts"][2]["down_proj"].weight.data[0, 0] = float("nan")
    with pytest.raises(tq.QuantizationError, match=r"layers\.1\.mlp\.experts\.down_proj: .* NaN .* in its weight"):
        tq.quantize(model, "w4a16")


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [(nn.MultiheadAttention(32, 2), "reads its weights directly"), (Scaled(32, 32), "its own forward pass")],
)
def test_layers_that_cannot_be_reached_are_refused(module, message):
    with pytest.raises(tq.QuantizationError, match=message):
        tq.prepare(nn.Sequential(nn.Linear(32, 32), module), "mxfp4")


def test_importing_needs_torch_alone():
    loaded = "{'megatron', 'transformer_engine', 'rich', 'typer', 'te_quant.kernels'} & set(sys.modules)"
    code = f"import sys, te_quant; assert 'torch' not in sys.modules; from te_quant import *; assert not {loaded}"
    subprocess.run([sys.executable, "-c", code], check=True)
