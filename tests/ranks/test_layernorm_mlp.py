"""Transformer Engine's `LayerNormMLP`, which Megatron does not use, under tensor parallelism."""

import pytest
import torch
import torch.distributed as dist

import te_quant as tq
from tests.ranks.conftest import RUNTIME
from tests.ranks.models import worst
from tests.support.samples import relative_error

pytestmark = pytest.mark.skipif(not RUNTIME.transformer_engine, reason="needs Transformer Engine")


def own_part(name, whole):
    rank = dist.get_rank()
    if name == "fc1_weight":  # each rank has its gate rows, then its up rows
        return torch.cat([half.chunk(2)[rank] for half in whole.chunk(2)])
    return whole.chunk(2, 1)[rank] if name == "fc2_weight" else whole


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("preset", ["nvfp4", "w8a16"])
def test_two_ranks_equal_one(preset, sequence_parallel):
    import transformer_engine.pytorch as te

    parallel = {"set_parallel_mode": True, "tp_group": dist.group.WORLD, "sequence_parallel": sequence_parallel}
    whole, shard = (te.LayerNormMLP(64, 128, bias=False, activation="swiglu", **extra) for extra in ({}, parallel))
    for (name, parameter), part in zip(whole.named_parameters(), shard.parameters(), strict=True):
        parameter.data.copy_(torch.randn(parameter.shape) / 4)
        part.data.copy_(own_part(name, parameter.data))

    def tokens(x):
        return x.chunk(2)[dist.get_rank()] if sequence_parallel else x

    x, dy = (torch.randn(16, 2, 64).to(RUNTIME.device) for _ in range(2))
    x, own_x = x.requires_grad_(), tokens(x).detach().requires_grad_()
    expected = tq.quantize(whole, preset, lambda module: module(x))(x)
    y = tq.quantize(shard, preset, lambda module: module(own_x))(own_x)
    expected.backward(dy.clone())
    y.backward(tokens(dy).clone())
    pairs = [(y, tokens(expected)), (own_x.grad, tokens(x.grad))]
    pairs += [(getattr(shard, n).grad, own_part(n, getattr(whole, n).grad)) for n in ("fc1_weight", "fc2_weight")]
    assert worst(max(relative_error(*pair) for pair in pairs)) < 1e-4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("skip", [[], ["fc1"]], ids=str)
def test_the_gathered_norm_output_is_not_quantized(skip):
    import transformer_engine.pytorch as te

    options = {"set_parallel_mode": True, "tp_group": dist.group.WORLD, "sequence_parallel": True}
    module = te.LayerNormMLP(64, 128, return_layernorm_output=True, return_layernorm_output_gathered=True, **options)
    x = torch.randn(2, 8, 2, 64)[dist.get_rank()].to(RUNTIME.device)
    expected = module(x)[1]
    assert worst(relative_error(tq.quantize(module, tq.Recipe.preset("mxfp4", skip=skip))(x)[1], expected)) == 0
