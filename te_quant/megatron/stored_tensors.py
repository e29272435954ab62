"""Reading one layer of one tensor from a Megatron distributed checkpoint, without Megatron or a process group."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultLoadPlanner, FileSystemReader, LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from te_quant.errors import QuantizationError


class StoredTensors:
    """Opening a checkpoint checks that its files are whole."""

    def __init__(self, path: Path, device: torch.device | str = "cpu") -> None:
        if not (path / ".metadata").is_file():
            raise QuantizationError(
                f"{path} is not a Megatron distributed checkpoint: it has no .metadata file. "
                "Name one saved step's folder, such as iter_0001000."
            )
        self._reader, self.device = FileSystemReader(path), torch.device(device)
        try:
            metadata = self._reader.read_metadata()
        except Exception as error:  # an unpickler raises whatever the bytes lead it to
            raise QuantizationError(f"{path / '.metadata'} cannot be read ({error}); copy it again.") from error
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._tensors: dict[str, Any] = {k: v for k, v in metadata.state_dict_metadata.items() if hasattr(v, "size")}
        ends: dict[str, int] = {}
        for piece in metadata.storage_data.values():
            ends[piece.relative_path] = max(ends.get(piece.relative_path, 0), piece.offset + piece.length)
        for name, end in ends.items():
            if not (path / name).is_file() or (path / name).stat().st_size < end:
                raise QuantizationError(f"{path / name} is missing or truncated; copy the checkpoint again.")
        self.shapes = {key: tuple(tensor.size) for key, tensor in self._tensors.items()}

    def dtype(self, key: str) -> torch.dtype:
        return self._tensors[key].properties.dtype

    def read(self, key: str, layer: int | None = None) -> Tensor:
        """The tensor, or with `layer` that entry of its first dimension."""
        shape = self.shapes[key] if layer is None else (1, *self.shapes[key][1:])
        wanted = ChunkStorageMetadata(torch.Size([layer or 0] + [0] * (len(shape) - 1)), torch.Size(shape))
        planner = _Into(torch.empty(shape, dtype=self.dtype(key), device=self.device))
        plan = LoadPlan(create_read_items_for_chunk_list(key, self._tensors[key], [wanted]))
        try:
            self._reader.read_data(plan, planner).wait()
        except (UnpicklingError, RuntimeError, EOFError) as error:
            files = ", ".join(
                dict.fromkeys(self._reader.storage_data[item.storage_index].relative_path for item in plan.items)
            )
            raise QuantizationError(
                f"{self._reader.path}: {key} cannot be read from {files}; copy the checkpoint again."
            ) from error
        return planner.tensor if layer is None else planner.tensor[0]


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.tensor
