"""GPTQ files against auto-round's layers. Importing it patches transformers, so these tests run only when named."""

import json

import pytest
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from safetensors.torch import load_file, save_file

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.patches.layer import layers
from tests.support.language_models import by_checkpoint_module, logits, tensors_of, tiny


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("symmetric", [True, False], ids=["v1", "v2"])
@pytest.mark.parametrize(("bits", "size"), [(2, 32), (4, 64), (8, None)])
def test_auto_round_reads_gptq_exactly(kind, symmetric, bits, size, tmp_path):
    model = tiny(kind, torch.float16)
    for layer in layers(
        tq.prepare(model, Recipe(weights=Format(f"int{bits}", "group" if size else "row", size, symmetric=symmetric)))
    ):
        layer.matrices()[0].data[0].abs_()  # a zero point of 0
    tq.export(model, tmp_path, format="gptq")
    config, tensors = (
        json.loads((tmp_path / "quantize_config.json").read_text()),
        load_file(tmp_path / "model.safetensors"),
    )
    assert config == json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["checkpoint_format"], config["sym"]) == ("gptq" if symmetric else "gptq_v2", symmetric)
    reader = (qlinear_torch_zp if symmetric else qlinear_torch).QuantLinear
    for module, weight in by_checkpoint_module(model).items():
        stored = {key: value for key, value in tensors_of(module, tensors).items() if key != "bias"}
        layer = reader(config["bits"], config["group_size"], *weight.shape[::-1], bias=False)
        assert stored.pop("g_idx").tolist() == [column // layer.group_size for column in range(weight.shape[1])]
        layer.load_state_dict(stored)
        assert torch.equal(layer(torch.eye(weight.shape[1])).T, weight.float()), module
        assert not (symmetric and bits == 4) or (stored["qzeros"] == 0x77777777).all()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_load_reads_what_auto_round_packs(bits, tmp_path):
    model = tiny(dtype=torch.float16, attention_bias=False)
    linear, name = model.model.layers[0].mlp.down_proj, "model.layers.0.mlp.down_proj"
    scales, zeros = torch.randint(1, 8, (128, 4)) / 1024, torch.randint(1, 2**bits, (128, 4))
    codes = torch.randint(2**bits, (128, 4, 64))
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).view(128, 256).half()
    theirs = qlinear_torch_zp.QuantLinear(bits, 64, 256, 128, bias=False)
    theirs.pack(linear, scales, zeros, device="cpu")
    model.config.quantization_config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": False}
    model.config.save_pretrained(tmp_path)
    tensors = {key: value for key, value in model.state_dict().items() if not key.startswith(name)}
    tensors |= {f"{name}.{key}": value.contiguous() for key, value in theirs.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert torch.equal(logits(tq.load(tmp_path)), logits(model))
