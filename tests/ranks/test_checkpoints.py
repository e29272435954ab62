"""Megatron's distributed checkpoints, with the recipe and the held scales in them."""

import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

import te_quant as tq
from te_quant import Recipe
from te_quant.megatron import loading_from, read_recipe, training_state
from te_quant.megatron.gpt import Layout, build_optimizer, wrap
from te_quant.megatron.steps import train_step
from te_quant.numerics import measure
from te_quant.patches.layer import layers
from tests.ranks import models
from tests.ranks.conftest import RANK, WORLD
from tests.ranks.models import all_equal, batch, build, everywhere, forward_loop
from tests.ranks.test_training import raises_everywhere

NVFP4 = Recipe.preset("nvfp4", kv_cache="fp8", include=["output_layer"], skip=["decoder.layers.0.*.linear_qkv"])
TIED = Recipe.preset("nvfp4", include=["output_layer", "embedding"])
VIRTUAL = Layout(pp=2, virtual_stages=2)


def read_leniently(path, model):
    """Megatron-Core 0.16 passes every stored property to torch.empty, and torch 2.16 stores strides."""
    empty = torch.empty
    with mock.patch.object(torch, "empty", lambda *args, strides=None, **kwargs: empty(*args, **kwargs)):
        return dist_checkpointing.load(training_state.model_state(model), str(path), strict="log_unexpected")


def choose_scales(model):
    """Hold scales as GPTQ and AWQ do, different for every block and expert."""
    for layer in layers(model):
        shapes, tied = layer.chosen_shapes(), getattr(model[0], "share_embeddings_and_output_weights", False)
        if not shapes:
            continue
        held = {}
        if layer.name in ("output_layer", "embedding.word_embeddings") and tied:
            continue
        whole, rows = layer.quantizers._shared_extents("weight", layer.weights())
        if whole is not None:
            held["weight_extent"] = whole * 0.9
        if "weight_block_extent" in shapes:
            width = layer.shape()[1] // shapes["weight_block_extent"][2]
            blocks = measure([matrix.detach().reshape(-1, width) for matrix in layer.matrices()], per_row=True)
            held["weight_block_extent"] = (blocks if rows is None else rows).view(shapes["weight_block_extent"]) * 0.8
        layer.quantizers.hold(**held)


def load(path, model):
    with loading_from(model, path):
        training_state.load(path, model)


def saved(model, path):
    path.mkdir(exist_ok=True)
    training_state.save(path, model)
    return path


def move(kind, recipe, ranks, *layouts):
    name = "-".join(
        [
            kind,
            str(recipe.weights.element),
            *("".join(f"{k}{v}" for k, v in vars(layout).items() if v and v > 1) or "dp" for layout in layouts),
        ]
    )
    return pytest.param(kind, recipe, layouts, marks=pytest.mark.ranks(ranks), id=name)


@pytest.mark.parametrize("chosen", [False, True], ids=["calibrated", "chosen"])
@pytest.mark.parametrize(
    ("kind", "recipe", "layouts"),
    [
        move("dense", NVFP4, 2, Layout(), Layout(tp=2), VIRTUAL, Layout(pp=2)),
        move("tied", TIED, 2, Layout(), Layout(pp=2), Layout(tp=2)),
        move("moe", NVFP4, 2, Layout(), Layout(ep=2), Layout(tp=2)),
        move("sequential", Recipe.preset("fp8"), 2, Layout(), Layout(ep=2), Layout(tp=2)),
        move("dense", Recipe.preset("w8a16"), 2, Layout(), Layout(tp=2)),
        move("moe", NVFP4, 4, Layout(), Layout(ep=2), Layout(ep=4), Layout(tp=2, ep=2), Layout(pp=2, ep=2)),
    ],
)
def test_a_checkpoint_moves_from_layout_to_layout(kind, recipe, layouts, chosen, folder):
    model = tq.quantize(build(kind, layouts[0]), recipe, forward_loop)
    if chosen:
        choose_scales(model)
        for _, buffer in model[0].named_buffers():
            dist.broadcast(buffer, 0)
    path, extents = saved(model, folder / "first"), models.extents(model)
    state = {key: value.clone() for key, value in model[0].state_dict().items() if "te_quant" in key}
    models.save_as_weights(models.quantized_weights(model), build(kind, layouts[0]), folder / "quantized")
    for index, layout in enumerate([*layouts[1:], layouts[0]]):
        expected = models.load_as_weights(build(kind, layout), folder / "quantized")
        model = tq.prepare(build(kind, layout, seed=1), read_recipe(path))
        load(path, model)
        assert all_equal(models.quantized_weights(model), expected)
        assert everywhere(all(torch.equal(extent, extents[key]) for key, extent in models.extents(model).items()))
        path = saved(model, folder / str(index))
    assert all_equal([model[0].state_dict()[key] for key in state], state.values())


@pytest.mark.ranks(2)
def test_grouped_and_sequential_experts_read_each_others_checkpoints(folder):
    model = tq.quantize(build("sequential", Layout(ep=2)), "nvfp4", forward_loop)
    path, loss = saved(model, folder), models.loss(model)
    model = tq.prepare(
        build("sequential", Layout(ep=2), seed=1, moe_grouped_gemm=models.RUNTIME.transformer_engine), "nvfp4"
    )
    load(path, model)
    assert models.loss(model) == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize("recipe", [NVFP4, Recipe(kv_cache="fp8")], ids=["nvfp4", "kv-only"])
@pytest.mark.parametrize(("kind", "layout"), [("moe", Layout(ep=2)), ("dense", Layout(tp=2))], ids=["ep", "tp"])
def test_resuming_is_bit_for_bit(kind, layout, recipe, folder):
    def start(seed):
        model = wrap(tq.prepare(build(kind, layout, seed, moe_permute_fusion=False), recipe))
        return model, build_optimizer(model, lr=0.01)

    def train(model, optimizer, steps):
        for step in steps:
            train_step(model, optimizer, batch(step), 1, tq.reuse_weights(model))
        return [parameter.detach().clone() for parameter in models.parameters(model)]

    model, optimizer = start(seed=0)
    train(tq.calibrate(model, forward_loop), optimizer, [0, 1])
    training_state.save(folder, model, optimizer)
    uninterrupted = train(model, optimizer, [2, 3])
    model, optimizer = start(seed=1)
    training_state.load(folder, model, optimizer, step=2)
    assert all_equal(train(model, optimizer, [2, 3]), uninterrupted)


@pytest.mark.parametrize("how", ["loading_from", "lenient"])
@pytest.mark.parametrize(("kind", "layout"), [("moe", Layout(ep=2)), ("tied", Layout())], ids=["moe", "tied"])
def test_an_unquantized_checkpoint_loads_into_a_prepared_model_and_no_old_scale_remains(kind, layout, how, folder):
    source = build(kind, layout)
    path = saved(source, folder)
    expected = models.loss(tq.quantize(source, NVFP4, forward_loop))
    assert read_recipe(path) is None
    model = tq.quantize(build(kind, layout, seed=1), NVFP4, forward_loop)
    choose_scales(model)
    if how == "loading_from":
        load(path, model)
    else:
        state = read_leniently(path, model)
        model[0].load_state_dict(state["model0"])
    assert everywhere(all((buffer < 0).all() for name, buffer in model[0].named_buffers() if "te_quant" in name))
    assert models.loss(tq.calibrate(model, forward_loop)) == expected


def test_a_quantized_checkpoint_loads_into_a_plain_model(folder):
    source = tq.quantize(build("moe", Layout(ep=2)), NVFP4, forward_loop)
    assert all_equal(
        models.load_as_weights(build("moe", Layout(ep=2), seed=1), saved(source, folder)), models.parameters(source)
    )


def test_another_recipe_is_refused(folder):
    path = saved(tq.quantize(build("tied", Layout(pp=2)), "nvfp4", forward_loop), folder)
    model = tq.prepare(build("tied", Layout(pp=2), seed=1), "fp8")
    before = [parameter.detach().clone() for parameter in models.parameters(model)]
    with raises_everywhere("another recipe .weights: E2M1 .* there, E4M3 per tensor here"):
        load(path, model)
    assert all_equal(models.parameters(model), before)
    with raises_everywhere("another recipe"):
        training_state.load(path, model)
    with raises_everywhere("no .metadata file"):
        load(path / "absent", model)


def test_chosen_scales_are_never_dropped_in_silence(folder):
    model = tq.quantize(build("tied"), "nvfp4a16")
    choose_scales(model)
    path = saved(model, folder)
    with raises_everywhere("holds its weight_extent and weight_block_extent.*loading_from"):
        training_state.load(path, tq.prepare(build("tied"), "nvfp4a16"))


@pytest.mark.ranks(2)
def test_format_version_1_still_loads(folder):
    fixture = Path(__file__).with_name("checkpoint-v1.tar.xz")
    if RANK == 0:
        with tarfile.open(fixture) as archive:
            archive.extractall(folder, filter="data")
    dist.barrier()
    recipe = read_recipe(folder / "checkpoint")
    assert recipe == Recipe.preset("nvfp4", kv_cache="fp8", rules={"attention": "fp8"})
    model = tq.prepare(build("moe", Layout(ep=WORLD), **FIXTURE_SIZES), recipe)
    with loading_from(model, folder / "checkpoint"):
        state = read_leniently(folder / "checkpoint", model)
    model[0].load_state_dict(state["model0"], strict=False)
    expected = torch.load(folder / "expected.pt")
    assert models.loss(model) == pytest.approx(expected["loss"], rel=2e-3)
    found = models.extents(model)
    assert everywhere(found.keys() == expected["extents"].keys())
    assert all_equal(found.values(), [expected["extents"][key] for key in found])
    assert everywhere(all(layer.quantizers.weight_extent is not None for layer in layers(model) if layer.matrices()))


FIXTURE_SIZES = {
    "num_layers": 1,
    "hidden_size": 32,
    "moe_ffn_hidden_size": 16,
    "moe_shared_expert_intermediate_size": 16,
}
