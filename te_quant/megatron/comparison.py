"""The job of `te-quant train`: what quantization costs a model, and how much of that QAT wins back.

One model is pretrained. From there it continues twice, on the same batches at the same rates: once
unquantized, which is then scored as it is and after calibration alone, and once with QAT.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state

from te_quant.calibration import calibrate_max
from te_quant.errors import QuantizationError
from te_quant.megatron import training_state
from te_quant.megatron.checkpoint import attach_with_checkpointing
from te_quant.megatron.gpt import Layout, build_gpt, build_optimizer, llama_config, wrap
from te_quant.megatron.job import HEAD_SIZE, Job
from te_quant.megatron.run_folder import RunFolder
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.steps import global_mean, run_batch, train_step
from te_quant.megatron.text import VOCABULARY, Corpus
from te_quant.preparation import detach
from te_quant.switching import reuse_weights

CALIBRATION_BATCHES = 8
CALIBRATE_EVERY = 100  # at pretraining's learning rate, activations soon outgrow a held scale

Progress = Callable[[str, int, int, float], None]
"""Called after each step with the phase, its steps done and in all, and the training loss."""


@dataclass(frozen=True)
class Losses:
    """On held-out text, in nats per byte."""

    unquantized: float
    calibrated: float
    qat: float


class Comparison:
    def __init__(self, runtime: Runtime, job: Job, layout: Layout, corpus: Corpus) -> None:
        self.job, self.corpus = job, corpus
        _check_layout(job, layout)
        sizes = layout.activate(job.seed)
        replicas = parallel_state.get_data_parallel_world_size()
        if job.batch_size % replicas:
            raise QuantizationError(f"--batch-size must be a multiple of the {replicas} data-parallel ranks.")
        share = job.batch_size // replicas
        self.micro_batch_size = share if share % layout.pp else share // layout.pp
        moe = {"moe_ffn_hidden_size": job.hidden_size, "moe_router_topk": 2, "moe_aux_loss_coeff": 0.01}
        config = llama_config(
            runtime,
            num_layers=job.layers,
            hidden_size=job.hidden_size,
            num_attention_heads=job.hidden_size // HEAD_SIZE,
            ffn_hidden_size=2 * job.hidden_size,
            init_method_std=(3 * job.hidden_size) ** -0.5,
            **(moe | {"num_moe_experts": job.experts} if job.experts else {}),
            **sizes,
        )
        self.model = wrap(build_gpt(runtime, config, VOCABULARY, job.seq_len))
        self.optimizer = build_optimizer(self.model, lr=job.learning_rate, adam_beta2=0.95)
        # A recipe that does not fit fails now, and not after pretraining.
        attach_with_checkpointing(self.model, job.recipe)
        detach(self.model)

    def run(self, output: Path, save_every: int, progress: Progress) -> Losses:
        """Run whatever `output` does not hold yet."""
        job, end = self.job, self.job.steps + self.job.qat_steps
        folder = RunFolder(output, asdict(job) | {"recipe": job.recipe.to_dict(), "dataset": self.corpus.digest})

        def train(phase: str, begin: int, end: int, resume_at: int) -> None:
            for step in range(resume_at, end):
                loss = self._step(step, quantized=phase == "qat")
                if (step + 1) % save_every == 0 or step + 1 == end:
                    folder.save(phase, step + 1, lambda path: training_state.save(path, self.model, self.optimizer))
                progress(phase, step + 1 - begin, end - begin, loss)

        train("pretrain", 0, job.steps, self._load(folder.latest("pretrain")) or 0)
        train("baseline", job.steps, end, self._load(folder.latest("baseline")) or job.steps)
        unquantized = self._held_out_loss()
        attach_with_checkpointing(self.model, job.recipe)
        self._calibrate()
        calibrated = self._held_out_loss()

        resume_at = self._load(folder.latest("qat"))
        if resume_at is None:
            detach(self.model)
            self._load(folder.latest("pretrain"))
            attach_with_checkpointing(self.model, job.recipe)
        train("qat", job.steps, end, resume_at or job.steps)
        return Losses(unquantized, calibrated, self._held_out_loss())

    def _load(self, checkpoint: tuple[int, Path] | None) -> int | None:
        if checkpoint is None:
            return None
        step, path = checkpoint
        training_state.load(path, self.model, self.optimizer, step)
        return step

    def _step(self, step: int, quantized: bool) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = self.job.rate_at(step)
        if quantized and (step - self.job.steps) % CALIBRATE_EVERY == 0:
            self._calibrate()
        reuse = reuse_weights(self.model) if quantized else nullcontext()
        batch = self.corpus.training_batch(step)
        loss = global_mean(train_step(self.model, self.optimizer, batch, self.micro_batch_size, reuse))
        if not isfinite(loss):
            raise QuantizationError(f"the loss is {loss} at step {step + 1}; use a lower --learning-rate.")
        return loss

    def _calibrate(self) -> None:
        def forward_loop(model: Any) -> None:
            for step in range(CALIBRATION_BATCHES):
                run_batch(model, self.corpus.training_batch(step), self.micro_batch_size)

        calibrate_max(self.model, forward_loop)

    def _held_out_loss(self) -> float:
        for chunk in self.model:
            chunk.eval()
        losses = [run_batch(self.model, batch, self.micro_batch_size) for batch in self.corpus.held_out_batches()]
        for chunk in self.model:
            chunk.train()
        return global_mean(torch.stack(losses).mean())


def _check_layout(job: Job, layout: Layout) -> None:
    for flag, ranks, count, things in (
        ("--tp", layout.tp, job.hidden_size // HEAD_SIZE, "attention heads"),
        ("--tp", layout.tp, job.seq_len, "tokens of a sequence"),
        ("--tp", layout.tp, VOCABULARY, "tokens of the vocabulary"),
        ("--pp", layout.pp, job.layers, "layers"),
        ("--ep", layout.ep, job.experts or 1, "experts" if job.experts else "MLP of a dense model"),
    ):
        if count % ranks:
            raise QuantizationError(f"{flag} {ranks} does not divide the {count} {things}.")
