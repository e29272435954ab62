"""Time and peak host memory of `init_quantized_weights`, beside a plain load. Each load has its own process."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

import te_quant as tq

SHAPE = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
MIB = 2**20


def memory(what):
    return int(re.search(rf"{what}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def load(folder, preset, device):
    with tq.init_quantized_weights(preset) if preset != "none" else nullcontext():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    if device == "cuda":
        torch.cuda.synchronize()
    else:  # until then, the file is only mapped
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return model


def measure(folder, preset, device):
    """A model of one layer first, which leaves out imports and the compiling of kernels."""
    load(f"{folder}/small", preset, device)
    Path("/proc/self/clear_refs").write_text("5")
    before, start, cpu_start = memory("VmRSS"), time.perf_counter(), time.process_time()
    model = load(f"{folder}/large", preset, device)
    seconds, size = time.perf_counter() - start, sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    figures = {"seconds": seconds, "CPU seconds": time.process_time() - cpu_start, "model MiB": size / MIB}
    figures["host peak MiB"] = (memory("VmHWM") - before) / MIB
    return figures | ({"GPU peak MiB": torch.cuda.max_memory_allocated() / MIB} if device == "cuda" else {})


def save(folder, device, **changes):
    """The size of a decoder layer."""
    with torch.device(device):
        config = transformers.LlamaConfig(**SHAPE | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.model.layers[0].parameters())


def run(runtime, args):
    device = "cuda" if runtime.gpu else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        save(f"{folder}/small", device, num_hidden_layers=1)
        layer = save(f"{folder}/large", device)
        for preset in ("none", *(preset for preset in args.presets if preset in ("w4a16", "nvfp4a16"))):
            command = [sys.executable, "-m", __name__, folder, preset, device]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            figures = json.loads(output.splitlines()[-1])
            yield {"preset": preset, **figures, "model and two layers MiB": figures["model MiB"] + 2 * layer / MIB}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
