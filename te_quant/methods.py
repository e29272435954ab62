"""The calibration methods and their settings. Wherever one is taken, its name will do."""

from dataclasses import dataclass, fields
from typing import ClassVar

from te_quant.errors import QuantizationError, require_one_of
from te_quant.recipe import Recipe


@dataclass(frozen=True)
class Method:
    changes_weights: ClassVar[bool] = False
    """Such a method always needs data, and goes through the model one decoder layer at a time."""
    limits: ClassVar[dict[str, tuple[float, float]]] = {}

    def __post_init__(self) -> None:
        for field in fields(self):
            value, name = getattr(self, field.name), f"{self.name}'s {field.name}"
            if field.type is bool and not isinstance(value, bool):
                raise QuantizationError(f"{name} must be true or false, not {value!r}.")
            if value is None and field.default is None:
                continue
            lowest, highest = self.limits.get(field.name, (0, 1))
            if not (isinstance(value, int | float) and lowest <= value <= highest):
                raise QuantizationError(f"{name} must be a number from {lowest} to {highest}, not {value!r}.")

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def during_training(self) -> "Method":
        """What calibrates again without undoing what has been learnt."""
        return Max() if self.changes_weights else self

    def needs_data(self, recipe: Recipe) -> bool:
        return self.changes_weights or recipe.is_calibrated

    def require_effect(self, recipe: Recipe) -> None:
        """Raise if it would leave this recipe nothing but rounding."""

    @staticmethod
    def of(method: "Method | str") -> "Method":
        if isinstance(method, Method):
            return method
        require_one_of("calibration method", method, METHODS)
        return METHODS[method]()


@dataclass(frozen=True)
class Max(Method):
    """Each scale covers the largest value, and weights are rounded to the nearest code."""


@dataclass(frozen=True)
class Percentile(Method):
    """Each calibrated scale covers this share of the activation's values.

    By default that is 99.999, and more where a few huge values make up much of the activation.
    """

    percentile: float | None = None
    limits = {"percentile": (50, 100)}  # noqa: RUF012

    def require_effect(self, recipe: Recipe) -> None:
        if not recipe.is_calibrated:
            raise QuantizationError("--method percentile sets calibrated scales, and this --recipe has none.")


@dataclass(frozen=True)
class MSE(Method):
    """Calibrated scales, and the weights' scales for rows, groups and blocks, give the least squared error."""


@dataclass(frozen=True)
class SmoothQuant(Method):
    """Moves the share `alpha` of each input channel's range into the weights."""

    alpha: float = 0.5
    changes_weights = True


@dataclass(frozen=True)
class AWQ(Method):
    """Enlarges the weights of loud input channels, as far as that lowers the error of the layer's output."""

    changes_weights = True


@dataclass(frozen=True)
class GPTQ(Method):
    """Rounds one column at a time, and lets the columns still to come make up for its error.

    Attributes:
        damping: added to the Hessian's diagonal, as a share of its mean. It is raised where it does not suffice.
        activation_order: round the loudest inputs' columns first. Groups stay as they lie in the weight.
        true_sequential: within a decoder layer too, each GEMM sees the output of the quantized ones before it.
        search_scales: choose the scales for the least error, and not to cover the largest weight.
        fewest_tokens: an expert that has seen fewer is rounded to the nearest code.
        positive_zero_points: keep zero points at 1 or more, as version 1 of the GPTQ file format needs.
    """

    damping: float = 0.01
    activation_order: bool = True
    true_sequential: bool = False
    search_scales: bool = True
    fewest_tokens: int = 32
    positive_zero_points: bool = False
    changes_weights = True
    limits = {"fewest_tokens": (1, 2**31)}  # noqa: RUF012


METHODS: dict[str, type[Method]] = {
    method.__name__.lower(): method for method in (Max, MSE, Percentile, SmoothQuant, AWQ, GPTQ)
}
