"""The calibration methods under tensor, expert, data and pipeline parallelism, against one rank."""

import pytest
import torch

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.megatron.gpt import Layout, build_optimizer, wrap
from te_quant.megatron.steps import train_step
from te_quant.methods import GPTQ
from tests.ranks import models
from tests.ranks.models import all_equal, build, everywhere, worst
from tests.support.samples import relative_error

pytestmark = pytest.mark.ranks(2)

INT4 = Recipe.preset("w4a16", group_size=16)
ROWS = Recipe(weights=Format("int4", "row", symmetric=False), inputs=Format("int8", calibrated=True))
SEQUENTIAL = GPTQ(true_sequential=True, fewest_tokens=8)
CASES = {
    "gptq-tp": ("biased", Recipe.preset("nvfp4a16"), GPTQ(), Layout(tp=2)),
    "gptq-rows-tp": ("tied", ROWS, GPTQ(), Layout(tp=2)),
    "gptq-ep": ("moe", INT4, SEQUENTIAL, Layout(ep=2)),
    "gptq-etp": ("moe", INT4, GPTQ(fewest_tokens=8), Layout(tp=2)),
    "gptq-sequential-ep": ("sequential", INT4, SEQUENTIAL, Layout(ep=2)),
    "awq-tp": ("moe", INT4, "awq", Layout(tp=2)),
    "awq-ep": ("sequential", INT4, "awq", Layout(ep=2)),
    "smoothquant-tp": ("tied", ROWS, "smoothquant", Layout(tp=2)),
    "smoothquant-pp": ("tied", ROWS, "smoothquant", Layout(pp=2)),
    "mse-tp": ("moe", ROWS, "mse", Layout(tp=2)),
    "percentile-ep": ("moe", ROWS, tq.methods.Percentile(99), Layout(ep=2)),
}


@pytest.mark.parametrize(("kind", "recipe", "method", "layout"), CASES.values(), ids=CASES)
def test_the_result_is_that_of_whole_layers(kind, recipe, method, layout, shared_folder, request):
    """Under plain data parallelism, each rank has whole layers and the statistics of all the data."""
    folder, settings = shared_folder / request.node.callspec.id, {"num_layers": layout.pp}
    whole, carrier = build(kind, **settings), build(kind, **settings)
    models.save_as_weights(models.parameters(whole), carrier, folder / "weights")
    before = [parameter.detach().clone() for parameter in models.parameters(whole)]
    tq.quantize(whole, recipe, models.forward_loop, method=method)
    extents, errors = models.extents(whole), {row.name: row.output_error for row in tq.report(whole)}
    models.save_as_weights(models.quantized_weights(whole), carrier, folder / "quantized")
    assert not all_equal(before, models.quantized_weights(whole))

    expected, model = (
        models.load_as_weights(build(kind, layout, **settings), folder / "quantized"),
        build(kind, layout, **settings),
    )
    models.load_as_weights(model, folder / "weights")
    tq.quantize(model, recipe, models.forward_loop, method=method)
    pairs = zip(models.quantized_weights(model), expected, strict=True)
    assert worst(max(1 - torch.isclose(a, b, rtol=1e-2).float().mean() for a, b in pairs)) < 0.1
    assert worst(max((relative_error(x, extents[key]) for key, x in models.extents(model).items()), default=0)) < 1e-3
    dense = [row for row in tq.report(model) if row.output_error and (layout.ep == 1 or "experts.l" not in row.name)]
    assert everywhere(all(row.output_error == pytest.approx(errors[row.name], rel=0.02) for row in dense))


@pytest.mark.parametrize("distributed", [False, True])
def test_master_copies_do_not_put_the_old_weights_back(distributed):
    model = wrap(build("tied", params_dtype=torch.bfloat16), use_distributed_optimizer=distributed)
    optimizer = build_optimizer(tq.prepare(model, INT4), lr=0.0, weight_decay=0.0)
    with pytest.raises(tq.QuantizationError, match="master copies; pass it as optimizer"):
        tq.calibrate(model, models.forward_loop, method="gptq")
    tq.calibrate(model, models.forward_loop, method="gptq", optimizer=optimizer)
    expected = models.quantized_weights(model)
    train_step(model, optimizer, models.batch(0), 1)
    assert all_equal(models.parameters(model), expected)
