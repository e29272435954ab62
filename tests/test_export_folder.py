"""An export's folder: its shards and companions, and what is left when writing fails."""

import json
import os
import resource
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file

import te_quant as tq
from te_quant import QuantizationError
from te_quant.export import shards
from tests.support.language_models import assert_same_outputs, logits, quantized, tiny, word_tokenizer
from tests.support.machine import DEVICE, GPU


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    word_tokenizer().save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "notes.txt").write_text("private")
    return quantized(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").to(DEVICE), "w4a16")


def test_shards_index_tokenizer_and_generation_config(model, tmp_path):
    out = tmp_path / "new [1]" / "out"
    model.generation_config.max_new_tokens = 7
    tq.export(model, out, shard_size=30_000)
    files = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in files.values()]
    assert len(files) > 3 and max(sizes) <= 30_000
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {key: name for name, tensors in files.items() for key in tensors},
    }
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert not (out / "notes.txt").exists()
    assert transformers.AutoTokenizer.from_pretrained(out)("w5 w9").input_ids == [5, 9]
    loaded = tq.load(out, device=DEVICE)
    assert loaded.generation_config.max_new_tokens == 7
    assert_same_outputs(loaded, logits(model))
    tq.export(model, out)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert list(out.parent.iterdir()) == [out]


def test_the_tokenizer_can_come_from_elsewhere(model, tmp_path):
    (tmp_path / "source").rename(tmp_path / "moved")
    with pytest.raises(QuantizationError, match=r"neither a folder .* as source"):
        tq.export(model, tmp_path / "out")
    for source in (tmp_path / "moved", word_tokenizer()):
        tq.export(model, tmp_path / "out", source=source)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5").input_ids == [5]


def test_nothing_of_anyone_else_is_overwritten(model, tmp_path, monkeypatch):
    for name in ("earlier", "annotated"):
        tq.export(model, tmp_path / name)
    (tmp_path / "annotated" / "README.md").write_text("a model card")
    (tmp_path / "file").write_text("text")
    (tmp_path / "link").symlink_to(tmp_path / "source")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    for path, message in {
        "../source": "that the model came from",
        "../link": "that the model came from",
        "../annotated": "holds README.md",
        "../file": "Not a directory",
        "../file/out": "cannot export to",
        "..": "which no export wrote",
        ".": "a new folder inside it",
    }.items():
        with pytest.raises(QuantizationError, match=message):
            tq.export(model, path)
    with pytest.raises(QuantizationError, match="that the model came from"):
        tq.export(tq.load("../earlier"), tmp_path / "earlier")
    assert contents(tmp_path) == before


def test_a_file_in_an_exports_inner_folder_is_kept(model, tmp_path):
    (tmp_path / "source" / "additional_chat_templates").mkdir()
    (tmp_path / "source" / "additional_chat_templates" / "tools.jinja").write_text("theirs")
    for _ in range(2):
        tq.export(model, tmp_path / "out")
    (tmp_path / "out" / "additional_chat_templates" / "mine.jinja").write_text("mine")
    with pytest.raises(QuantizationError, match=r"holds additional_chat_templates/mine\.jinja"):
        tq.export(model, tmp_path / "out")


def test_a_buffer_may_hold_infinite_bounds(model, tmp_path):
    model.model.norm.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf]))
    tq.export(model, tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors")["model.norm.bounds"].isinf().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_unquantized_weight_that_is_not_finite_is_an_error(model, value, tmp_path):
    model.model.norm.weight.data[3] = value
    with pytest.raises(QuantizationError, match=r"model\.norm\.weight holds NaN"):
        tq.export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("limit", [100, 20_000], ids=["in the config", "in the weights"])
def test_a_full_disk_leaves_the_earlier_export(model, tmp_path, limit):
    tq.export(model, tmp_path / "out")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(QuantizationError, match=r"cannot export to .*out: .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            tq.export(model, tmp_path / "out", format="gptq")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.skipif(GPU, reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_export_leaves_no_folder_and_the_next_clears_up(model, tmp_path):
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            shards.Shards.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)
            tq.export(model, tmp_path / "out", shard_size=30_000)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not (tmp_path / "out").exists() and len(list(tmp_path.iterdir())) == 2
    tq.export(model, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}


def test_a_given_tokenizer_brings_its_own_special_tokens(model, tmp_path):
    (tmp_path / "source" / "special_tokens_map.json").write_text('{"eos_token": "w2"}')
    tokenizer = word_tokenizer()
    tokenizer.eos_token = "w5"
    tq.export(model, tmp_path / "out", source=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "w5"


def test_an_export_that_was_loaded_is_not_overwritten(model, tmp_path):
    tq.export(model, tmp_path / "out")
    with pytest.raises(QuantizationError, match="the checkpoint that the model came from"):
        tq.export(tq.load(tmp_path / "out"), tmp_path / "out", source=tmp_path / "source", format="gptq")


@pytest.mark.parametrize(("kind", "recipe"), [("gpt2", "w4a16"), ("mixtral", "nvfp4a16")])
def test_a_warning_says_where_transformers_would_misread_it(kind, recipe, tmp_path):
    with pytest.warns(UserWarning, match="transformers loads .* wrongly"):
        tq.export(quantized(kind, recipe), tmp_path / "out")


@pytest.mark.parametrize("include", [[], ["cls.predictions.decoder"]], ids=["tied", "untied"])
def test_a_head_under_another_name_is_left_alone_or_untied_whole(include, tmp_path):
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=128, num_hidden_layers=1, num_attention_heads=4, intermediate_size=128
    )
    model = transformers.BertForMaskedLM(config).to(DEVICE, torch.bfloat16).eval()
    model.cls.predictions.bias.data.normal_()
    tq.export(quantized(model, tq.Recipe.preset("w8a16", include=include)), tmp_path / "out")
    assert bool(tq.report(model)["cls.predictions.decoder"].left_out) != bool(include)
    assert_same_outputs(tq.load(tmp_path / "out", device=DEVICE), logits(model))
