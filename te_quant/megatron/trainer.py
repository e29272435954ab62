"""What both jobs of `te-quant train` do to their model: train it, calibrate it, score it, save it and resume it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state

from te_quant.calibration import calibrate_model
from te_quant.calibration.moving_average import moving_scales
from te_quant.calibration.procedure import Progress as LayerProgress
from te_quant.errors import QuantizationError
from te_quant.export import check, require_free, write_export
from te_quant.export.source import with_any_scales
from te_quant.megatron import training_state
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.checkpoint import attach_with_checkpointing
from te_quant.megatron.gpt import Layout, build_like, build_optimizer, wrap
from te_quant.megatron.job import Job, PretrainedJob
from te_quant.megatron.run_folder import EXPORT, RunFolder
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.serving import megatron_source
from te_quant.megatron.steps import global_mean, run_batch, train_step
from te_quant.megatron.text import Corpus
from te_quant.methods import Max, Method
from te_quant.patches.layer import layers
from te_quant.preparation import detach
from te_quant.switching import reuse_weights

CALIBRATE_EVERY = 100  # at pretraining's learning rate, activations soon outgrow a held scale

Progress = Callable[[str, int, int, float | None], None]
"""Called after each step with the phase, its steps done and in all, and the training loss if it has one."""


@dataclass(frozen=True)
class Losses:
    """On held-out text, in nats per token."""

    unquantized: float
    calibrated: float
    qat: float


class Trainer:
    """A model and its optimizer in one layout. `settings` are Megatron's."""

    method: Method = Max()

    def __init__(
        self,
        runtime: Runtime,
        job: Job | PretrainedJob,
        blueprint: Blueprint,
        layout: Layout,
        corpus: Corpus,
        micro_batch_size: int | None,
        weight_decay: float,
        **settings: Any,
    ) -> None:
        self.job, self.corpus = job, corpus
        check_layout(blueprint, job.seq_len, layout)
        if layout.tp > 1 and blueprint.settings.get("multi_latent_attention") and not runtime.transformer_engine:
            raise QuantizationError(
                "with --tp, Megatron's own layers lose part of the gradient of latent attention's rotary key; "
                "use --pp or --ep, or install Transformer Engine."
            )
        self.sizes = layout.activate(job.seed)
        self.micro_batch_size = _micro_batch_size(job, layout, micro_batch_size)
        self.model = wrap(build_like(runtime, blueprint, **settings, **self.sizes))
        self.optimizer = build_optimizer(self.model, lr=job.learning_rate, adam_beta2=0.95, weight_decay=weight_decay)

    def open(self, output: Path, format: str | None) -> RunFolder:
        """A recipe that does not fit the model or the format fails now, and not after training."""
        self.prepare()
        if format is not None:
            check_export(self.model, format)
            require_free(output / EXPORT)
        detach(self.model)
        settings = asdict(self.job) | {"recipe": self.job.recipe.to_dict(), "dataset": self.corpus.digest}
        return RunFolder(output, settings)

    def run(self, folder: RunFolder, save_every: int, progress: Progress) -> Losses:
        """Run whatever the folder does not hold yet."""
        raise NotImplementedError

    def export(self, folder: RunFolder, format: str) -> Path:
        write_export(megatron_source(self.model), folder.path / EXPORT, format)
        return folder.path / EXPORT

    def prepare(self) -> None:
        attach_with_checkpointing(self.model, self.job.recipe)

    def load(self, checkpoint: tuple[int, Path] | None) -> int | None:
        if checkpoint is None:
            return None
        step, path = checkpoint
        training_state.load(path, self.model, self.optimizer, step)
        return step

    def train(
        self, phase: str, steps: range, resume_at: int | None, folder: RunFolder, save_every: int, progress: Progress
    ) -> None:
        """The model must be calibrated when the "qat" phase begins."""
        for step in range(resume_at or steps.start, steps.stop):
            is_due = step > steps.start and (step - steps.start) % CALIBRATE_EVERY == 0
            if phase == "qat" and is_due and self.job.moving_average is None and self.job.recipe.is_calibrated:
                self.calibrate(self.method.during_training())
            loss = self._step(step, quantized=phase == "qat")
            if (step + 1) % save_every == 0 or step + 1 == steps.stop:
                self._require_finite_weights(step)
                folder.save(phase, step + 1, lambda path: training_state.save(path, self.model, self.optimizer))
            progress(phase, step + 1 - steps.start, len(steps), loss)

    def rate_of(self, group: dict[str, Any], step: int) -> float:
        return self.job.rate_at(step)

    @contextmanager
    def around_qat_step(self) -> Iterator[None]:
        decay = self.job.moving_average
        with reuse_weights(self.model), nullcontext() if decay is None else moving_scales(self.model, decay):
            yield

    def _step(self, step: int, quantized: bool) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate_of(group, step)
        around, batch = self.around_qat_step() if quantized else None, self.corpus.training_batch(step)
        loss = global_mean(train_step(self.model, self.optimizer, batch, self.micro_batch_size, around))
        return _finite(loss, f"the loss at step {step + 1}")

    @torch.no_grad()
    def _require_finite_weights(self, step: int) -> None:
        """A checkpoint replaces the one before it, and the loss was taken before the optimizer's step."""
        ends = [end.float() for chunk in self.model for weight in chunk.parameters() for end in weight.aminmax()]
        _finite(global_mean(torch.stack(ends).abs().max()), f"a weight after step {step + 1}")

    def calibration_batches(self) -> list[torch.Tensor]:
        return [self.corpus.training_batch(step) for step in range(8)]

    def calibrate(self, method: Method, progress: LayerProgress = lambda done, total: None) -> None:
        def forward_loop(model: Any) -> None:
            for batch in self.calibration_batches():
                run_batch(model, batch, self.micro_batch_size)

        loop = forward_loop if method.needs_data(self.job.recipe) else None
        calibrate_model(self.model, loop, method, self.optimizer, progress)

    def held_out_loss(self, quantized: bool) -> float:
        for chunk in self.model:
            chunk.eval()
        with reuse_weights(self.model) if quantized else nullcontext():
            losses = [run_batch(self.model, batch, self.micro_batch_size) for batch in self.corpus.held_out_batches()]
        for chunk in self.model:
            chunk.train()
        return _finite(global_mean(torch.stack(losses).mean()), "the held-out loss")


def _finite(value: float, name: str) -> float:
    if not isfinite(value):
        raise QuantizationError(f"{name} is {value}; if training made it so, use a lower --learning-rate.")
    return value


def check_export(model: list[Any], format: str) -> None:
    with with_any_scales(layers(model)):
        check(megatron_source(model).outline, format)


def _micro_batch_size(job: Job | PretrainedJob, layout: Layout, largest: int | None) -> int:
    """The largest that divides a rank's share, and leaves a microbatch for each pipeline stage if it can."""
    replicas = parallel_state.get_data_parallel_world_size()
    if job.batch_size % replicas:
        raise QuantizationError(f"--batch-size must be a multiple of the {replicas} data-parallel ranks.")
    share = job.batch_size // replicas
    limit = largest or share if share % layout.pp else min(largest or share, share // layout.pp)
    return max(size for size in range(1, min(limit, share) + 1) if share % size == 0)


def check_layout(blueprint: Blueprint, seq_len: int, layout: Layout) -> None:
    settings = blueprint.settings
    experts = settings.get("num_moe_experts")
    for flag, ranks, count, things in (
        ("--tp", layout.tp, settings["num_attention_heads"], "attention heads"),
        ("--tp", layout.tp, settings.get("num_query_groups", 0), "key-value heads"),
        ("--tp", layout.tp, seq_len, "tokens of a sequence"),
        ("--pp", layout.pp, settings["num_layers"], "layers"),
        ("--ep", layout.ep, experts or 1, "experts" if experts else "MLP of a dense model"),
    ):
        if count % ranks:
            raise QuantizationError(f"{flag} {ranks} does not divide the {count} {things}.")
