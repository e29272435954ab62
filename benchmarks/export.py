"""Packing weights for an inference engine, beside a copy and beside compressed-tensors' own compressor."""

import statistics
import time
from functools import partial

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import te_quant as tq

PRESETS = {"w4a16": "W4A16", "fp8-dynamic": "FP8_DYNAMIC", "nvfp4a16": "NVFP4A16", "mxfp4": "MXFP4"}
SHAPES = (14336, 4096), (768, 2048)
_LAYERS = {"vocab_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}
MODELS = {
    "dense-8b": ("llama", _LAYERS | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "moe-128": (
        "qwen3_moe",
        _LAYERS | {"hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768, "num_key_value_heads": 4},
    ),
}


def milliseconds(function, device, rounds):
    """Wall time until the device has finished, as a training loop would see it."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        function()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[1:])


def peer(preset):
    """compressed-tensors' scales from a weight's extremes, then its compressor."""
    scheme = preset_name_to_scheme(PRESETS[preset], ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)

    def compress(weight):
        lowest, highest = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1]).aminmax(dim=2)
        whole = {"weight_global_scale": generate_gparam(lowest.min(), highest.max())} if "nvfp4" in preset else {}
        scale, zero_point = calculate_qparams(lowest, highest, scheme.weights, *whole.values())
        return compressor.compress(
            {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point, **whole}, scheme
        )

    return compress


def each(function, items):
    for item in items:
        function(item)


def export_all(model):
    each(id, tq.export_tensors(model))


def run(runtime, args):
    device = "cuda" if runtime.gpu else "cpu"
    timed = partial(milliseconds, device=device)
    for shape in SHAPES:
        weight = torch.randn(shape, device=device, dtype=torch.bfloat16)
        for preset in PRESETS:
            ours = partial(tq.pack, "model.layers.0.mlp.down_proj.weight", weight, tq.Recipe.preset(preset))
            yield {
                "pack": "{}x{}".format(*shape),
                "preset": preset,
                "copy ms": timed(weight.clone, rounds=20),
                "te_quant ms": timed(ours, rounds=20),
                "compressed-tensors ms": timed(partial(peer(preset), weight), rounds=3),
            }
    for name, (kind, settings) in MODELS.items():
        with torch.device(device):
            config = transformers.AutoConfig.for_model(kind, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        parameters = {key: parameter.detach() for key, parameter in model.named_parameters()}
        stacks = [weight.view(-1, *weight.shape[-2:]) for key, weight in parameters.items() if "_proj" in key]
        for preset in PRESETS:
            tq.prepare(model, preset)
            # Expert by expert, as it works. It is spared splitting gate from up, which would double its calls.
            theirs = partial(each, peer(preset), [matrix for stack in stacks for matrix in stack])
            yield {
                "export_tensors": name,
                "preset": preset,
                "copy ms": timed(partial(each, torch.clone, parameters.values()), rounds=5),
                "te_quant ms": timed(partial(export_all, model), rounds=5),
                "compressed-tensors ms": timed(theirs, rounds=1),
            }
            tq.remove(model)
