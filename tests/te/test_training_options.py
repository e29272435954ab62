"""Transformer Engine's and PyTorch's training machinery around quantized layers."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformer_engine
import transformer_engine.pytorch as te
from packaging.version import Version
from transformer_engine.pytorch.module import grouped_linear

import te_quant as tq
from te_quant import patches
from tests.support import te_extension
from tests.support.machine import DEVICE, GPU
from tests.support.samples import relative_error
from tests.te.layers import INPUTS, OUTPUTS, TOLERANCE, Case, needs, snapshot
from tests.te.test_layers import both_paths, fused_or_not

on_a_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.filterwarnings("ignore")]


def stack(dtype=torch.float32, **options):
    """One layer of each dense type."""
    options["params_dtype"] = dtype
    layers = te.LayerNormLinear(64, 64, **options), te.LayerNormMLP(64, 64, activation="swiglu", **options)
    model = torch.nn.Sequential(*layers, te.Linear(64, 64, **options))
    for parameter in model.parameters():
        if not parameter.is_meta:
            parameter.data.normal_(std=0.3)
    return model


class Experts(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.grouped = te.GroupedLinear(2, 64, 64, **options)

    def forward(self, x):
        return self.grouped(x, [20, len(x) - 20])


def every_type(dtype=torch.float32, **options):
    return stack(dtype, **options).append(Experts(params_dtype=dtype, **options))


def sample(dtype=torch.float32):
    return torch.randn(32, 64, device=DEVICE).to(dtype).requires_grad_()


def results(model, x, run=None):
    y = (model if run is None else run)(x)
    return [y.clone(), *map(torch.clone, torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y)))]


@both_paths
@fused_or_not
def test_a_weight_shared_by_two_layers_gets_both_gradients(fused, dtype):
    case = Case("linear", dtype, fused=fused, bias=False)
    first, second = (
        case.module,
        te.Linear(INPUTS, OUTPUTS, bias=False, params_dtype=dtype, fuse_wgrad_accumulation=fused),
    )
    second.weight, case.recipe = first.weight, tq.Recipe.preset("mxfp4")
    both = tq.quantize(torch.nn.ModuleList([first, second]), case.recipe)
    with tq.reuse_weights(both):
        y = first(case.x)
        (y + second(case.x)).backward(case.dy.clone())
    case.check(y, passes=2)


@both_paths
@pytest.mark.parametrize("kind", ["norm", "grouped"])
def test_layers_of_the_other_types_can_share_their_parameters(kind, dtype):
    case, other = Case(kind, dtype), Case(kind, dtype)
    other.module._parameters.update(case.module._parameters)
    case.recipe = tq.Recipe.preset("mxfp4")
    with tq.reuse_weights(tq.quantize(torch.nn.ModuleList([case.module, other.module]), case.recipe)):
        y = case()
        (y + other(case.x)).backward(case.dy.clone())
    case.check(y, passes=2)


def test_a_quantized_and_an_unquantized_model_run_in_two_threads(monkeypatch):
    if GPU:  # all threads share TE's one cuBLAS workspace
        tex, lock = grouped_linear.tex, threading.Lock()

        def one_at_a_time(gemm, *args, **kwargs):
            with lock:
                return gemm(*args, **kwargs)

        for name in ("generic_gemm", "te_general_grouped_gemm"):
            monkeypatch.setattr(tex, name, partial(one_at_a_time, getattr(tex, name)))
    plain, x, before = every_type(), sample(), snapshot()
    models = plain, tq.quantize(copy.deepcopy(plain), "mxfp4")
    expected, found, together = [results(model, x) for model in models], [[], []], threading.Barrier(2)

    def work(index):
        for turn in range(10):
            together.wait(60)
            with tq.reuse_weights(models[1]) if index and turn % 2 else nullcontext():
                found[index].append(results(models[index], x))

    threads = [threading.Thread(target=work, args=[index]) for index in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    torch.testing.assert_close(found, [[wanted] * 10 for wanted in expected])
    assert not torch.equal(expected[0][0], expected[1][0])
    assert snapshot() == before


def test_reuse_weights_leaves_te_as_it_was_after_an_exception():
    model, before = tq.quantize(stack(), "mxfp4"), snapshot()
    with pytest.raises(KeyError), tq.reuse_weights(model):
        model(sample())
        raise KeyError
    assert snapshot() == before


@pytest.mark.parametrize(
    "change", [copy.deepcopy, torch.nn.Module.half, lambda model: model.cpu().to(DEVICE, torch.bfloat16)]
)
def test_a_prepared_model_can_be_copied_cast_and_moved(change):
    plain, x = every_type(), sample()
    model = tq.quantize(copy.deepcopy(plain), "nvfp4", lambda model: model(x))
    scales = {key: value.clone() for key, value in model.state_dict().items() if "te_quant" in key}
    model, expected = change(model), tq.prepare(change(plain), "nvfp4")
    assert not expected.load_state_dict(scales, strict=False).unexpected_keys
    x = sample(model[0].weight.dtype)
    torch.testing.assert_close(results(model, x), results(expected, x), rtol=0, atol=0)


def test_a_model_can_be_prepared_on_the_meta_device():
    x = sample()
    source = tq.quantize(every_type(), "nvfp4", lambda model: model(x))
    model = tq.prepare(every_type(device="meta"), "nvfp4").to_empty(device=DEVICE)
    model.load_state_dict(source.state_dict())
    torch.testing.assert_close(results(model, x), results(source, x), rtol=0, atol=0)


@pytest.fixture
def dynamo(monkeypatch):
    """CPU mode turns Dynamo off."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    with torch._dynamo.config.patch(disable=False):
        yield
    torch._dynamo.reset()


@both_paths
@pytest.mark.parametrize("reuse", [False, True])
def test_torch_compile_around_the_model(reuse, dtype, dynamo):
    model, x, graphs = tq.quantize(every_type(dtype).append(torch.nn.ReLU()), "mxfp4"), sample(dtype), []
    compiled = torch.compile(lambda x: model(x * 2), backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        with tq.reuse_weights(model) if reuse else nullcontext():
            torch.testing.assert_close(results(model, x, compiled), results(model, x, lambda x: model(x * 2)))
        model[2].weight.data.normal_()
    assert graphs


@on_a_gpu
@both_paths
def test_a_patch_reaches_a_layer_that_was_compiled_before_it(dtype):
    layer, x = stack(dtype)[2], sample(dtype)
    compiled = torch.compile(layer, backend="aot_eager")
    unquantized = compiled(x)
    with patches.linear(patches.Quantizers("mxfp4", "mxfp4")):
        torch.testing.assert_close(results(layer, x, compiled), results(layer, x))
    assert torch.equal(compiled(x), unquantized)


@on_a_gpu
@both_paths
@pytest.mark.parametrize("preset", ["nvfp4", "fp8"])
@pytest.mark.parametrize("graphed", [te.make_graphed_callables, torch.cuda.make_graphed_callables], ids=["te", "torch"])
def test_a_cuda_graph_replays_with_the_weights_and_scales_of_the_moment(graphed, preset, dtype, fp8_gemms):
    x = sample(dtype)
    eager = tq.quantize(stack(dtype), preset, lambda model: model(x))
    model = copy.deepcopy(eager)
    with tq.reuse_weights(model):
        replayed = graphed(model, (sample(dtype),))
    for _ in range(2):
        torch.testing.assert_close(results(model, x, replayed), results(eager, x))
        for parameter in eager.parameters():
            parameter.data.normal_(std=0.5)
        model.load_state_dict(tq.calibrate(eager, lambda model: model(x)).state_dict())


@on_a_gpu
@pytest.mark.parametrize("graphed", [te.make_graphed_callables, torch.cuda.make_graphed_callables], ids=["te", "torch"])
def test_a_model_that_was_captured_unquantized_is_refused(graphed):
    model = graphed(stack(), (sample(),))
    with pytest.raises(tq.QuantizationError, match="CUDA graph of it was captured unquantized"):
        tq.prepare(model, "mxfp4")


@on_a_gpu
def test_a_cuda_graph_of_experts_follows_their_weights_and_token_counts():
    case = Case("grouped", torch.bfloat16, fused=True, bias=False).quantize("nvfp4")
    counts, graph, side = torch.tensor(case.splits, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        y = case.module(case.x, counts)
        return y.detach(), torch.autograd.grad(y, case.x, case.dy)[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        y, case.x.grad = step()
    case.splits = [0, 40, 8]
    counts.copy_(torch.tensor(case.splits))
    for parameter in case.parameters.values():
        parameter.data.normal_()
        parameter.main_grad.fill_(1)
    graph.replay()
    case.check(y)


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cpu_offloading(dtype):
    blocks = tq.quantize(torch.nn.Sequential(stack(dtype), stack(dtype), stack(dtype)), "mxfp4")
    x = torch.randn(2**14, 64, device=DEVICE).to(dtype).requires_grad_()  # small tensors are not offloaded

    def run(offload):
        context, synchronize = te.get_cpu_offload_context(offload, 2, 3, offload_weights=False)
        y, before = x, torch.cuda.memory_allocated()
        for block in blocks:
            with context:
                y = block(y)
            y = synchronize(y)
        torch.cuda.synchronize()
        held.append(torch.cuda.memory_allocated() - before)
        return y

    held = []
    offloaded, expected = (results(blocks, x, lambda _, offload=offload: run(offload)) for offload in (True, False))
    assert max(map(relative_error, offloaded, expected)) < 5 * TOLERANCE[dtype]
    assert held[0] < 0.8 * held[1]


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_around_every_dense_layer(dtype):
    model, x = stack(), sample()
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        if parameter.dim() == 2:
            parameter.data.copy_(tq.fake_quantize(parameter.data, "mxfp4"))
    tq.quantize(model, tq.Recipe(weights="mxfp4"))
    found = [results(each, x, torch.autocast("cuda", dtype)(each.forward)) for each in (model, twin)]
    torch.testing.assert_close(*found)


def single_weight(monkeypatch, fused):
    """A case whose layer has one weight for all experts, and the separate layer that gives its expected results."""
    needs(te.GroupedLinear, "single_grouped_weight")
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_SINGLE_PARAM", "1")
    case = Case("grouped", torch.bfloat16, bias=False).quantize("nvfp4")
    options = {"params_dtype": case.dtype, "fuse_wgrad_accumulation": fused, "single_grouped_weight": True}
    if hasattr(case.module, "use_grouped_tensor"):
        options["use_grouped_tensor"] = True
    module = te.GroupedLinear(3, INPUTS, OUTPUTS, bias=False, **options)
    module.weight.rowwise_data.copy_(torch.stack(list(case.parameters.values())).detach().flatten())
    if fused:
        module.weight.main_grad = torch.zeros(module.weight.shape, device=DEVICE)
    tq.prepare(module, case.recipe).te_quant.load_state_dict(case.module.te_quant.state_dict())
    return case, module


@pytest.fixture
def grouped_tensor_path(monkeypatch):
    """TE's single-launch path. It takes a newer cuBLAS than torch brings, so it runs over the stand-in alone."""
    if GPU:
        pytest.skip("needs cuBLAS 13.4")
    if Version(transformer_engine.__version__) < Version("2.22"):
        pytest.skip("before 2.22 it insists on CUDA tensors")
    monkeypatch.setattr(grouped_linear, "is_module_grouped_tensor_path_supported", lambda *args, **kwargs: True)
    monkeypatch.setattr(grouped_linear, "general_grouped_gemm_for_grouped_tensor", te_extension.grouped_tensor_gemm)


@pytest.mark.parametrize("through", ["ours", "te"])
@fused_or_not
def test_a_single_grouped_weight(fused, through, monkeypatch, request):
    if through == "te":
        request.getfixturevalue("grouped_tensor_path")
    case, module = single_weight(monkeypatch, fused)
    y = module(case.x, torch.tensor(case.splits, device=DEVICE))
    y.backward(case.dy.clone())
    for parameter, gradient in zip(
        case.parameters.values(), getattr(module.weight, "main_grad", module.weight.grad), strict=True
    ):
        parameter.grad = gradient.to(case.dtype)
    case.check(y)
    assert tq.report(module).layers[0].scales == tq.report(case.module).layers[0].scales


@pytest.mark.parametrize("through", ["te"])
def test_separate_weights_on_the_grouped_tensor_path(through, grouped_tensor_path):
    Case("grouped", torch.bfloat16, bias=False, use_grouped_tensor=True).quantize("nvfp4").run_and_check()
