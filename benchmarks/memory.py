"""Peak GiB allocated during a training step. One model is alive at a time."""

import torch

import te_quant as tq
from benchmarks.workloads import Workload, free_memory


def peak(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 2**30


def run_model(runtime, name):
    workload = Workload(runtime, name)
    row = {"model": name, "BF16": peak(workload.step)}
    tq.quantize(workload.model, "nvfp4", workload.forward_loop)
    row["nvfp4"] = peak(lambda: workload.step(tq.reuse_weights(workload.model)))
    row["nvfp4 without reuse"] = peak(workload.step)
    return row


def run(runtime, args):
    for name in args.models:
        free_memory()
        yield run_model(runtime, name)
