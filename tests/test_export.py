"""`export`, `export_tensors`, `pack` and `compress` on models of transformers, against the quantized forward pass."""

import copy
import io
import json
import re
import subprocess
import sys
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

import te_quant as tq
from te_quant import Format, QuantizationError, Recipe
from te_quant.packed import PackedWeight
from te_quant.patches.layer import layers
from te_quant.recipe import PRESETS
from tests.support.language_models import IDS, assert_same_outputs, logits, quantized, tiny
from tests.support.machine import DEVICE, GPU
from tests.support.samples import FORMATS, relative_error

CT = "compressed-tensors"
ASYMMETRIC = Recipe.preset("w4a16", group_size=32, symmetric=False)
CASES = {
    **{preset: (preset, CT) for preset in PRESETS},
    "asymmetric": (ASYMMETRIC, CT),
    "signed": (Recipe.preset("w4a16", grid="signed", skip=["*.o_proj"]), CT),
    "int8-tensor": (Recipe(weights="int8", inputs=Format("int8", calibrated=True)), CT),
    "mixed": (Recipe.preset("nvfp4", rules={"attention": "fp8-dynamic"}), CT),
    "gptq-2": (Recipe(weights=Format("int2", "group", 32)), "gptq"),
    "gptq-4": (ASYMMETRIC, "gptq"),
    "gptq-8": (Recipe.preset("w8a16", only=["mlp"]), "gptq"),
    **{f"modelopt-{preset}": (preset, "modelopt") for preset in ("fp8", "nvfp4", "nvfp4a16")},
    "modelopt-mixed": (Recipe.preset("nvfp4", rules={"attention": "fp8"}), "modelopt"),
}


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(*(each.cpu().reshape(-1).view(torch.uint8) for each in (tensor, expected[name]))), name


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(("recipe", "format"), CASES.values(), ids=CASES)
def test_trained_exported_loaded_and_compressed_models_are_one(kind, recipe, format, tmp_path):
    model = quantized(kind, recipe)
    expected = logits(model)
    tq.export(model, tmp_path, format=format)
    written = load_file(tmp_path / "model.safetensors")
    assert_same_tensors(dict(tq.export_tensors(model, format=format)), written)
    loaded = tq.load(tmp_path, device=DEVICE)
    for packed in (loaded, tq.compress(model)):
        assert_same_outputs(packed, expected)
        assert_same_tensors(dict(tq.export_tensors(packed, format=format)), written)
    assert loaded.generate(IDS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 14)


@pytest.mark.parametrize(
    ("kind", "options", "format"),
    [
        ("gpt2", {}, "gptq"),
        ("gpt2", {"name": "fp8"}, CT),
        ("gpt2", {"name": "nvfp4"}, "modelopt"),
        ("gpt2", {"include": ["lm_head"]}, "gptq"),
        ("gemma", {"include": ["*.embed_tokens"]}, CT),
        ("gemma", {"include": ["*.embed_tokens", "lm_head"]}, CT),
        ("qwen2_moe", {}, "gptq"),
        ("qwen2_moe", {"name": "fp8", "skip": ["experts"]}, "modelopt"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_conv1d_tied_embeddings_and_shared_experts(kind, options, format, dtype, tmp_path):
    model = quantized(tiny(kind, dtype), Recipe.preset(**{"name": "w4a16"} | options))
    expected = logits(model)
    tq.export(model, tmp_path, format=format)
    for packed in (tq.load(tmp_path, device=DEVICE), tq.compress(model)):
        assert relative_error(logits(packed), expected) < (0.06 if "name" in options else 3e-3)
    tied = kind != "qwen2_moe" and "include" not in options
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == tied
    assert any(key.startswith("lm_head.") for key in load_file(tmp_path / "model.safetensors")) != tied


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_compress_takes_every_weight_format_and_keeps_the_activation_quantizers(format):
    if format.granularity == "token":
        recipe = Recipe(weights="fp8", inputs=format, outputs=format)
    else:
        recipe = Recipe(weights=format, inputs=Format("e4m3", calibrated=True))
    x, model = torch.randn(5, 384, device=DEVICE), nn.Linear(384, 48, device=DEVICE)
    expected = tq.quantize(model, recipe, lambda model: model(x))(x)
    tq.compress(model)
    assert isinstance(model, nn.Linear) and [name for name, _ in model.named_parameters()] == ["bias"]
    torch.save(model, saved := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert relative_error(each(x), expected) < 1e-5
    assert model.half()(x.half()).dtype == model.weight.dtype == torch.float16


def test_compress_runs_experts_that_no_checkpoint_format_holds(tmp_path):
    model = quantized(tiny("gpt_oss", torch.float32), Recipe.preset("mxfp4", only=["*.gate_up_proj"]))
    expected = logits(model)
    with pytest.raises(QuantizationError, match=r"experts\.gate_up_proj: .* no serving format"):
        tq.export(model, tmp_path)
    assert relative_error(logits(copy.deepcopy(tq.compress(model))), expected) < 1e-4


def test_a_packed_model_refuses_what_would_go_wrong(tmp_path):
    model = tq.compress(quantized("llama", "w4a16"))
    assert sum(isinstance(module, PackedWeight) for module in model.modules()) == 7
    with pytest.raises(QuantizationError, match="packed for inference"):
        tq.prepare(model, "fp8")
    with pytest.raises(QuantizationError, match=r"use te_quant\.export"):
        model.save_pretrained(tmp_path)
    with pytest.raises(QuantizationError, match=r"up_proj: the model passes its packed weight to matmul"):
        torch.matmul(torch.ones(256), model.model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("preset", ["nvfp4", "fp8"])
def test_fused_layers_share_one_scale_and_experts_have_their_own(preset):
    model = tiny("qwen3_moe")
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight *= 10
        model.model.layers[0].mlp.experts.gate_up_proj[1, 128:] *= 10
    tensors = dict(tq.export_tensors(quantized(model, preset)))
    suffix = "weight_global_scale" if preset == "nvfp4" else "weight_scale"

    def scales(*names):
        return {tensors[f"model.layers.0.{name}.{suffix}"].item() for name in names}

    assert len(scales("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")) == 1
    assert len(scales("mlp.experts.1.gate_proj", "mlp.experts.1.up_proj")) == 1
    assert len(scales("mlp.experts.0.gate_proj", "mlp.experts.1.gate_proj")) == 2


def test_an_export_follows_held_extents_and_changed_weights(tmp_path):
    model = quantized("llama", "w4a16")
    first = layers(model)[0]
    first.quantizers.hold(weight_block_extent=torch.full((1, 128, 1, 2), 0.01, device=DEVICE))
    tq.export(model, tmp_path)
    layers(model)[-1].module.weight.data.mul_(-3)
    tq.export(model, tmp_path)
    assert_same_outputs(tq.load(tmp_path, device=DEVICE), logits(model))
    first.module.weight.data[3, 3] = float("nan")
    with pytest.raises(QuantizationError, match="q_proj: its weight holds NaN"):
        tq.export(model, tmp_path)
    with pytest.raises(QuantizationError, match="q_proj: its weight holds NaN"):
        tq.compress(model)
    assert len(layers(model)) == 7


@pytest.mark.parametrize(
    ("recipe", "format", "message"),
    [
        ("nvfp4", "gptq", "q_proj: GPTQ holds integers"),
        ("w4a8", "gptq", "inputs are quantized"),
        (Recipe.preset("w4a16", rules={"mlp": "w8a16"}), "gptq", "gate_proj: a GPTQ checkpoint has one format"),
        (Recipe(weights=Format("int4", "row", scale_type="bfloat16")), "gptq", "would round"),
        (Recipe(weights=Format("int4", "row", scale_type="float16")), CT, "would round"),
        (Recipe.preset("w4a16", include=["*.embed_tokens"]), "gptq", "no quantized embeddings"),
        ("w4a16", "modelopt", "fp8, nvfp4 and nvfp4a16"),
        (Recipe(weights="mxfp6"), CT, "no layout for weights in E3M2"),
        (Recipe(weights="fp8", inputs=Format("e5m2", "token")), CT, "cannot describe inputs"),
        (Recipe(weights="nvfp4", inputs="nvfp4"), CT, "cannot describe inputs"),
        (Recipe(weights="fp8", outputs="fp8"), CT, "a layer's output"),
        (Recipe(inputs="fp8"), CT, "without its weights"),
        ("fp8", "awq", "unknown checkpoint format"),
    ],
)
def test_what_a_format_cannot_express_is_refused_before_any_tensor(recipe, format, message, tmp_path):
    model = quantized("llama", recipe)
    with pytest.raises(QuantizationError, match=message):
        tq.export(model, tmp_path / "out", format=format)
    with pytest.raises(QuantizationError, match=message):
        tq.export_tensors(model, format=format)
    assert not any(tmp_path.iterdir())


def test_models_that_are_not_ready_are_refused(tmp_path):
    for model, message in [
        (tiny(), "has no quantizers"),
        (tq.prepare(tiny(), "fp8"), "input scale is not calibrated"),
        (
            quantized(tiny("mixtral", intermediate_size=192), Recipe.preset("fp8-block", skip=["*.down_proj"])),
            "row 192",
        ),
        (tq.prepare(nn.Linear(16, 16), "w8a16"), "no config to export"),
    ]:
        with pytest.raises(QuantizationError, match=message):
            tq.export(model, tmp_path)


def test_experts_that_are_left_out_are_listed_under_the_name_that_vllm_asks_about(tmp_path):
    def listed(preset, format, key):
        tq.export(quantized("qwen2_moe", Recipe.preset(preset, skip=["experts"])), tmp_path, format=format)
        return json.loads((tmp_path / "config.json").read_text())["quantization_config"][key]

    skipped, excluded = listed("w4a16", "gptq", "dynamic"), listed("fp8", "modelopt", "ignore")
    for leaf, left_out in {"experts": True, "experts.2.up_proj": True, "shared_expert.up_proj": False}.items():
        name = f"model.layers.0.mlp.{leaf}"
        assert any(re.match(pattern.removeprefix("-:"), name) for pattern in skipped) == left_out
        assert any(pattern in name or fnmatch(name, pattern) for pattern in excluded) == left_out


def test_a_fused_gemm_in_two_formats_is_written_with_a_warning(tmp_path):
    model = quantized("llama", Recipe.preset("w4a16", skip=["*.k_proj"]))
    with pytest.warns(UserWarning, match=r"vLLM will not load .*q_proj and .*k_proj"):
        tq.export(model, tmp_path)
    assert_same_outputs(tq.load(tmp_path, device=DEVICE), logits(model))


@pytest.mark.parametrize(("recipe", "format"), CASES.values(), ids=CASES)
def test_pack_gives_the_exported_tensors_one_weight_at_a_time(recipe, format):
    model, packed = tiny("qwen3_moe"), {}
    weights = dict(model.named_parameters())
    experts = "model.layers.0.mlp.experts"
    weights[f"{experts}.*.down_proj.weight"] = weights.pop(f"{experts}.down_proj")
    gate, up = weights.pop(f"{experts}.gate_up_proj").chunk(2, 1)
    weights |= {f"{experts}.*.gate_proj.weight": gate, f"{experts}.*.up_proj.weight": list(up)}
    for name, weight in weights.items():
        fused = next(
            (set for set in (("q_", "k_", "v_"), ("gate_", "up_")) if any(f".{p}proj" in name for p in set)), ()
        )
        others = [other for key, other in weights.items() if any(f".{part}proj" in key for part in fused)]
        packed |= tq.pack(name, weight, recipe, format=format, fused_with=others)
    exported = tq.export_tensors(quantized(model, recipe), format=format)
    assert_same_tensors(packed, {name: tensor for name, tensor in exported if "_proj.input_" not in name})


@pytest.mark.parametrize(
    ("name", "shape", "recipe", "message"),
    [
        ("model.layers.0.self_attn.q_proj.weight", (16, 16), "nvfp4", "one scale with k_proj and v_proj"),
        ("model.layers.0.mlp.up_proj.weight", (16, 576), "w4a16", "576 input features .* group_size=64"),
        ("model.layers.0.mlp.experts.gate_up_proj", (2, 16, 16), "w8a16", "name a stack of experts"),
        ("model.layers.0.mlp.experts.*.up_proj.weight", (16, 16), "w8a16", "pass their"),
        ("lm_head.weight", (16, 16), Recipe.preset("fp8", skip=["decoder.layers.0"]), "names Megatron's modules"),
    ],
)
def test_pack_refuses_what_it_would_have_to_guess(name, shape, recipe, message):
    with pytest.raises(QuantizationError, match=message):
        tq.pack(name, torch.ones(shape), recipe)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["nvfp4", "asymmetric", "mxfp4", "fp8", "gptq-4", "modelopt-nvfp4"])
def test_export_tensors_never_waits_for_the_device_and_encodes_experts_together(case):
    (recipe, format), counts = CASES[case], []
    for experts in (2, 6):
        model = quantized(tiny("mixtral", num_local_experts=experts), recipe)
        list(tq.export_tensors(model, format=format))
        if GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            with Calls() as calls:
                for _ in tq.export_tensors(model, format=format):
                    assert torch.is_grad_enabled()
        finally:
            if GPU:
                torch.cuda.set_sync_debug_mode("default")
        assert {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "tensor"}.isdisjoint(calls.names)
        counts.append(sum(name not in ("is_contiguous", "data_ptr") for name in calls.names))
    assert counts[0] == counts[1]


def test_the_subpackage_does_not_hide_the_function():
    program = "import te_quant.export.source; assert callable(te_quant.export)"
    subprocess.run([sys.executable, "-c", program], check=True)
