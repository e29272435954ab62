"""A training run's folder, which a kill at any moment leaves ready to resume."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from te_quant.collectives import spanning, together
from te_quant.documents import read_json
from te_quant.errors import QuantizationError

SETTINGS, EXPORT = "run.json", "export"
_CHECKPOINT = re.compile(r"(?P<phase>[a-z]+)-(?P<step>\d{7,})")
_PARTIAL = "te-quant-partial-"


def checkpoints(folder: Path, phase: str) -> list[tuple[int, Path]]:
    """A phase's steps and their checkpoints, oldest first."""
    found = ((_CHECKPOINT.fullmatch(entry.name), entry) for entry in folder.iterdir())
    return sorted((int(name["step"]), entry) for name, entry in found if name and name["phase"] == phase)


class RunFolder:
    """Holds the run's settings, the latest checkpoint of each phase as `<phase>-<step>`, and at last the export.

    Things are written under a temporary name and renamed when whole, and renamed before they are deleted.
    """

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self._on_first_rank(lambda: self._open(json.loads(json.dumps(settings))))

    def _on_first_rank(self, action: Callable[[], object]) -> None:
        with together(spanning(dist.group.WORLD)):
            if dist.get_rank() == 0:
                try:
                    action()
                except OSError as error:
                    raise QuantizationError(f"{error.filename or self.path}: {error.strerror}.") from error

    def _open(self, settings: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if (self.path / SETTINGS).exists():
            self._require_same(settings)
        elif any(not entry.name.startswith(_PARTIAL) for entry in self.path.iterdir()):
            raise QuantizationError(f"{self.path} holds other files than a te-quant run; choose another --output.")
        else:
            self._write(SETTINGS, settings)
        for leftover in self.path.glob(f"{_PARTIAL}*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def _require_same(self, settings: dict[str, Any]) -> None:
        stored = read_json(self.path / SETTINGS)
        if changed := [name for name in settings if stored.get(name) != settings[name]]:
            raise QuantizationError(
                f"{self.path} holds a run that differs in its {', '.join(changed)} (see {SETTINGS}); "
                "repeat its settings to resume it, or choose another --output."
            )

    def keep(self, name: str, document: dict[str, Any]) -> None:
        self._on_first_rank(lambda: self._write(name, document))

    def _write(self, name: str, document: dict[str, Any]) -> None:
        draft = self.path / f"{_PARTIAL}document"
        draft.write_text(json.dumps(document, indent=2))
        draft.rename(self.path / name)

    def latest(self, phase: str) -> tuple[int, Path] | None:
        return next(reversed(checkpoints(self.path, phase)), None)

    def save(self, phase: str, step: int, write: Callable[[Path], object]) -> None:
        """Have every rank `write` into a new folder, which then replaces the phase's older checkpoints."""
        name = f"{phase}-{step:07d}"
        draft = self.path / f"{_PARTIAL}{name}"
        self._on_first_rank(draft.mkdir)
        write(draft)
        dist.barrier()

        def publish() -> None:
            older = checkpoints(self.path, phase)
            draft.rename(self.path / name)
            for _, path in older:
                shutil.rmtree(path.rename(self.path / f"{_PARTIAL}{path.name}"))

        self._on_first_rank(publish)
