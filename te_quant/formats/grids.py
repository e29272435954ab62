"""The sets of values that codes and scales can take."""

from typing import NamedTuple


class Grid(NamedTuple):
    """Values up to `largest` in size, spaced 2^(max(exponent, min_exponent) - mantissa_bits) apart."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)


def _integers(bits: int) -> Grid:
    return Grid(bits, mantissa_bits=bits, min_exponent=bits, largest=2.0 ** (bits - 1) - 1)


ELEMENTS = {
    "int2": _integers(2),
    "int4": _integers(4),
    "int8": _integers(8),
    "e2m1": Grid(4, 1, 0, 6.0),
    "e2m3": Grid(6, 3, 0, 7.5),
    "e3m2": Grid(6, 2, -2, 28.0),
    "e4m3": Grid(8, 3, -6, 448.0),
    "e5m2": Grid(8, 2, -14, 57344.0),
}

# Scales stay between this and their grid's largest value, where the kernels' division by a
# reciprocal is exact. Powers of two are exact everywhere, and keep their whole range.
SMALLEST_SCALE = 2.0**-80

SCALE_TYPES = {
    "float32": Grid(32, 23, -126, 2.0**120),
    "bfloat16": Grid(16, 7, -126, 2.0**100),
    "float16": Grid(16, 10, -14, 65504.0),
    "half": Grid(16, 7, -17, 65280.0),  # the values that bfloat16 and float16 have in common
    "e4m3": ELEMENTS["e4m3"],
    "e8m0": Grid(8, 0, -127, 2.0**127),
}
