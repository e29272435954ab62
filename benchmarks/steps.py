"""Milliseconds of a training step. The arms take turns, so that drift in the clocks hits them alike."""

from functools import partial
from statistics import median

import te_quant as tq
from benchmarks import peer
from benchmarks.workloads import MODELS, Workload, free_memory, milliseconds

WARM_UP = 2


def take_turns(arms, rounds):
    times = [{name: milliseconds(step) for name, step in arms.items()} for _ in range(WARM_UP + rounds)]
    return {name: median(turn[name] for turn in times[WARM_UP:]) for name in arms}


def peer_arms(runtime, name, preset):
    workload = Workload(runtime, name, partial(peer.quantize, preset=preset))
    cache = peer.weight_cache(workload)
    return {"ModelOpt": workload.step, "ModelOpt cached": lambda: workload.step(cache())}


def run_model(runtime, name, args):
    plain, ours = Workload(runtime, name), Workload(runtime, name)
    if "num_moe_experts" in MODELS[name]:
        unquantized = tq.patches.grouped_linear(tq.patches.Quantizers())
        times = take_turns({"BF16": plain.step, "te_quant": lambda: ours.step(unquantized)}, args.rounds)
        yield {"model": name, "preset": "none", **times, "ratio": times["te_quant"] / times["BF16"]}
    for preset in args.presets:
        recipe = tq.Recipe.preset("fp8", fp8_gradients=True) if preset == "fp8-gradients" else preset
        tq.quantize(ours.model, recipe, ours.forward_loop)
        arms = {"BF16": plain.step, "te_quant": lambda: ours.step(tq.reuse_weights(ours.model))}
        if preset in args.peer_presets:
            arms |= {"te_quant without reuse": ours.step, **peer_arms(runtime, name, preset)}
        times = take_turns(arms, args.rounds)
        yield {"model": name, "preset": preset, **times, "ratio": times["te_quant"] / times["BF16"]}
        tq.remove(ours.model)
        if preset in args.peer_presets:
            del arms
            free_memory()


def run(runtime, args):
    for name in args.models:
        yield from run_model(runtime, name, args)
        free_memory()
