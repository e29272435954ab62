"""Reading a Hugging Face checkpoint one tensor at a time."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, lru_cache, partial
from hashlib import sha256
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from te_quant.documents import read_json, user_path
from te_quant.errors import QuantizationError
from te_quant.quantizer import CHILD, FLAG

Location = str | PathLike[str]
"""A folder, or a model's name on the Hugging Face Hub."""

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "LICENSE*", "NOTICE*")
"""What lies beside the weights: configs, the tokenizer, chat templates, the model's own code and its licence."""

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.pt", "*[0-9]bit*.safetensors", "*[0-9]bit*.bin")

_COUNTS, _MOST = re.compile(r"(num|n)_(hidden_|local_|routed_)?(layers?|experts)"), 4096
_PAGE, _PAGES = 4096, 256
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


class _Header(NamedTuple):
    shape: tuple[int, ...]
    float_type: torch.dtype | None


def locate(location: Location, weights: bool = True) -> Path:
    """The folder itself, or the Hub's copy of the model: its small files, and with `weights` one set of those."""
    if (folder := user_path(location)).is_dir():
        return folder
    if folder.exists():
        raise QuantizationError(f"{location} is a file; name the folder that holds config.json and the weights.")
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(str(location), allow_patterns=list(patterns), ignore_patterns="*/*/*"))
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise QuantizationError(f"{location} is neither a folder nor a model on the Hub: {reason}") from error

    folder = download(*_SMALL_FILES)
    for name in _WEIGHTS if weights else ():
        index = folder / f"{name}.index.json"
        if _weights_file(download(*set(_read_index(index).values()) if index.exists() else [name]), name):
            break
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    """A number beyond `_MOST` would have transformers build modules until the memory ran out."""
    config = read_json(path := folder / "config.json")
    if not isinstance(config.get("model_type", ""), str):
        raise QuantizationError(f"{path}: model_type must be a name, not {config['model_type']!r}.")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            if _COUNTS.fullmatch(key) and isinstance(value, int | float) and not 0 <= value <= _MOST:
                raise QuantizationError(f"{path}: {key} is {value}, and can be at most {_MOST}; copy the file again.")
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a `config.json`."""
    return text if isinstance(text := config.get("text_config"), dict) else config


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, on the CPU, from safetensors or pickled files, sharded or not.

    Opening it checks that every file is whole and holds what the index says. Pickles cannot run code.
    """

    def __init__(self, location: Location) -> None:
        self.folder = locate(location)
        main = next(filter(None, (_weights_file(self.folder, name) for name in _WEIGHTS)), None)
        if main is None:
            raise QuantizationError(f"{self.folder} has no weights: none of {', '.join(_WEIGHTS)}, nor their index.")
        self.path = main
        index = _read_index(main) if main.suffix == ".json" else {}
        paths = [self.folder / name for name in dict.fromkeys(index.values())] or [main]
        self._headers = {path: _read_headers(path) for path in paths}
        self._files = {key: self.folder / name for key, name in index.items()} or dict.fromkeys(
            self._headers[main], main
        )
        for key, path in self._files.items():
            if key not in self._headers[path]:
                raise QuantizationError(f"{path} lacks {key}, which {main.name} says it holds; copy both again.")
        self._files = {key: path for key, path in self._files.items() if not _is_ours(key, path)}
        # Parsing the header of a shard of experts takes longer than reading one of its tensors.
        self._open = lru_cache(8)(partial(safe_open, framework="pt", backend="pread"))
        self._offsets = cache(_read_offsets)
        self._unpickle = lru_cache(1)(_unpickle)

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self.folder)

    def require_room(self, parameters: int) -> None:
        """Of a model that has yet to be allocated. A weight takes two bits at the least."""
        if parameters > 4 * (size := sum(path.stat().st_size for path in self._headers)):
            raise QuantizationError(
                f"{self.folder / 'config.json'} describes {parameters:,} weights or more, and their files have "
                f"{size:,} bytes; use the config files that were written with these weights."
            )

    def digest(self) -> str:
        """Of pages spread over each file, since all of a large model would take minutes. A copy has the same."""
        digest = sha256()
        for path in sorted(self._headers):
            with path.open("rb") as file:
                for start in range(0, size := path.stat().st_size, max(size // _PAGES, _PAGE)):
                    file.seek(start)
                    digest.update(file.read(_PAGE))
        return digest.hexdigest()

    def file(self, key: str) -> Path:
        """The file that holds a tensor, or should have listed it."""
        return self._files.get(key, self.path)

    def shape(self, key: str) -> tuple[int, ...]:
        return self._headers[self._files[key]][key].shape

    def float_type(self, key: str) -> torch.dtype | None:
        """The tensor's type, unless it holds integers."""
        return self._headers[self._files[key]][key].float_type

    def part(self, key: str, index: Any) -> Tensor:
        """Some of a tensor, for a caller that copies it at once: it may be a view of the file."""
        if (path := self._files[key]).suffix != ".safetensors":
            return self._unpickle(path)[key].detach()[index]
        if (dtype := self.float_type(key)) is None:
            return self[key][index]
        size = prod(shape := self.shape(key)) * dtype.itemsize
        mapped = np.memmap(path, np.uint8, "c", self._offsets(path)[key], size)  # it ends with the tensor
        return torch.from_numpy(mapped).view(dtype).view(shape)[index]

    def rows(self, key: str, rows: slice) -> Tensor:
        """A copy of part of a tensor of floats, such as a few of a stack of experts.

        The safetensors library would read all of the tensor for that, or map all of the file.
        """
        if (path := self._files[key]).suffix != ".safetensors":
            return self._unpickle(path)[key].detach()[rows].clone(memory_format=torch.contiguous_format)
        count, *shape = self.shape(key)
        start, stop, _ = rows.indices(count)
        part = torch.empty((stop - start, *shape), dtype=self.float_type(key), device="meta")
        data = bytearray(part.nbytes)
        with path.open("rb") as file:
            file.seek(self._offsets(path)[key] + start * part[0].nbytes)
            if file.readinto(data) < len(data):
                raise QuantizationError(f"{path} is truncated; copy it again.")
        return torch.frombuffer(data, dtype=part.dtype).view(part.shape)

    def release(self) -> None:
        """Unmap the pickle that was last read, whose pages count as resident memory."""
        self._unpickle.cache_clear()

    def __getitem__(self, key: str) -> Tensor:
        """A copy. Pages that stayed mapped would count as resident memory, and could change under the tensor."""
        path = self._files[key]
        if path.suffix == ".safetensors":
            return self._open(path).get_tensor(key)
        return self._unpickle(path)[key].detach().clone(memory_format=torch.contiguous_format)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _is_ours(key: str, path: Path) -> bool:
    """Whether a prepared model has added this key, which is harmless unless it is a scale."""
    if (ours := CHILD in key.split(".")) and not key.endswith(FLAG):
        raise QuantizationError(
            f"{path}: {key} is a scale of a prepared model. To keep the scales, prepare the model, load this state "
            "dict and call te_quant.export; to drop them, save it again after from_pretrained."
        )
    return ours


def _weights_file(folder: Path, pattern: str) -> Path | None:
    return next((path for name in (pattern, f"{pattern}.index.json") for path in sorted(folder.glob(name))), None)


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not (index and isinstance(index, dict) and all(isinstance(name, str) for name in index.values())):
        raise QuantizationError(f'{path} has no "weight_map" from tensors to files.')
    for name in set(index.values()):
        if Path(name).name != name:
            raise QuantizationError(f"{path} names {name}, which is not a file beside it.")
    return index


def _read_headers(path: Path) -> dict[str, _Header]:
    if not path.is_file():
        raise QuantizationError(f"{path} is missing; copy the checkpoint again.")
    if path.suffix != ".safetensors":
        tensors = _unpickle(path).items()
        return {key: _Header(tuple(x.shape), x.dtype if x.is_floating_point() else None) for key, x in tensors}
    try:
        with safe_open(path, "pt", backend="pread") as file:
            slices = ((key, file.get_slice(key)) for key in file.offset_keys())
            return {key: _Header(tuple(x.get_shape()), _DTYPES.get(x.get_dtype())) for key, x in slices}
    except (SafetensorError, OSError) as error:
        raise QuantizationError(f"{path} is truncated or damaged ({error}); copy it again.") from error


def _read_offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in a safetensors file, which its library does not tell."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: file.tell() + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:  # files from before torch 1.6 are no archives, and torch 2.16 reads them only by running their code
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # an unpickler raises whatever the bytes lead it to
        raise QuantizationError(
            f"{path} is truncated, damaged, from before torch 1.6 or holds more than tensors "
            f"({type(error).__name__}); copy it again, or save it as safetensors."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise QuantizationError(f"{path} does not hold a state dict of tensors; save the model's state_dict().")
    return tensors
