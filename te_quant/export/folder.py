"""Writing an export's folder, which appears whole or not at all."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from math import isfinite, isnan
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError
from torch import Tensor

from te_quant import __version__
from te_quant.collectives import together
from te_quant.documents import read_json, user_path
from te_quant.errors import QuantizationError
from te_quant.export.shards import SHARD_SIZE, Shards
from te_quant.export.source import Entry, Quantized, Source
from te_quant.export.tensors import LAYOUTS, check, lay_out, warn_of_readers
from te_quant.weights.checkpoint import Location

MANIFEST = "te_quant.json"
"""Lists the export's files, so that a later export can tell a folder that it may replace."""

INDEX = "model.safetensors.index.json"

_PARTIAL = ".te-quant-partial-"
_TOKENIZER = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*"),
)
_COMPANIONS = ("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*")


def write_export(source: Source, path: Location, format: str, shard_size: int = SHARD_SIZE) -> None:
    """Every rank of the source's groups calls this, and all raise if one does."""
    check(source.outline, format)
    if type(shard_size) is not int or shard_size < 1:
        raise QuantizationError(f"shard_size must be a number of bytes, not {shard_size!r}.")
    target = user_path(path).resolve()
    writes = all(group.rank() == 0 for group in source.groups)
    with together(source.groups):
        if writes:
            warn_of_readers(source.outline, format)
            require_free(target, source.folder, source.loaded_from)
    with together(source.groups):
        entries = source.entries()
        try:
            if writes:
                _write(source, entries, target, format, shard_size)
        except QuantizationError:
            _finish(entries if source.groups else iter(()))  # the other ranks are waiting in its collectives
            raise
        _finish(entries)


def _finish(entries: Iterator[Entry]) -> None:
    for _ in entries:
        pass


def require_outside(output: Path, model: Path) -> None:
    if output.resolve().is_relative_to(model.resolve()):
        raise QuantizationError(f"{output} is in the model's own folder; choose another output.")


def require_free(path: Path, *sources: Path | None) -> None:
    """Raise unless an export may go here: nothing is there, or an empty folder, or an earlier export alone."""
    with naming_files(path):
        if any(source is not None and path.resolve() == source.resolve() for source in sources):
            raise QuantizationError(f"{path} is the checkpoint that the model came from; export to another folder.")
        if not path.exists():
            return
        if os.path.ismount(path) or Path.cwd() == path.resolve():
            raise QuantizationError(f"{path} cannot be replaced in one step; export to a new folder inside it.")
        ours = {MANIFEST, *read_json(path / MANIFEST).get("files", ())} if (path / MANIFEST).is_file() else set()
        if other := next((name for name in _contents(path) if name not in ours), None):
            raise QuantizationError(f"{path} holds {other}, which no export wrote; export to another folder.")


def _contents(folder: Path) -> Iterator[str]:
    """A folder comes before what it holds, so that a search can stop there."""
    for entry in sorted(folder.iterdir()):
        yield entry.name
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _contents(entry))


def _write(source: Source, entries: Iterator[Entry], path: Path, format: str, shard_size: int) -> None:
    with naming_files(path), draft_of(path) as draft:
        write_configs(source, draft, format)
        shards = Shards(draft, shard_size)
        for entry in entries:
            require_finite(entry)
            shards.add(lay_out(entry, source.outline, format))
        if index := shards.close():
            write_json(draft / INDEX, index)
        write_manifest(draft, format)
        require_free(path, source.folder)  # again, because time has passed


def write_configs(source: Source, draft: Path, format: str) -> None:
    """All that lies beside the weights."""
    quantization, documents = LAYOUTS[format].configs(source.outline)
    config = source.outline.config | {"quantization_config": quantization}
    _copy_companions(source, draft)
    for name, document in {**source.documents, **documents, "config.json": config}.items():
        write_json(draft / name, document)


def write_manifest(draft: Path, format: str) -> None:
    files = [name for name in _contents(draft) if name != MANIFEST]
    write_json(draft / MANIFEST, {"version": 1, "te_quant": __version__, "format": format, "files": files})


def require_finite(entry: Entry) -> None:
    name, content = entry
    if isinstance(content, Quantized) and not content.weight.scales.are_finite():
        raise QuantizationError(f"{name}: its weight holds NaN or infinity; export a checkpoint from before that.")
    # PyTorch has no maximum of FP8.
    if isinstance(content, Tensor) and content.is_floating_point() and content.itemsize > 1 and content.numel():
        low, high = map(float, content.detach().aminmax())
        is_learned = name.endswith(("weight", "bias"))  # masks and bounds can be infinite
        if isnan(high) or (is_learned and not (isfinite(low) and isfinite(high))):
            raise QuantizationError(f"{name} holds NaN or infinity; export a checkpoint from before that.")


def _copy_companions(source: Source, draft: Path) -> None:
    if (folder := source.folder) is not None:
        tokenizer = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
        code = ["*.py"] if "auto_map" in source.outline.config or "auto_map" in tokenizer else []
        # An old file of special tokens would win over those of a tokenizer that is given.
        patterns = *_COMPANIONS, *code, *(_TOKENIZER if source.tokenizer is None else ())
        for file in {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}:
            shutil.copyfile(file, draft / file.name)
        if source.tokenizer is None and (templates := folder / "additional_chat_templates").is_dir():
            shutil.copytree(templates, draft / templates.name, dirs_exist_ok=True)
    if source.tokenizer is not None:
        source.tokenizer.save_pretrained(draft)
    if folder is not None and not any(any(draft.glob(pattern)) for pattern in _TOKENIZER):
        warnings.warn(f"{folder} has no tokenizer, so the export has none; copy its files there.", stacklevel=6)


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


@contextmanager
def naming_files(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise QuantizationError(f"cannot export to {path}: {reason}.") from error


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path` that takes its place on success. Those of killed exports are removed first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in list(path.parent.glob(escape(f".{path.name}{_PARTIAL}") + "*")):
        discard(leftover, path)
    draft = _hidden_beside(path)
    draft.mkdir()
    try:
        yield draft
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    for written in (*draft.rglob("*"), draft):
        flush(written)
    earlier = path.rename(_hidden_beside(path)) if path.exists() else None
    draft.rename(path)
    flush(path.parent)
    if earlier is not None:
        shutil.rmtree(earlier)


def discard(folder: Path, export: Path) -> None:
    """A folder is renamed before it is removed, so that nobody reads or publishes half of it."""
    shutil.rmtree(folder.rename(_hidden_beside(export)))


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}{_PARTIAL}{uuid4().hex}")


def flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
