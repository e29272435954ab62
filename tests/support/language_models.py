"""Tiny models of transformers, and the weights that their quantized forward passes multiply by."""

from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import te_quant as tq
from te_quant.export.source import Cache
from te_quant.huggingface.source import huggingface_source, with_files
from te_quant.patches.layer import layers
from tests.support.machine import DEVICE

_SHAPE = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_CONFIGS = {
    "llama": _SHAPE | {"attention_bias": True},
    "gemma": _SHAPE | {"head_dim": 32},
    "mixtral": _SHAPE | {"num_local_experts": 3, "intermediate_size": 128},
    "qwen3_moe": _SHAPE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen2_moe": _SHAPE
    | {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "gpt_oss": _SHAPE | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 32},
    "gpt_neox": _SHAPE,
    "gpt2": {"vocab_size": 96, "n_embd": 128, "n_layer": 1, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
}
IDS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def tiny(kind="llama", dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(kind, **_CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    return model.to(DEVICE)


def quantized(model, recipe):
    return tq.quantize(tiny(model) if isinstance(model, str) else model, recipe, lambda model: model(IDS))


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


def fake_quantized_weights(model):
    """By parameter name, as [out, in] or [experts, out, in]."""
    return {
        layer.name + ("" if layer.place.gemm else ".weight"): layer.quantizers.weight(layer.weights()).value()
        for layer in layers(model)
    }


def assert_same_outputs(packed, expected):
    """On the CPU both multiply the same numbers in the same way. A GPU's kernels sum in other orders."""
    got = logits(packed)
    if DEVICE == "cpu":
        assert torch.equal(got, expected)
    else:
        assert (got.to(DEVICE) - expected).float().norm() < 0.06 * expected.float().norm()


def word_tokenizer():
    """The word "w5" is token 5."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def with_kv_cache(model, key_amax, value_amax):
    """The source of a one-layer model's export, with the KV-cache extents that Megatron's attention would add."""
    source = with_files(huggingface_source(model), model, None)
    extents = (torch.tensor([0.0, amax], device=DEVICE) for amax in (key_amax, value_amax))
    entries = [*source.entries(), ("model.layers.0.self_attn", Cache(*extents))]
    outline = replace(source.outline, kv_cache=tq.Format("e4m3", calibrated=True))
    return replace(source, outline=outline, entries=lambda: iter(entries))


def by_checkpoint_module(model):
    """The fake-quantized weights, split by hand as Llama's and Qwen3-MoE's checkpoints hold them."""
    modules = {}
    for key, weight in fake_quantized_weights(model).items():
        parent, _, leaf = key.rpartition(".")
        if leaf == "weight":
            modules[parent] = weight
            continue
        names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(weight):
            modules |= {f"{parent}.{expert}.{n}": part for n, part in zip(names, matrix.chunk(len(names)), strict=True)}
    return modules


def tensors_of(module, tensors):
    return {key.removeprefix(f"{module}."): value for key, value in tensors.items() if key.startswith(f"{module}.")}
