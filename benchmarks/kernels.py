"""Fake quantization of one BF16 tensor: its time over that of a copy, and the host time of a call."""

import time
from functools import partial

import torch
from triton.testing import do_bench

import te_quant as tq
from benchmarks import peer
from te_quant.numerics import measure

SHAPES = (14336, 4096), (1536, 2048)
TENSORS = [("fp8", "input"), ("fp8-dynamic", "input"), ("fp8-block", "weight"), ("int8", "weight")]
TENSORS += [("w4a16", "weight"), ("nvfp4", "input"), ("mxfp4", "input"), ("mxfp8", "input")]


def quantizer(format, x):
    if not format.calibrated:
        return partial(tq.fake_quantize, format=format)
    quantizers = tq.patches.Quantizers(inputs=format)
    quantizers.hold(input_extent=measure(x).flatten())
    return partial(quantizers.activation, "input")


def device_time(function, x):
    return do_bench(lambda: function(x), warmup=5, rep=20, return_mode="median")


def host_microseconds(function, x, calls=500):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(x)
    return (time.perf_counter() - start) / calls * 1e6


def run(runtime, args):
    for shape in SHAPES:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        copy = device_time(torch.clone, x)
        for preset, kind in TENSORS:
            format = getattr(tq.Recipe.preset(preset), f"{kind}s")
            ours = quantizer(format, x)
            row = {"shape": "{}x{}".format(*shape), "format": str(format), "te_quant": device_time(ours, x) / copy}
            if args.peer_presets:
                row["ModelOpt"] = device_time(peer.tensor_quantizer(preset, kind, x), x) / copy
            yield row | ({"host us": host_microseconds(ours, x)} if shape == SHAPES[-1] else {})
        for name in ("fp8", "nvfp4"):  # a scale taken from the whole tensor costs a second read
            ratio = device_time(partial(tq.fake_quantize, format=name), x) / copy
            yield {"shape": "{}x{}".format(*shape), "format": str(tq.Format.of(name)), "te_quant": ratio}
