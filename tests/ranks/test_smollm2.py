"""The real SmolLM2-135M in Megatron, against transformers. It comes from the Hub, so this runs on the CPU alone."""

from unittest import mock

import pytest
import torch

import te_quant as tq
from te_quant.megatron.text import read_text
from tests.ranks.conftest import RUNTIME
from tests.ranks.pretrained import disagreement, megatron

pytestmark = [pytest.mark.ranks(1), pytest.mark.skipif(RUNTIME.gpu, reason="GPU machines may be offline")]

NAME = "HuggingFaceTB/SmolLM2-135M"


def test_logits_agree_unquantized_and_quantized(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(NAME)(read_text(None)[:1000], return_tensors="pt").input_ids[:, :64]
    model, reference = megatron(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    errors = {"unquantized": disagreement(model, reference, tokens)}

    tq.export(tq.quantize(model, tq.Recipe.preset("w4a16", group_size=64)), folder / "int4")
    with mock.patch("torch.distributed.is_initialized", lambda: False):
        served = AutoModelForCausalLM.from_pretrained(folder / "int4")
        served(tokens)  # compressed-tensors unpacks now, and would share that work out if it saw a process group
    with tq.reuse_weights(model):
        errors["w4a16"] = disagreement(model, served, tokens)
        errors["w4a16 against the original"] = disagreement(model, reference, tokens)
    print(errors)
    assert max(errors["unquantized"], errors["w4a16"]) < 1e-5
    assert errors["w4a16 against the original"] > 0.05
