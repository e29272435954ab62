"""Training on every fast path follows training on none of them."""

from dataclasses import replace

import pytest
import torch

import te_quant as tq
from te_quant import numerics
from te_quant.megatron.gpt import Layout, build_gpt, build_optimizer, llama_config, wrap
from te_quant.megatron.steps import run_batch, train_step
from te_quant.megatron.text import VOCABULARY, Corpus, read_text
from te_quant.patches import fp8_gemm
from tests.ranks.conftest import RUNTIME

pytestmark = [pytest.mark.ranks(1), pytest.mark.skipif(not RUNTIME.gpu, reason="needs a GPU")]


def curve(recipe, seed):
    """The mean loss of each 20 of 200 steps, and the paths that ran."""
    sizes = {"num_layers": 1, "hidden_size": 128, "num_attention_heads": 4, "init_method_std": 0.05}
    experts = {"num_moe_experts": 4, "moe_ffn_hidden_size": 128, "moe_aux_loss_coeff": 0.01}
    config = llama_config(RUNTIME, **sizes, **experts, **Layout().activate(seed))
    model, corpus = wrap(build_gpt(RUNTIME, config, VOCABULARY, 64)), Corpus(read_text(None), 64, 32, seed)
    optimizer, losses = build_optimizer(tq.prepare(model, recipe), lr=2e-3), []
    for step in range(200):
        tokens = corpus.training_batch(step)
        if step % 10 == 0:
            tq.calibrate(model, lambda model, tokens=tokens: run_batch(model, tokens, 32))
        losses.append(train_step(model, optimizer, tokens, 32, tq.reuse_weights(model)))
    return torch.stack(losses).view(10, 20).mean(1), {layer.path for layer in tq.report(model) if layer.formats}


@pytest.mark.parametrize(
    ("recipe", "dense_path"),
    [
        (tq.Recipe.preset("nvfp4"), "PyTorch's GEMM"),
        (tq.Recipe.preset("fp8"), "FP8 GEMM"),
        (tq.Recipe.preset("fp8", fp8_gradients=True), "FP8 GEMMs with FP8 gradients"),
    ],
    ids=["nvfp4", "fp8", "fp8-gradients"],
)
def test_loss_curves_differ_less_than_between_seeds(recipe, dense_path, fp8_gemms, monkeypatch):
    fast, paths = zip(*(curve(recipe, seed) for seed in range(2)), strict=True)
    expert_path = "grouped Triton GEMM in FP8" if "FP8" in dense_path else "grouped Triton GEMM"
    assert paths[0] == {f"{dense_path}, called directly", expert_path}
    monkeypatch.setattr(numerics, "TRITON_DEVICES", set())
    monkeypatch.setattr(fp8_gemm, "SMALLEST_PRODUCT", 2**60)
    plain, paths = curve(replace(recipe, fp8_gradients=False), 0)
    assert paths == {"Transformer Engine's GEMM"}
    gap, noise = (fast[0] - plain).abs().mean(), (fast[0] - fast[1]).abs().mean()
    print(f"loss {plain[0]:.3f} to {plain[-1]:.3f}; fast against plain {gap:.4f}; seed against seed {noise:.4f}")
    assert plain[-1] < plain[0] - 1
    assert gap < noise
