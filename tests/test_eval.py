"""`te-quant eval`, against transformers' own loss, on tiny models and on SmolLM2-135M."""

import math
import re
from pydoc_data.topics import topics
from unittest.mock import Mock

import pytest
import torch
import transformers

import te_quant as tq
from te_quant import QuantizationError
from te_quant.cli.eval import evaluate
from te_quant.huggingface import loading
from tests.support.language_models import quantized, tiny, word_tokenizer
from tests.support.machine import GPU


def figures(capsys, model, dataset, **options):
    capsys.readouterr()
    evaluate(str(model), dataset, **options)
    return {
        name: float(value) for name, value in re.findall(r"^([A-Za-z ]+?)  +([\d.]+)", capsys.readouterr().out, re.M)
    }


@pytest.fixture
def folder(tmp_path):
    tiny(dtype=torch.float32, initializer_range=0.1).save_pretrained(tmp_path / "plain")
    word_tokenizer().save_pretrained(tmp_path / "plain")
    (tmp_path / "text").write_text("".join(f"w{index * index % 96}\n" for index in range(700)))
    return tmp_path


def test_perplexity_and_divergence(folder, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    ids = (torch.arange(600) ** 2 % 96).view(2, 300)
    with torch.no_grad():
        before = model(ids, labels=ids)
        after = tq.quantize(model, "w4a16")(ids, labels=ids)
    tq.export(model, folder / "out", format="gptq")
    got = figures(capsys, folder / "out", folder / "text", reference=str(folder / "plain"), seq_len=300)
    theirs, ours = (torch.distributions.Categorical(logits=out.logits[:, :-1].double()) for out in (before, after))
    assert got == pytest.approx(
        {
            "perplexity": math.exp(after.loss),
            "reference perplexity": math.exp(before.loss),
            "KL divergence": torch.distributions.kl_divergence(theirs, ours).mean().item(),
            "same first choice": 100 * (theirs.mode == ours.mode).double().mean().item(),
        },
        rel=2e-4,
    )


def test_scoring_layer_by_layer_lists_the_models_matrices_once(folder, capsys, monkeypatch):
    tq.export(quantized(tiny(num_hidden_layers=3), "w4a16"), folder / "out")
    word_tokenizer().save_pretrained(folder / "out")
    monkeypatch.setattr(loading, "matrices", listing := Mock(wraps=loading.matrices))
    assert figures(capsys, folder / "out", folder / "text", seq_len=300, layer_by_layer=True)["perplexity"] > 1
    assert listing.call_count == 1


def test_what_cannot_be_scored_says_why(folder):
    tq.export(quantized("llama", "w4a16"), folder / "bare")
    with pytest.raises(QuantizationError, match="700 tokens, less than one window of 1024"):
        evaluate(str(folder / "plain"), folder / "text")
    with pytest.raises(QuantizationError, match="bare has no tokenizer"):
        evaluate(str(folder / "bare"), folder / "text")
    tiny(max_position_embeddings=64).save_pretrained(folder / "plain")
    with pytest.raises(QuantizationError, match="has 64 positions"):
        evaluate(str(folder / "plain"), folder / "text", seq_len=65)


@pytest.mark.skipif(GPU, reason="GPU machines may be offline")
def test_a_pretrained_model_from_the_hub_to_transformers(tmp_path, capsys):
    name, text = "HuggingFaceTB/SmolLM2-135M", topics["assignment"]
    (tmp_path / "text").write_text(text, encoding="utf-8-sig", newline="\r\n")
    tq.export(tq.quantize(tq.load(name), tq.Recipe.preset("w4a16", group_size=64)), tmp_path / "out")
    got = figures(capsys, tmp_path / "out", tmp_path / "text", reference=name, seq_len=96, windows=1)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=config).float()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :96]
    with torch.no_grad():  # its weights have been rounded to BF16
        assert got["perplexity"] == pytest.approx(math.exp(theirs(ids, labels=ids).loss), rel=0.01)
    assert got["reference perplexity"] < got["perplexity"] < 2 * got["reference perplexity"]
