"""The settings of `te-quant train`."""

from dataclasses import dataclass, fields

from te_quant.errors import QuantizationError
from te_quant.recipe import Recipe

HEAD_SIZE = 16


@dataclass(frozen=True)
class Job:
    """Everything that decides a run's results. A run resumes only under the same job."""

    recipe: Recipe
    layers: int
    hidden_size: int
    experts: int
    seq_len: int
    batch_size: int
    steps: int
    qat_steps: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        for field in fields(self)[1:]:
            value, may_be_zero = getattr(self, field.name), field.name in ("experts", "seed")
            if not (0 < value < 2**31 or (value == 0 and may_be_zero)):
                expected = "zero or more" if may_be_zero else "positive"
                raise QuantizationError(f"--{field.name.replace('_', '-')} must be {expected} and finite, not {value}.")
        if self.hidden_size % HEAD_SIZE:
            raise QuantizationError(f"--hidden-size must be a multiple of {HEAD_SIZE}, not {self.hidden_size}.")
        if self.experts == 1:
            raise QuantizationError("--experts must be 0 for a dense model, or at least 2.")

    def rate_at(self, step: int) -> float:
        """A short warm-up, a constant rate, and a linear decay to zero over the steps of QAT."""
        warm_up = (step + 1) / max(self.steps // 10, 1)
        return self.learning_rate * min(warm_up, 1.0, (self.steps + self.qat_steps - step) / self.qat_steps)
