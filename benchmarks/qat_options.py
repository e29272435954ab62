"""What the options of QAT do to a small Llama's loss on a text's bytes: python -m benchmarks.qat_options TEXT"""

import copy
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import mean

import torch
import transformers

import te_quant as tq
from te_quant.formats import reference
from te_quant.patches.layer import layers

STEPS, BATCH, LENGTH, RATE, SEEDS = 400, 16, 64, 1e-2, 3
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
RECIPES = {
    "fp8": ("fp8", "max"),
    "nvfp4": ("nvfp4", "max"),
    "int4, mse": (tq.Recipe(weights=tq.Format("int4", "group", 32), inputs=tq.Format("int4", calibrated=True)), "mse"),
}
ARMS = ("held", "recalibrated", "moving average", "clipped")


def clip_gradients(model):
    """The clipped straight-through estimator, which te_quant does not have: no gradient for a saturated value."""

    def mask_input(layer, module, args):
        (x,), quantizers = args, layer.quantizers
        if not torch.is_grad_enabled():
            return None
        return torch.where(reference.clipped(x, quantizers.formats["input"], quantizers.extent("input")), x.detach(), x)

    def mask_weight(layer, grad):
        weight = layer.quantizers.weight(layer.weights())
        return grad.masked_fill(reference.clipped(weight.weights, weight.format, weight.whole, weight.blocks), 0)

    for layer in layers(model):
        layer.module.register_forward_pre_hook(partial(mask_input, layer))
        layer.weights().register_hook(partial(mask_weight, layer))


def train(model, windows, seed, around_step=lambda step: nullcontext()):
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 40, 1 - step / STEPS)
        ids = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        with around_step(step):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_qat(model, recipe, method, arm, windows, seed):
    def forward_loop(model):
        model(windows[:: len(windows) // 64])

    def around_step(step):
        if arm == "recalibrated" and step and step % 100 == 0:
            tq.calibrate(model, forward_loop, method=method)
        return tq.moving_scales(model) if arm == "moving average" else nullcontext()

    tq.quantize(model, recipe, forward_loop, method=method)
    if arm == "clipped":
        clip_gradients(model)
    return train(model, windows, seed, around_step)


def main(path):
    text = torch.tensor(list(Path(path).read_bytes()))
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    windows, held_out = training.unfold(0, LENGTH, 1), held_out.unfold(0, LENGTH, LENGTH)[:512]
    starts = {"random weights": [], "a trained model": []}
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        starts["random weights"].append(model := transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)))
        starts["a trained model"].append(train(copy.deepcopy(model), windows, SEEDS + seed))
    for start, models in starts.items():
        for name, (recipe, method) in RECIPES.items():
            for arm in ARMS:
                trained = [with_qat(copy.deepcopy(m), recipe, method, arm, windows, s) for s, m in enumerate(models)]
                with torch.no_grad():
                    losses = [model(held_out, labels=held_out).loss.item() for model in trained]
                print(
                    f"from {start}, {name}, {arm}: {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
