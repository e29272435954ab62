"""JSON for the frozen dataclasses that users store."""

import json
from collections import Counter
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, Self

from te_quant.documents import parse_json
from te_quant.errors import QuantizationError, require_one_of


@dataclass(frozen=True)
class Jsonable:
    """Round-trips through JSON, and refuses keys that it does not know."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, values: object) -> Self:
        what = cls.__name__.lower()
        if not isinstance(values, dict):
            raise QuantizationError(f"a {what} must be a JSON object, not {type(values).__name__}.")
        for key in values:
            require_one_of(f"{what} key", key, [field.name for field in fields(cls)])
        for field in fields(cls):
            if field.default is MISSING and field.name not in values:
                raise QuantizationError(f"a {what} needs the key {field.name!r}.")
        return cls(**values)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            values = parse_json(text, object_pairs_hook=_without_repeats)
        except ValueError as error:
            raise QuantizationError(f"the {cls.__name__.lower()} is not valid JSON: {error}.") from error
        return cls.from_dict(values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last value of a repeated key, and silently drop the others."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice")
    return dict(pairs)
