"""The job of `te-quant train` without a model: what quantization costs, and how much of that QAT wins back.

One model is pretrained. From there it continues twice, on the same batches at the same rates: once
unquantized, which is then scored as it is and after calibration alone, and once with QAT.
"""

from pathlib import Path

import torch

from te_quant.huggingface.loading import load_model
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.gpt import Layout
from te_quant.megatron.job import Job
from te_quant.megatron.run_folder import RunFolder
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.text import Corpus
from te_quant.megatron.trainer import Losses, Progress, Trainer
from te_quant.preparation import detach


class Comparison(Trainer):
    job: Job

    def __init__(
        self, runtime: Runtime, job: Job, layout: Layout, corpus: Corpus, micro_batch_size: int | None
    ) -> None:
        settings = {"init_method_std": (3 * job.hidden_size) ** -0.5, "moe_aux_loss_coeff": 0.01}
        super().__init__(runtime, job, Blueprint(job.config), layout, corpus, micro_batch_size, 0.01, **settings)

    def run(self, folder: RunFolder, save_every: int, progress: Progress) -> Losses:
        rest, options = range(self.job.steps, self.job.all_steps), (folder, save_every, progress)
        self.train("pretrain", range(rest.start), self.load(folder.latest("pretrain")), *options)
        self.train("baseline", rest, self.load(folder.latest("baseline")), *options)
        unquantized = self.held_out_loss(quantized=False)
        self.prepare()
        self.calibrate(self.method)
        calibrated = self.held_out_loss(quantized=True)

        resume_at = self.load(folder.latest("qat"))
        if resume_at is None:
            detach(self.model)
            self.load(folder.latest("pretrain"))
            self.prepare()
            self.calibrate(self.method)
        self.train("qat", rest, resume_at, *options)
        return Losses(unquantized, calibrated, self.held_out_loss(quantized=True))

    @torch.no_grad()
    def reloaded_loss(self, export: Path) -> float:
        """The held-out loss of the export, in transformers with packed weights."""
        device = next(self.model[0].parameters()).device
        model, losses = load_model(export, device, None, trust_remote_code=False), []
        for batch in self.corpus.held_out_batches():
            tokens = batch.to(device)
            logits = model(tokens[:, :-1]).logits
            losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten()))
        return torch.stack(losses).mean().item()
