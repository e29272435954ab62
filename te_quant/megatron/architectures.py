"""The table of architectures: what each Megatron module is called in a Hugging Face checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from te_quant.errors import QuantizationError, require_one_of
from te_quant.megatron import settings as families
from te_quant.megatron.settings import Settings

Names = Mapping[str, str | tuple[str, ...]]
"""From a Megatron module or tensor to its counterparts. A first "*" is the layer's number, a second the expert's."""


@dataclass(frozen=True)
class Architecture:
    """`model_type` names the config class of transformers that reads it. `ignored` are wildcards over tensors."""

    model_type: str
    names: Names
    settings: Callable[[Any], Settings]
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)


def _in_layers(ours: str, theirs: str, names: Names) -> dict[str, str | tuple[str, ...]]:
    ours, theirs = f"decoder.layers.*.{ours}", f"model.layers.*.{theirs}"
    return {
        ours + key: theirs + name if isinstance(name, str) else tuple(theirs + part for part in name)
        for key, name in names.items()
    }


_MLP: Names = {"linear_fc1": ("gate_proj", "up_proj"), "linear_fc2": "down_proj"}
_DECODER = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
    **_in_layers("", "", {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}),
    **_in_layers("self_attention.", "self_attn", {"core_attention": "", "linear_proj": ".o_proj"}),
    **_in_layers("mlp.", "mlp.", _MLP),
}
_LLAMA = _DECODER | _in_layers("self_attention.", "self_attn.", {"linear_qkv": ("q_proj", "k_proj", "v_proj")})
_QWEN3 = _LLAMA | _in_layers("self_attention.", "self_attn.", {"q_layernorm": "q_norm", "k_layernorm": "k_norm"})
MOE = _in_layers("mlp.", "mlp.", {"router": "gate"}) | _in_layers("mlp.experts.", "mlp.experts.*.", _MLP)
_MIXTRAL_MOE: Names = {
    "router": "gate",
    "experts.linear_fc1": ("experts.*.w1", "experts.*.w3"),
    "experts.linear_fc2": "experts.*.w2",
}
_LATENT_ATTENTION = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
_DEEPSEEK = {
    **_DECODER,
    **MOE,
    **_in_layers("self_attention.", "self_attn.", _LATENT_ATTENTION),
    **_in_layers("mlp.shared_experts.", "mlp.shared_experts.", _MLP),
    **_in_layers("mlp.router.", "mlp.gate.", {"expert_bias": "e_score_correction_bias"}),
}

ARCHITECTURES = {
    architecture.model_type: architecture
    for architecture in (
        Architecture("llama", _LLAMA, families.llama),
        Architecture("mistral", _LLAMA, families.mistral),
        Architecture("qwen2", _LLAMA, families.qwen2),
        Architecture("qwen3", _QWEN3, families.qwen3),
        Architecture("mixtral", _LLAMA | _in_layers("mlp.", "block_sparse_moe.", _MIXTRAL_MOE), families.mixtral),
        Architecture("qwen3_moe", _QWEN3 | MOE, families.qwen3_moe),
        Architecture("deepseek_v3", _DEEPSEEK, families.deepseek_v3),
    )
}


def register_architecture(
    model_type: str,
    *,
    like: str,
    names: Names | None = None,
    settings: Callable[[Any], Settings] | None = None,
    ignored: Iterable[str] = (),
) -> None:
    """Teach `load_hf` and `export` a `model_type` by how it differs from a known one, whose config class reads it.

    Args:
        names: more entries for the table, such as {"decoder.layers.*.mlp.linear_fc2": "model.layers.*.mlp.out"}.
            `linear_qkv` takes three names, and a gated `linear_fc1` two.
        settings: takes the model's config, and returns Megatron settings that replace those of `like`.
        ignored: wildcards over the tensors of a checkpoint that the Megatron model has no use for.
    """
    require_one_of("architecture", like, ARCHITECTURES)
    if isinstance(ignored, str):
        raise QuantizationError(f"ignored takes a list of wildcards, such as [{ignored!r}].")
    base = ARCHITECTURES[like]
    ARCHITECTURES[model_type] = Architecture(
        base.model_type,
        {**base.names, **(names or {})},
        lambda config: base.settings(config) | (settings(config) if settings else {}),
        (*base.ignored, *ignored),
    )
