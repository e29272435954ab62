"""The distillation loss beside ModelOpt's, and what a teacher or moving scales add to a QAT step."""

from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
from modelopt.torch.distill import LogitsDistillationLoss

import te_quant as tq
from benchmarks.workloads import VOCABULARY, Workload, free_memory, milliseconds
from te_quant.megatron.gpt import build_gpt

LOGITS = 4096, 128256


def losses(rounds):
    student, teacher = (torch.randn(LOGITS, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    arms = {"te_quant": tq.distillation_loss, "ModelOpt": LogitsDistillationLoss(reduction="none")}
    for name, loss in arms.items():

        def both_ways(loss=loss):
            torch.autograd.grad(loss(student.requires_grad_(), teacher).mean(), student)

        torch.cuda.reset_peak_memory_stats()
        before, time = torch.cuda.memory_allocated(), median(milliseconds(both_ways) for _ in range(2 + rounds))
        yield {"loss": name, "ms": time, "added GiB": (torch.cuda.max_memory_allocated() - before) / 2**30}


def steps(runtime, name, rounds):
    workload = Workload(runtime, name)
    teacher = build_gpt(runtime, workload.chunks[0].config, VOCABULARY, workload.tokens.shape[1] - 1)
    workload.quantize("nvfp4")

    @contextmanager
    def within(context):
        with tq.reuse_weights(workload.model), context(workload.model):
            yield

    arms = {
        "QAT": nullcontext,
        "moving_scales": tq.moving_scales,
        "distill": partial(tq.megatron.distill, teacher=teacher),
    }
    turns = [
        {arm: milliseconds(partial(workload.step, within(each))) for arm, each in arms.items()}
        for _ in range(2 + rounds)
    ]
    return {"model": name, **{arm: median(turn[arm] for turn in turns[2:]) for arm in arms}}


def run(runtime, args):
    yield from losses(args.rounds)
    for name in args.models:
        free_memory()
        yield steps(runtime, name, args.rounds)
