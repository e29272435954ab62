"""`te-quant quantize`, `te-quant gptq` and `te-quant eval --layer-by-layer`."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import te_quant as tq
from te_quant import Format, QuantizationError, Recipe
from te_quant.calibration.blocks import decoder_layers
from te_quant.huggingface.layerwise import quantize_checkpoint
from te_quant.huggingface.samples import read_samples
from te_quant.methods import GPTQ
from tests.support.language_models import assert_same_outputs, fake_quantized_weights, logits, tiny, word_tokenizer
from tests.support.launch import environment, run
from tests.support.machine import DEVICE, GPU
from tests.test_cli import here
from tests.test_eval import figures
from tests.test_layerwise import GEMMA3, INT4, assert_same_export, change_weights, files, save, tensors

TOKENS = torch.arange(600) ** 2 % 89


def arguments(kind, folder, dtype=torch.bfloat16):
    word_tokenizer().save_pretrained(source := save(kind, folder / "source", dtype))
    (folder / "text").write_text(" ".join(f"w{token}" for token in TOKENS.tolist()))
    return source, "--dataset", folder / "text", "--seq-len", 32


def whole(source, recipe, samples, method="max"):
    model = transformers.AutoModelForCausalLM.from_pretrained(source).to(DEVICE)
    return tq.quantize(model, recipe, lambda model: model(samples.to(DEVICE), use_cache=False), method=method)


KILLED_IN_THE_SECOND_LAYER = """
import os, signal
from te_quant.calibration.blocks import decoder_layers
from te_quant.cli import main
from te_quant.export.unfinished import Unfinished
finish = Unfinished.finish_layer
Unfinished.finish_layer = lambda run, *a: os.kill(os.getpid(), signal.SIGKILL) if run.finished else finish(run, *a)
main()
"""


def test_quantize_is_killed_resumes_and_shows_each_layers_error(tmp_path):
    command = "quantize", *arguments("llama", tmp_path), "--samples", 8, "--output", tmp_path / "out"
    command += "--group-size", 32, "--method", "gptq", "--damping", 0.1, "--no-activation-order", "--skip", "*.o_proj"
    killed = run(["-c", KILLED_IN_THE_SECOND_LAYER, *command], succeeds=False)
    assert re.search(r"Layer 1/2 done, 0:00:\d\d left", killed) and not (tmp_path / "out").exists()
    resumed = here(*command)
    assert "Resuming after layer 1 of 2" in resumed and "model.layers.0.mlp" not in resumed
    recipe = Recipe.preset("w4a16", group_size=32, skip=["*.o_proj"])
    model = whole(tmp_path / "source", recipe, TOKENS[:256].view(8, 32), GPTQ(0.1, activation_order=False))
    tq.export(model, tmp_path / "theirs")
    assert_same_export(tmp_path / "out", tmp_path / "theirs")
    assert files(tmp_path / "out")["tokenizer.json"] == files(tmp_path / "source")["tokenizer.json"]
    printed = dict(re.findall(r"^  (\S+) +output error +([\d.]+%)", killed + resumed, re.MULTILINE))
    assert printed == {row.name: f"{row.output_error:.2%}" for row in tq.report(model) if not row.left_out}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method gtpq", "did you mean 'gptq'"),
        ("--method awq", "name a --dataset"),
        ("--recipe fp8", "name a --dataset"),
        ("--method percentile", "this --recipe has none"),
        ("--damping 0.1", "--damping does not apply to --method rtn"),
        ("--method gptq --damping 2", "must be a number from 0 to 1"),
        ("--max-memory lots", "a size such as 20GB"),
        ("--tp 2 --max-memory 1GB", "--max-memory does not apply through Megatron"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(QuantizationError, match=message):
        here("quantize", tmp_path, "--output", tmp_path / "out", *options.split())


@pytest.mark.parametrize(
    ("options", "format", "method"),
    [
        ("--wbits 4", Format("int4", "row", symmetric=False), {}),
        (
            "--wbits 2 --groupsize 32 --safetensors --act-order",
            Format("int2", "group", 32, symmetric=False),
            {"activation_order": True},
        ),
        (
            "--wbits 8 --sym --true-sequential --percdamp 0.2",
            Format("int8", "row"),
            {"true_sequential": True, "damping": 0.2},
        ),
    ],
)
def test_gptq_writes_gptq_tritons_folder(options, format, method, tmp_path):
    """Unpacked as its kernel does, with rows of positive weights, whose zero point would be 0."""
    source, *data = arguments("tied", tmp_path)
    change_weights(source, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].abs_())
    here(
        "gptq",
        "--model",
        source,
        *data,
        "--nsamples",
        8,
        "--seed",
        3,
        "--save",
        out := tmp_path / "out",
        *options.split(),
    )
    bits, size = int(options.split()[1]), format.group_size or -1
    assert json.loads((out / "quant_config.json").read_text()) == {"wbits": bits, "groupsize": size}
    assert json.loads((out / "quantize_config.json").read_text())["checkpoint_format"] == "gptq"
    assert len(list(out.glob("model*"))) == 1
    stored = load_file(out / "model.safetensors") if "--safetensors" in options else torch.load(out / "model.pt")
    samples = read_samples(tmp_path / "text", word_tokenizer(), 8, 32, seed=3)
    model = whole(
        source, Recipe(weights=format), samples, GPTQ(**{"activation_order": False} | method, positive_zero_points=True)
    )
    shifts = torch.arange(0, 32, bits)
    for key, expected in fake_quantized_weights(model).items():
        words, zeros, scales = (stored.pop(key.replace("weight", name)) for name in ("qweight", "qzeros", "scales"))
        codes = (words[:, None] >> shifts[:, None] & 2**bits - 1).flatten(0, 1)
        zeros = (zeros[..., None] >> shifts & 2**bits - 1).flatten(1) + 1
        groups = torch.arange(len(codes)) // (format.group_size or len(codes))
        assert torch.equal(((codes - zeros[groups]) * scales[groups].float()).T.bfloat16(), expected.cpu()), key
    assert stored.keys() == {key for key in model.state_dict() if not re.search(r"proj\.weight|te_quant", key)}
    assert torch.equal(tq.load(out).lm_head.weight, model.lm_head.weight.cpu())


@pytest.mark.parametrize(("kind", "recipe"), [("qwen2_moe", "fp8"), ("gemma3", INT4), ("gpt2", INT4)])
def test_scoring_a_layer_at_a_time(kind, recipe, tmp_path, capsys):
    source, *_ = arguments(kind, tmp_path)
    quantize_checkpoint(source, recipe, tmp_path / "out", TOKENS.view(-1, 30))
    options = {"reference": str(source), "seq_len": 40, "windows": 3}
    expected = figures(capsys, tmp_path / "out", tmp_path / "text", **options)
    assert len(expected) == 4
    assert figures(capsys, tmp_path / "out", tmp_path / "text", **options, layer_by_layer=True) == expected


def test_through_megatron_with_tensor_parallelism_and_a_kv_cache(tmp_path):
    command = "-m", "te_quant", "quantize", *arguments("mixtral", tmp_path, torch.float32), "--samples", 8
    output = run([*command, "--output", tmp_path / "out", "--recipe", "fp8", "--kv-cache", "fp8", "--tp", 2], ranks=2)
    assert output.count("decoder.layers.1.self_attention.linear_proj") == 1
    samples, model = TOKENS[:256].view(8, 32), tq.load(tmp_path / "source")
    cache = model(samples, use_cache=True).past_key_values
    tq.export(whole(tmp_path / "source", "fp8", samples), tmp_path / "theirs")
    got, expected = tensors(tmp_path / "out"), tensors(tmp_path / "theirs")
    for number, layer in enumerate(cache.layers):
        for name, values in (("k", layer.keys), ("v", layer.values)):
            expected[f"model.layers.{number}.self_attn.{name}_scale"] = values.detach().abs().max()[None] / 448
    assert got.keys() == expected.keys()
    for key, x in expected.items():
        torch.testing.assert_close(got[key].float(), x.float(), rtol=1e-2 if GPU else 1e-4, atol=0)


def test_through_megatron_shows_progress_and_the_experts_of_every_rank(tmp_path):
    command = "-m", "te_quant", "quantize", *arguments("mixtral", tmp_path), "--samples", 8
    tiny("mixtral", num_local_experts=4, num_hidden_layers=2).save_pretrained(tmp_path / "source")
    options = "--group-size", 16, "--method", "gptq", "--ep", 2
    output = run([*command, "--output", tmp_path / "out", *options], ranks=2)
    assert output.count("Layer 1/2 done") == output.count("layers.1.self_attention.linear_proj") == 1
    assert output.count("(EP rank 0)") == output.count("(EP rank 1)") >= 4


PEAKS = """
import re, sys, torch
from pathlib import Path
from te_quant.huggingface.layerwise import quantize_checkpoint
for source in map(Path, sys.argv[1:]):
    quantize_checkpoint(source, "fp8", source.with_suffix(".out"), torch.arange(64).view(2, 32), device="cpu")
    print("peak", re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(GPU, reason="it measures the CPU's memory")
def test_peak_memory_stays_flat_with_ten_times_the_layers(tmp_path):
    for name, count in (("few", 2), ("many", 20), ("pickled", 20)):
        (model := tiny(hidden_size=256, intermediate_size=1024, num_hidden_layers=count)).save_pretrained(
            tmp_path / name
        )
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    (tmp_path / "pickled" / "model.safetensors").unlink()
    command = [sys.executable, "-c", PEAKS, *(tmp_path / name for name in ("few", "many", "pickled"))]
    variables = environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or glibc keeps what is freed, by chance
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    few, _, most = (1024 * int(peak) for peak in re.findall(r"peak (\d+)", output))
    assert most - few < (tmp_path / "many" / "model.safetensors").stat().st_size / 5


def test_gptq_leaves_out_a_vision_tower_that_is_larger_than_the_language_model(tmp_path):
    source, *data, _, _ = arguments("llama", tmp_path)
    vision = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.Gemma3Config(
        text_config=GEMMA3 | {"max_position_embeddings": 64}, vision_config=vision | {"image_size": 32, "patch_size": 8}
    )
    transformers.Gemma3ForConditionalGeneration(config).bfloat16().save_pretrained(source)
    command = "gptq", "--model", source, *data, "--nsamples", 4, "--wbits", 4, "--save", tmp_path / "out"
    with pytest.raises(QuantizationError, match=r"vision_tower.*or skip this layer"):
        quantize_checkpoint(
            source, tq.Recipe.preset("fp8", include=["*vision*_proj"]), tmp_path / "out", TOKENS[None, :32]
        )
    assert "Layer 2/2 done" in here(*command, "--safetensors")
    packed = [key for key in tensors(tmp_path / "out") if key.endswith("qweight")]
    assert len(packed) == 14 and all("language_model" in key for key in packed)
    here("quantize", source, "--group-size", 32, "--output", tmp_path / "rounded")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "rounded").to(DEVICE)
    assert_same_outputs(tq.load(tmp_path / "rounded", device=DEVICE), logits(theirs))


@pytest.mark.parametrize(
    ("build", "stack", "has_tower"),
    [
        (transformers.SmolVLMForConditionalGeneration, "model.text_model.layers", False),
        (transformers.Gemma3ForSequenceClassification, "model.language_model.layers", False),
        (transformers.CLIPModel, "vision_model.encoder.layers", True),
    ],
)
def test_a_tower_is_left_out_only_beside_a_language_model(build, stack, has_tower):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    text, vision = {"vocab_size": 97, "pad_token_id": 0, "head_dim": 32}, {"num_hidden_layers": 3}
    model = build(build.config_class(text_config=sizes | text, vision_config=sizes | vision))
    names = [row.name for row in tq.report(tq.quantize(model, "w4a16")) if not row.left_out]
    assert any(name.startswith(stack) for name in names)
    assert any("vision" in name for name in names) == has_tower
    assert decoder_layers(model) == list(model.get_submodule(stack))
