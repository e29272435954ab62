"""A weight as one forward pass, or all those of a step, multiply by it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import Codes, Matrices
from te_quant.numerics import decoded, round_trip


@dataclass(slots=True)
class QuantizedWeight:
    """A weight and its extents. Unless it keeps what it makes, each GEMM quantizes anew and no copy outlives that."""

    weights: Matrices
    format: Format
    whole: Tensor | None
    blocks: Tensor | None
    kept: dict[str, Any] | None = None

    def derived[T](self, name: str, make: Callable[[], T]) -> T:
        if self.kept is None:
            return make()
        return self.kept[name] if name in self.kept else self.kept.setdefault(name, make())

    def value(self) -> Tensor:
        if self.kept and "codes" in self.kept and "value" not in self.kept:
            return decoded(self.kept["codes"], self.format, self.weights[0].dtype)
        return self.derived("value", lambda: round_trip(self.weights, self.format, self.whole, self.blocks))

    def value_later(self, weights: Callable[[], Matrices]) -> Callable[[], Tensor]:
        """`value`, for a backward pass. It holds no view of the weights, which would keep what ZeRO-3 has gathered."""
        if self.kept is not None:
            return self.value
        scales = self.format, self.whole, self.blocks
        return lambda: round_trip(weights(), *scales)

    def codes(self, keep_value: bool = False) -> Codes:
        """Of a single E4M3 matrix. Without `keep_value`, each `value` is then made anew from these."""
        return self.derived("codes", lambda: self._encode(keep_value and self.kept is not None))

    def _encode(self, with_value: bool) -> Codes:
        assert isinstance(self.weights, Tensor)
        codes = Codes.room_for(self.weights, self.format)
        value = round_trip(self.weights, self.format, self.whole, self.blocks, False, codes, not with_value)
        if with_value:
            self.derived("value", lambda: value)
        return codes
