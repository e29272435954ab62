"""Milliseconds of a training step. The arms take turns, so that drift in the clocks hits them alike."""

from functools import partial
from statistics import median

import te_quant as tq
from benchmarks import peer
from benchmarks.workloads import Workload, free_memory, milliseconds

WARM_UP = 2


def take_turn(workload, preset, others):
    """BF16 and te_quant share one model, which is quantized and restored between the timed steps."""
    tq.remove(workload.model)
    turn = {"BF16": milliseconds(workload.step)}
    workload.quantize(preset)
    turn["te_quant"] = milliseconds(workload.reusing_step)
    assert workload.loss.isfinite()
    return turn | {name: milliseconds(step) for name, step in others.items()}


def peer_arms(runtime, name, preset):
    workload = Workload(runtime, name, partial(peer.quantize, preset=preset))
    cache = peer.weight_cache(workload)
    return {"ModelOpt": workload.step, "ModelOpt cached": lambda: workload.step(cache())}


def run_model(runtime, name, args):
    workload = Workload(runtime, name)
    for preset in args.presets:
        others = {}
        if preset in args.peer_presets:
            free_memory()
            others = {"te_quant without reuse": workload.step, **peer_arms(runtime, name, preset)}
        turns = [take_turn(workload, preset, others) for _ in range(WARM_UP + args.rounds)][WARM_UP:]
        times = {arm: median(turn[arm] for turn in turns) for arm in turns[0]}
        ratios = [turn["te_quant"] / turn["BF16"] for turn in turns]
        spread = {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}
        yield {"model": name, "preset": preset, **times, **spread}


def run(runtime, args):
    for name in args.models:
        yield from run_model(runtime, name, args)
        free_memory()
