"""The settings of `te-quant train`: all that decides a run's results. A run resumes only under the same job."""

from dataclasses import dataclass
from typing import Any

from te_quant.calibration.moving_average import require_movable
from te_quant.errors import QuantizationError, require_one_of
from te_quant.megatron.text import VOCABULARY
from te_quant.methods import METHODS, Method
from te_quant.recipe import Recipe

HEAD_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    """Training from scratch, on bytes."""

    recipe: Recipe
    layers: int = 1
    hidden_size: int = 64
    experts: int = 4
    seq_len: int = 64
    batch_size: int
    steps: int = 700
    qat_steps: int = 800
    learning_rate: float = 1e-2
    moving_average: float | None = None
    seed: int

    def __post_init__(self) -> None:
        _require_valid(self)
        if self.hidden_size % HEAD_SIZE:
            raise QuantizationError(f"--hidden-size must be a multiple of {HEAD_SIZE}, not {self.hidden_size}.")
        if self.experts == 1:
            raise QuantizationError("--experts must be 0 for a dense model, or at least 2.")

    def rate_at(self, step: int) -> float:
        """A short warm-up, a constant rate, and a linear decay to zero over the steps of QAT."""
        warm_up = (step + 1) / max(self.steps // 10, 1)
        return self.learning_rate * min(warm_up, 1.0, (self.all_steps - step) / self.qat_steps)

    @property
    def all_steps(self) -> int:
        return self.steps + self.qat_steps

    @property
    def title(self) -> str:
        kind = f"an MoE GPT with {self.experts} experts" if self.experts else "a dense GPT"
        return f"{kind} (depth {self.layers}, width {self.hidden_size})"

    @property
    def config(self) -> dict[str, Any]:
        """The model's `config.json`."""
        name, heads = "Mixtral" if self.experts else "Llama", self.hidden_size // HEAD_SIZE
        return {
            "architectures": [f"{name}ForCausalLM"],
            "model_type": name.lower(),
            "vocab_size": VOCABULARY,
            "max_position_embeddings": self.seq_len,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.hidden_size if self.experts else 2 * self.hidden_size,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
            **({"num_local_experts": self.experts, "num_experts_per_tok": 2} if self.experts else {}),
        }


@dataclass(frozen=True, kw_only=True)
class PretrainedJob:
    """QAT of a Hugging Face model. `model` is its name on the Hub or an absolute path, and `weights` a digest."""

    recipe: Recipe
    model: str
    config: dict[str, Any]
    weights: str
    seq_len: int
    batch_size: int
    qat_steps: int = 200
    learning_rate: float = 2e-5
    moving_average: float | None = None
    method: str = "gptq"
    samples: int = 64
    distill: bool = True
    seed: int

    def __post_init__(self) -> None:
        _require_valid(self)
        require_one_of("--method", self.method, METHODS)
        Method.of(self.method).require_effect(self.recipe)

    def rate_at(self, step: int) -> float:
        """A warm-up over a tenth of the steps, and a linear decay to zero over the rest."""
        warm_up = max(self.qat_steps // 10, 1)
        decay = (self.qat_steps - step) / (self.qat_steps - warm_up + 1)
        return self.learning_rate * min((step + 1) / warm_up, decay)

    @property
    def all_steps(self) -> int:
        return self.qat_steps

    @property
    def title(self) -> str:
        return self.model


def _require_valid(job: Job | PretrainedJob) -> None:
    if job.moving_average is not None:
        require_movable(job.recipe.is_calibrated, job.moving_average)
    for name, value in vars(job).items():
        may_be_zero = name in ("experts", "seed", "distill", "moving_average")
        if isinstance(value, int | float) and not (0 < value < 2**31 or (value == 0 and may_be_zero)):
            expected = "zero or more" if may_be_zero else "positive"
            raise QuantizationError(f"--{name.replace('_', '-')} must be {expected} and finite, not {value}.")
