"""Scales that follow a moving average, against that average worked out by hand."""

import pytest
import torch
from torch import nn

import te_quant as tq
from tests.support.language_models import IDS, quantized
from tests.support.machine import DEVICE


def scale(model, name="Linear"):
    return tq.report(model)[name].scales["input"][0]


@pytest.fixture
def layer():
    return tq.quantize(nn.Linear(16, 16).to(DEVICE), "fp8", lambda layer: layer(values(448)))


def values(largest):
    return torch.linspace(0, largest, 32, device=DEVICE).view(2, 16)


def test_each_step_moves_the_scale_towards_its_largest_microbatch(layer):
    expected = 1.0
    for largest in (896, 1344, 224):
        before = layer(values(largest))
        with tq.moving_scales(layer, decay=0.75):
            layer(values(100)).sum().backward()
            assert torch.equal(layer(values(largest)), before)
        expected = 0.75 * expected + 0.25 * largest / 448
        assert scale(layer) == pytest.approx(expected)
    layer(values(5000))
    assert scale(layer) == pytest.approx(expected)


def test_an_overflow_in_a_later_layer_moves_no_earlier_scale():
    model = tq.quantize(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(DEVICE), "fp8", lambda m: m(values(448)))
    with tq.moving_scales(model):
        model[1](model[0](values(1e30)) * torch.inf)
    assert scale(model, "0") == 1


def test_an_overflow_or_an_exception_moves_nothing(layer):
    with tq.moving_scales(layer):
        layer(values(1) + torch.inf)
    with pytest.raises(KeyError), tq.moving_scales(layer):
        layer(values(896))
        raise KeyError
    assert scale(layer) == 1


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fused_layers_and_experts_keep_one_scale(kind):
    model = quantized(kind, "nvfp4")
    before = {row.name: row.scales["input"][0] for row in tq.report(model) if row.formats}
    for name, parameter in model.named_parameters():
        parameter.data *= 2 if "layernorm" in name else 1
    with tq.moving_scales(model, decay=0.5):
        model(IDS)
    growth = {name.rpartition(".")[2]: scale(model, name) / old for name, old in before.items()}
    assert growth["q_proj"] == growth["k_proj"] == growth["v_proj"] == pytest.approx(1.5)
    assert min(growth.values()) > 1.2


def test_what_would_move_nothing_is_refused(layer):
    with pytest.raises(tq.QuantizationError, match="no quantized layer ran"), tq.moving_scales(layer):
        pass
    with pytest.raises(tq.QuantizationError, match="open already"), tq.moving_scales(layer), tq.moving_scales(layer):
        pass
    with pytest.raises(tq.QuantizationError, match="below 1"), tq.moving_scales(layer, 1):
        pass
    with (
        pytest.raises(tq.QuantizationError, match="no calibrated scale"),
        tq.moving_scales(quantized("llama", "w4a16")),
    ):
        pass
