"""Small Megatron models, and what one rank makes of them."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MLATransformerConfig
from torch import nn

import te_quant as tq
from te_quant.megatron import training_state
from te_quant.megatron.gpt import Layout, build_gpt, llama_config, wrap
from te_quant.megatron.steps import global_mean, run_batch
from te_quant.patches.layer import layers
from tests.ranks.conftest import RUNTIME

VOCABULARY, LENGTH, TRIALS = 128, 8, 3

MOE = {"num_layers": 2, "num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 64}
MODELS = {
    "dense": {"num_layers": 4, "num_query_groups": 2},
    "biased": {"num_layers": 2, "add_bias_linear": True, "gated_linear_unit": False},
    "tied": {"num_layers": 2},
    "moe": MOE | {"moe_shared_expert_intermediate_size": 64},
    "sequential": MOE | {"moe_grouped_gemm": False},
    "mla": {"num_layers": 2, "config_class": MLATransformerConfig, "multi_latent_attention": True, "rope_type": "rope"}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16},
}


class GatheringAttention(nn.Module):
    """Causal attention for what Megatron's own cannot do without a GPU: context parallelism, and MLA's head sizes."""

    def __init__(self, config, **unused):
        super().__init__()

    def forward(self, query, key, value, *unused, **also_unused):
        group = parallel_state.get_context_parallel_group()
        pieces = torch.arange(LENGTH, device=query.device).chunk(2 * group.size())
        positions = [torch.cat((pieces[rank], pieces[-1 - rank])) for rank in range(group.size())]
        if group.size() > 1:
            key, value = (gather_from_sequence_parallel_region(part.contiguous(), group=group) for part in (key, value))
        visible = positions[group.rank()][:, None] >= torch.cat(positions)
        heads = [part.permute(1, 2, 0, 3) for part in (query, key, value)]
        output = nn.functional.scaled_dot_product_attention(*heads, visible, enable_gqa=True)
        return output.permute(2, 0, 1, 3).flatten(2)


def build(kind, layout=Layout(), seed=0, **settings):  # noqa: B008
    """Unwrapped chunks."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "ffn_hidden_size": 128, "init_method_std": 0.1}
    plain = {"params_dtype": torch.float32, "bias_activation_fusion": False, "apply_rope_fusion": False}
    config = llama_config(RUNTIME, **sizes | plain | MODELS[kind] | layout.activate(seed) | settings)
    attention = GatheringAttention if kind == "mla" or layout.cp > 1 else None
    return build_gpt(RUNTIME, config, VOCABULARY, LENGTH, tied=kind == "tied", core_attention=attention)


def batch(seed):
    return torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(seed))


def forward_loop(model):
    for seed in (100, 101):
        run_batch(model, batch(seed), 1)


def loss(model, seed=0):
    return global_mean(run_batch(model, batch(seed), 1))


def parameters(model):
    return [parameter for chunk in model for parameter in chunk.parameters()]


def gradients(model, seed):
    """One step's loss and whole gradients."""
    for chunk in model:
        chunk.zero_grad_buffer()
    with tq.reuse_weights(model):
        mean = global_mean(run_batch(model, batch(seed), 1, backward=True))
    for chunk in model:
        for buffer in (
            chunk.buffers + chunk.expert_parallel_buffers if chunk.ddp_config.use_distributed_optimizer else []
        ):
            for bucket in buffer.buckets:
                group = buffer.data_parallel_group
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group)
    return mean, [parameter.main_grad.clone() for parameter in parameters(model)]


def quantized_weights(model):
    """Every parameter as the GEMMs see it."""
    values = {}
    for layer in layers(model):
        if layer.matrices() and (weight := layer.quantizers.weight(layer.weights())):
            values |= zip(layer.matrices(), weight.value().view(-1, *layer.shape()), strict=True)
    return [values.get(parameter, parameter).detach().clone() for parameter in parameters(model)]


def extents(model):
    return {
        (layer.place.shared_name, kind): layer.quantizers.extent(kind).cpu()
        for layer in layers(model)
        for kind in layer.quantizers.calibrated_kinds
    }


def save_as_weights(values, carrier, path):
    """Megatron's own resharding carries any per-parameter values from one layout to another."""
    for parameter, value in zip(parameters(carrier), values, strict=True):
        parameter.data.copy_(value)
    path.mkdir(parents=True, exist_ok=True)
    training_state.save(path, carrier)


def load_as_weights(carrier, path):
    training_state.load(path, carrier)
    return [parameter.detach().clone() for parameter in parameters(carrier)]


@dataclass(frozen=True)
class Subject:
    """A model and a recipe. `reference_recipe` is what one rank must run to get the same result, if that differs."""

    kind: str
    name: str
    recipe: tq.Recipe
    reference_recipe: tq.Recipe | None = None
    dtype: torch.dtype = torch.float32

    def __str__(self):
        return f"{self.kind}-{self.name}"


def save_reference(subject, folder):
    folder = folder / str(subject)
    chunks, carrier = build(subject.kind, params_dtype=subject.dtype), build(subject.kind)
    save_as_weights(parameters(chunks), carrier, folder / "weights")
    model = tq.quantize(wrap(chunks), subject.reference_recipe or subject.recipe, forward_loop)
    save_as_weights(quantized_weights(model), carrier, folder / "quantized")
    losses = []
    for seed in range(TRIALS):
        mean, values = gradients(model, seed)
        save_as_weights(values, carrier, folder / f"gradients{seed}")
        losses.append(mean)
    torch.save({"extents": extents(model), "losses": losses}, folder / "numbers.pt")


def worst(error):
    error = torch.tensor(float(error), device=RUNTIME.device).nan_to_num(1e9)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    return error.item()


def everywhere(condition):
    """Ranks must fail together, or the next test would start on some of them only."""
    return worst(not condition) == 0


def all_equal(left, right):
    return everywhere(all(torch.equal(a, b.to(a.dtype)) for a, b in zip(left, right, strict=True)))
