"""What a Hugging Face config means in Megatron's terms: fields of `TransformerConfig`, and arguments of `GPTModel`.

Only settings that decide the model's function are here, and none that only decide how it trains.
"""

from typing import Any

from torch import nn

from te_quant.errors import QuantizationError

Settings = dict[str, Any]

NEUTRAL: Settings = {
    **dict.fromkeys(("softmax_scale", "attn_logit_softcapping", "no_rope_freq", "seq_len_interpolation_factor")),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "window_size")),
    **dict.fromkeys(("experimental_attention_variant", "num_moe_experts", "moe_router_group_topk")),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_router_topk_scaling_factor")),
    **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")),
    **dict.fromkeys(("add_bias_linear", "add_qkv_bias", "qk_layernorm", "qk_l2_norm", "attention_output_gate"), False),
    **dict.fromkeys(("multi_latent_attention", "rotary_interleaved", "rope_scaling", "use_mup"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "moe_apply_probs_on_input"), False),
    **dict.fromkeys(("moe_router_pre_softmax", "moe_router_enable_expert_bias", "moe_shortcut_connection"), False),
    "moe_router_force_load_balancing": False,
    "moe_router_score_function": "softmax",
    "softmax_type": "vanilla",
    "glu_linear_offset": 0.0,
    "rotary_percent": 1.0,
}
"""What a Megatron model must have where an architecture says nothing. Some exist in newer releases only."""


def llama(config: Any) -> Settings:
    if config.attention_bias != config.mlp_bias:
        raise QuantizationError("attention_bias differs from mlp_bias, and Megatron has one switch for both")
    return _decoder(config) | _attention(config) | {"add_bias_linear": config.mlp_bias}


def mistral(config: Any) -> Settings:
    return _decoder(config) | _attention(config) | _window(config)


def qwen2(config: Any) -> Settings:
    return mistral(config) | {"add_qkv_bias": True}


def qwen3(config: Any) -> Settings:
    _require(config, attention_bias=False)
    return mistral(config) | {"qk_layernorm": True}


def mixtral(config: Any) -> Settings:
    return mistral(config) | _experts(config, config.intermediate_size, [True] * config.num_hidden_layers)


def qwen3_moe(config: Any) -> Settings:
    layers, step = range(config.num_hidden_layers), config.decoder_sparse_step
    sparse = [layer not in config.mlp_only_layers and (layer + 1) % step == 0 for layer in layers]
    experts = _experts(config, config.moe_intermediate_size, sparse)
    return qwen3(config) | experts | {"moe_router_pre_softmax": not config.norm_topk_prob}


def deepseek_v3(config: Any) -> Settings:
    _require(config, attention_bias=False, rope_interleave=True, num_key_value_heads=config.num_attention_heads)
    _require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    _require(config, norm_topk_prob=config.num_experts_per_tok > 1)
    _require(config, rms_norm_eps=1e-6)  # which the latent norms have in any case, and Megatron has one for all
    sparse = [layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers)]
    settings = {
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts or None,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }
    if config.topk_group != config.n_group:
        if (counted := config.num_experts_per_tok // config.topk_group) != 2:
            raise QuantizationError(
                "the model ranks a group of experts by its best 2, and Megatron would by its best "
                f"num_experts_per_tok // topk_group = {counted}"
            )
        settings |= {"moe_router_num_groups": config.n_group, "moe_router_group_topk": config.topk_group}
    experts = _experts(config, config.moe_intermediate_size, sparse)
    return _decoder(config) | _latent_attention(config) | experts | settings


def _require(config: Any, **supported: Any) -> None:
    for name, value in supported.items():
        if (found := getattr(config, name, value)) != value:
            raise QuantizationError(f"{name} is {found!r}, and Megatron computes this model with {value!r} only")


def _require_rope(rope: dict[str, Any], **supported: Any) -> None:
    for name, value in supported.items():
        if (found := rope.get(name, value)) != value:
            raise QuantizationError(f"its rotary embedding has {name}={found!r}, and Megatron's has {value!r} only")


def _decoder(config: Any) -> Settings:
    _require(config, hidden_act="silu")
    _require_rope(config.rope_parameters, partial_rotary_factor=1.0)
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": config.rope_parameters["rope_theta"],
    }


def _attention(config: Any) -> Settings:
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {"num_query_groups": config.num_key_value_heads, "kv_channels": head}
    match (rope := config.rope_parameters)["rope_type"]:
        case "default":
            return settings
        case "linear":
            return settings | {"seq_len_interpolation_factor": rope["factor"]}
        case "llama3":
            _require_rope(rope, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=8192)
            return settings | {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    yarn = _yarn(config) | {"correction_range_round_to_int": rope.get("truncate", True)}
    return settings | {"position_embedding_type": "yarn"} | {f"yarn_{name}": value for name, value in yarn.items()}


def _latent_attention(config: Any) -> Settings:
    settings = {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
    }
    if (rope := config.rope_parameters)["rope_type"] == "default":
        return settings | {"rope_type": "rope", "mscale_all_dim": 0.0}  # which scales the softmax even without YaRN
    _require_rope(rope, truncate=True)
    if rope.get("mscale_all_dim") and not rope.get("mscale"):
        raise QuantizationError("its rotary embedding has mscale_all_dim without mscale, and Megatron's needs both")
    return settings | {"rope_type": "yarn"} | _yarn(config)


def _yarn(config: Any) -> Settings:
    rope = config.rope_parameters
    if rope["rope_type"] != "yarn":
        raise QuantizationError(f"Megatron has no {rope['rope_type']!r} rotary scaling for this kind of attention")
    _require_rope(rope, attention_factor=None)
    original, both = rope["original_max_position_embeddings"], rope.get("mscale") and rope.get("mscale_all_dim")
    return {
        "rotary_scaling_factor": rope["factor"] or config.max_position_embeddings / original,
        "original_max_position_embeddings": original,
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "mscale": rope["mscale"] if both else 1.0,
        "mscale_all_dim": rope["mscale_all_dim"] if both else 0.0,
    }


def _window(config: Any) -> Settings:
    """Hugging Face counts the token itself, and Megatron only those before it."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sliding = [int(kind == "sliding_attention") for kind in kinds]
    if config.sliding_window is None or not any(sliding):
        return {}
    return {"window_size": (config.sliding_window - 1, 0), "window_attn_skip_freq": None if all(sliding) else sliding}


def _experts(config: Any, width: int, sparse: list[bool]) -> Settings:
    return {
        "num_moe_experts": config.num_local_experts,
        "moe_ffn_hidden_size": width,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_layer_freq": 1 if all(sparse) else [int(layer) for layer in sparse],
    }


def comparable(settings: Settings) -> Settings:
    """The same settings, in one spelling where Megatron has several, and without those that have no effect."""
    result, layers = NEUTRAL | settings, range(settings["num_layers"])
    sparse, sliding = result.get("moe_layer_freq", 1), result.get("window_attn_skip_freq")
    if isinstance(sparse, int):
        sparse = [layer % sparse == 0 for layer in layers]
    if not isinstance(sliding, list):
        sliding = [sliding is None or (layer + 1) % sliding != 0 for layer in layers]
    result["moe_layer_freq"] = [int(bool(result["num_moe_experts"] and flag)) for flag in sparse]
    result["window_attn_skip_freq"] = [int(bool(result["window_size"] and flag)) for flag in sliding]
    result["window_size"] = result["window_size"] and tuple(result["window_size"])
    result["add_qkv_bias"] = result["add_qkv_bias"] or result["add_bias_linear"]
    result["moe_router_topk_scaling_factor"] = result["moe_router_topk_scaling_factor"] or 1.0
    result["activation_func"] = getattr(result["activation_func"], "__name__", result["activation_func"])
    if result["multi_latent_attention"]:
        result["attention_latent_norm_epsilon"] = (
            result.get("attention_latent_norm_epsilon") or result["layernorm_epsilon"]
        )
    if result.get("moe_router_load_balancing_type") != "sinkhorn":  # which chooses experts in its own way
        result["moe_router_load_balancing_type"] = None
    if result["moe_router_group_topk"] == result.get("moe_router_num_groups"):
        result["moe_router_group_topk"] = None
    if result["moe_router_score_function"] != "softmax":
        del result["moe_router_pre_softmax"]
    if all(result["moe_layer_freq"]):
        del result["ffn_hidden_size"]
    return result
