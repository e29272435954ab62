"""QAT in your own Megatron training loop. The lines that use `tq` are all that it adds.

python examples/megatron/qat_loop.py
"""

import torch

import te_quant as tq
from te_quant.megatron.runtime import megatron_runtime

VOCABULARY, LENGTH, MICRO_BATCH, MICROBATCHES = 128, 32, 4, 2


def main(runtime):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from te_quant.megatron.gpt import Layout, build_gpt, build_optimizer, llama_config, wrap

    # Stand-ins for your own model, optimizer and data. The model learns to count.
    config = llama_config(runtime, num_layers=2, hidden_size=64, num_attention_heads=2, **Layout().activate(seed=0))
    model = wrap(build_gpt(runtime, config, VOCABULARY, LENGTH))
    optimizer = build_optimizer(model, lr=3e-3)

    def forward_step(data_iterator, chunk):
        tokens = (torch.randint(VOCABULARY, (MICRO_BATCH, 1)) + torch.arange(LENGTH + 1)).to(
            runtime.device
        ) % VOCABULARY
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=runtime.device).triu(1)
        losses = chunk(tokens[:, :-1], None, mask, labels=tokens[:, 1:].contiguous())
        return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    def run_microbatches(model, forward_only=True):
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
            forward_only=forward_only,
        )

    tq.quantize(model, "nvfp4", forward_loop=run_microbatches)

    for step in range(41):
        for chunk in model:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        with tq.reuse_weights(model):
            results = run_microbatches(model, forward_only=False)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {results[0]['loss']:.3f}")

    print(tq.report(model))


if __name__ == "__main__":
    with megatron_runtime() as runtime:
        main(runtime)
