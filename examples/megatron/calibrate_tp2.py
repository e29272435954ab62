"""Calibration under tensor parallelism. Every rank makes the same calls, and ends with the same scales.

torchrun --nproc-per-node 2 examples/megatron/calibrate_tp2.py
"""

import torch
import torch.distributed as dist

import te_quant as tq
from te_quant.megatron.runtime import megatron_runtime

VOCABULARY, LENGTH = 128, 32


def main(runtime):
    from te_quant.megatron.gpt import Layout, build_gpt, llama_config
    from te_quant.megatron.steps import run_batch

    config = llama_config(runtime, num_layers=2, hidden_size=64, num_attention_heads=2, **Layout(tp=2).activate(seed=0))
    model = build_gpt(runtime, config, VOCABULARY, LENGTH)  # calibration needs no DDP and no optimizer
    batches = torch.randint(VOCABULARY, (8, 4, LENGTH + 1), generator=torch.Generator().manual_seed(0))

    def forward_loop(model):
        for tokens in batches:
            run_batch(model, tokens, micro_batch_size=2)

    tq.quantize(model, tq.Recipe.preset("fp8", kv_cache="fp8"), forward_loop)

    report = tq.report(model)
    scales = [None] * dist.get_world_size()
    dist.all_gather_object(scales, [layer.scales for layer in report])
    if dist.get_rank() == 0:
        print(report)
        print("All ranks hold the same scales:", all(own == scales[0] for own in scales))


if __name__ == "__main__":
    with megatron_runtime() as runtime:
        main(runtime)
