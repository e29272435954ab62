"""Megatron's training machinery on two ranks: idle experts, errors, overlap and the cost in collectives."""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import nn

import te_quant as tq
from te_quant import Recipe
from te_quant.megatron.gpt import Layout, build_optimizer, wrap
from te_quant.megatron.steps import run_batch, train_step
from te_quant.patches import fp8_gemm, te_grouped_linear
from te_quant.patches.layer import layers
from tests.ranks import models
from tests.ranks.conftest import RANK, RUNTIME
from tests.ranks.models import all_equal, batch, build, everywhere, extents, forward_loop, worst
from tests.ranks.test_layouts import OVERLAPPED
from tests.support.samples import relative_error

needs_te = pytest.mark.skipif(not RUNTIME.transformer_engine, reason="needs Transformer Engine")


@pytest.mark.parametrize("kind", ["moe", "sequential"])
def test_a_rank_whose_experts_get_no_token(kind):
    chunks = build(kind, Layout(ep=2))
    for layer in chunks[0].decoder.layers:
        gating = layer.mlp.router.gating
        layer.mlp.router.gating = lambda x, gating=gating: gating(x) + x.new_tensor([0, 0, -1e4, -1e4])
    model = tq.quantize(wrap(chunks), "nvfp4", forward_loop)
    experts = [layer for layer in tq.report(model) if ".experts." in layer.name]
    assert everywhere(all(layer.idle_experts == (2, 3) and layer.scales["input"][0] > 1e-6 for layer in experts))
    loss, gradients = models.gradients(model, 0)
    assert everywhere(len(experts) >= 4 and 0 < loss < 10 and all(part.isfinite().all() for part in gradients))


@pytest.mark.parametrize("kind", ["moe", "sequential"])
def test_experts_are_quantized_as_a_serving_stack_does_it(kind):
    """Probabilities multiply after the second GEMM, whose input scale therefore ignores them."""
    experts = build(kind, gradient_accumulation_fusion=False)[0].decoder.layers[0].mlp.experts
    weights = [p.detach() for name, p in sorted(experts.named_parameters(), key=lambda item: "fc2" in item[0])]
    x, counts = torch.randn(12, 64, device=RUNTIME.device), torch.tensor([5, 0, 4, 3])
    probabilities = (torch.rand(12, device=RUNTIME.device) / 4).requires_grad_()
    dist.broadcast(x, 0)
    tq.quantize(experts, "fp8", lambda experts: experts(x, counts, probabilities))

    def linear(x, weights):
        return torch.cat([part @ weight.T for part, weight in zip(x.split(counts.tolist()), weights, strict=True)])

    def swiglu(x):
        return nn.functional.silu(x[:, :64]) * x[:, 64:]

    def fp8(x, amax):
        return (x / (amax / 448)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (amax / 448)

    amax = swiglu(linear(x, weights[:4])).abs().max()
    weights = [fp8(weight, weight.abs().max()) for weight in weights]
    served = linear(fp8(swiglu(linear(fp8(x, x.abs().max()), weights[:4])), amax), weights[4:])
    output = experts(x, counts, probabilities)[0]
    output.sum().backward()
    assert worst(relative_error(output, served * probabilities[:, None])) < 1e-5
    assert worst(relative_error(probabilities.grad, served.sum(1))) < 1e-5


def test_keys_and_values_enter_attention_in_fp8():
    chunks, seen = build("tied", Layout(tp=2)), []
    attention = chunks[0].decoder.layers[0].self_attention.core_attention
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: seen.append([x.detach() for x in args[:3]]) or forward(*args, **kwargs)
    model = tq.quantize(wrap(chunks), Recipe(kv_cache="fp8"), lambda model: run_batch(model, batch(0), 4))
    run_batch(model, batch(0), 4)
    (query, *plain), (same_query, *quantized) = seen
    scales = [torch.tensor(worst(x.abs().max())) / 448 for x in plain]
    expected = [(x.cpu() / s).to(torch.float8_e4m3fn).float() * s for x, s in zip(plain, scales, strict=True)]
    assert all_equal([same_query, *(x.cpu() for x in quantized)], [query, *expected])


@contextmanager
def apex_wgrad():
    """A stand-in for Apex's kernel, and dummy gradients that are NaN."""

    def accumulate(x, dy, main_grad):
        main_grad += dy.flatten(0, -2).T @ x.flatten(0, -2)

    def poison(parameter):
        return parameter.register_hook(lambda grad: grad * torch.nan if parameter.grad_added_to_main_grad else grad)

    apex = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    with mock.patch.object(tensor_parallel.layers, "fused_weight_gradient_mlp_cuda", apex, create=True):
        yield poison


@pytest.mark.parametrize("kind", ["biased", "moe"])
def test_fused_weight_gradients_equal_unfused_ones(kind):
    results = []
    with apex_wgrad() as poison:
        for fused in (False, True):
            chunks = build(kind, gradient_accumulation_fusion=fused)
            model = tq.quantize(wrap(chunks, overlap_grad_reduce=True), "nvfp4", forward_loop)
            for parameter in models.parameters(model):
                poison(parameter)
            results.append(models.gradients(model, 0)[1])
            flagged = sum(parameter.grad_added_to_main_grad for parameter in models.parameters(model))
            assert everywhere(flagged >= 8 if fused else flagged == 0)
    assert worst(max(map(relative_error, *results))) < 1e-5


@contextmanager
def reporting_before_the_optimizer_steps(model):
    with tq.reuse_weights(model):
        yield
    tq.report(model)


@pytest.mark.parametrize("kind", ["moe", "mla"])
def test_overlapped_parameter_gather_never_leaves_a_stale_weight(kind):
    results = []
    for overlap in (False, True):
        model = wrap(build(kind), **OVERLAPPED | {"overlap_param_gather": overlap, "bucket_size": 1000})
        optimizer = build_optimizer(model, lr=0.01)
        tq.quantize(model, "nvfp4", forward_loop)
        for seed in range(3):
            train_step(model, optimizer, batch(seed), 1, reporting_before_the_optimizer_steps(model))
        with tq.weight_access(model):
            results.append([parameter.clone() for parameter in models.parameters(model)])
    assert all_equal(*results)


@contextmanager
def counting_collectives():
    """Counts (name, bytes) for every call that te_quant or anything else makes."""
    calls = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("allreduce", "allgather", "broadcast", "barrier", "_allgather_base", "_reduce_scatter_base"):

            def counted(group, *args, name=name, original=getattr(dist.ProcessGroup, name), **kwargs):  # noqa: B008
                first = args[0][0] if args and isinstance(args[0], list) else None
                calls[name, first.nbytes if isinstance(first, torch.Tensor) else None] += 1
                return original(group, *args, **kwargs)

            patch.setattr(dist.ProcessGroup, name, counted)
        yield calls


@pytest.mark.parametrize(
    ("recipe", "added"),
    [
        (Recipe.preset("nvfp4"), {8: 16}),  # one global scale for each of 4 x 4 layers
        (Recipe.preset("int8"), {64 * 8: 8}),  # the 64 rows of each row-parallel layer
        (Recipe.preset("mxfp4"), {}),
    ],
    ids=["nvfp4", "int8", "mxfp4"],
)
def test_a_step_adds_one_small_all_reduce_for_each_weight_scale_that_spans_ranks(recipe, added):
    model = tq.quantize(wrap(build("dense", Layout(tp=2))), recipe, forward_loop)
    counts = []
    for scope in (tq.disabled(model), nullcontext()):
        with scope, counting_collectives() as calls:
            models.gradients(model, 0)
        counts.append(calls)
    assert everywhere(counts[1] == counts[0] + Counter({("allreduce", size): n for size, n in added.items()}))


@pytest.mark.ranks(4)
def test_calibration_adds_one_collective_for_each_group_of_a_stage():
    model = tq.prepare(wrap(build("sequential", Layout(tp=2, ep=2))), "nvfp4")
    with tq.disabled(model), counting_collectives() as plain:
        forward_loop(model)
    with counting_collectives() as calls:
        tq.calibrate(model, forward_loop)
    linears, expert_linears, experts = 8, 4, 4
    assert everywhere(calls == plain + Counter({("allreduce", 20 * linears + 4 * experts * expert_linears): 2}))


@contextmanager
def raises_everywhere(message, error=tq.QuantizationError):
    with pytest.raises(error, match=message):
        yield
    assert everywhere(True), "the ranks are still in step"


@pytest.mark.parametrize("layout", [Layout(), Layout(pp=2), Layout(tp=2)], ids=["dp", "pp", "tp"])
def test_nan_on_one_rank_is_raised_on_all(layout):
    chunks = build("tied", layout)
    if RANK == 1:
        chunks[0].decoder.layers[-1].mlp.linear_fc2.register_forward_pre_hook(lambda _, args: (args[0] * torch.nan,))
    model = wrap(chunks)
    with raises_everywhere(r"decoder\.layers\.1\.mlp\.linear_fc2: calibration found NaN"):
        tq.quantize(model, "nvfp4", forward_loop)
    assert everywhere(not any("te_quant" in name for name, _ in model[0].named_modules()))


@pytest.mark.ranks(2, 4)
def test_an_exception_in_one_ranks_forward_loop_is_raised_on_all():
    def bad_batch(model):
        forward_loop(model)
        torch.ones(2).view(2 + (RANK == 1))

    model = wrap(build("tied", Layout(pp=dist.get_world_size() // 2)))
    with raises_everywhere("shape '.3.' is invalid", RuntimeError if RANK == 1 else tq.QuantizationError):
        tq.quantize(model, "nvfp4", bad_batch)
    tq.quantize(model, "nvfp4", forward_loop)


@pytest.mark.parametrize(
    ("layout", "recipe", "message"),
    [
        (Layout(pp=2), Recipe.preset("w4a16", only=["decoder.layers.3"]), "layers.3.*64 input features do not divide"),
        (Layout(pp=2), Recipe.preset("fp8", skip=["decoder.layers.4"]), "'decoder.layers.4' matches no"),
        (Layout(tp=2), Recipe.preset("w4a16", group_size=64), "32 input features on each tensor-parallel rank do not"),
        (Layout(tp=2), Recipe(weights=tq.Format("e4m3", "block", block_shape=(128, 32)), only=["mlp"]), "64 output"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_on_all_ranks(layout, recipe, message):
    with raises_everywhere(message):
        tq.prepare(build("dense", layout), recipe)


def test_a_rank_that_fails_waits_for_nobody_and_its_peers_learn_why():
    """The second rank fails before it joins the model's collectives, so the first loses its connection."""

    def forward_loop(model):
        if RANK == 1:
            raise KeyError("no such batch")
        everywhere(True)  # the second rank joins this only after `quantize` has raised there
        raise RuntimeError("connection closed")

    with pytest.raises((KeyError, RuntimeError), match="no such batch"):
        tq.quantize(build("tied", Layout(tp=2)), "nvfp4", forward_loop)
    if RANK == 1:
        everywhere(True)


def test_megatrons_op_fuser_is_refused():
    chunks = build("moe")
    chunks[0].decoder.layers[1].mlp.experts._with_fused_impl = True
    with raises_everywhere(r"layers\.1\.mlp\.experts.*op fuser"):
        tq.prepare(chunks, "nvfp4")


class Proxy(dist.ProcessGroup):
    """What RL frameworks hand out, so that they can free NCCL's memory while an inference engine runs."""

    def __init__(self):
        super().__init__(RANK, dist.get_world_size())
        self.inner = dist.new_group()


def test_process_groups_may_be_destroyed_and_rebuilt(monkeypatch):
    def unwrapping(function):
        inner = lambda x: x.inner if isinstance(x, Proxy) else x  # noqa: E731
        return lambda *args, **kwargs: function(*map(inner, args), **{key: inner(x) for key, x in kwargs.items()})

    for name in ("all_reduce", "get_backend", "get_process_group_ranks"):
        monkeypatch.setattr(dist, name, unwrapping(getattr(dist, name)))
    chunks = tq.quantize(build("tied", Layout(tp=2)), "nvfp4a16")
    expected, group = models.quantized_weights(chunks), parallel_state.get_tensor_model_parallel_group()
    for replacement in (Proxy(), dist.new_group(), Proxy()):
        for module in chunks[0].modules():
            for holder in (module, getattr(module, "pg_collection", module)):
                vars(holder).update({name: replacement for name, value in vars(holder).items() if value is group})
        assert all_equal(models.quantized_weights(tq.calibrate(chunks)), expected)
        tq.prepare(tq.remove(chunks), "nvfp4a16")
        group = replacement
        dist.destroy_process_group(getattr(group, "inner", group))


def check_sharded_mlp(column, row, call):
    """Two tensor-parallel halves, calibrated and run, against two whole `nn.Linear`."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)).to(RUNTIME.device)
    whole[0].weight.data[-1] *= 5
    x = torch.randn(8, 32, device=RUNTIME.device, requires_grad=True)
    column.weight.data.copy_(whole[0].weight.chunk(2, 0)[RANK])
    row.weight.data.copy_(whole[1].weight.chunk(2, 1)[RANK])
    tq.quantize(whole, "nvfp4", lambda whole: whole(x))
    tq.quantize(nn.ModuleList([column, row]), "nvfp4", lambda _: call(row, call(column, x)))
    y, expected = call(row, call(column, x)), whole(x)
    got = torch.autograd.grad(y.square().sum(), [x, column.weight, row.weight])
    dx, first, second = torch.autograd.grad(expected.square().sum(), [x, *whole.parameters()])
    wanted = expected, dx, first.chunk(2, 0)[RANK], second.chunk(2, 1)[RANK]
    assert worst(max(map(relative_error, (y, *got), wanted))) < 1e-5


@needs_te
def test_plain_te_modules_with_a_tp_group():
    import transformer_engine.pytorch as te

    options = {"bias": False, "tp_group": dist.new_group()}
    halves = te.Linear(32, 64, parallel_mode="column", **options), te.Linear(64, 32, parallel_mode="row", **options)
    check_sharded_mlp(*halves, lambda layer, x: layer(x))


def test_apex_layers(monkeypatch):
    from tests.support import apex

    monkeypatch.setitem(sys.modules, "apex.transformer.parallel_state", apex)
    halves = apex.ColumnParallelLinear(32, 64), apex.RowParallelLinear(64, 32)
    check_sharded_mlp(*(half.to(RUNTIME.device) for half in halves), lambda layer, x: layer(x)[0])


def test_plain_torch_layers_calibrate_over_all_ranks():
    x = torch.full((1, 16), 448.0 * (RANK + 1), device=RUNTIME.device)
    layer = tq.quantize(nn.Linear(16, 16).to(RUNTIME.device), "fp8", lambda layer: layer(x))
    assert everywhere(tq.report(layer).layers[0].scales["input"] == (2, 2))


@needs_te
@pytest.mark.parametrize("preset", ["fp8", "fp8-dynamic"])
def test_fp8_gemms_run_inside_sequence_parallel_communication(preset, fp8_gemms):
    import transformer_engine.pytorch as te

    options = {"params_dtype": torch.bfloat16, "tp_group": dist.group.WORLD, "sequence_parallel": True}
    column = te.LayerNormLinear(64, 128, parallel_mode="column", return_layernorm_output=True, **options)
    torch.manual_seed(RANK)
    x = (torch.randn(16, 2, 64, device=RUNTIME.device) * (RANK + 1)).bfloat16().requires_grad_()
    tq.quantize(column, preset, lambda column: column(x))
    results = []
    for path in ("FP8 GEMM", "Transformer Engine's GEMM"):
        with nullcontext() if path == "FP8 GEMM" else mock.patch.object(fp8_gemm, "SMALLEST_PRODUCT", 2**60):
            y, normalized = column(x)
        assert everywhere(tq.report(column).layers[0].path == path)
        results.append([y, normalized, *torch.autograd.grad(y, [x, column.weight], torch.ones_like(y))])
    assert worst(max(map(relative_error, *results))) < 6e-3


@needs_te
@pytest.mark.parametrize("overlap", [False, True])
def test_grouped_triton_gemms_give_the_gradients_of_te_under_ddp(overlap, triton_kernels, monkeypatch):
    chunks = build("moe", Layout(ep=2), params_dtype=torch.float16, num_layers=1, moe_permute_fusion=False)
    model = tq.quantize(wrap(chunks, overlap_grad_reduce=overlap), Recipe.preset("w8a16", only=["experts"]))
    results = []
    for path in ("grouped Triton GEMM", "Transformer Engine's GEMM"):
        results.append(models.gradients(model, 0)[1])
        assert everywhere({layer.path for layer in tq.report(model) if layer.formats} == {path})
        monkeypatch.setattr(te_grouped_linear, "LARGEST_PRODUCT", -1)
    assert worst(max(map(relative_error, *results))) < 5e-3


@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2), Layout(ep=2), Layout(pp=2)], ids=["dp", "tp", "ep", "pp"])
def test_moving_scales_reach_what_calibration_finds_over_all_ranks(layout):
    """FP8 keys and inputs change later activations little, and those of the first GEMM not at all."""
    recipe = tq.Recipe.preset("fp8", kv_cache="fp8")
    model = tq.quantize(wrap(build("moe", layout)), recipe, lambda model: run_batch(model, batch(0), 1))
    expected = {key: extent.clone() for key, extent in extents(model).items()}
    for layer in layers(model):
        layer.quantizers.hold(**{name: 3 * extent for name, extent in layer.quantizers.named_buffers()})
    with tq.reuse_weights(model), tq.moving_scales(model, decay=0.5):
        run_batch(model, batch(0), 1, backward=True)
    errors = {key: float((extent / (2 * expected[key]) - 1).abs().max()) for key, extent in extents(model).items()}
    assert worst(errors.get(("decoder.layers.0.self_attention.linear_qkv", "input"), 0)) < 1e-6
    assert worst(max(errors.values())) < 0.2
