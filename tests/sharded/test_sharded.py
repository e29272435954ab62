"""Sharded models against the same model whole, in one process."""

import copy
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils.fsdp_utils import fsdp2_load_full_state_dict
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import te_quant as tq
from te_quant.calibration import moments
from te_quant.patches.layer import layers
from tests.sharded.layouts import Ddp, Fsdp, FsdpByLinear, FsdpMixed, Plain, Zero2, Zero3, ZeroInit, alone
from tests.support.language_models import IDS
from tests.support.machine import DEVICE
from tests.support.placed import assert_same_tensors, checksums, exported, loop, pretrained
from tests.support.samples import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def library(request):
    if "zero" in request.node.name.lower():
        request.getfixturevalue("deepspeed")


def own_ids():
    return IDS[dist.get_rank()][None]


def own_loop(model):
    model(own_ids())


def quantized(run, when, recipe, forward_loop=own_loop, **options):
    if when == "before":
        tq.quantize(run.model, recipe, forward_loop, **options)
    run.spread()
    if when == "after":
        tq.quantize(run.model, recipe, forward_loop, **options)
    return run


def weights(model):
    with tq.weight_access(model, write=False):
        return torch.cat([parameter.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    ("layout", "when", "kind"),
    [
        (Ddp, "after", "qwen3_moe"),
        (Fsdp, "before", "llama"),
        (Fsdp, "after", "qwen3_moe"),
        (FsdpByLinear, "after", "llama"),
        (Zero2, "before", "qwen3_moe"),
        (Zero2, "after", "llama"),
        (Zero3, "before", "gpt2"),
        (Zero3, "after", "qwen3_moe"),
        (ZeroInit, "before", "llama"),
        (ZeroInit, "after", "llama"),
    ],
)
def test_training_and_resuming(layout, when, kind, folder):
    with alone():
        plain = quantized(Plain(kind), "before", "fp8", loop)
        expected, start = exported(plain.model), weights(plain.model)
        losses = [plain.step(IDS)]
        update = weights(plain.model) - start
        losses.append(plain.step(IDS))
    run = quantized(layout(kind), when, "fp8")
    assert_same_tensors(exported(run.model), expected)
    if when == "after":
        run.module.gradient_checkpointing_enable()
    for step, loss in enumerate(losses):
        with tq.reuse_weights(run.model):
            dist.all_reduce(total := run.step(own_ids()))
            if not issubclass(layout, Ddp | Zero2):
                assert not any(layer.switches.reused for layer in layers(run.model))
        torch.testing.assert_close(total / 2, loss, atol=0, rtol=1e-3 if step else 1e-6)
        if step == 0:  # later, a last bit can move a value to the next code
            assert relative_error(weights(run.model) - start, update) < 1e-4

    run.save(folder)
    resumed = layout(kind, seed=1)
    tq.prepare(resumed.model, "fp8")
    resumed.spread().load(folder)
    assert_same_tensors(exported(resumed.model), exported(run.model))
    for _ in range(2):
        torch.testing.assert_close(resumed.step(own_ids()), run.step(own_ids()))


@pytest.mark.parametrize(
    ("layout", "when", "kind", "recipe", "method"),
    [
        (Fsdp, "after", "qwen3_moe", "w4a16", "gptq"),
        (FsdpByLinear, "after", "llama", "int8", "smoothquant"),
        (FsdpMixed, "after", "llama", "nvfp4", "max"),
        (Zero3, "after", "qwen3_moe", "w4a16", "gptq"),
        (Zero3, "after", "llama", "int8", "smoothquant"),
        (ZeroInit, "before", "llama", "nvfp4", "gptq"),
    ],
)
def test_exports_equal_the_plain_ones(layout, when, kind, recipe, method, folder):
    """Both ranks have the same data. That doubles each Hessian, so the plain run's are doubled too."""
    with alone(), mock.patch.object(moments, "reduce_sum", lambda values, groups: values.mul_(2)):
        plain = Plain(kind).model
        for parameter in plain.parameters() if layout is FsdpMixed else ():
            parameter.data = parameter.data.bfloat16()
        tq.export(tq.quantize(plain, recipe, loop, method=method), mine := folder / f"plain{dist.get_rank()}")
        errors = [row.error for row in tq.report(plain)]
    run = quantized(layout(kind), when, recipe, loop, method=method)
    tq.export(run.model, folder / "sharded")
    assert_same_tensors(*(load_file(path / "model.safetensors") for path in (folder / "sharded", mine)))
    configs = [json.loads((path / "config.json").read_text()) for path in (folder / "sharded", mine)]
    assert configs[0] == configs[1]
    assert [row.error for row in tq.report(run.model)] == errors
    with pytest.raises(tq.QuantizationError, match=r"a sharded \w+ cannot run on packed weights"):
        tq.compress(run.model)
    dist.barrier()


@pytest.mark.parametrize("layout", [Fsdp, Zero3])
def test_gptq_with_the_data_split_over_ranks(layout):
    with alone():
        expected = tq.report(tq.quantize(Plain("llama").model, "w4a16", loop, method="gptq"))
    got = tq.report(quantized(layout("llama"), "after", "w4a16", method="gptq").model)
    errors = [[row.output_error for row in report if row.formats] for report in (got, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)


@pytest.mark.parametrize("layout", [Zero2, Zero3])
def test_master_copies_do_not_bring_old_weights_back(layout):
    run = layout("llama", torch.bfloat16).spread()
    tq.prepare(run.model, "w4a8")
    for _ in range(3):  # by now ZeRO-3 prefetches
        run.step(own_ids())
    with pytest.raises(tq.QuantizationError, match="DeepSpeed's optimizer holds master copies"):
        tq.calibrate(run.module, own_loop, method="gptq")
    before = weights(run.model)
    after = weights(tq.calibrate(run.model, own_loop, method="gptq"))
    for group in run.optimizer.param_groups:
        group["lr"] = 0
    run.step(own_ids())
    assert torch.equal(weights(run.model), after)
    assert not torch.equal(after, before)


@pytest.mark.parametrize("layout", [Fsdp, Zero3])
def test_changes_are_written_back_and_shards_restored_after_an_error(layout):
    run, plain = layout("qwen3_moe").spread(), Plain("qwen3_moe")
    placed = [(type(parameter), parameter.shape) for parameter in run.model.parameters()]
    run.step(own_ids())
    with torch.no_grad():
        run.model(IDS)  # which leaves some weights whole, or on their way
    for each in (run, plain):
        torch.manual_seed(0)
        with pytest.raises(ZeroDivisionError), tq.weight_access(each.model):
            for parameter in each.model.parameters():
                parameter.data.normal_(std=0.1)
            raise ZeroDivisionError
    assert [(type(parameter), parameter.shape) for parameter in run.model.parameters()] == placed
    torch.testing.assert_close(run.model(IDS).logits, plain.model(IDS).logits)


@pytest.mark.parametrize("layout", [Fsdp, Zero3])
def test_source_files_keep_their_checksums(layout, folder):
    run, source = layout("llama"), folder / f"source{dist.get_rank()}"
    with alone():
        run.model.save_pretrained(source)
    before = checksums(source)
    run.model = run.module = pretrained(source).to(DEVICE)
    quantized(run, "after", "w4a16", method="gptq").step(own_ids())
    tq.export(run.model, folder / "export")
    assert before and checksums(source) == before


def test_a_new_parameter_is_written_back_to_the_shards():
    run = Fsdp("llama").spread()
    layer = run.model.model.layers[0].mlp.up_proj
    with tq.weight_access(layer):
        layer.weight = torch.nn.Parameter(torch.ones_like(layer.weight))
    assert (weights(layer) == 1).all()


@pytest.mark.parametrize(("saver", "loader"), [(Fsdp, Fsdp), (Ddp, Ddp), (Fsdp, Ddp)])
def test_chosen_scales_resume_or_the_load_raises(saver, loader, folder):
    run = quantized(saver("llama"), "after", "w4a16", method="gptq")
    run.save(folder)
    resumed = quantized(loader("llama", seed=1), "after", "w4a16")
    with pytest.raises(RuntimeError, match="run that method on the model before loading"):
        resumed.load(folder)
    tq.calibrate(resumed.model, own_loop, method="gptq")
    resumed.load(folder)
    assert_same_tensors(exported(resumed.model), exported(run.model))


def test_accelerate_fills_the_shards_from_the_first_rank():
    run = quantized(Plain("llama"), "before", "nvfp4", method="mse")
    expected, state = exported(run.model), run.model.state_dict()
    accelerator = SimpleNamespace(device=torch.device(DEVICE), is_main_process=dist.get_rank() == 0)
    fsdp2_load_full_state_dict(accelerator, fully_shard(run.model.to("meta")), state)
    run.model.tie_weights()
    assert_same_tensors(exported(run.model), expected)


def test_packed_layers_run_after_zero_3():
    expected = (packed := tq.compress(tq.quantize(Plain("llama").model, "w4a16")))(IDS).logits
    Zero3("llama").spread().step(own_ids())
    assert torch.equal(packed(IDS).logits, expected)


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str)
def test_ddp_reduces_gradients_that_microbatches_added_in_place(options):
    plain = tq.quantize(torch.nn.Linear(32, 32).to(DEVICE), "mxfp4")
    xs = torch.randn(2, dist.get_world_size(), 3, 4, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain), **options)
    for step in xs:
        with tq.reuse_weights(model):
            for number, x in enumerate(step[dist.get_rank()]):
                with model.no_sync() if number == 0 else nullcontext():
                    model(x).square().sum().backward()
        (expected,) = torch.autograd.grad(plain(step).square().sum() / len(step), plain.weight)
        torch.testing.assert_close(model.module.weight.grad, expected, rtol=1e-4, atol=1e-4)
        model.zero_grad(set_to_none=False)
