"""Speed-up over BF16 of a compressed linear layer, beside PyTorch's INT4 kernel.

As in decoding, a CUDA graph runs one layer after another, so each weight has left the cache by its next turn.
"""

from copy import deepcopy
from functools import partial

import torch
from torch import nn
from triton.testing import do_bench_cudagraph

import te_quant as tq
from benchmarks.kernels import host_microseconds

SHAPES, TOKENS, LAYERS = [(14336, 4096), (4096, 14336), (4096, 4096)], [1, 16, 128, 2048], 16
RECIPES = {
    "INT4": "w4a16",
    "INT2": tq.Recipe(weights=tq.Format("int2", "group", 128)),
    "INT8": "w8a16",
    "NVFP4": "nvfp4a16",
}


def pytorch_int4(outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(inputs // 128, outputs, 2, dtype=torch.bfloat16, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, packed, 128, scales)


def microseconds(layers, x):
    layers = layers if len(x) <= 16 else layers[:4]
    return 1000 * do_bench_cudagraph(lambda: [layer(x) for layer in layers], 10, return_mode="median") / len(layers)


@torch.no_grad()
def run(runtime, args):
    for outputs, inputs in SHAPES:
        plain = nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)
        builders = {"BF16": partial(deepcopy, plain), "PyTorch INT4": partial(pytorch_int4, outputs, inputs)}
        for name, recipe in RECIPES.items():
            builders[name] = partial(deepcopy, tq.compress(tq.quantize(deepcopy(plain), recipe)))
        arms = {name: [build() for _ in range(LAYERS)] for name, build in builders.items()}
        for tokens in TOKENS:
            x = torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16)
            times = {name: microseconds(layers, x) for name, layers in arms.items()}
            row = {"shape": f"{outputs}x{inputs}", "tokens": tokens, "BF16 us": (baseline := times.pop("BF16"))}
            row |= {name: baseline / time for name, time in times.items()}
            yield row | ({"INT4 host us": host_microseconds(arms["INT4"][0], x)} if tokens == 1 else {})
