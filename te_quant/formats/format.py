"""The description of a number format that drives every kernel and every export."""

from dataclasses import dataclass
from functools import cached_property

from te_quant.errors import QuantizationError, require_one_of
from te_quant.formats.grids import ELEMENTS, SCALE_TYPES, SMALLEST_SCALE
from te_quant.jsonable import Jsonable

GRANULARITIES = ("tensor", "row", "token", "group", "block")
INTEGER_GRIDS = ("full", "narrow", "signed")
LARGEST_BLOCK_SIDE = 256


@dataclass(frozen=True)
class Format(Jsonable):
    """A number format: the type of the codes, and how scales are shared, stored and found.

    Attributes:
        element: "int2", "int4", "int8", "e2m1", "e2m3", "e3m2", "e4m3" or "e5m2".
        granularity: one scale per "tensor", "row" (weights), "token" (activations), "group" of
            `group_size` neighbours in the last dimension, or 2-D "block" of `block_shape`.
        scale_type: "float32", "bfloat16", "float16", "half" (exact in both 16-bit types), "e4m3"
            (under one float32 global scale) or "e8m0" (powers of two). Stored integer scales
            default to "half", and all others to "float32".
        symmetric: False gives integers a zero point.
        grid: for symmetric integers, "full", "narrow" or "signed".
        calibrated: the per-tensor or global scale is held from calibration, not taken from each tensor.
    """

    element: str
    granularity: str = "tensor"
    group_size: int | None = None
    block_shape: tuple[int, int] | None = None
    scale_type: str = ""
    symmetric: bool = True
    grid: str = "full"
    calibrated: bool = False

    def __post_init__(self) -> None:
        require_one_of("element", self.element, ELEMENTS)
        require_one_of("granularity", self.granularity, GRANULARITIES)
        require_one_of("grid", self.grid, INTEGER_GRIDS)
        if self.scale_type == "":
            stored_integers = self.is_integer and self.granularity != "token"
            object.__setattr__(self, "scale_type", "half" if stored_integers else "float32")
        require_one_of("scale type", self.scale_type, SCALE_TYPES)
        if isinstance(self.block_shape, list):
            object.__setattr__(self, "block_shape", tuple(self.block_shape))
        if problem := self._problem():
            raise QuantizationError(f"invalid format: {problem}.")

    def _problem(self) -> str | None:
        if not isinstance(self.symmetric, bool) or not isinstance(self.calibrated, bool):
            return "symmetric and calibrated must be true or false"
        if (self.granularity == "group") != (self.group_size is not None):
            return 'granularity="group" and group_size go together'
        if (self.granularity == "block") != (self.block_shape is not None):
            return 'granularity="block" and block_shape go together'
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size < 1):
            return f"group_size must be a positive integer, not {self.group_size!r}"
        if self.block_shape is not None and not _is_block_shape(self.block_shape):
            return f"block_shape must be two integers from 1 to {LARGEST_BLOCK_SIDE}, not {self.block_shape!r}"
        if self.grid != "full" and not (self.is_integer and self.symmetric):
            return f"grid={self.grid!r} applies to symmetric integers only"
        if not self.symmetric and not self.is_integer:
            return f"only integers can be asymmetric, not {self.element}"
        if self.scale_type in ("e4m3", "e8m0") and self.is_two_sided:
            return f"{self.scale_type} scales need a symmetric format with positive scales"
        if self.has_global_scale and self.granularity not in ("group", "block"):
            return "e4m3 scales are for groups and blocks"
        if self.calibrated and not self.has_tensor_scale:
            return "only a per-tensor scale or a global scale can be calibrated"
        return None

    @staticmethod
    def of(format: "Format | str") -> "Format":
        """The format itself, or the one that has this name."""
        if isinstance(format, Format):
            return format
        require_one_of("format", format, NAMED_FORMATS)
        return NAMED_FORMATS[format]

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def is_two_sided(self) -> bool:
        """Whether the scale depends on the minimum and the maximum, and not on amax alone."""
        return not self.symmetric or self.grid == "signed"

    @property
    def has_global_scale(self) -> bool:
        return self.scale_type == "e4m3"

    @cached_property
    def has_tensor_scale(self) -> bool:
        """Whether some scale depends on the whole tensor."""
        return self.granularity == "tensor" or self.has_global_scale

    @property
    def code_range(self) -> tuple[float, float]:
        """The lowest and highest code. Asymmetric codes are unsigned."""
        largest = ELEMENTS[self.element].largest
        if not self.symmetric:
            return 0.0, 2 * largest + 1
        return -largest - (self.is_integer and self.grid != "narrow"), largest

    @property
    def divisor(self) -> float:
        """A block's amax (its whole range, if asymmetric) over its scale."""
        lowest, highest = self.code_range
        if not self.symmetric:
            return highest
        return -lowest if self.grid == "signed" else (highest - lowest) / 2

    @property
    def scale_range(self) -> tuple[float, float]:
        grid = SCALE_TYPES[self.scale_type]
        return grid.smallest if self.scale_type == "e8m0" else max(grid.smallest, SMALLEST_SCALE), grid.largest

    def block(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the part of a `rows` x `columns` matrix that shares a scale."""
        if self.granularity == "tensor":
            return rows, columns
        return self.block_shape or (1, self.group_size or columns)

    @cached_property
    def width_multiple(self) -> int:
        """What a row's length must be a multiple of."""
        return self.block(1, 1)[1]

    def misfit(self, width: int, what: str) -> str | None:
        """Why rows of `width` values do not fit this format, with sizes that would."""
        size = self.width_multiple
        if width % size == 0:
            return None
        fitting = [str(smaller) for smaller in (128, 64, 32, 16, 8) if smaller < size and width % smaller == 0]
        standard = self.scale_type in ("e4m3", "e8m0")  # NVFP4 and MX fix their block sizes
        remedy = f"group_size={' or '.join(fitting[:2])}" if fitting and not standard else "another format"
        return f"{width} {what} do not divide into {self.granularity}s of {size}; use {remedy}"

    def __str__(self) -> str:
        if self.block_shape:
            sharing = "in {}x{} blocks".format(*self.block_shape)
        else:
            sharing = f"in groups of {self.group_size}" if self.group_size else f"per {self.granularity}"
        notes = {
            f"{self.scale_type} scales": self.scale_type != "float32",
            "asymmetric": not self.symmetric,
            f"{self.grid} grid": self.grid != "full",
            "calibrated": self.calibrated,
        }
        return ", ".join([f"{self.element.upper()} {sharing}", *(note for note, holds in notes.items() if holds)])


def _is_block_shape(shape: object) -> bool:
    return (
        isinstance(shape, tuple)
        and len(shape) == 2
        and all(type(side) is int and 1 <= side <= LARGEST_BLOCK_SIDE for side in shape)
    )


NAMED_FORMATS = {
    "fp8": Format("e4m3"),
    "int8": Format("int8"),
    "int4": Format("int4", "group", 128),
    "nvfp4": Format("e2m1", "group", 16, scale_type="e4m3"),
    "mxfp4": Format("e2m1", "group", 32, scale_type="e8m0"),
    "mxfp6": Format("e3m2", "group", 32, scale_type="e8m0"),
    "mxfp8": Format("e4m3", "group", 32, scale_type="e8m0"),
}
