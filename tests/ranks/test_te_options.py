"""Megatron's settings that change how it calls Transformer Engine's layers."""

import pytest
import torch
from megatron.core.transformer import TransformerConfig

import te_quant as tq
from te_quant.megatron.gpt import Layout, wrap
from te_quant.patches.te_releases import values_of
from tests.ranks import models
from tests.ranks.conftest import RUNTIME
from tests.ranks.models import build, worst
from tests.support.samples import relative_error

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.skipif(not RUNTIME.transformer_engine, reason="needs Transformer Engine"),
]


@pytest.mark.parametrize(
    ("kind", "modules"),
    [
        ("moe", ["core_attn", "moe_act", "layernorm"]),
        ("moe", ["moe", "shared_experts"]),
        ("mla", ["mla_up_proj", "mlp"]),
    ],
    ids=str,
)
def test_selective_recomputation_gives_the_same_gradients(kind, modules):
    found = []
    for settings in ({}, {"recompute_granularity": "selective", "recompute_modules": modules}):
        model = wrap(build(kind, Layout(tp=2), num_layers=1, **settings))
        found.append(models.gradients(tq.quantize(model, "nvfp4", models.forward_loop), 0)[1])
    assert worst(max(map(relative_error, *found))) < 1e-5


def test_a_single_grouped_weight_gets_the_gradients_of_separate_ones(triton_kernels, monkeypatch):
    if not hasattr(TransformerConfig, "moe_single_grouped_weight"):
        pytest.skip("this Megatron has none")
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_SINGLE_PARAM", "1")
    common = {"params_dtype": torch.bfloat16, "num_layers": 1, "moe_permute_fusion": False}
    settings = {}, {"moe_single_grouped_weight": True, "moe_use_grouped_tensor": True}
    separate, single = (wrap(build("moe", Layout(ep=2), **common, **each)) for each in settings)
    named = dict(separate[0].named_parameters())

    def counterpart(name, get):
        return (
            get(named[name]) if name in named else torch.stack([get(named[f"{name}{expert}"]) for expert in range(2)])
        )

    for name, parameter in single[0].named_parameters():
        values_of(parameter).copy_(counterpart(name, torch.detach))
    for model in (separate, single):
        models.gradients(tq.quantize(model, tq.Recipe.preset("w8a16", only=["experts"])), 0)
    pairs = [(p.main_grad, counterpart(name, lambda p: p.main_grad)) for name, p in single[0].named_parameters()]
    assert worst(max(relative_error(ours.view(theirs.shape), theirs) for ours, theirs in pairs)) < 1e-2
