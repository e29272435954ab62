"""Training with the Trainer of transformers, and the forward and backward passes that it runs."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers.trainer_utils import load_sharded_checkpoint

import te_quant as tq
from examples.huggingface import trainer_qat
from tests.support.language_models import logits, tiny, word_tokenizer
from tests.support.machine import DEVICE
from tests.support.placed import assert_same_tensors, exported, loop
from tests.support.samples import relative_error


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_example_resumes_exactly(kind, tmp_path):
    tiny(kind, tie_word_embeddings=True).save_pretrained(source := tmp_path / "source")
    word_tokenizer().save_pretrained(source)
    (text := tmp_path / "text").write_text(" ".join(f"w{token}" for token in torch.randint(96, (400,)).tolist()))

    def train(name, steps):
        options = ["--steps", steps, "--save-every", 2, "--sequence-length", 16]
        trainer_qat.main(list(map(str, [source, text, tmp_path / name, *options])))
        return load_file(tmp_path / name / "export/model.safetensors")

    straight, halfway = train("straight", 4), train("resumed", 2)
    other = tiny(kind, tie_word_embeddings=True)  # weights and scales must now come from the checkpoint
    other.save_pretrained(source)
    assert_same_tensors(train("resumed", 4), straight)
    assert not torch.equal(halfway["model.norm.weight"], straight["model.norm.weight"])
    assert logits(tq.load(tmp_path / "resumed/export", device=DEVICE)).isfinite().all()


@pytest.mark.parametrize("order", [sorted, lambda files: sorted(files, reverse=True)], ids=["ascending", "descending"])
def test_scales_survive_a_checkpoint_of_many_files(order, tmp_path):
    model = tq.quantize(tiny(), "nvfp4", loop, method="gptq")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    twin = tq.prepare(tiny(), "nvfp4")
    twin.load_state_dict(tiny().state_dict())
    for file in order(tmp_path.glob("*.safetensors")):
        twin.load_state_dict(load_file(file), strict=False)
    assert_same_tensors(exported(twin), exported(model))
    load_sharded_checkpoint(twin, tmp_path)
    assert_same_tensors(exported(twin), exported(model))
    twin.load_state_dict(tiny().state_dict())
    with pytest.raises(tq.QuantizationError, match="not calibrated"):
        logits(twin)
    assert "save_pretrained" not in vars(tq.remove(model))


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
def test_chosen_scales_survive_a_file_for_each_tensor(step):
    model, twin = tq.quantize(tiny(), "w4a16", method="mse"), tq.prepare(tiny(), "w4a16")
    for key, tensor in list(model.state_dict().items())[::step]:
        twin.load_state_dict({key: tensor}, strict=False)
    assert_same_tensors(exported(twin), exported(model))


@pytest.mark.parametrize("method", ["mse", "max"], ids=["loaded again", "calibrated"])
def test_scales_between_two_loads_of_the_weights_are_not_lost_silently(method):
    model, twin = tq.quantize(tiny(), "w4a16", method=method), tq.prepare(tiny(), "w4a16")
    weights = {key: x for key, x in model.state_dict().items() if "te_quant" not in key}
    state = tq.quantize(tq.remove(copy.deepcopy(model)), "w4a16", method="mse").state_dict()
    scales = {key: x for key, x in state.items() if "te_quant" in key}
    for file in ({key: x for key, x in tiny().state_dict().items() if "lm_head" not in key}, scales, weights):
        twin.load_state_dict(file, strict=False)
    for use in (exported, loop):
        with pytest.raises(tq.QuantizationError, match="between two loads"):
            use(twin)
    twin.load_state_dict(scales, strict=False) if method == "mse" else tq.calibrate(twin)
    assert_same_tensors(exported(twin), exported(model))


@pytest.mark.parametrize(
    ("kind", "recipe", "files"),
    [
        ("qwen3_moe", tq.Recipe.preset("w4a16", only=["experts"]), ["te_quant", "gate_up_proj", ""]),
        ("llama", "nvfp4", [r"te_quant\.(?!input)", ""]),
    ],
)
def test_nor_however_the_second_load_is_divided(kind, recipe, files):
    state, twin = tq.quantize(tiny(kind), recipe, loop, method="mse").state_dict(), tq.prepare(tiny(kind), recipe)
    twin.load_state_dict({key: x for key, x in tiny(kind).state_dict().items() if "lm_head" not in key}, strict=False)
    for pattern in files:
        twin.load_state_dict({key: state.pop(key) for key in list(state) if re.search(pattern, key)}, strict=False)
    with pytest.raises(tq.QuantizationError, match="between two loads"):
        exported(twin)


def test_a_prepared_models_folder_opens_unless_that_would_lose_scales(tmp_path):
    model = tq.quantize(tiny(), "w4a16")
    model.save_pretrained(tmp_path)
    assert_same_tensors(exported(tq.quantize(tq.load(tmp_path), "w4a16")), exported(model))
    tq.calibrate(model, None, method="mse")
    model.save_pretrained(tmp_path)
    with pytest.raises(tq.QuantizationError, match="is a scale of a prepared model"):
        tq.load(tmp_path)


def test_data_parallel_in_one_process_is_refused():
    with pytest.raises(tq.QuantizationError, match=r"q_proj: a replica of nn\.DataParallel"):
        for module in tq.quantize(tiny(), "w4a16").modules():  # as `replicate` does, which needs GPUs
            module._replicate_for_data_parallel()


def straight_through(x, format):
    return x + (tq.fake_quantize(x.detach(), format) - x).detach()


@pytest.mark.parametrize("autocast", [False, True])
def test_q_k_and_v_keep_one_quantized_input(autocast):
    attention = tq.quantize(tiny(dtype=torch.float32), "mxfp8").model.layers[0].self_attn
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    x, saved = torch.randn(2, 8, 128, device=DEVICE, requires_grad=True), []
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            outputs = [layer(x) for layer in projections]
        operands = [(straight_through(layer.weight, "mxfp8"), layer.bias) for layer in projections]
        expected = torch.cat([functional.linear(straight_through(x, "mxfp8"), *each) for each in operands], -1)
    assert len({tensor.data_ptr() for tensor in saved}) == 1
    y, tensors = torch.cat(outputs, -1), [x, *(parameter for layer in projections for parameter in layer.parameters())]
    dy = torch.randn_like(y)
    gradients = zip(torch.autograd.grad(y, tensors, dy), torch.autograd.grad(expected, tensors, dy), strict=True)
    for ours, theirs in [(y, expected), *gradients]:
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < (1e-2 if autocast else 1e-5)


@torch.no_grad()
def test_an_input_is_shared_only_while_it_and_its_scale_are_the_same():
    attention = tq.quantize(tiny(), "fp8", loop).model.layers[0].self_attn
    q, k = attention.q_proj, attention.k_proj
    x = torch.randn(8, 128, device=DEVICE, dtype=torch.bfloat16)
    expected = k(2 * x)
    q(x)
    assert torch.equal(k(x.mul_(2)), expected)
    q.te_quant.hold(input_extent=torch.full((2,), 0.01))
    q(x)
    assert torch.equal(k(x), expected)
    del x
    assert all(layer.te_quant.switches.offered_input is None for layer in (q, k, attention.v_proj))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-dynamic"])
def test_fp8_gemms_agree_with_fake_quantization(recipe, request):
    model, results = tq.quantize(tiny(), recipe, loop), []
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(2, 16, 128, device=DEVICE).bfloat16().requires_grad_()
    for path in ("PyTorch", "FP8 GEMM"):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, layer.weight], torch.ones_like(y))])
        assert tq.report(model)["model.layers.0.mlp.up_proj"].path == path
        for fixture in ("triton_kernels", "fp8_gemms"):
            request.getfixturevalue(fixture)
    assert all(relative_error(ours, theirs) < 1e-2 for theirs, ours in zip(*results, strict=True))
