"""The context managers themselves, and what is refused."""

import copy
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformer_engine
import transformer_engine.pytorch as te
from transformer_engine.pytorch.module import linear

import te_quant as tq
from te_quant import patches
from te_quant.patches import te_releases
from tests.support.machine import DEVICE, GPU
from tests.te.layers import Case, snapshot

PATCHES = {"linear": patches.linear, "norm": patches.layernorm_linear, "grouped": patches.grouped_linear}
kinds = pytest.mark.parametrize("kind", PATCHES)
pytestmark = pytest.mark.filterwarnings("ignore")


@kinds
def test_on_their_own_with_backward_outside(kind):
    case = Case(kind)
    case.recipe = tq.Recipe(weights="nvfp4", inputs="mxfp8")
    with PATCHES[kind](patches.Quantizers(weights="nvfp4", inputs="mxfp8")):
        y = case()
    y.backward(case.dy.clone())
    case.check(y)


@kinds
def test_nesting_and_exceptions_leave_te_as_it_was(kind):
    case, patch = Case(kind), PATCHES[kind]
    unquantized, before = case(), snapshot()
    with patch(patches.Quantizers("mxfp4")):
        assert snapshot() != before
        outer = case()
        with pytest.raises(tq.QuantizationError, match="groups of 96"), patch(patches.Quantizers("fp8")):
            inner = case()
            with patch(patches.Quantizers(tq.Format("int4", "group", 96))):
                case()
        assert torch.equal(case(), outer)
    outer.sum().backward()
    assert snapshot() == before
    assert torch.equal(case(), unquantized)
    assert len({y.sum().item() for y in (unquantized, outer, inner)}) == 3


@kinds
def test_another_thread_runs_unquantized_meanwhile(kind):
    case, results = Case(kind), []
    with PATCHES[kind](patches.Quantizers("mxfp4", "mxfp4")):
        thread = threading.Thread(target=lambda: results.append(case.run_and_check(quantized=False)))
        thread.start()
        thread.join()
        assert not torch.equal(case(), results[0])


@kinds
def test_a_copy_has_its_own_weights_and_switches(kind):
    case = Case(kind).quantize("nvfp4")
    twin = copy.deepcopy(case.module)
    expected, original = case(), case.module
    for parameter in original.parameters():
        parameter.data.zero_()
    case.module = twin
    with tq.disabled(original):
        assert torch.equal(case(), expected)


@contextmanager
def fp8_autocast(module):
    """The stand-in has no FP8, so without a GPU this only raises TE's flag."""
    with ExitStack() as stack:
        if GPU:
            stack.enter_context(te.fp8_autocast(enabled=True))
        else:
            stack.enter_context(mock.patch.object(linear.FP8GlobalStateManager, "is_fp8_enabled", return_value=True))
            stack.enter_context(mock.patch.object(module, "init_fp8_metadata"))
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@kinds
def test_fp8_autocast_is_refused(kind, dtype, triton_kernels):
    case = Case(kind, dtype, splits=(16, 32)).quantize("w8a16")
    before = snapshot()
    with pytest.raises(tq.QuantizationError, match="FP8 autocast"), fp8_autocast(case.module):
        case()
    assert snapshot() == before


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_unquantized_layers_may_use_fp8_autocast():
    model = torch.nn.ModuleList([te.Linear(128, 128), te.Linear(128, 128)])
    x = torch.randn(32, 128, device=DEVICE)
    tq.quantize(model, tq.Recipe.preset("w4a16", skip=["1"]))
    hidden = model[0](x)
    with te.fp8_autocast(enabled=True):
        y = model[1](hidden)
    y.sum().backward()
    assert not torch.equal(y, model[1](hidden))
    assert model[0].weight.grad.isfinite().all()


def test_the_op_fuser_is_refused():
    if transformer_engine.__version__.startswith("1.") and not GPU:
        pytest.skip("1.x builds its ops on a GPU only")
    model = torch.nn.Sequential(te.Linear(32, 32), te.ops.Sequential(te.ops.Linear(32, 32, device=DEVICE)))
    with pytest.raises(tq.QuantizationError, match=r"^1.*op fuser.*skip this layer"):
        tq.prepare(model, "mxfp4")
    assert not hasattr(model[0], "te_quant")
    tq.prepare(model, tq.Recipe.preset("mxfp4", skip=["1"]))


def test_the_bound_apply_that_modelopt_leaves_on_te_does_no_harm(monkeypatch):
    monkeypatch.setattr(linear._Linear, "apply", linear._Linear.apply)
    Case("linear").quantize("nvfp4").run_and_check()


def test_a_subclass_that_never_calls_te_is_caught():
    class Shortcut(te.Linear):
        def forward(self, x):
            return x @ self.weight.T

    with pytest.raises(tq.QuantizationError, match="without reaching its quantized GEMM"):
        tq.quantize(Shortcut(32, 32), "mxfp4")(torch.ones(2, 32, device=DEVICE))


def test_a_skipped_adapter_inside_a_layer_is_neither_quantized_nor_observed():
    class Adapted(te.Linear):
        def forward(self, x):
            self.side = self.adapter(100 * x)
            return super().forward(x) + self.side

    layer, x = Adapted(32, 32), torch.randn(8, 32, device=DEVICE)
    layer.adapter = te.Linear(32, 32)
    unquantized, side = layer(x), layer.side
    tq.quantize(layer, tq.Recipe.preset("fp8", skip=["adapter"]), lambda layer: layer(x))
    assert not torch.equal(layer(x), unquantized)
    assert torch.equal(layer.side, side)
    assert layer.te_quant.extent("input").max() == x.abs().max()


@kinds
def test_a_forward_that_was_bound_before_is_reached_and_a_wrapped_one_is_refused(kind):
    case, recipe = Case(kind), tq.Recipe(outputs="mxfp4")
    unquantized, forward = case(), case.module.forward
    case.module.forward = forward  # as accelerate's hooks hold it
    tq.quantize(case.module, recipe)
    assert torch.equal(case(), tq.fake_quantize(unquantized, "mxfp4"))
    tq.remove(case.module).forward = lambda *args: forward(*args)
    with pytest.raises(tq.QuantizationError, match="before anything wraps its forward"):
        tq.quantize(case.module, recipe, lambda _: case())


@pytest.mark.parametrize(
    "build",
    [te.LayerNormMLP, lambda *sizes: te.GroupedLinear(2, *sizes), partial(te.Linear, parameters_split=("q", "k"))],
    ids=["mlp", "grouped", "split"],
)
def test_a_weight_that_is_trained_without_its_layer_is_caught(build):
    weight = next(x for x in tq.quantize(build(32, 32), "mxfp4").parameters() if x.dim() == 2)
    with pytest.raises(tq.QuantizationError, match="reads its weight without calling it"):
        weight.sum().backward()


def test_an_unknown_signature_is_refused(monkeypatch):
    class Future:
        @staticmethod
        def forward(ctx, arguments): ...

    monkeypatch.setattr(linear, "_Linear", Future)
    with pytest.raises(tq.QuantizationError, match=r"_Linear.forward\(arguments\).*1.9 to 2.22"):
        te_releases.layout.__wrapped__("_Linear")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("layer", [te.Linear, te.LayerNormMLP, lambda *sizes: te.GroupedLinear(2, *sizes)])
def test_fp8_parameters_are_refused(layer):
    with te.fp8_model_init():
        module = layer(32, 32)
    with pytest.raises(tq.QuantizationError, match="stored in FP8"):
        tq.prepare(module, "mxfp4")
