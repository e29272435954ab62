"""An export that is written a layer at a time, in a hidden folder that a kill at any moment leaves ready to resume."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from te_quant.documents import read_json
from te_quant.errors import QuantizationError
from te_quant.export import gptq_triton
from te_quant.export.folder import (
    INDEX,
    discard,
    draft_of,
    flush,
    naming_files,
    publish,
    require_finite,
    require_free,
    write_configs,
    write_json,
    write_manifest,
)
from te_quant.export.shards import host_copy, load_tensors, save_tensors
from te_quant.export.source import Entry, Source
from te_quant.export.tensors import lay_out
from te_quant.formats import Format
from te_quant.reporting import LayerReport

_SETTINGS = "run.json"


class Unfinished:
    """`export/` holds the shards. A layer is finished once `N.json` lists its own, and `N/` then holds its outputs.

    `source` has no entries; they are handed to `write`.
    """

    def __init__(self, path: Path, source: Source, format: str) -> None:
        self.path, self.source, self.format = path, source, format
        self.layout = gptq_triton.written_as(format)
        self.folder = path.with_name(f".{path.name}.te-quant-run")
        self.draft, self.scratch = self.folder / "export", self.folder / "scratch"
        self._records: list[dict[str, Any]] = []
        self._files: dict[str, dict[str, int]] = {}

    @property
    def finished(self) -> int:
        return len(self._records)

    @property
    def reports(self) -> list[LayerReport]:
        return [_report(row) for record in self._records for row in record["reports"]]

    @contextmanager
    def open(self, settings: dict[str, Any], size: int) -> Iterator[None]:
        """Resume the run with these settings, or begin it. `size` is the disk space that it needs in all."""
        require_free(self.path, self.source.folder)
        with naming_files(self.path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(self.folder):
                markers = takewhile(Path.exists, (self.folder / f"{number}.json" for number in count()))
                self._records = [read_json(marker) for marker in markers]
                try:
                    self._begin(json.loads(json.dumps(settings)), size)
                    yield
                finally:
                    if not self._records:
                        discard(self.folder, self.path)

    def _begin(self, settings: dict[str, Any], size: int) -> None:
        if self._records and not self.draft.exists():  # killed just after the export took its place
            self.start_over()
        if not self._records:
            write_json(self.folder / _SETTINGS, settings)
            flush(self.folder / _SETTINGS)
        stored = read_json(self.folder / _SETTINGS)
        if changed := [name for name in settings if stored.get(name) != settings[name]]:
            raise QuantizationError(
                f"an unfinished run for {self.path} had another {' and '.join(changed)}; repeat its settings to "
                f"resume it, or delete {self.folder} to start again."
            )
        kept = {self.draft / name for record in self._records for name in record["files"]}
        for folder in (self.draft, self.scratch):
            folder.mkdir(exist_ok=True)
            for leftover in set(folder.iterdir()) - kept:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        for file in kept:
            with self._resuming_from(file), safe_open(file, "pt", backend="pread"):
                pass
        size -= sum(file.stat().st_size for file in self.folder.rglob("*"))
        if size > (free := shutil.disk_usage(self.folder).free):
            raise QuantizationError(
                f"{self.path} needs about {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free; "
                "make room, or choose another output."
            )

    def start_over(self) -> None:
        while self._records:
            record = self._records.pop()
            (self.folder / f"{self.finished}.json").unlink()
            for name in record["files"]:
                (self.draft / name).unlink(missing_ok=True)

    def write(self, name: str, entries: Iterable[Entry]) -> None:
        """One shard of the layer at hand."""
        tensors: dict[str, Tensor] = {}
        addresses: set[int] = set()
        for entry in entries:
            require_finite(entry)
            for key, x in lay_out(entry, self.source.outline, self.layout):
                # A copy of the embeddings would double the peak, but safetensors takes no tensors that overlap.
                whole = x.is_cpu and x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
                tensors[key] = x if whole and x.data_ptr() not in addresses else host_copy(x)
                addresses.add(tensors[key].data_ptr())
        save_tensors(tensors, path := self.draft / f"model-{name}.safetensors")
        flush(path)
        self._files[path.name] = {key: tensor.nbytes for key, tensor in tensors.items()}

    def finish_layer(self, reports: Sequence[LayerReport], states: Sequence[Tensor]) -> None:
        (outputs := self.folder / str(self.finished)).mkdir(exist_ok=True)
        for batch, state in enumerate(states):
            save_tensors({"state": state.contiguous()}, outputs / str(batch))
            flush(outputs / str(batch))
        record = {"files": self._files, "reports": [asdict(report) for report in reports]}
        write_json(marker := self.scratch / "marker", record)
        for written in (marker, outputs, self.draft):
            flush(written)
        marker.rename(self.folder / f"{self.finished}.json")
        flush(self.folder)
        shutil.rmtree(self.folder / str(self.finished - 1), ignore_errors=True)
        self._records.append(read_json(self.folder / f"{self.finished}.json"))
        self._files = {}

    def restore(self, states: list[Tensor]) -> None:
        """Replace the first layer's inputs by the last finished layer's outputs."""
        for batch in range(len(states)) if self._records else ():
            with self._resuming_from(file := self.folder / str(self.finished - 1) / str(batch)):
                states[batch] = load_tensors(file, states[batch].device)["state"]

    @contextmanager
    def _resuming_from(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise QuantizationError(f"{file} is missing or damaged; delete {self.folder} to start again.") from error

    def publish(self) -> None:
        files = {name: sizes for record in self._records for name, sizes in record["files"].items()} | self._files
        total = sum(size for sizes in files.values() for size in sizes.values())
        weight_map = {key: name for name, sizes in files.items() for key in sizes}
        require_free(self.path, self.source.folder)  # again, because time has passed
        if self.format in gptq_triton.FILES:
            with draft_of(self.path) as draft:
                write_configs(self.source, draft, self.layout)
                gptq_triton.join([self.draft / name for name in files], draft, self.format)
                write_manifest(draft, self.format)
        else:
            write_configs(self.source, self.draft, self.layout)
            write_json(self.draft / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
            write_manifest(self.draft, self.format)
            publish(self.draft, self.path)
        self._records = []


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise QuantizationError(f"another run is writing {folder}; wait for it, or stop it.") from None
        yield
    finally:
        os.close(descriptor)


def _report(row: dict[str, Any]) -> LayerReport:
    formats = {kind: Format.from_dict(format) for kind, format in row["formats"].items()}
    scales = {kind: tuple(pair) for kind, pair in row["scales"].items()}
    tuples: dict[str, Any] = {name: tuple(row[name]) for name in ("idle_experts", "notes")}
    return replace(LayerReport(**row), formats=formats, scales=scales, **tuples)
