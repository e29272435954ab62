"""Sharded safetensors, of which one shard at a time is in memory."""

from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

SHARD_SIZE = 2 * 10**9


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and lets only the owner read


def load_tensors(path: Path, device: torch.device) -> dict[str, Tensor]:
    """Copies, which outlive the file."""
    with safe_open(path, "pt", backend="pread") as file:
        return {key: file.get_tensor(key).to(device) for key in file.offset_keys()}


class Shards:
    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size
        self.written: list[list[str]] = []
        self.pending: dict[str, Tensor] = {}
        self.pending_bytes = self.total_bytes = 0

    def add(self, tensors: list[tuple[str, Tensor]]) -> None:
        """A module's tensors stay in one file, which converters that go file by file rely on."""
        for _, module in groupby(tensors, key=lambda pair: pair[0].rpartition(".")[0]):
            copies = {name: host_copy(tensor) for name, tensor in module}
            size = sum(tensor.nbytes for tensor in copies.values())
            if self.pending and self.pending_bytes + size > self.size:
                self._save()
            self.pending |= copies
            self.pending_bytes += size
            self.total_bytes += size

    def _save(self) -> None:
        path = self.folder / str(len(self.written))
        save_tensors(self.pending, path)
        self.written.append(list(self.pending))
        self.pending, self.pending_bytes = {}, 0

    def close(self) -> dict[str, Any] | None:
        """Give the files their names, now that their number is known. Several have an index, which this returns."""
        self._save()
        count = len(self.written)
        files: dict[str, str] = {}
        for index, keys in enumerate(self.written):
            name = f"model-{index + 1:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
            (self.folder / str(index)).rename(self.folder / name)
            files |= dict.fromkeys(keys, name)
        return {"metadata": {"total_size": self.total_bytes}, "weight_map": files} if count > 1 else None
