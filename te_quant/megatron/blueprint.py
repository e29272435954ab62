"""A Hugging Face config with what it means in Megatron, and whether a Megatron model agrees with it."""

from copy import deepcopy
from math import isclose
from pathlib import Path
from typing import Any

from te_quant.errors import QuantizationError
from te_quant.megatron.architectures import ARCHITECTURES
from te_quant.megatron.settings import Settings, comparable
from te_quant.structure import Model, chunks, is_a, unwrap
from te_quant.weights.checkpoint import Location, locate, read_config

BLUEPRINT = "_te_quant_blueprint"
"""Where a Megatron model remembers the Hugging Face model that it was built like or filled from."""


class Blueprint:
    """`config` holds what `config.json` does, and `folder` is where that lies, if anywhere."""

    def __init__(self, config: dict[str, Any], folder: Path | None = None) -> None:
        from transformers import CONFIG_MAPPING

        self.config, self.folder = config, folder
        self.label = str(folder / "config.json") if folder else f"a {config['model_type']} model"
        if not isinstance(model_type := config.get("model_type"), str) or model_type not in ARCHITECTURES:
            raise QuantizationError(
                f"{self.label}: no mapping to Megatron is known for the model_type {model_type!r}, only for "
                f"{', '.join(ARCHITECTURES)}; add one with te_quant.megatron.register_architecture."
            )
        architecture = ARCHITECTURES[model_type]
        self.names, self.ignored = architecture.names, architecture.ignored
        try:
            parsed: Any = CONFIG_MAPPING[architecture.model_type].from_dict(deepcopy(config))
            self.settings = architecture.settings(parsed)
        except Exception as error:  # transformers' validation raises errors of many kinds
            raise QuantizationError(f"{self.label}: {' '.join(str(error).split()).rstrip('.')}.") from error
        self.vocabulary: int = parsed.vocab_size
        self.positions: int = parsed.max_position_embeddings
        self.tied: bool = self.settings["share_embeddings_and_output_weights"]

    @staticmethod
    def read(location: Location) -> "Blueprint":
        folder = locate(location, weights=False)
        return Blueprint(read_config(folder), folder)

    @staticmethod
    def describing(settings: Settings) -> "Blueprint":
        """The nearest architecture to a Megatron model that came from no Hugging Face model."""
        return Blueprint(_config_of(comparable(settings)))

    def fewest_parameters(self) -> int:
        """Those of the embedding, and of one matrix in each layer's attention and MLP."""
        settings = self.settings
        attention = settings["num_attention_heads"] * (settings.get("kv_channels") or settings["v_head_dim"])
        mlp = settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"]
        return settings["hidden_size"] * (self.vocabulary + settings["num_layers"] * (attention + mlp))

    def require(self, settings: Settings) -> None:
        """Raise unless a Megatron model with these settings computes what this config says."""
        needed, found = comparable(self.settings), comparable(settings)
        wrong = [name for name in needed if not _same(needed[name], found.get(name))]
        if wrong:
            differences = "; ".join(f"{name} is {found.get(name)!r}, not {needed[name]!r}" for name in wrong)
            remedy = "build it with those settings" if self.folder else "name its Hugging Face model as the source"
            raise QuantizationError(f"the Megatron model differs from {self.label} ({differences}); {remedy}.")


def _same(left: object, right: object) -> bool:
    if isinstance(left, int | float) and isinstance(right, int | float):
        return isclose(left, right, rel_tol=1e-5)
    return left == right


def settings_of(model: Model) -> Settings:
    """What a `GPTModel` was built with."""
    gpt: Any = unwrap(chunks(model)[0])
    if not is_a(gpt, "megatron.GPTModel"):
        raise QuantizationError(f"only Megatron's GPTModel maps to Hugging Face, not {type(gpt).__name__}.")
    names = "share_embeddings_and_output_weights", "position_embedding_type", "rotary_base", "rotary_percent"
    settings = {name: getattr(gpt, name) for name in (*names, "vocab_size")} | vars(gpt.config)
    settings |= {"seq_length": gpt.max_sequence_length, "rope_scaling": gpt.rotary_scaling}
    if (rotary := getattr(gpt, "rotary_pos_emb", None)) is not None:
        settings["seq_len_interpolation_factor"] = rotary.seq_len_interpolation_factor
        if gpt.rotary_scaling:  # Megatron forgets the factor, by which it has divided the lowest frequency
            lowest = gpt.rotary_base ** (1 / len(rotary.inv_freq) - 1)
            settings["rope_scaling_factor"] = round(lowest / rotary.inv_freq[-1].item(), 3)
    return settings


def _config_of(settings: Settings) -> dict[str, Any]:
    config = {
        "vocab_size": settings["vocab_size"],
        "max_position_embeddings": settings["seq_length"],
        "num_hidden_layers": settings["num_layers"],
        "hidden_size": settings["hidden_size"],
        "intermediate_size": settings.get("ffn_hidden_size") or settings["moe_ffn_hidden_size"],
        "num_attention_heads": settings["num_attention_heads"],
        "num_key_value_heads": settings["num_query_groups"],
        "head_dim": settings["kv_channels"],
        "hidden_act": "silu",
        "rms_norm_eps": settings["layernorm_epsilon"],
        "rope_theta": float(settings["rotary_base"]),
        "tie_word_embeddings": settings["share_embeddings_and_output_weights"],
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if settings["num_moe_experts"] and settings["qk_layernorm"]:
        model_type, name = "qwen3_moe", "Qwen3Moe"
        config["num_experts"], config["num_experts_per_tok"] = settings["num_moe_experts"], settings["moe_router_topk"]
        config["moe_intermediate_size"] = settings["moe_ffn_hidden_size"]
        config["norm_topk_prob"] = not settings.get("moe_router_pre_softmax")
        config["mlp_only_layers"] = [layer for layer, sparse in enumerate(settings["moe_layer_freq"]) if not sparse]
    elif settings["num_moe_experts"]:
        model_type, name = "mixtral", "Mixtral"
        config["num_local_experts"] = settings["num_moe_experts"]
        config["num_experts_per_tok"] = settings["moe_router_topk"]
    elif settings["qk_layernorm"]:
        model_type, name = "qwen3", "Qwen3"
    elif settings["add_qkv_bias"] and not settings["add_bias_linear"]:
        model_type, name = "qwen2", "Qwen2"
    else:
        model_type, name = "llama", "Llama"
        config["attention_bias"] = config["mlp_bias"] = settings["add_bias_linear"]
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, **config}
