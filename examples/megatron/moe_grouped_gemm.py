"""QAT of an MoE: experts in NVFP4 on grouped GEMMs, and attention in FP8.

    python examples/megatron/moe_grouped_gemm.py
    torchrun --nproc-per-node 2 examples/megatron/moe_grouped_gemm.py    # with expert parallelism

Grouped GEMMs need Transformer Engine. Without it, Megatron runs the experts one by one.
"""

import torch
import torch.distributed as dist

import te_quant as tq
from te_quant.megatron.runtime import megatron_runtime

VOCABULARY, LENGTH, MICRO_BATCH = 128, 32, 4


def batch():
    return (torch.randint(VOCABULARY, (16, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY


def main(runtime):
    from te_quant.megatron.gpt import Layout, build_gpt, build_optimizer, llama_config, wrap
    from te_quant.megatron.steps import global_mean, run_batch, train_step

    config = llama_config(
        runtime,
        num_layers=2,
        hidden_size=64,
        num_attention_heads=2,
        num_moe_experts=8,
        moe_ffn_hidden_size=64,
        moe_grouped_gemm=runtime.transformer_engine,
        **Layout(ep=dist.get_world_size()).activate(seed=0),
    )
    model = wrap(build_gpt(runtime, config, VOCABULARY, LENGTH))
    optimizer = build_optimizer(model, lr=3e-3)

    recipe = tq.Recipe.preset("nvfp4", rules={"attention": "fp8"})
    tq.quantize(model, recipe, lambda model: run_batch(model, batch(), MICRO_BATCH))

    for step in range(21):
        loss = global_mean(train_step(model, optimizer, batch(), MICRO_BATCH, tq.reuse_weights(model)))
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}")

    report = tq.report(model)
    if dist.get_rank() == 0:
        print(report)


if __name__ == "__main__":
    with megatron_runtime() as runtime:
        main(runtime)
