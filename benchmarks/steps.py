"""Milliseconds of a training step. The arms take turns, so that drift in the clocks hits them alike."""

from functools import partial
from random import Random
from statistics import median, stdev

from benchmarks import peer
from benchmarks.workloads import Workload, free_memory, milliseconds

WARM_UP, FEWEST_TURNS, MOST_TURNS, STEADY = 2, 5, 30, 0.01


def take_turn(workload, others):
    """BF16 and te_quant share one model."""
    with workload.unquantized():
        turn = {"BF16": milliseconds(workload.step)}
    turn["te_quant"] = milliseconds(workload.reusing_step)
    assert workload.loss.isfinite()
    return turn | {name: milliseconds(step) for name, step in others.items()}


def ratio(turns):
    """The median and its standard error, from the spread of the medians of resampled turns."""
    ratios, generator = [turn["te_quant"] / turn["BF16"] for turn in turns], Random(0)
    resampled = (median(generator.choices(ratios, k=len(ratios))) for _ in range(200))
    return {"ratio": median(ratios), "error": stdev(resampled), "turns": len(turns)}


def peer_arms(runtime, name, preset):
    workload = Workload(runtime, name, partial(peer.quantize, preset=preset))
    cache = peer.weight_cache(workload)
    return {"ModelOpt": workload.step, "ModelOpt cached": lambda: workload.step(cache())}


def run_model(runtime, name, args):
    workload = Workload(runtime, name)
    for preset in args.presets:
        workload.quantize(preset)
        others = {}
        if preset in args.peer_presets:
            free_memory()
            others = {"te_quant without reuse": workload.step, **peer_arms(runtime, name, preset)}
        turns = [take_turn(workload, others) for _ in range(WARM_UP + args.rounds)][WARM_UP:]
        times = {arm: median(turn[arm] for turn in turns) for arm in turns[0]}
        while len(turns) < FEWEST_TURNS or (ratio(turns)["error"] > STEADY and len(turns) < MOST_TURNS):
            turns.append(take_turn(workload, {}))
        yield {"model": name, "preset": preset, **times, **ratio(turns)}


def run(runtime, args):
    for name in args.models:
        yield from run_model(runtime, name, args)
        free_memory()
