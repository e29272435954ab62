"""Exports of Megatron models: from any layout, from a saved checkpoint, and in the middle of training."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.export import write_export
from te_quant.megatron import training_state
from te_quant.megatron.gpt import Layout, build_optimizer, wrap
from te_quant.megatron.saved import saved_source
from te_quant.megatron.steps import train_step
from tests.ranks import models
from tests.ranks.conftest import RANK, RUNTIME
from tests.ranks.models import batch, build, everywhere, forward_loop
from tests.ranks.pretrained import (
    CLOSE,
    case,
    disagreement,
    exported,
    files,
    hugging_face,
    logits,
    megatron,
    on_first_rank,
    saved,
    unfilled,
)
from tests.ranks.test_checkpoints import choose_scales, load
from tests.ranks.test_training import OVERLAPPED, raises_everywhere

DP, TP, PP, EP = Layout(), Layout(tp=2), Layout(pp=2), Layout(ep=2)
BF16 = {"params_dtype": torch.bfloat16}


def save(model, path):
    on_first_rank(path.mkdir)
    training_state.save(path, model)
    dist.barrier()


@pytest.mark.parametrize(
    ("kind", "recipe", "format", "chosen", "settings"),
    [
        case("mixtral", Recipe.preset("nvfp4", kv_cache="fp8"), "compressed-tensors", False, **BF16),
        case("qwen3_moe", Recipe.preset("fp8", kv_cache="fp8", skip=["*.linear_proj"]), "modelopt", False),
        case("deepseek_v3", Recipe.preset("nvfp4", rules={"experts": "fp8"}), "compressed-tensors", False, **BF16),
        case("mixtral", Recipe.preset("w4a16", group_size=32, include=["output_layer"]), "compressed-tensors", True),
    ],
)
def test_one_checkpoint_exports_the_same_bytes_in_every_layout(kind, recipe, format, chosen, settings, folder):
    source = saved(hugging_face(kind, vocab_size=102), folder / "source")
    model = tq.quantize(megatron(source, EP, **settings), recipe, logits)
    if chosen:
        plain = exported(model)
        choose_scales(model)
        assert exported(model) != plain
    save(model, folder / "checkpoint")
    options = {"format": format, "shard_size": 30_000}
    on_first_rank(
        lambda: write_export(saved_source(folder / "checkpoint", source, RUNTIME.device), folder / "0", **options)
    )
    expected = files(folder / "0")
    assert sum(name.endswith(".safetensors") for name in expected) > 2
    for index, layout in enumerate((DP, TP, PP, EP), 1):
        experts = {"moe_grouped_gemm": False} if layout is PP else {}
        model = tq.prepare(unfilled(source, layout, **settings, **experts), recipe)
        load(folder / "checkpoint", model)
        tq.export(model, folder / str(index), source=source, **options)
        assert everywhere(files(folder / str(index)) == expected), layout


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        case("tied", TP),
        case("dense", PP, qk_layernorm=True),
        case("sequential", EP),
        case("sequential", TP, qk_layernorm=True, moe_layer_freq=[0, 1]),
    ],
)
def test_a_model_from_no_checkpoint_gets_a_config_of_its_own(kind, layout, settings, folder):
    model = tq.quantize(build(kind, layout, **settings), "nvfp4a16")
    tq.export(model, folder)
    assert disagreement(model, tq.load(folder)) < CLOSE


def test_calibrated_inputs_and_the_kv_cache_serve_as_they_trained(folder):
    reference = hugging_face("qwen2")
    model = megatron(saved(reference, folder / "source"), TP)
    tq.export(tq.quantize(model, Recipe.preset("fp8", kv_cache="fp8"), logits), folder / "export")
    assert disagreement(model, tq.load(folder / "export")) < disagreement(model, reference) / 2
    tensors, held = dict(tq.export_tensors(model)), models.extents(model)
    for kind in ("key", "value"):
        expected = held["decoder.layers.1.self_attention.core_attention", kind].max().item() / 448
        assert tensors[f"model.layers.1.self_attn.{kind[0]}_scale"].item() == pytest.approx(expected, rel=1e-6)


def test_an_export_straight_after_a_step_holds_the_updated_weights():
    results = []
    for overlap in (False, True):
        model = wrap(build("sequential"), **OVERLAPPED | {"overlap_param_gather": overlap, "bucket_size": 1000})
        optimizer = build_optimizer(tq.quantize(model, "nvfp4", forward_loop), lr=0.01)
        results.append([exported(model)])
        for seed in range(2):
            train_step(model, optimizer, batch(seed), 1, tq.reuse_weights(model))
            results[-1].append(exported(model))
    assert everywhere(results[0] == results[1] and results[0][0] != results[0][1] != results[0][2])


@pytest.mark.parametrize("experts", [2, 8])
def test_collectives_do_not_grow_with_the_experts_and_come_a_layer_at_a_time(experts, monkeypatch):
    model = build("sequential", EP, num_moe_experts=experts, moe_grouped_gemm=RUNTIME.transformer_engine)
    tq.quantize(model, "nvfp4", forward_loop)
    calls = Mock()
    for name in ("all_gather_into_tensor", "all_gather", "all_gather_object", "all_reduce", "broadcast"):
        calls.attach_mock(Mock(wraps=getattr(dist, name)), name)
        monkeypatch.setattr(dist, name, getattr(calls, name))
    so_far = {name: len(calls.mock_calls) for name, _ in tq.export_tensors(model)}
    assert max(count for name, count in so_far.items() if name.startswith("model.layers.0.")) == 2
    assert len(calls.mock_calls) == 4


BLOCKS = Recipe(weights=Format("e4m3", "block", block_shape=(32, 32)))


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("dense", BLOCKS, "layers.0.self_attention.linear_qkv: .* runs of 32, 16, 16, and blocks of 32 rows"),
        ("tied", Recipe.preset("w8a16", include=["output_layer"]), "output_layer: the embedding and the output layer"),
        ("tied", Recipe.preset("w8a16", include=["embedding"]), "word_embeddings: the embedding and the output layer"),
        ("sequential", Recipe.preset("w8a16", include=["*.1.mlp.router"]), "do not quantize routers"),
        ("moe", Recipe.preset("w8a16"), "moe_shared_expert_intermediate_size is 64, not None.*name its Hugging Face"),
    ],
    ids=["blocks", "tied-output", "tied-embedding", "router", "architecture"],
)
def test_what_cannot_be_served_is_refused_on_all_ranks(kind, recipe, message, folder):
    model = tq.quantize(build(kind, PP), recipe)
    with raises_everywhere(message):
        tq.export(model, folder / "export")
    assert not list(folder.iterdir())


def test_a_saved_checkpoint_needs_its_own_source_and_whole_files(folder):
    source, path = saved(hugging_face("mistral"), folder / "source"), folder / "checkpoint"
    other = saved(hugging_face("mistral", intermediate_size=64), folder / "other")
    centred = RUNTIME.transformer_engine
    model = tq.quantize(megatron(source, TP, layernorm_zero_centered_gamma=centred), "nvfp4a16")
    tq.export(model, folder / "live")
    save(model, path)
    if RANK > 0:
        return
    write_export(saved_source(path, source, RUNTIME.device, centred), folder / "saved", "compressed-tensors")
    assert files(folder / "saved") == files(folder / "live")
    for given, message in ((None, "name its Hugging Face model with --source"), (other, "gate_proj.weight has shape")):
        with pytest.raises(tq.QuantizationError, match=message):
            saved_source(path, given, RUNTIME.device)
    shard = max(path.glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(tq.QuantizationError, match=f"{shard.name} is missing or truncated"):
        saved_source(path, source, RUNTIME.device)
