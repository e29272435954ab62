"""Peak GiB allocated during a training step. Each recipe has a process of its own."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from te_quant.megatron.runtime import megatron_runtime


def peak(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 2**30


def run_alone(name, preset):
    with megatron_runtime() as runtime:
        from benchmarks.workloads import Workload

        workload, row = Workload(runtime, name), {"model": name, "preset": preset}
        if preset != "BF16":
            workload.quantize(preset)
            row["inside reuse_weights"] = peak(workload.reusing_step)
        return row | {"outside": peak(workload.step)}


def run(runtime, args):
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        presets = "BF16", "nvfp4", "fp8", "fp8-gradients"
        for row in [pool.submit(run_alone, name, preset) for name in args.models for preset in presets]:
            yield row.result()
