"""`--dataset` in each of its forms."""

import gzip
import json

import pytest
from tokenizers.processors import TemplateProcessing

from te_quant import QuantizationError
from te_quant.dataset import read_dataset
from te_quant.huggingface.samples import read_samples, read_tokens
from tests.support.language_models import word_tokenizer

LINES = [" ".join(f"w{(7 * line + word) % 96}" for word in range(7)) for line in range(400)]
TOKENS = [index % 96 for index in range(2800)]
JSON_LINES = [json.dumps({"text": line, "id": 1}) for line in LINES]


@pytest.mark.parametrize(
    ("name", "lines"), [("data.txt", LINES), ("DATA.JSONL", JSON_LINES), ("data.jsonl.txt", JSON_LINES)]
)
def test_files_as_windows_saves_them_and_with_blank_lines(name, lines, tmp_path):
    (clean := tmp_path / f"clean-{name}").write_text("\n".join(lines) + "\n")
    (messy := tmp_path / name).write_bytes("\r\n\r\n \t\r\n".join(["", *lines]).encode("utf-8-sig"))
    assert read_dataset(messy, empty_lines=False) == read_dataset(clean)
    assert read_samples(messy, word_tokenizer(), 4, 10).flatten().tolist() == TOKENS[:40]


def test_a_text_that_is_scored_keeps_its_paragraphs(tmp_path):
    (tmp_path / "book").write_bytes(b"One.\r\n\r\nTwo.")
    assert read_dataset(tmp_path / "book") == "One.\n\nTwo.\n"


def test_long_tokens_are_not_cut_where_reading_stops(tmp_path):
    (tmp_path / "wide.txt").write_text((" " * 37).join(" ".join(LINES).split()))
    assert read_tokens(tmp_path / "wide.txt", word_tokenizer(), 1000) == TOKENS[:1000]


def test_seeded_samples_are_stretches_of_the_text(tmp_path):
    (path := tmp_path / "data.txt").write_text("\n".join(LINES))
    first, again, other = (read_samples(path, word_tokenizer(), 8, 20, seed) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert (first.diff() % 96 == 1).all()


def test_messages_take_the_chat_template_and_one_first_token(tmp_path):
    messages = [{"role": "user", "content": "w10"}, {"role": "assistant", "content": "w11 w12"}]
    (path := tmp_path / "chat.jsonl").write_text(2 * (json.dumps({"messages": messages}) + "\n"))
    tokenizer = word_tokenizer()
    tokenizer.bos_token = "w95"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w95 $A", special_tokens=[("w95", 95)])
    assert read_tokens(path, tokenizer) == [95, 10, 11, 12, 10, 11, 12]
    tokenizer.chat_template = "w95{% for m in messages %} w{{ m.role | length }} {{ m.content }}{% endfor %}"
    assert read_tokens(path, tokenizer) == [95, 4, 10, 9, 11, 12] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "w1"', "line 402 is not JSON"),
        ('{"content": "w1"}', "line 402 needs a string under \"text\".* it has 'content'"),
        ('{"text": null}', "line 402 needs a string .* it is .*null"),
        ('["w1"]', r'line 402 needs a string .* it is \["w1"\]'),
        ('{"messages": ["w1"]}', 'line 402: "messages" must be a list of objects'),
        ('{"messages": [{"role": "user"}]}', 'line 402: .*"content" must be a string'),
        (r'{"text": "\ud83d"}', "line 402 holds .* half of a character"),
        pytest.param("[" * 100_000, "line 402 cannot be read: it is nested more than 64 deep", id="nested"),
        pytest.param("1" * 5000, "line 402 cannot be read: .*digits", id="digits"),
    ],
)
def test_a_bad_line_is_named_even_beyond_the_samples(line, message, tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join([*JSON_LINES, "", line]))
    with pytest.raises(QuantizationError, match=message):
        read_samples(path, word_tokenizer(), 1, 4)


def test_a_compressed_file_is_read_through_its_folder(tmp_path):
    pytest.importorskip("datasets")
    (path := tmp_path / "data.jsonl.gz").write_bytes(gzip.compress("\n".join(JSON_LINES).encode()))
    with pytest.raises(QuantizationError, match="name the folder"):
        read_dataset(path)
    assert read_dataset(tmp_path) == "\n\n".join(LINES)


def test_a_text_in_a_folder_loses_its_byte_order_mark_and_blank_lines(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "data.txt").write_bytes("\r\n\r\n".join(LINES).encode("utf-8-sig"))
    assert read_dataset(tmp_path, empty_lines=False) == "\n\n".join(LINES)


def test_too_little_data_and_none(tmp_path):
    (path := tmp_path / "data.txt").write_text("\n".join(LINES))
    with pytest.raises(QuantizationError, match="has 2,800 tokens, and 3 samples of 1000 take 3,000"):
        read_samples(path, word_tokenizer(), 3, 1000)
    path.write_text(" \n\n")
    with pytest.raises(QuantizationError, match="holds no text"):
        read_dataset(path)
    for absent in ("absent.jsonl", tmp_path / "absent"):
        with pytest.raises(QuantizationError, match="No such file"):
            read_dataset(absent)


def test_a_data_set_of_the_datasets_library(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    for split, lines in (("train", LINES), ("test", LINES[1:3])):
        datasets.Dataset.from_dict({"text": lines}).to_parquet(folder / f"{split}.parquet")
    assert read_tokens(folder, word_tokenizer(), 100) == TOKENS[:100]
    assert read_dataset(f"{folder}:default:test") == f"{LINES[1]}\n\n{LINES[2]}"
    with pytest.raises(QuantizationError, match=r"cannot be read as a data set .*validation"):
        read_dataset(f"{folder}::validation")
