"""Users' paths and JSON files, within limits that no real file comes near."""

import json
import os
from pathlib import Path
from typing import Any

from te_quant.errors import QuantizationError

DEEPEST = 64
LARGEST_FILE = 2**27


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Raises ValueError. Whatever is nested less deeply can be copied and printed without exhausting the stack."""
    try:
        level = [document := json.loads(text, **options)]
        for _ in range(DEEPEST + 1):
            containers = [each for each in level if isinstance(each, list | dict)]
            if not containers:
                return document
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {DEEPEST} deep")


def user_path(location: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` would raise for a name that only looks like a user's home."""
    return Path(os.path.expanduser(location))  # noqa: PTH111


def read_bytes(path: Path, limit: int = LARGEST_FILE) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise QuantizationError(f"{path}: {error.strerror}.") from error
    if len(content) > limit:
        raise QuantizationError(f"{path} is larger than {limit // 2**20} MiB; check that it is the right file.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        values = parse_json(content)
    except ValueError as error:
        raise QuantizationError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise QuantizationError(f"{path} must hold a JSON object, not {type(values).__name__}.")
    return values
