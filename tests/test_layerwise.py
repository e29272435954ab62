"""Quantizing a checkpoint a layer at a time, against loading it whole with transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import te_quant as tq
from te_quant import QuantizationError, Recipe
from te_quant.huggingface import layerwise, parts, samples
from te_quant.huggingface.layerwise import quantize_checkpoint
from te_quant.methods import GPTQ, Percentile
from tests.support.language_models import logits, tiny
from tests.support.machine import DEVICE, GPU
from tests.support.placed import assert_same_tensors

SAMPLES = torch.randint(96, (6, 48), generator=torch.Generator().manual_seed(0))
INT4 = Recipe.preset("w4a16", group_size=32)
GEMMA3 = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
GEMMA3 |= {"num_attention_heads": 4, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SMALL = {"num_hidden_layers": 2, "hidden_size": 64}


def build(kind, dtype=torch.bfloat16):
    if kind == "gemma3":
        return transformers.AutoModelForCausalLM.from_config(transformers.Gemma3TextConfig(**GEMMA3), dtype=dtype)
    if kind == "bloom":  # its layers return more than their hidden states
        return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=96)).to(dtype)
    if kind == "gemma3n":  # its last layers take their keys and values from earlier ones
        changes = {"num_hidden_layers": 4, "layer_types": GEMMA3["layer_types"] * 2, "num_kv_shared_layers": 2}
        changes |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32, "laurel_rank": 32}
        config = transformers.Gemma3nTextConfig(**GEMMA3 | changes, activation_sparsity_pattern=[0.0] * 4)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if kind == "gpt2":
        return tiny(kind, dtype, n_layer=2, n_embd=64)
    if kind == "tied":
        return tiny("llama", dtype, tie_word_embeddings=True, **SMALL)
    changes = {"num_experts": 7, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 32}
    return tiny(kind, dtype, **SMALL, **changes if kind == "qwen2_moe" else {})


@pytest.fixture(autouse=True)
def batches_of_two(monkeypatch):
    monkeypatch.setattr(samples, "_GPU_TOKENS" if GPU else "_CPU_TOKENS", 96)


def save(kind, folder, dtype=torch.bfloat16, **options):
    model = build(kind, dtype)
    model.save_pretrained(folder, **options)
    if kind == "gpt2":  # as the original was saved, without its head
        weights = load_file(folder / "model.safetensors")
        save_file({key.removeprefix("transformer."): x for key, x in weights.items()}, folder / "model.safetensors")
    return folder


def tensors(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_memory(source, recipe, output, method="max", format="compressed-tensors", data=SAMPLES):
    model = transformers.AutoModelForCausalLM.from_pretrained(source).to(DEVICE)
    loop = lambda model: [model(batch.to(DEVICE), use_cache=False) for batch in data.split(2)]  # noqa: E731
    tq.export(tq.quantize(model, recipe, loop, method=method), output, format=format)
    return tq.report(model)


def assert_same_export(ours, theirs):
    got, expected = tensors(ours), tensors(theirs)
    assert got.keys() == expected.keys()
    for key, x in expected.items():
        assert (got[key].dtype, got[key].shape) == (x.dtype, x.shape), key
        assert torch.equal(got[key].flatten().view(torch.uint8), x.flatten().view(torch.uint8)), key
    assert json.loads((ours / "config.json").read_text()) == json.loads((theirs / "config.json").read_text())


@pytest.fixture
def three_experts(monkeypatch):
    monkeypatch.setattr(layerwise, "_experts_at_a_time", lambda *arguments: 3)


@pytest.mark.parametrize(
    ("kind", "recipe", "method", "format"),
    [
        ("llama", "nvfp4", "max", "modelopt"),
        ("llama", INT4, GPTQ(true_sequential=True), "gptq"),
        ("llama", "fp8", "smoothquant", "compressed-tensors"),
        ("tied", INT4, "mse", "compressed-tensors"),
        ("tied", Recipe.preset("fp8", include=["lm_head"]), Percentile(99), "compressed-tensors"),
        ("gpt2", INT4, "gptq", "gptq"),
        ("gpt_neox", INT4, "awq", "compressed-tensors"),
        ("gemma3", INT4, "gptq", "compressed-tensors"),
        ("bloom", INT4, "gptq", "compressed-tensors"),
        ("mixtral", "nvfp4a16", "max", "compressed-tensors"),
        ("qwen2_moe", "fp8", "gptq", "compressed-tensors"),
    ],
)
def test_the_export_is_that_of_the_whole_model(kind, recipe, method, format, tmp_path):
    source = save(kind, tmp_path / "source", **{} if kind == "gpt2" else {"max_shard_size": "50kB"})
    before = files(source)
    report = quantize_checkpoint(source, recipe, tmp_path / "ours", SAMPLES, method=method, format=format)
    expected = in_memory(source, recipe, tmp_path / "theirs", method, format)
    assert_same_export(tmp_path / "ours", tmp_path / "theirs")
    figures = lambda rows: {row.name: (row.error, row.output_error, row.notes, row.left_out) for row in rows}  # noqa: E731
    assert figures(report) == figures(expected)
    assert files(source) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "source", "theirs"]


@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights_with_the_tied_one_twice(shards, tmp_path):
    source = save("tied", tmp_path / "source")
    in_memory(source, INT4, tmp_path / "theirs")
    state = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    (source / "model.safetensors").unlink()
    places = {key: f"part{i % 2}.bin" if shards > 1 else "pytorch_model.bin" for i, key in enumerate(state)}
    for name in set(places.values()):
        torch.save({key: x for key, x in state.items() if places[key] == name}, source / name)
    if shards > 1:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    quantize_checkpoint(source, INT4, tmp_path / "ours")
    assert_same_export(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.parametrize("style", ["blocks", "compressed-tensors"])
def test_an_fp8_source_gives_what_its_values_in_16_bits_give(style, tmp_path, three_experts):
    source = save("qwen2_moe", tmp_path / "source")
    stored, plain = load_file(source / "model.safetensors"), {}
    (height, width), suffix = ((48, 40), "_scale_inv") if style == "blocks" else ((1, 1000), "_scale")
    for key in [key for key in stored if key.endswith("proj.weight")]:
        rows, columns = stored[key].shape
        stored[key + suffix] = scale = torch.rand(-(-rows // height), -(-columns // width)) * 1e-3 + 1e-3
        steps = torch.kron(scale, torch.ones(height, width))[:rows, :columns]
        stored[key], stored[key.replace("weight", "input_scale")] = (
            (stored[key] / steps).to(torch.float8_e4m3fn),
            scale[0, :1].clone(),
        )
        plain[key] = (stored[key].float() * steps).bfloat16()
    shutil.copytree(source, fp8 := tmp_path / "fp8")
    save_file(stored, fp8 / "model.safetensors")
    save_file(load_file(source / "model.safetensors") | plain, tmp_path / "plain", {"format": "pt"})
    (tmp_path / "plain").replace(source / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [48, 40]} if style == "blocks" else {"quant_method": style}
    change_config(fp8, quantization_config=settings)
    quantize_checkpoint(fp8, INT4, tmp_path / "ours")
    in_memory(source, INT4, tmp_path / "theirs")
    assert_same_export(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.parametrize("stacked", [False, True])
def test_rounding_a_few_experts_at_a_time_under_a_limit(stacked, tmp_path):
    source = save("qwen2_moe", tmp_path / "source", save_original_format=not stacked)
    report = quantize_checkpoint(source, "nvfp4a16", tmp_path / "ours", max_memory=1_200_000)
    assert report["model.layers.1.mlp.experts.down_proj[6:7]"].error > 0
    in_memory(source, "nvfp4a16", tmp_path / "theirs")
    assert_same_export(tmp_path / "ours", tmp_path / "theirs")
    with pytest.raises(QuantizationError, match=r"model\.layers\.0 needs about .* allow more memory"):
        quantize_checkpoint(source, "nvfp4a16", tmp_path / "never", max_memory=100_000)


@pytest.mark.parametrize(
    ("recipe", "method"),
    [
        ("fp8", "max"),
        ("fp8", Percentile(99)),
        ("nvfp4", "mse"),
        ("fp8", "smoothquant"),
        (INT4, "awq"),
        (INT4, GPTQ(fewest_tokens=8)),
        (INT4, GPTQ(true_sequential=True)),
        ("fp8", GPTQ()),
    ],
)
def test_calibrating_a_few_experts_at_a_time(recipe, method, tmp_path, three_experts):
    """In float32, where the order of the experts' sum moves next to nothing."""
    source = save("qwen2_moe", tmp_path / "source", torch.float32)
    quantize_checkpoint(source, recipe, tmp_path / "ours", SAMPLES, method=method)
    in_memory(source, recipe, tmp_path / "theirs", method)
    got, expected = tensors(tmp_path / "ours"), tensors(tmp_path / "theirs")
    assert got.keys() == expected.keys()
    for key, x in expected.items():
        assert torch.isclose(got[key].double(), x.double(), rtol=1e-4, atol=0).float().mean() > 0.9, key
    scales = {x.item() for key, x in got.items() if ".1.mlp.experts" in key and "down_proj.input" in key}
    assert len(scales) == (recipe != INT4)


@pytest.mark.parametrize("recipe", [INT4, "fp8"])
def test_a_group_of_experts_without_a_token_is_rounded_and_named(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "_experts_at_a_time", lambda *arguments: 1)
    source, data = save("qwen2_moe", tmp_path / "source", torch.float32), SAMPLES[:1, :2]
    report = quantize_checkpoint(source, recipe, tmp_path / "ours", data, method="gptq")
    idle = in_memory(source, recipe, tmp_path / "theirs", "gptq", data=data)["model.layers.0.mlp.experts.down_proj"]
    assert len(idle.idle_experts) >= 3
    got, expected = tensors(tmp_path / "ours"), tensors(tmp_path / "theirs")
    for expert in idle.idle_experts:
        row = report[f"model.layers.0.mlp.experts.down_proj[{expert}:{expert + 1}]"]
        assert row.idle_experts == (expert,) and row.notes[0].endswith(f"under 32 tokens: {expert}")
        for key in (key for key in expected if key.startswith(f"model.layers.0.mlp.experts.{expert}.")):
            torch.testing.assert_close(got[key].double(), expected[key].double(), rtol=1e-4, atol=0)


def stop_after_one_layer(step):
    if step.done == 1:
        raise KeyboardInterrupt


def test_only_the_same_run_resumes(tmp_path):
    source, out = save("llama", tmp_path / "source"), tmp_path / "out"
    run = {"model": source, "recipe": INT4, "output": out, "samples": SAMPLES, "method": "gptq"}
    expected = quantize_checkpoint(**run | {"output": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(**run, progress=stop_after_one_layer)
    assert not out.exists()
    others = {"recipe": {"recipe": "w8a16"}, "method": {"method": GPTQ(0.1)}, "format": {"format": "gptq"}}
    others |= {"data": {"samples": SAMPLES.flip(1)}, "model": {"model": shutil.copytree(source, tmp_path / "other")}}
    for name, change in others.items():
        with pytest.raises(QuantizationError, match=f"had another {name}; repeat its settings"):
            quantize_checkpoint(**run | change)

    def second_run(step):
        steps.append(step.done)
        with pytest.raises(QuantizationError, match="another run is writing"):
            quantize_checkpoint(**run)

    steps = []
    assert list(quantize_checkpoint(**run, progress=second_run)) == list(expected)
    assert steps == [1, 2]
    assert files(out) == files(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["gemma3n", "qwen2_moe"])
def test_resuming_layers_that_share_state_or_in_less_memory(kind, tmp_path):
    source = save(kind, tmp_path / "source")
    recipe, method = (Recipe.preset("fp8", only=["mlp"]), "max") if kind == "gemma3n" else (INT4, "mse")
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, recipe, tmp_path / "ours", SAMPLES, method=method, progress=stop_after_one_layer)
    limit = None if kind == "gemma3n" else 1_200_000
    quantize_checkpoint(source, recipe, tmp_path / "ours", SAMPLES, method=method, max_memory=limit)
    in_memory(source, recipe, tmp_path / "theirs", method)
    assert_same_export(tmp_path / "ours", tmp_path / "theirs")


def change_weights(source, change):
    weights = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    change(weights)
    save_file(weights, source / "model.safetensors")


LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"recipe": "w4a16"}, None, "64 input features do not divide into groups of 128; use group_size=64"),
        ({"recipe": "fp8", "samples": None}, None, "cannot do without data"),
        ({"recipe": "fp8", "format": "gptq"}, None, "GPTQ holds integers"),
        ({"method": "gptq", "samples": SAMPLES + 96}, None, "more than the model's 96 ids"),
        ({"device": "cuda:99"}, None, "the device 'cuda:99' cannot be used"),
        ({"device": "meta"}, None, "the device 'meta' cannot be used"),
        ({"recipe": Recipe.preset("w8a16", symmetric=False), "format": "gptq-triton"}, None, "zero point of 0"),
        ({}, lambda weights: weights.pop(LAST), f"{LAST} is missing"),
        ({}, lambda weights: weights.update({LAST: torch.ones(3, 3)}), f"{LAST} has shape"),
        ({}, lambda weights: weights.update({LAST: weights[LAST].to(torch.int8)}), "is quantized already"),
        ({}, lambda weights: weights.update({LAST: weights[LAST].to(torch.float8_e4m3fn)}), "has no scales"),
    ],
)
def test_what_cannot_be_done_fails_before_the_first_layer(options, change, message, tmp_path):
    source = save("llama", tmp_path / "source")
    if change:
        change_weights(source, change)
    with pytest.raises(QuantizationError, match=message):
        defaults = {"recipe": INT4, "samples": SAMPLES, "progress": pytest.fail}
        quantize_checkpoint(source, output=tmp_path / "out", **defaults | options)
    assert list(tmp_path.iterdir()) == [source]


def test_no_output_in_the_source_or_over_other_files(tmp_path):
    source = save("llama", tmp_path / "source")
    for output, message in ((source / "out", "in the model's own folder"), (tmp_path, "which no export wrote")):
        with pytest.raises(QuantizationError, match=message):
            quantize_checkpoint(source, INT4, output, progress=pytest.fail)


def test_too_few_tokens_are_a_reported_retry_and_infinity_is_an_error(tmp_path):
    source = save("llama", tmp_path / "source")
    report = quantize_checkpoint(source, INT4, tmp_path / "out", SAMPLES[:1, :8], method=GPTQ(damping=0))
    assert report["model.layers.0.mlp.down_proj"].notes[0].startswith("damping raised")
    earlier = files(tmp_path / "out")
    change_weights(source, lambda weights: weights[LAST][0, :1].fill_(float("inf")))
    for method in ("max", "gptq"):
        with pytest.raises(QuantizationError, match=r"model\.layers\.1\.mlp\.down_proj: .*NaN or infinity"):
            quantize_checkpoint(source, INT4, tmp_path / ("out" if method == "max" else "new"), SAMPLES, method=method)
    assert files(tmp_path / "out") == earlier


def change_config(source, **changes):
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("recipe", "format", "key"),
    [(INT4, "compressed-tensors", "ignore"), (INT4, "gptq", "dynamic"), ("nvfp4a16", "modelopt", "ignore")],
)
def test_layers_for_multi_token_prediction_are_carried_over_unquantized(recipe, format, key, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_CARRIED_SHARD", 50_000)
    source = save("qwen2_moe", tmp_path / "source")
    in_memory(source, recipe, tmp_path / "theirs", format=format)
    extra = {name.replace(".1.", ".2.", 1): x for name, x in tensors(source).items() if "layers.1." in name}
    extra |= {"mtp.fc.weight": torch.randn(64, 128), "model.mtp_block.0.experts.down_proj": torch.randn(2, 64, 128)}
    change_weights(source, lambda weights: weights.update(extra))
    with pytest.raises(QuantizationError, match=r"layers\.2\..* has no place"):
        quantize_checkpoint(source, recipe, tmp_path / "ours", format=format)
    change_config(source, num_nextn_predict_layers=1)
    quantize_checkpoint(source, recipe, tmp_path / "ours", format=format)
    assert_same_tensors(tensors(tmp_path / "ours"), tensors(tmp_path / "theirs") | extra)
    assert len(list((tmp_path / "ours").glob("*prediction*"))) > 2
    left_out = str(json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"][key]).replace(
        "\\", ""
    )
    assert all(
        name in left_out for name in ("mtp.fc", "mtp_block", "layers.2.self_attn.q_proj", "layers.2.mlp.experts")
    )
    assert torch.equal(*(logits(tq.load(tmp_path / name, device=DEVICE)) for name in ("ours", "theirs")))


def test_weights_that_overflow_the_configs_type_are_an_error(tmp_path):
    source = save("llama", tmp_path / "source")
    change_weights(source, lambda weights: weights["model.norm.weight"].fill_(1e5))
    change_config(source, dtype="float16")
    with pytest.raises(QuantizationError, match=r"model\.norm\.weight overflows the model's float16"):
        quantize_checkpoint(source, INT4, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damaged", ["0/1", "export/model-layer-000.safetensors"])
def test_a_damaged_run_names_its_file_and_the_remedy(damaged, tmp_path):
    run = save("llama", tmp_path / "source"), "fp8", tmp_path / "out", SAMPLES
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(*run, progress=stop_after_one_layer)
    (tmp_path / ".out.te-quant-run" / damaged).write_bytes(b"")
    with pytest.raises(QuantizationError, match=f"{damaged} is missing or damaged; delete .*te-quant-run"):
        quantize_checkpoint(*run)
