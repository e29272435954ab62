"""Looking a module up among the regular expressions of a checkpoint's config, which may have some for each layer."""

import re
from collections import defaultdict
from collections.abc import Iterable
from heapq import merge

_LAYER = re.compile(r"(?:[a-z_]+\.)+\d+\.")
_ONE_LAYER = re.compile(r"((?:[a-z_]+\\\.)+\d+\\\.)[a-z][^|]*")
"""A pattern that starts with the name of a decoder layer, and can match nothing outside it."""


class Patterns[T]:
    """Patterns with a value each. A name is tried only against those of its own layer, and those of none."""

    def __init__(self, rules: Iterable[tuple[str, T]]) -> None:
        self._general: list[tuple[int, re.Pattern[str], T]] = []
        self._by_layer: dict[str, list[tuple[int, re.Pattern[str], T]]] = defaultdict(list)
        for order, (pattern, value) in enumerate(rules):
            try:
                rule = order, re.compile(pattern), value
            except (re.error, RecursionError) as error:
                raise ValueError(f"{pattern[:80]!r} is not a regular expression: {error}") from None
            layer = _ONE_LAYER.fullmatch(pattern)
            (self._by_layer[layer[1].replace("\\", "")] if layer else self._general).append(rule)

    def first(self, name: str) -> T | None:
        """The value of the first pattern that matches the start of the name."""
        own = self._by_layer[layer[0]] if (layer := _LAYER.match(name)) else []
        return next((value for _, pattern, value in merge(own, self._general) if pattern.match(name)), None)
