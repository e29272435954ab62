"""The job of `te-quant train --model`: QAT of a Hugging Face model, beside its loss before and after calibration."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from te_quant.documents import read_json
from te_quant.errors import QuantizationError
from te_quant.huggingface.samples import require_room
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.checkpoint import loading_from
from te_quant.megatron.distillation import distill
from te_quant.megatron.gpt import Layout, build_like
from te_quant.megatron.job import PretrainedJob
from te_quant.megatron.loading import load_hf
from te_quant.megatron.run_folder import RunFolder
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.text import Corpus
from te_quant.megatron.trainer import Losses, Progress, Trainer
from te_quant.methods import Method

LOSSES = "losses.json"
MICROBATCH_TOKENS = 4096
VECTOR_RATE = 50
"""In distillation, how much faster norms and biases learn. They are few, large and unrounded, so their steps count."""


class FineTuning(Trainer):
    job: PretrainedJob

    def __init__(
        self, runtime: Runtime, job: PretrainedJob, layout: Layout, corpus: Corpus, micro_batch_size: int | None
    ) -> None:
        blueprint, self.method = Blueprint.read(job.model), Method.of(job.method)
        require_room(job.model, corpus.tokens, job.seq_len, blueprint.positions, blueprint.vocabulary)
        self._samples = corpus.first_batches(job.samples) if self.method.needs_data(job.recipe) else []
        micro_batch_size = micro_batch_size or max(MICROBATCH_TOKENS // job.seq_len, 1)
        loaded = {"perform_initialization": False}
        super().__init__(runtime, job, blueprint, layout, corpus, micro_batch_size, weight_decay=0.0, **loaded)
        self.teacher = build_like(runtime, blueprint, **loaded, **self.sizes) if job.distill else None

    def run(self, folder: RunFolder, save_every: int, progress: Progress) -> Losses:
        if self.teacher is not None:
            load_hf(self.teacher, self.job.model)
        if (checkpoint := folder.latest("qat")) is None:
            folder.keep(LOSSES, self._start(progress))
            resume_at = None
        else:
            self.prepare()
            with loading_from(self.model, checkpoint[1]):
                resume_at = self.load(checkpoint)
        before = read_json(path := folder.path / LOSSES)
        if {name: type(loss) for name, loss in before.items()} != {"unquantized": float, "calibrated": float}:
            raise QuantizationError(f"{path} does not hold the losses before training; copy it again.")
        self.train("qat", range(self.job.qat_steps), resume_at, folder, save_every, progress)
        return Losses(**before, qat=self.held_out_loss(quantized=True))

    def _start(self, progress: Progress) -> dict[str, float]:
        load_hf(self.model, self.job.model, optimizer=self.optimizer)
        unquantized = self.held_out_loss(quantized=False)
        self.prepare()
        self.calibrate(self.method, lambda done, total: progress("calibrate", done, total, None))
        return {"unquantized": unquantized, "calibrated": self.held_out_loss(quantized=True)}

    def calibration_batches(self) -> list[Tensor]:
        return self._samples

    def rate_of(self, group: dict[str, Any], step: int) -> float:
        """Megatron keeps norms and biases in groups of their own, to spare them weight decay."""
        return self.job.rate_at(step) * (VECTOR_RATE if self.job.distill and not group["wd_mult"] else 1)

    @contextmanager
    def around_qat_step(self) -> Iterator[None]:
        with super().around_qat_step(), nullcontext() if self.teacher is None else distill(self.model, self.teacher):
            yield
