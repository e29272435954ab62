"""Megatron's own `GPTModel`, DDP and optimizer, put together in one parallel layout."""

import warnings
from dataclasses import dataclass, fields
from functools import partial
from inspect import signature
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.megatron.blueprint import BLUEPRINT, Blueprint
from te_quant.megatron.runtime import Runtime


@dataclass(frozen=True)
class Layout:
    """How the model is spread over ranks. Data parallelism takes the ranks that are left."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    cp: int = 1
    virtual_stages: int | None = None

    def activate(self, seed: int) -> dict[str, Any]:
        """Make Megatron's process groups, and return the settings of `TransformerConfig` that go with them."""
        etp, world = self.etp or self.tp, dist.get_world_size()
        for sizes, ranks in (("TP x PP x CP", self.tp * self.pp * self.cp), ("TP x PP x EP", etp * self.pp * self.ep)):
            if world % ranks:
                raise QuantizationError(
                    f"{sizes} is {ranks}, which does not divide the {world} running process(es); "
                    f"start a multiple of {ranks} with torchrun --nproc-per-node."
                )
        sizes_by_name = {
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "virtual_pipeline_model_parallel_size": self.virtual_stages,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": etp,
        }
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes_by_name)
        seed += 100 * parallel_state.get_pipeline_model_parallel_rank()
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
        return {**sizes_by_name, "sequence_parallel": self.tp > 1}


def llama_config(runtime: Runtime, **settings: Any) -> TransformerConfig:
    """RMSNorm, SwiGLU, no bias and no dropout, with the fast paths that the runtime has. `settings` override."""
    dtype = settings.pop("params_dtype", runtime.dtype)
    fused = runtime.gpu and runtime.transformer_engine
    defaults = {
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "gradient_accumulation_fusion": runtime.transformer_engine,
        "bias_activation_fusion": fused,
        "apply_rope_fusion": fused,
        "finalize_model_grads_func": finalize_model_grads,
    }
    if settings.get("num_moe_experts"):
        defaults["moe_token_dispatcher_type"] = "alltoall"
        defaults["moe_grouped_gemm"], defaults["moe_permute_fusion"] = runtime.transformer_engine, fused
    return settings.pop("config_class", TransformerConfig)(**defaults | settings)


class _RMSNorm(nn.RMSNorm):
    """Megatron's own fallback refuses sequence parallelism, for want of this one tag."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class _LatentAttention(nn.Module):
    """Megatron's own core attention cannot take MLA's values, which are narrower than its keys."""

    def __init__(self, config: TransformerConfig, softmax_scale: float, **unused: Any) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise QuantizationError("context parallelism needs Transformer Engine's attention.")
        self.scale = softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)


def build_gpt(
    runtime: Runtime,
    config: TransformerConfig,
    vocabulary: int,
    sequence_length: int,
    *,
    tied: bool = False,
    core_attention: type | None = None,
    **arguments: Any,
) -> list[GPTModel]:
    """This rank's pipeline chunks, not yet wrapped. `arguments` are those of `GPTModel`."""
    arguments = {"share_embeddings_and_output_weights": tied, "position_embedding_type": "rope"} | arguments
    if core_attention is None and not (runtime.gpu and runtime.transformer_engine):
        core_attention = _LatentAttention if config.multi_latent_attention else DotProductAttention
    stages = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(stages) if stages else [None]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about absent optional packages, and about GPTModel's successor
            spec = get_gpt_decoder_block_spec(config, runtime.transformer_engine, "RMSNorm", vp_stage=stage)
            _adapt(spec, core_attention)
            # The output layer is not TE's, and would need Apex to fuse its weight gradient.
            with mock.patch.object(tensor_parallel.layers, "_grad_accum_fusion_available", True):
                chunk = GPTModel(
                    config,
                    spec,
                    vocabulary,
                    sequence_length,
                    pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
                    post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
                    vp_stage=stage,
                    **arguments,
                )
        if chunk.post_process:
            chunk.output_layer.gradient_accumulation_fusion = False
        for name, parameter in chunk.named_parameters():
            if ".experts." in name and config.expert_tensor_parallel_size > 1:
                parameter.tensor_model_parallel = True  # or 0.16 leaves these shards out of the gradient norm
        chunks.append(chunk.to(runtime.device))
    return chunks


def build_like(runtime: Runtime, blueprint: Blueprint, **settings: Any) -> list[GPTModel]:
    """Chunks of a Hugging Face model's architecture. `settings` add the layout and whatever training needs."""
    ours = dict(blueprint.settings)
    latent = ours.get("multi_latent_attention")
    if latent:
        ours["apply_rope_fusion"] = False  # MLA's fused kernel is for YaRN alone
    if ours.get("moe_router_enable_expert_bias"):
        ours |= {"moe_router_dtype": "fp32", "moe_router_bias_update_rate": 0.0}
    if ours.get("add_bias_linear"):
        ours["bias_activation_fusion"] = False
    ours |= settings
    config_class = MLATransformerConfig if latent else TransformerConfig
    known = {field.name for field in fields(config_class)}
    arguments = {name: ours[name] for name in signature(GPTModel.__init__).parameters if name in ours}
    yarn = {name: value for name, value in ours.items() if name.startswith("yarn_")}
    ours = {name: value for name, value in ours.items() if name in known or name not in arguments | yarn}
    try:
        config = llama_config(runtime, config_class=config_class, **ours)
    except (ValueError, AssertionError) as error:
        raise QuantizationError(f"Megatron cannot build {blueprint.label} in this layout: {error}") from error
    vars(config).update(yarn)  # `GPTModel` looks for them there, though they are no fields
    vocabulary = blueprint.vocabulary + -blueprint.vocabulary % config.tensor_model_parallel_size
    chunks = build_gpt(runtime, config, vocabulary, blueprint.positions, **arguments)
    for chunk in chunks:
        vars(chunk)[BLUEPRINT] = blueprint
        if chunk.post_process and vocabulary > blueprint.vocabulary:
            chunk.output_layer.register_forward_hook(partial(_hide_padding, blueprint.vocabulary))
    return chunks


def _hide_padding(vocabulary: int, layer: Any, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    """Tokens that only fill up the vocabulary would take a share of the softmax, which would depend on the layout."""
    logits, bias = output
    first = 0 if logits.shape[-1] == layer.output_size else layer.tp_group.rank() * logits.shape[-1]
    padding = torch.arange(first, first + logits.shape[-1], device=logits.device) >= vocabulary
    return logits.masked_fill(padding, torch.finfo(logits.dtype).min / 2), bias


def _adapt(spec: Any, core_attention: type | None) -> None:
    holders = [spec]
    for layer in spec.layer_specs:
        attention = layer.submodules.self_attention.submodules
        attention.core_attention = core_attention or attention.core_attention
        holders += [layer.submodules, attention]
    for holder in holders:
        fallbacks = [name for name, part in vars(holder).items() if getattr(part, "__name__", "") == "WrappedTorchNorm"]
        vars(holder).update(dict.fromkeys(fallbacks, _RMSNorm))


def wrap(chunks: list[GPTModel], **ddp_settings: Any) -> list[DistributedDataParallel]:
    """Megatron's mixed-precision and data-parallel wrappers, with FP32 gradients."""
    config = chunks[0].config
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **ddp_settings)
    model = [
        DistributedDataParallel(config, ddp, Float16Module(config, chunk) if config.bf16 or config.fp16 else chunk)
        for chunk in chunks
    ]
    if ddp.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in model] if len(model) > 1 else model[0].no_sync
    return model


def build_optimizer(model: list[DistributedDataParallel], **settings: Any) -> Any:
    config, ddp = model[0].config, model[0].ddp_config
    precision = {"bf16": config.bf16, "fp16": config.fp16, "params_dtype": config.params_dtype}
    sharding = {name: getattr(ddp, name) for name in ("use_distributed_optimizer", "overlap_param_gather")}
    return get_megatron_optimizer(OptimizerConfig(**precision, **sharding, **settings), model)
