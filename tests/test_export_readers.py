"""Other projects read our exports, and `load` reads theirs: transformers, compressed-tensors and auto-round."""

import json
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.entrypoints.convert import convert_checkpoint
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.export import write_export
from te_quant.patches.layer import layers
from te_quant.recipe import PRESETS
from tests.support.language_models import (
    by_checkpoint_module,
    fake_quantized_weights,
    logits,
    quantized,
    tensors_of,
    tiny,
    with_kv_cache,
)
from tests.support.samples import relative_error

RECIPES = {
    **{preset: Recipe.preset(preset) for preset in PRESETS},
    "asymmetric": Recipe.preset("w4a16", group_size=32, symmetric=False),
    "signed": Recipe.preset("w4a16", grid="signed"),
    "int2": Recipe(weights=Format("int2", "row", symmetric=False)),
    "mxfp6": Recipe(weights=Format("e2m3", "group", 32, scale_type="e8m0")),
    "embeddings": Recipe.preset("w8a16", include=["lm_head", "*.embed_tokens"], skip=["*.o_proj"]),
}


def assert_transformers_holds(folder, model, **options):
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and all(".input_" in key for key in report["unexpected_keys"])
    outputs, expected = logits(theirs), dict(model.named_parameters()) | fake_quantized_weights(model)
    for key, weight in expected.items():
        assert torch.equal(theirs.get_parameter(key), weight), key
    return outputs


def assert_compressed_tensors_holds(folder, model):
    """Module by module, each under the scheme that the config gives it."""
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
    tensors = {
        key: torch.atleast_1d(value) for key, value in tensors.items()
    }  # or BF16 would divide by a scalar in BF16
    for module, weight in by_checkpoint_module(model).items():
        assert not any(match_name(module, pattern) for pattern in config.ignore)
        schemes = config.config_groups.values()
        (scheme,) = (each for each in schemes if any(t == "Linear" or match_name(module, t) for t in each.targets))
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        assert torch.equal(compressor.decompress(tensors_of(module, tensors), scheme)["weight"].bfloat16(), weight), (
            module
        )
    return tensors


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_transformers_holds_the_fake_quantized_weights_bit_for_bit(recipe, tmp_path):
    model = quantized("llama", recipe)
    tq.export(model, tmp_path, shard_size=50_000)
    assert_transformers_holds(tmp_path, model, quantization_config=CompressedTensorsConfig(dequantize=True))
    if recipe.include:  # only dequantizing can it load a packed embedding
        return
    if recipe.weights.scale_type == "float32":  # by default it casts those to the model's type
        outputs = logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    else:
        outputs = assert_transformers_holds(tmp_path, model)
    # It quantizes inputs in BF16, and rounds MX scales in another way.
    assert relative_error(outputs, logits(model)) <= (
        0 if not recipe.inputs else 0.12 if "E2M1" in str(recipe.inputs) else 0.04
    )


@pytest.mark.parametrize("name", [*PRESETS, "asymmetric", "mixed"])
def test_experts_are_read_bit_for_bit(name, tmp_path):
    model = quantized("qwen3_moe", RECIPES.get(name) or Recipe.preset("w4a16", rules={"attention": "fp8"}))
    tq.export(model, tmp_path)
    assert_compressed_tensors_holds(tmp_path, model)
    if name not in ("int8", "nvfp4", "nvfp4a16", "mxfp8", "asymmetric"):  # transformers has no fused experts in these
        assert_transformers_holds(tmp_path, model, quantization_config=CompressedTensorsConfig(dequantize=True))


@pytest.mark.parametrize(
    ("kind", "key"),
    [("mixtral", "model.layers.0.block_sparse_moe.experts.2.w3.weight_packed"), ("gpt_neox", "embed_out.weight")],
)
def test_modules_that_transformers_renames_as_it_loads_them(kind, key, tmp_path):
    model = quantized(kind, "w4a16")
    tq.export(model, tmp_path)
    assert key in load_file(tmp_path / "model.safetensors")
    assert_transformers_holds(tmp_path, model)


def test_nvfp4_is_read_bit_for_bit_under_every_global_scale():
    """Where amax is a multiple of 7, products fall on BF16's ties, and the last bit of a float32 decides them."""
    scheme, weight = preset_name_to_scheme("NVFP4A16", []), (torch.rand(64, 256) * torch.rand(64, 1)).bfloat16()
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    for mantissa in range(128, 256):
        weight[0, 0] = mantissa / 128
        tensors = tensors_of("o_proj", tq.pack("o_proj.weight", weight, "nvfp4a16"))
        assert torch.equal(compressor.decompress(tensors, scheme)["weight"], tq.fake_quantize(weight, "nvfp4"))


def test_an_asymmetric_group_that_uses_all_16_levels():
    weight = ((torch.arange(32) % 16 - torch.arange(16)[:, None]) / 8).bfloat16()
    scheme = preset_name_to_scheme("W4A16_ASYM", [])
    scheme.weights.group_size = 32
    tensors = tensors_of("o_proj", tq.pack("o_proj.weight", weight, RECIPES["asymmetric"]))
    decompressed = BaseCompressor.get_value_from_registry("pack-quantized").decompress(tensors, scheme)
    assert torch.equal(decompressed["weight"], weight)
    assert decompressed["weight_zero_point"].flatten().tolist() == list(range(-8, 8))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "recipe",
    [
        "fp8",
        "nvfp4",
        "nvfp4a16",
        Recipe.preset("nvfp4", rules={"attention": "fp8"}),
        Recipe.preset("fp8", skip=["mlp"]),
    ],
    ids=["fp8", "nvfp4", "nvfp4a16", "mixed", "attention"],
)
def test_the_modelopt_converter_finds_the_same_codes_and_scales(kind, recipe, tmp_path):
    model = quantized(kind, recipe)
    tq.export(model, tmp_path / "ours", format="modelopt", shard_size=50_000)
    convert_checkpoint(tmp_path / "ours", tmp_path / "theirs", ModelOptConverter.from_pretrained(tmp_path / "ours"), 1)
    tensors = assert_compressed_tensors_holds(tmp_path / "theirs", model)
    for layer in layers(model):
        name = layer.name.replace("experts.gate_up", "experts.1.up").replace("experts.down", "experts.2.down")
        if inputs := layer.quantizers.formats.get("input"):
            amax = layer.quantizers.input_extent.max().item()
            key, scale = ("input_global_scale", 2688 / amax) if inputs.has_global_scale else ("input_scale", amax / 448)
            assert tensors[f"{name}.{key}"].item() == pytest.approx(scale, rel=2e-7)


def test_kv_cache_scales_reach_transformers_and_the_converter(tmp_path):
    source = with_kv_cache(quantized("llama", "nvfp4a16"), 3.5, 7.0)
    write_export(source, tmp_path / "direct", "compressed-tensors")
    attention = AutoModelForCausalLM.from_pretrained(tmp_path / "direct").model.layers[0].self_attn
    assert (attention.k_scale.item(), attention.v_scale.item()) == (2**-7, 2**-6)
    write_export(source, tmp_path / "ours", "modelopt")
    convert_checkpoint(tmp_path / "ours", tmp_path / "theirs", ModelOptConverter.from_pretrained(tmp_path / "ours"), 1)
    assert load_file(tmp_path / "theirs" / "model.safetensors")["model.layers.0.self_attn.v_proj.v_scale"] == 2**-6


def test_auto_round_in_a_process_of_its_own():
    subprocess.run([sys.executable, "-m", "pytest", "tests/support/with_auto_round.py"], check=True)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"])
def test_load_reads_what_compressed_tensors_writes(preset, tmp_path):
    model, scheme = tiny(), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        weight, (rows, columns) = module.weight.data, (1, *module.weight_scale.shape)[-2:]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        if whole := hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        global_scale = module.weight_global_scale if whole else None
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, global_scale)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zero_point.view_as(module.weight_zero_point))
        for name in {"input_scale", "input_global_scale"} & module._parameters.keys():
            module.get_parameter(name).data.fill_(0.01 if name == "input_scale" else 500)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours, theirs = tq.load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(ours), logits(theirs)) <= (0.12 if scheme.input_activations else 0)
    for name in modules:
        value = ours.get_submodule(name).weight.matrices[0][0].weight.value(torch.bfloat16)
        assert relative_error(value, theirs.get_submodule(name).weight) <= (1e-4 if whole else 0)
