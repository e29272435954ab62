"""`init_quantized_weights`, against loading, quantizing and compressing."""

import os
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import te_quant as tq
from te_quant import numerics
from te_quant.huggingface import device_map, low_memory
from te_quant.preparation import plan
from tests.support.language_models import IDS, logits, tiny
from tests.support.machine import DEVICE, GPU
from tests.support.placed import assert_same_tensors, checksums, exported, loop, pretrained


def packed(folder, recipe, **options):
    with tq.init_quantized_weights(recipe):
        return pretrained(folder, **options)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", tq.Recipe.preset("nvfp4a16")),
        ("llama", tq.Recipe.preset("w4a16", symmetric=False, include=["lm_head"])),
        ("llama", tq.Recipe.preset("w8a16", include=["*.embed_tokens"])),
        ("llama", tq.Recipe.preset("fp8-block", group_size=32)),
        ("qwen3_moe", tq.Recipe.preset("nvfp4a16")),
        ("mixtral", tq.Recipe.preset("mxfp4")),
        ("gpt2", tq.Recipe.preset("w4a16")),
    ],
)
def test_same_bytes_as_loading_and_then_quantizing(kind, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(numerics, "_CPU_ELEMENTS", 5000)
    monkeypatch.setattr("te_quant.huggingface.low_memory._WORTH_MAPPING", 20000)
    tiny(kind, tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="100KB")
    before, model = checksums(tmp_path), packed(tmp_path, recipe)
    plain = tq.quantize(pretrained(tmp_path).to(DEVICE), recipe)
    assert_same_tensors(exported(model), exported(plain))
    assert torch.equal(logits(model), logits(tq.compress(plain)))
    assert checksums(tmp_path) == before


def test_no_more_than_q_k_and_v_are_ever_unquantized(tmp_path, monkeypatch):
    tiny(num_hidden_layers=3).save_pretrained(tmp_path)
    pack, held = low_memory._Load._pack, []

    def counting(load, fused):
        weights = [layer.module.weight for layer in load.layers.values()]
        held.append(sum(not weight.is_meta and weight.stride() != (0, 0) for weight in weights))
        pack(load, fused)

    monkeypatch.setattr(low_memory._Load, "_pack", counting)
    packed(tmp_path, "nvfp4a16")
    assert (len(held), max(held)) == (12, 3)


@pytest.mark.parametrize(("kind", "recipe"), [("llama", "nvfp4"), ("qwen3_moe", "fp8")])
def test_input_scales_are_calibrated_afterwards(kind, recipe, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    model = packed(tmp_path, recipe)
    for use in (logits, exported):
        with pytest.raises(tq.QuantizationError, match="input scale is not calibrated"):
            use(model)
    with pytest.raises(tq.QuantizationError, match="gptq changes weights"):
        tq.calibrate(model, loop, method="gptq")
    got, expected = (
        exported(tq.calibrate(model, loop)),
        exported(tq.quantize(pretrained(tmp_path).to(DEVICE), recipe, loop)),
    )
    for name in [name for name in expected if "input_" in name and "scale" in name]:
        # Only the first GEMM's input has not been through packed weights.
        torch.testing.assert_close(got.pop(name), expected.pop(name), atol=0, rtol=0 if "q_proj" in name else 0.3)
    assert_same_tensors(got, expected)
    assert logits(model).isfinite().all()


def test_the_device_map_counts_packed_bytes(tmp_path, monkeypatch):
    tiny(num_hidden_layers=8).save_pretrained(tmp_path)
    unquantized = (tmp_path / "model.safetensors").stat().st_size
    assert packed(tmp_path, "w4a16", max_memory={"cpu": unquantized // 2}).hf_device_map == {"": "cpu"}
    with pytest.raises(tq.QuantizationError, match="cannot be offloaded to disk"):
        packed(tmp_path, "w8a16", max_memory={"cpu": unquantized // 2})

    model = tiny(num_hidden_layers=8).to("meta")
    monkeypatch.setattr(device_map, "get_max_memory", lambda: {0: unquantized // 2, "cpu": unquantized})
    layers, _ = plan(model, tq.Recipe.preset("w4a16"))
    maps = [device_map.packed_device_map(model, layers, None, None, share) for share in (1, 0.4)]
    assert [set(found.values()) for found in maps] == [{0}, {0, "cpu"}]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_packed_layers_run_under_the_hooks_of_several_devices(kind, tmp_path, monkeypatch):
    tiny(kind, tie_word_embeddings=True).save_pretrained(tmp_path)
    expected = packed(tmp_path, "w4a8")
    monkeypatch.setattr(low_memory, "dispatch_model", partial(low_memory.dispatch_model, force_hooks=True))
    model = packed(tmp_path, "w4a8")
    assert torch.equal(logits(model), logits(expected))
    assert_same_tensors(exported(model), exported(expected))


@pytest.mark.skipif(not GPU, reason="needs two devices")
def test_layers_that_the_gpu_has_no_room_for_run_on_the_cpu(tmp_path):
    tiny(num_hidden_layers=8).save_pretrained(tmp_path)
    model = packed(tmp_path, "w4a16", max_memory={0: 400_000, "cpu": 2**30})
    assert {buffer.device.type for buffer in model.buffers()} == {"cuda", "cpu"}
    expected = logits(packed(tmp_path, "w4a16")).float()
    assert (model(IDS).logits - expected).norm() < 0.06 * expected.norm()


def test_transformers_is_restored_also_after_an_error(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    tq.export(tq.quantize(pretrained(tmp_path / "source"), "w4a16"), tmp_path / "export")
    before = dict(vars(transformers.PreTrainedModel)), dict(os.environ)
    with pytest.raises(tq.QuantizationError, match="quantized already"):
        packed(tmp_path / "export", "w4a16")
    with pytest.raises(tq.QuantizationError, match="do not divide into groups of 96"):
        packed(tmp_path / "source", tq.Recipe.preset("w4a16", group_size=96))
    with pytest.raises(tq.QuantizationError, match="gpu_share"):
        tq.init_quantized_weights("w4a16", gpu_share=80)
    weights = load_file(file := tmp_path / "source/model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"][0, 0] = float("nan")
    save_file({key: weight.clone() for key, weight in weights.items()}, file)
    with pytest.raises(tq.QuantizationError, match="down_proj: its weight holds NaN"):
        packed(tmp_path / "source", "w4a16")
    assert (dict(vars(transformers.PreTrainedModel)), dict(os.environ)) == before
    assert type(pretrained(tmp_path / "source").model.layers[0].mlp.up_proj.weight) is torch.nn.Parameter
