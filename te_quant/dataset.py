"""What `--dataset` names, as one text: a text file, JSON Lines, or a data set of the `datasets` library."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from te_quant.documents import parse_json, user_path
from te_quant.errors import QuantizationError

LONGEST_LINE = 2**27
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_OTHER_FILES = (".txt", ".text", ".md", ".csv")
_UNREAD_FILES = (".gz", ".parquet")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PENN = {"path": "ptb-text-only/ptb_text_only", "revision": "refs/convert/parquet", "data_dir": "penn_treebank"}
_SHORT_NAMES: dict[str, dict[str, str]] = {
    "wikitext-2": {"path": "Salesforce/wikitext", "name": "wikitext-2-raw-v1"},
    "ptb": _PENN,
    "ptb-new": _PENN,
    "c4": {"path": "allenai/c4", "name": "en"},
}
"""GPTQ-triton's."""


def read_dataset(
    dataset: str | Path, tokenizer: Any = None, characters: int | None = None, empty_lines: bool = True
) -> str:
    """All of the text, or its first `characters`. Conversations take the tokenizer's chat template, if it has one.

    `empty_lines` are part of what a model is trained or scored on, and of no use to calibration.
    """
    path, name = user_path(dataset), str(dataset).partition(":")[0]
    is_name = _HUB_NAME.fullmatch(name) and not name.lower().endswith(_JSON_LINES + _OTHER_FILES)
    if path.suffix.lower() in _UNREAD_FILES:
        raise QuantizationError(f"{path} is not plain text; put it in a folder of its own, and name the folder.")
    is_file = path.is_file() or not (is_name or user_path(name).is_dir())
    if is_file and not path.name.lower().removesuffix(".txt").endswith(_JSON_LINES):  # Notepad adds ".txt"
        texts, separator = (line.removesuffix("\n") + "\n" for line in _lines(path)), ""
    else:
        records = _json_lines(path) if is_file else _rows(str(dataset))
        texts = (_text(record, where, tokenizer) for where, record in records)
        separator = " " if name == "ptb-new" else "\n\n"
    kept, size = [], -len(separator)
    for text in texts if empty_lines else filter(str.strip, texts):
        if characters is None or size < characters:
            kept.append(text)
            size += len(separator) + len(text)
        elif not (is_file and separator):  # JSON Lines are checked to their end
            break
    if not any(text.strip() for text in kept):
        raise QuantizationError(f"{dataset} holds no text.")
    return separator.join(kept)[:characters]


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in iter(partial(file.readline, LONGEST_LINE + 1), ""):
                if len(line) > LONGEST_LINE:
                    raise QuantizationError(f"{path} has a line of over {LONGEST_LINE:,} characters; break it up.")
                yield line
    except UnicodeDecodeError as error:
        raise QuantizationError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8.") from error
    except OSError as error:
        raise QuantizationError(f"{path}: {error.strerror}.") from error


def _json_lines(path: Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", parse_json(line)
            except json.JSONDecodeError as error:
                raise QuantizationError(
                    f"{path}, line {number} is not JSON ({error.msg} at column {error.pos + 1}); "
                    "each line must hold one whole object."
                ) from error
            except ValueError as error:  # the limits on digits and on nesting
                raise QuantizationError(f"{path}, line {number} cannot be read: {error}.") from error


def _rows(dataset: str) -> Iterator[tuple[str, object]]:
    """Of NAME[:CONFIG[:SPLIT]], streamed, so that a large one is not downloaded whole."""
    datasets = import_module("datasets")
    name, config, split = [*dataset.split(":", 2), "", ""][:3]
    source = _SHORT_NAMES.get(name, {"path": str(user_path(name))}) | ({"name": config} if config else {})
    with _naming(dataset):
        for number, row in enumerate(datasets.load_dataset(**source, split=split or "train", streaming=True), 1):
            yield f"{dataset}, row {number}", {"text": row["sentence"]} if _SHORT_NAMES.get(name) is _PENN else row


@contextmanager
def _naming(dataset: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the Hub, of the network, and of each file format's reader
        raise QuantizationError(
            f"{dataset} is not a file, and cannot be read as a data set NAME[:CONFIG[:SPLIT]]: {error}"
        ) from error


def _text(record: object, where: str, tokenizer: Any) -> str:
    fields = record if isinstance(record, dict) else {}
    if (messages := fields.get("messages")) is not None:
        text = _conversation(messages, where, tokenizer)
    elif not isinstance(text := fields.get("text"), str):  # type: ignore[assignment]
        has_others = fields and "text" not in fields
        found = (
            f"it has {', '.join(map(repr, fields))}" if has_others else f"it is {json.dumps(record, default=str)[:40]}"
        )
        raise QuantizationError(f'{where} needs a string under "text", or a list under "messages"; {found}.')
    if half := re.search("[\ud800-\udfff]", text):
        raise QuantizationError(f"{where} holds {half[0]!a}, which is half of a character; remove it.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _conversation(messages: Any, where: str, tokenizer: Any) -> str:
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise QuantizationError(f'{where}: "messages" must be a list of objects with a "role" and a "content".')
    if getattr(tokenizer, "chat_template", None) is None:
        if not all(isinstance(message.get("content"), str) for message in messages):
            raise QuantizationError(f'{where}: without a chat template, each message\'s "content" must be a string.')
        return "\n\n".join(message["content"] for message in messages)
    if not all("content" in message or "tool_calls" in message for message in messages):
        raise QuantizationError(f'{where}: a message has no "content".')
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise QuantizationError(f"{where}: the model's chat template refuses it: {error}") from error
