"""`quantize` with max calibration to NVFP4, over the time of the same plain forward passes, with warm kernels."""

from statistics import median

import te_quant as tq
from benchmarks import peer
from benchmarks.workloads import Workload, free_memory, milliseconds


def run_model(runtime, name, args):
    workload, turns = Workload(runtime, name), []
    workload.model[0].eval()
    for _ in range(1 + args.rounds):
        workload.quantize("none")
        own = milliseconds(workload.forward_loop)
        tq.remove(workload.model)
        plain = milliseconds(workload.forward_loop)
        turns.append((plain, own, milliseconds(lambda: tq.quantize(workload.model, "nvfp4", workload.forward_loop))))
    tq.remove(workload.model)
    forward, own, ours = map(median, zip(*turns[1:], strict=True))
    row = {"model": name, "forward ms": forward, "te_quant": ours / forward, "over its own forward": ours / own}
    if args.peer_presets:  # its conversion cannot be undone, so it warms up on a model of its own
        peer.quantize(workload, "nvfp4")
        fresh = Workload(runtime, name)
        fresh.forward_loop()
        row["ModelOpt"] = milliseconds(lambda: peer.quantize(fresh, "nvfp4")) / forward
    return row


def run(runtime, args):
    for name in args.models:
        yield run_model(runtime, name, args)
        free_memory()
