"""Files that are malformed or beyond a limit get one message, before anything is built from them."""

import json
import sys

import pytest
import torch

from te_quant import cli
from tests.support.language_models import tiny, word_tokenizer

QUANTIZE = "quantize {0}/model --output {0}/out"
CALIBRATE = QUANTIZE + " --method gptq --samples 1 --seq-len 8 --dataset"
NESTED = "[" * 65 + "]" * 65


@pytest.fixture
def message(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path / "model")
    word_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("w1 w2 w3\n" * 2000)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["te-quant", *command.format(tmp_path).split()])
        with pytest.raises(SystemExit) as end:
            cli.main()
        assert end.value.code.startswith("error: ") and len(end.value.code) < 500
        assert not (tmp_path / "out").exists()
        return end.value.code

    return run


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("r.json", QUANTIZE + " --recipe {0}/r.json", "r.json is larger than 1 MiB"),
        ("model/config.json", QUANTIZE, "config.json is larger than 128 MiB"),
        ("text", CALIBRATE + " {0}/text", "a line of over 134,217,728 characters"),
        ("model/model.safetensors", QUANTIZE, "model.safetensors is truncated or damaged"),
    ],
)
def test_gigabytes_of_zeros(name, command, expected, message, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**33)
    assert expected in message(command)


@pytest.mark.parametrize("nested", [NESTED, NESTED[:65] * 2000], ids=["just too deep", "beyond the stack"])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("r.json", QUANTIZE + " --recipe {0}/r.json"),
        ("model/config.json", QUANTIZE),
        ("text.jsonl", CALIBRATE + " {0}/text.jsonl"),
    ],
)
def test_nesting(name, command, nested, message, tmp_path):
    (tmp_path / name).write_text(f'{{"text": {nested}}}')
    assert "nested more than 64 deep" in (found := message(command))
    assert name in found


@pytest.mark.parametrize(
    "command",
    [
        QUANTIZE,
        "eval {0}/model --dataset {0}/text",
        "report {0}/model --dataset {0}/text --seq-len 8",
        "train --model {0}/model --dataset {0}/text --output {0}/out",
    ],
)
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and can be at most 4096"),
        ({"head_dim": 2**33}, "weights or more, and their files have"),
        ({"model_type": ["x"]}, "model_type must be a name"),
        ({"num_attention_heads": 0}, "config.json"),
    ],
)
def test_a_config_that_describes_no_such_model(change, expected, command, message, tmp_path):
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attention_bias": False} | change))
    assert expected in message(command)


def test_a_name_that_looks_like_a_home(message):
    assert "~nobody-here/r.json: No such file" in message(QUANTIZE + " --recipe ~nobody-here/r.json")


def test_a_damaged_megatron_checkpoint(message, tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x04junk")
    assert ".metadata cannot be read" in message("export {0} --output {0}/out")


def test_a_quantization_that_is_no_object(message, tmp_path):
    (tmp_path / "model" / "hf_quant_config.json").write_text('{"quantization": 3}')
    assert "quantization must be a JSON object" in message("eval {0}/model --dataset {0}/text")


def test_errors_of_the_machine(message, monkeypatch):
    assert "No space left" in message("report {0}/model --dataset {0}/text --seq-len 8 --json /dev/full")
    monkeypatch.setattr(
        "te_quant.huggingface.evaluation.load_model", lambda *args, **options: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "out of memory" in message("eval {0}/model --dataset {0}/text")
