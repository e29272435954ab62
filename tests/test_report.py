"""`te-quant report`, against quantizing one layer at a time."""

import json
import shlex

import pytest
import torch
import transformers
from matplotlib.image import imread

import te_quant as tq
from te_quant import Format, QuantizationError, Recipe
from te_quant.formats.reference import clipped
from te_quant.huggingface.evaluation import score
from tests.support.language_models import tiny, word_tokenizer
from tests.support.machine import DEVICE
from tests.support.samples import relative_error
from tests.test_cli import here

TOKENS = torch.randint(96, (24, 64), generator=torch.Generator().manual_seed(0))
LOUD = "model.layers.1.self_attn.o_proj"


def prepared(folder, kind="llama"):
    model = tiny(kind, torch.float32, **{} if kind == "gpt2" else {"num_hidden_layers": 2})
    if kind == "llama":
        model.get_submodule(LOUD).weight.data[:, ::32] *= 30
    model.save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    (folder / "text").write_text(" ".join(f"w{token}" for token in TOKENS.flatten().tolist()))
    return "report", folder / "model", "--dataset", folder / "text", "--seq-len", 64, "--samples", 8, "--windows", 16


def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model").to(DEVICE)


def divergence(folder, recipe, windows, method="max"):
    model = tq.quantize(original(folder), recipe, lambda model: model(TOKENS[:8].to(DEVICE)), method=method)
    return score(model, windows, original(folder)).divergence


@pytest.mark.parametrize(("kind", "preset"), [("llama", "w4a16"), ("mixtral", "mxfp4"), ("gpt2", "w4a8")])
def test_each_estimate_is_near_the_divergence_with_only_that_layer_quantized(kind, preset, tmp_path):
    found = json.loads(here(*prepared(tmp_path, kind), "--recipe", preset, "--json", "-"))
    assert found["divergence"] == pytest.approx(divergence(tmp_path, preset, TOKENS[:16]), rel=1e-3)
    for row in found["layers"][-4:]:
        alone = divergence(tmp_path, Recipe.preset(preset, only=[row["name"]]), TOKENS[:16])
        assert alone / 2 < row["divergence"] < 2 * alone, row["name"]
    rest = divergence(tmp_path, Recipe.preset(preset, skip=found["skip"]), TOKENS[:16])
    assert found["divergence_with_skip"] == pytest.approx(rest, rel=1e-2, abs=1e-6)
    assert (found["megatron_skip"] is None) == (kind == "gpt2")


def test_a_model_that_changes_a_layers_output_in_place(tmp_path):
    command, sizes = prepared(tmp_path), {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.OlmoConfig(vocab_size=97, num_hidden_layers=1, clip_qkv=8.0, eos_token_id=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    assert all(row["divergence"] > 0 for row in json.loads(here(*command, "--json", "-"))["layers"])


def test_errors_and_clipping_are_those_of_the_tensors(tmp_path):
    recipe = Recipe(weights="int4", inputs=Format("int8", calibrated=True))
    (tmp_path / "recipe.json").write_text(recipe.to_json())
    found = json.loads(here(*prepared(tmp_path), "--recipe", tmp_path / "recipe.json", "--json", "-", "--samples", 1))
    model, inputs = original(tmp_path), []
    layer = model.get_submodule(name := "model.layers.0.mlp.down_proj")
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    model(TOKENS[:1].to(DEVICE)), model(TOKENS[1:17, :-1].to(DEVICE))
    step, x, weight = (inputs[0].abs().max() / 127.5).bfloat16().float(), inputs[1], layer.weight.detach()
    rounded, quantized = (x / step).round().clamp(-128, 127) * step, tq.fake_quantize(weight, "int4")
    expected = {
        "weight_error": relative_error(quantized, weight),
        "input_error": relative_error(rounded, x),
        "input_clipping": ((x / step + 0.5).abs() > 128).float().mean().item(),
        "output_error": relative_error(rounded @ quantized.T, x @ weight.T),
    }
    row = next(row for row in found["layers"] if row["name"] == name)
    assert expected["input_clipping"] > 0
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_method_that_changes_weights_is_compared_with_the_original(method, tmp_path):
    found = json.loads(here(*prepared(tmp_path), "--method", method, "--json", "-"))
    assert found["divergence"] == pytest.approx(divergence(tmp_path, "w4a16", TOKENS[8:], method), rel=0.02)
    assert sum(row["divergence"] for row in found["layers"]) == pytest.approx(found["divergence"], rel=0.4)


def test_a_model_that_overflows(tmp_path):
    command, model = prepared(tmp_path), original(tmp_path)
    model.model.norm.weight.data[0] = 1e6
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(QuantizationError, match="logits hold NaN or infinity"):
        here(*command, "--dtype", "float16")


def test_the_advice_pastes_into_a_command_and_the_plot_is_drawn(tmp_path):
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    command = *prepared(tmp_path), "--top", 1
    lines = here(*command, *files).splitlines()
    assert shlex.split(lines[-3]) == ["--skip", LOUD]
    assert shlex.split(lines[-1]) == ["--skip", "decoder.layers.1.self_attention.linear_proj"]
    assert next(line for line in lines if line.startswith(LOUD)).endswith("skip")
    again = json.loads(here(*command, *shlex.split(lines[-3]), "--json", "-"))
    assert again["divergence"] == pytest.approx(json.loads(files[1].read_text())["divergence_with_skip"], rel=1e-3)
    assert imread(files[3])[..., 2].mean() < 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot a.bmp", "unknown kind of --plot '.bmp'"),
        ("--json {0}/absent/a.json", "a folder that exists"),
        ("--json {0}/model/config.json", "the model's own folder"),
        ("--json {0}/text", "named twice"),
        ("--json {0}/a.png --plot {0}/a.png", "named twice"),
        ("--windows 100", "has 1,536 tokens"),
    ],
)
def test_bad_options(arguments, message, tmp_path):
    with pytest.raises(QuantizationError, match=message):
        here(*prepared(tmp_path), *arguments.format(tmp_path).split())


@pytest.mark.parametrize(
    ("format", "inside", "outside"),
    [
        (Format("int4"), [-8.5, 7.5], [-8.6, 7.6]),
        (Format("e2m1"), [-7.0, 7.0], [-7.1, 7.1]),
        (Format("e4m3"), [-464.0, 464.0], [-465.0, 465.0]),
    ],
    ids=str,
)
def test_a_value_is_clipped_beyond_half_a_step(format, inside, outside):
    found = clipped(torch.tensor([inside, outside]), format, torch.full((2,), format.divisor))
    assert found.tolist() == [[False, False], [True, True]]
