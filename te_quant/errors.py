"""The one exception that te_quant raises, and the helpers that word it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class QuantizationError(ValueError):
    """Something cannot be quantized as asked. The message names the cause and the remedy."""


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise QuantizationError(
            f"unknown {what} {value!r}{suggest(str(value), choices)}; choose from {', '.join(choices)}."
        )


def suggest(word: str, candidates: Iterable[str]) -> str:
    """A parenthesis that names the nearest candidate, or nothing."""
    nearest = get_close_matches(word, list(candidates), n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
