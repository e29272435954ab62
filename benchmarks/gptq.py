"""Seconds of GPTQ with default settings beside llm-compressor's: python -m benchmarks.gptq [MODEL TEXT]

Without arguments it takes random decoder layers on a GPU. With them it takes a real model on the CPU.
"""

import copy
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch.utils.data import DataLoader

import te_quant as tq

_COMMON = {"vocab_size": 1024, "num_attention_heads": 32, "head_dim": 128}
LLAMA_8B = _COMMON | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
QWEN3_30B = _COMMON | {"hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768, "num_key_value_heads": 4}


def ours(model, samples, group_size):
    batches = samples.to(model.device).split((16384 if model.device.type == "cuda" else 2048) // samples.shape[1])

    def forward_loop(model):
        for ids in batches:
            model.base_model(ids)

    tq.quantize(model, tq.Recipe.preset("w4a16", group_size=group_size), forward_loop, method="gptq")


def peer(model, samples, group_size):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group_size}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE())
    )  # it wants one, and never uses it
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        model.name_or_path = model.config.name_or_path = folder
        oneshot(
            model=model, processor=tokenizer, dataset=DataLoader([{"input_ids": ids} for ids in samples]), recipe=recipe
        )


def seconds(method, model, samples, group_size):
    """Wall time on a GPU, and this process's CPU time otherwise."""
    model, on_gpu = copy.deepcopy(model), model.device.type == "cuda"
    clock = (lambda: torch.cuda.synchronize() or time.perf_counter()) if on_gpu else time.process_time
    start = clock()
    method(model, samples, group_size)
    return round(clock() - start, 2)


def random_layers(kind, settings, count):
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=count, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def on_gpu(warmed=lambda: None):
    samples = torch.randint(1024, (128, 2048))
    cases = [("llama", LLAMA_8B, 3, (ours, peer)), ("qwen3_moe", QWEN3_30B, 1, (ours,))]
    for kind, settings, _, methods in cases:  # compile the kernels
        for method in methods:
            seconds(method, random_layers(kind, settings, 1), samples[:8], 128)
    warmed()
    for kind, settings, count, methods in cases:
        model = random_layers(kind, settings, count)
        print(kind, f"{count} layers:", {m.__name__: seconds(m, model, samples, 128) for m in methods}, flush=True)


def on_cpu(name, text):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(Path(text).read_text(encoding="utf-8")).input_ids
    model, samples = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        torch.tensor(tokens[: 64 * 512]).view(64, -1),
    )
    for method in (ours, peer):
        print(name, method.__name__, seconds(method, model, samples, 64), flush=True)


if __name__ == "__main__":
    on_cpu(*sys.argv[1:]) if sys.argv[1:] else on_gpu()
