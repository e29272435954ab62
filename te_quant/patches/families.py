"""Which family a module belongs to, and which modules multiply where no patch can reach."""

from torch import Tensor, nn

from te_quant.patches.fused_experts import FusedExperts
from te_quant.patches.layer import Layer
from te_quant.patches.local_linear import LocalLinear
from te_quant.patches.te_grouped_linear import TEGroupedLinear
from te_quant.patches.te_layernorm_linear import TELayerNormLinear
from te_quant.patches.te_layernorm_mlp import TELayerNormMLP
from te_quant.patches.te_linear import TELinear
from te_quant.patches.te_releases import is_grouped_tensor
from te_quant.patches.torch_layers import Conv1D, Embedding, Router, TorchLinear
from te_quant.structure import Model, Place, is_a, is_from, is_sharded, walk
from te_quant.weights.fsdp import shards
from te_quant.weights.offload import offload_hook
from te_quant.weights.whereabouts import shape_of

FAMILIES: tuple[type[Layer], ...] = (
    TELinear,
    TELayerNormLinear,
    TELayerNormMLP,
    TEGroupedLinear,
    LocalLinear,
    TorchLinear,
    Conv1D,
    FusedExperts,
    Embedding,
    Router,
)

_OP_FUSER = "Transformer Engine's op fuser bypasses its forward pass; turn the op fuser off"
_INFERENCE = "Megatron's inference layers bypass its forward pass; build the model with a training layer spec"

# A module of one of these classes reads its own or its children's weights directly.
_BYPASSES = {
    "transformer_engine.FusibleOperation": _OP_FUSER,
    "megatron.TEFusedMLP": _OP_FUSER,
    "megatron.FusedSharedExpertMLP": _OP_FUSER,
    "megatron.InferenceGroupedMLP": _INFERENCE,
    "megatron.HyperConnectionModule": "Megatron's hyper-connections read its weight directly; turn them off",
    "megatron.GroupedMLP": "the legacy GroupedMLP has no linear layers; turn moe_use_legacy_grouped_gemm off",
    "torch.MultiheadAttention": "nn.MultiheadAttention reads its weights directly; use nn.Linear projections",
    "torch.TransformerEncoderLayer": "nn.TransformerEncoderLayer's fast path reads its weights directly; use another",
}


def family_of(module: nn.Module) -> type[Layer] | None:
    if is_a(module, "transformer_engine.FusibleOperation"):  # some are named as TE's modules are
        return None
    return next((family for family in FAMILIES if family.takes(module)), None)


def gemm_places(model: Model) -> list[Place]:
    """`walk`, with a module that has several GEMMs replaced by a place for each."""
    places = []
    for place in walk(model):
        gemms = family.gemms(place.module) if (family := family_of(place.module)) else ()
        places += [Place(f"{place.name}.{gemm}".lstrip("."), place.module, place, gemm) for gemm in gemms] or [place]
    return places


def has_matrix(module: nn.Module) -> bool:
    return any(len(shape_of(parameter)) > 1 for parameter in module.parameters(recurse=False))


def _is_captured(module: nn.Module) -> bool:
    """By `make_graphed_callables`, or by Megatron, through Transformer Engine or on its own."""
    if "make_graphed_forward" in getattr(vars(module).get("forward"), "__qualname__", ""):
        return True
    if not is_from(module, "megatron"):
        return False
    runners = (runner for manager in module.children() for runner in vars(manager).get("cudagraph_runners", ()))
    lists = (getattr(module, name, None) for name in ("te_cuda_graphs", "cuda_graphs"))  # the second in 0.16
    return any(lists) or any(runner.fwd_graph is not None for runner in runners)


def bypass(place: Place) -> str | None:
    """Why quantizers on this module would never run, and the remedy."""
    for around in (place, *place.ancestors()):
        for name, reason in _BYPASSES.items():
            if is_a(around.module, name):
                return reason
        if getattr(around.module, "_with_fused_impl", False):
            return _OP_FUSER
        if getattr(offload_hook(around.module), "place_submodules", False):
            return "accelerate brings in its weights with a whole block's; dispatch without preload_module_classes"
        if _is_captured(around.module):
            return "a CUDA graph of it was captured unquantized; prepare the model before that"
    if place.leaf == "dt_proj" and is_from(place.parent and place.parent.module, "transformers"):
        return "Mamba's mixer reads its weight directly; use another model"
    config = getattr(place.module, "config", None)
    if place.inside("megatron.MoELayer") and getattr(config, "moe_megakernel_backend", None):
        return "the MoE megakernel bypasses its forward pass; turn moe_megakernel_backend off"
    if place.leaf == "linear_kv_up_proj" and (
        place.inside("megatron.AbsorbedMLASelfAttention") or getattr(config, "cache_mla_latents", False)
    ):
        return "absorbed MLA reads its weight directly; use unabsorbed MLA"
    if place.leaf == "linear_q_up_proj" and getattr(config, "use_fused_mla_q_uproj", False):
        return "the fused MLA up-projection reads its weight directly; turn use_fused_mla_q_uproj off"
    if (family := family_of(place.module)) is None:
        fused_experts = place.has_role("experts")
        return (
            f"{type(place.module).__name__} holds its experts in a layout of its own; use linear layers"
            if fused_experts
            else None
        )
    by_fsdp = {shard.record.sharded_param for shard in shards([place.module]) if not shard.record.is_dtensor}
    for weight in place.module.parameters(recurse=False):
        plain = type(weight) in (nn.Parameter, Tensor) or is_grouped_tensor(weight) or weight in by_fsdp
        if not plain and not getattr(place.module, "primary_weights_in_fp8", False):
            return f"its parameters are of type {type(weight).__name__}, and only plain ones are supported"
        if (is_sharded(place.module) and not family.shardable) or getattr(weight, "is_gtp_weight_remat", False):
            return "its parameters are sharded over data-parallel ranks, which is not supported"
    return None
