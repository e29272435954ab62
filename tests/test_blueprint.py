"""Which Hugging Face configs Megatron can compute, and which Megatron settings equal them."""

import pytest

from te_quant import QuantizationError
from te_quant.megatron import register_architecture
from te_quant.megatron.blueprint import Blueprint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "no 'dynamic' rotary scaling"),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 1024}}, "embeddings=1024"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"attention_bias": True}, "one switch for both"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("qwen3", {"attention_bias": True}, "attention_bias is True"),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5}}, "attention_factor=1.5"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave is False"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, "rms_norm_eps is 1e-05"),
        ("deepseek_v3", {"topk_group": 2}, "by its best 2, and Megatron would .* = 4"),
        ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "no 'linear' rotary scaling"),
        ("gpt2", {}, "register_architecture"),
    ],
)
def test_what_megatron_would_get_wrong_is_refused(model_type, config, message):
    with pytest.raises(QuantizationError, match=message):
        Blueprint({"model_type": model_type, **config})


@pytest.mark.parametrize(
    ("model_type", "config", "same", "other"),
    [
        ("mixtral", {}, {"moe_layer_freq": [1] * 32, "ffn_hidden_size": 7}, {"moe_layer_freq": 2}),
        ("mixtral", {}, {"moe_router_topk_scaling_factor": 1.0}, {"moe_router_pre_softmax": True}),
        ("qwen3_moe", {}, {"moe_router_load_balancing_type": "none"}, {"moe_router_load_balancing_type": "sinkhorn"}),
        ("mistral", {}, {"window_size": [4095, 0], "window_attn_skip_freq": [1] * 32}, {"window_attn_skip_freq": 2}),
        ("qwen2", {"sliding_window": 99}, {"window_size": None}, {"rotary_interleaved": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"add_qkv_bias": True}, {"softmax_scale": 0.1}),
        ("deepseek_v3", {"rope_scaling": YARN}, {"moe_router_pre_softmax": True}, {"mscale_all_dim": 1.0}),
    ],
)
def test_settings_are_compared_by_their_effect(model_type, config, same, other):
    blueprint = Blueprint({"model_type": model_type, **config})
    blueprint.require(blueprint.settings | same)
    with pytest.raises(QuantizationError, match=f"{next(iter(other))} is"):
        blueprint.require(blueprint.settings | other)


def test_an_architecture_must_be_like_a_known_one():
    with pytest.raises(QuantizationError, match="did you mean 'llama'"):
        register_architecture("alpaca", like="lama")
