"""Small Hugging Face models of every architecture, and their twins in Megatron."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func

import te_quant as tq
from te_quant.megatron import load_hf
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.gpt import Layout, build_like
from tests.ranks.conftest import RANK, RUNTIME
from tests.ranks.models import LENGTH, worst

CLOSE = 1e-4 if RUNTIME.gpu else 1e-5
VOCABULARY = 101  # which no number of ranks divides
TOKENS = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))

PLAIN = {"params_dtype": torch.float32, "bias_activation_fusion": False, "apply_rope_fusion": False}
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 4096}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
DEEPSEEK = MOE | {"n_routed_experts": 8, "first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 32}
DEEPSEEK |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "n_group": 2}
CONFIGS = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 4}
    | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"sliding_window": 3, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "mlp_only_layers": [0]},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 32, "topk_group": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3-lite": DEEPSEEK | {"q_lora_rank": None, "topk_group": 2, "n_shared_experts": 2},
}


def hugging_face(kind, **changes):
    """No tensor keeps its initial value, or a norm or a bias could go astray unseen."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind.partition("-")[0], **SIZES | CONFIGS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.15 + name.endswith("norm.weight"))
    return model.eval().to(RUNTIME.device)


def case(kind, *rest, ranks=2, **settings):
    """Test parameters: a kind of model, anything else, and settings of Megatron."""
    layouts = [part for part in rest if isinstance(part, Layout)]
    sizes = ["".join(f"{name}{size}" for name, size in vars(part).items() if size and size > 1) for part in layouts]
    name = "-".join([kind, *(size or "dp" for size in sizes), *settings])
    return pytest.param(kind, *rest, settings, marks=pytest.mark.ranks(ranks), id=name)


def on_first_rank(action):
    if RANK == 0:
        action()
    dist.barrier()


def saved(model, folder, **options):
    on_first_rank(lambda: model.save_pretrained(folder, **options))
    return folder


def unfilled(folder, layout=Layout(), **settings):  # noqa: B008
    return build_like(RUNTIME, Blueprint.read(folder), **PLAIN | layout.activate(seed=1) | settings)


def megatron(folder, layout=Layout(), **settings):  # noqa: B008
    model = unfilled(folder, layout, **settings)
    load_hf(model, folder)
    return model


def logits(model, tokens=TOKENS):
    """Of each sequence, on the last pipeline stage."""
    sequences = tokens.to(RUNTIME.device).split(1)
    mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=RUNTIME.device).triu(1)

    def step(batches, chunk):
        return chunk(next(batches), None, mask, runtime_gather_output=True), lambda output, non_loss_data: output

    with torch.no_grad():
        return get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(sequences) for _ in model],
            model=model,
            num_microbatches=len(sequences),
            seq_length=tokens.shape[1],
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )


def exported(model, **options):
    """Copies, as bytes with their types and shapes."""
    tensors = tq.export_tensors(model, **options)
    return {
        name: (x.dtype, x.shape, x.flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes())
        for name, x in tensors
    }


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def disagreement(model, reference, tokens=TOKENS):
    """The relative error of Megatron's logits, on the rank where it is largest."""
    with torch.no_grad():
        expected = reference(tokens.to(reference.device)).logits.float().to(RUNTIME.device)
    ours = logits(model, tokens)
    assert worst(len(ours)) == len(tokens)
    return worst((torch.cat(ours)[..., : expected.shape[-1]] - expected).norm() / expected.norm() if ours else 0)
