"""Milliseconds of a training step. The arms take turns, so that drift in the clocks hits them alike."""

from functools import partial
from statistics import median

from benchmarks import peer
from benchmarks.workloads import Workload, free_memory, milliseconds

WARM_UP = 2


def take_turns(arms, rounds):
    """Each arm's median, and the median and the range of te_quant's time over BF16's in the same turn."""
    turns = [{name: milliseconds(step) for name, step in arms.items()} for _ in range(WARM_UP + rounds)][WARM_UP:]
    ratios = [turn["te_quant"] / turn["BF16"] for turn in turns]
    times = {name: median(turn[name] for turn in turns) for name in arms}
    return times | {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}


def peer_arms(runtime, name, preset):
    workload = Workload(runtime, name, partial(peer.quantize, preset=preset))
    cache = peer.weight_cache(workload)
    return {"ModelOpt": workload.step, "ModelOpt cached": lambda: workload.step(cache())}


def run_model(runtime, name, args):
    plain, ours = Workload(runtime, name), Workload(runtime, name)
    for preset in args.presets:
        ours.quantize(preset)
        arms = {"BF16": plain.step, "te_quant": ours.reusing_step}
        if preset in args.peer_presets:
            arms |= {"te_quant without reuse": ours.step, **peer_arms(runtime, name, preset)}
        row = {"model": name, "preset": preset, **take_turns(arms, args.rounds)}
        assert ours.loss.isfinite()
        yield row
        if preset in args.peer_presets:
            del arms
            free_memory()


def run(runtime, args):
    for name in args.models:
        yield from run_model(runtime, name, args)
        free_memory()
