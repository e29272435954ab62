"""Perplexity after each method: python -m benchmarks.accuracy MODEL CALIBRATION TEST [RECIPE:METHOD ...]"""

import copy
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

import te_quant as tq
from te_quant.cpu_products import quick_products
from te_quant.huggingface.evaluation import score

RECIPES = {
    "int4": tq.Recipe.preset("w4a16", group_size=64),
    "int8-static": tq.Recipe(weights=tq.Format("int8", "row"), inputs=tq.Format("int8", calibrated=True)),
}


def main(name, calibration, test, *cases):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(path, count, length):
        text = Path(path).read_text(encoding="utf-8")[: 8 * count * length]
        return torch.tensor(tokenizer(text, verbose=False).input_ids[: count * length]).view(count, length)

    batches, held_out = windows(calibration, 64, 512).split(4), windows(test, 32, 1024)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def forward_loop(model):
        with quick_products(held_out):
            for ids in batches:
                model.base_model(ids)

    for case in cases:
        (recipe, _, method), model, start = case.partition(":"), copy.deepcopy(original), time.process_time()
        if method:
            resolved = tq.Recipe.of(RECIPES.get(recipe, recipe))
            method = (
                tq.methods.GPTQ(true_sequential=True) if method == "gptq-sequential" else tq.methods.Method.of(method)
            )
            tq.quantize(
                model,
                resolved,
                forward_loop if resolved.is_calibrated or method.changes_weights else None,
                method=method,
            )
        spent = time.process_time() - start
        with tq.reuse_weights(model) if method else nullcontext(), quick_products(held_out):
            print(f"{name} {case}: {score(model, held_out).perplexity:.2f} after {spent:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
