"""Peak GiB allocated during a training step. One model is alive at a time."""

import torch

from benchmarks.workloads import Workload, free_memory


def peak(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 2**30


def run_model(runtime, name):
    workload = Workload(runtime, name)
    row = {"model": name, "BF16": peak(workload.step)}
    for preset in ("nvfp4", "fp8", "fp8-gradients"):
        workload.quantize(preset)
        row |= {preset: peak(workload.reusing_step), f"{preset} without reuse": peak(workload.step)}
    return row


def run(runtime, args):
    for name in args.models:
        free_memory()
        yield run_model(runtime, name)
