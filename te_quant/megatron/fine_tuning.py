"""The job of `te-quant train --model`: QAT of a Hugging Face model, beside its loss before and after calibration."""

from te_quant.errors import QuantizationError
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.gpt import Layout
from te_quant.megatron.job import PretrainedJob
from te_quant.megatron.loading import load_hf
from te_quant.megatron.run_folder import RunFolder
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.text import Corpus
from te_quant.megatron.trainer import Losses, Progress, Trainer

MICROBATCH_TOKENS = 4096


class FineTuning(Trainer):
    job: PretrainedJob

    def __init__(
        self, runtime: Runtime, job: PretrainedJob, layout: Layout, corpus: Corpus, micro_batch_size: int | None
    ) -> None:
        blueprint = Blueprint.read(job.model)
        if job.seq_len > blueprint.positions:
            raise QuantizationError(f"{job.model} has {blueprint.positions} positions; lower --seq-len.")
        if corpus.tokens.max() >= blueprint.vocabulary:
            raise QuantizationError(f"{job.model}: its tokenizer has more than the model's {blueprint.vocabulary} ids.")
        micro_batch_size = micro_batch_size or max(MICROBATCH_TOKENS // job.seq_len, 1)
        super().__init__(runtime, job, blueprint, layout, corpus, micro_batch_size, weight_decay=0.0)

    def run(self, folder: RunFolder, save_every: int, progress: Progress) -> Losses:
        load_hf(self.model, self.job.model, optimizer=self.optimizer)
        unquantized = self.held_out_loss(quantized=False)
        self.prepare()
        self.calibrate()
        calibrated = self.held_out_loss(quantized=True)
        self.train("qat", range(self.job.qat_steps), self.load(folder.latest("qat")), folder, save_every, progress)
        return Losses(unquantized, calibrated, self.held_out_loss(quantized=True))
