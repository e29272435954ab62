"""Megatron's options under which a layer's weight is multiplied where no patch can reach."""

from types import SimpleNamespace

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.moe import experts

import te_quant as tq
from tests.ranks.conftest import RUNTIME
from tests.ranks.models import build

pytestmark = pytest.mark.ranks(2)


def test_the_legacy_grouped_mlp_is_refused(monkeypatch):
    if not hasattr(experts, "GroupedMLP"):
        pytest.skip("this Megatron has none")
    monkeypatch.setattr(experts.gg, "assert_grouped_gemm_is_available", lambda: None)  # a CUDA extension
    chunks = build("moe", moe_grouped_gemm=True, moe_use_legacy_grouped_gemm=True)
    with pytest.raises(tq.QuantizationError, match=r"layers\.0\.mlp\.experts: the legacy GroupedMLP"):
        tq.prepare(chunks, "nvfp4")
    tq.prepare(chunks, tq.Recipe.preset("nvfp4", skip=["experts"]))


@pytest.mark.skipif(not RUNTIME.transformer_engine, reason="needs Transformer Engine")
def test_a_dense_mlp_on_the_op_fuser_is_refused():
    spec = get_gpt_layer_with_transformer_engine_spec(use_te_op_fuser=True).submodules.mlp
    config = build("dense")[0].config
    mlp = (
        build_module(spec, config=config)
        if isinstance(spec, ModuleSpec)
        else spec(config=config, pg_collection=ProcessGroupCollection.use_mpu_process_groups(), is_mtp_layer=False)
    )
    with pytest.raises(tq.QuantizationError, match=r"^linear_fc1: .*op fuser"):
        tq.prepare(mlp, "nvfp4")


def test_absorbed_mla_is_refused():
    chunks = build("mla")
    chunks[0].config.cache_mla_latents = True
    with pytest.raises(tq.QuantizationError, match=r"layers\.0\.self_attention\.linear_kv_up_proj: absorbed MLA"):
        tq.prepare(chunks, "nvfp4")


@pytest.mark.parametrize(
    ("kind", "option", "message"),
    [("moe", "moe_megakernel_backend", "the MoE megakernel"), ("mla", "use_fused_mla_q_uproj", "the fused MLA")],
)
def test_options_that_read_weights_directly_are_refused(kind, option, message):
    chunks = build(kind)
    for module in chunks[0].modules():  # experts have a copy of the config
        setattr(getattr(module, "config", module), option, True)
    with pytest.raises(tq.QuantizationError, match=rf"layers\.0\..*: {message}"):
        tq.prepare(chunks, "nvfp4")


@pytest.mark.parametrize("place", ["te_cuda_graphs", "cuda_graphs", "cudagraph_manager"])
def test_a_layer_that_megatron_has_captured_is_refused(place):
    """Capturing takes a GPU, so this leaves on the layer what Megatron does."""
    chunks, held = build("dense"), []
    manager = torch.nn.Module()
    manager.cudagraph_runners = held
    setattr(chunks[0].decoder.layers[0], place, manager if place == "cudagraph_manager" else held)
    tq.remove(tq.prepare(chunks, "nvfp4"))
    held.append(SimpleNamespace(fwd_graph=object()))
    with pytest.raises(tq.QuantizationError, match=r"layers\.0\..*CUDA graph of it was captured unquantized"):
        tq.prepare(chunks, "nvfp4")
