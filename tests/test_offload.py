"""Models that accelerate has offloaded, against the same models in memory."""

import accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch.multiprocessing.reductions import StorageWeakRef

import te_quant as tq
from tests.support.language_models import IDS, tiny
from tests.support.machine import DEVICE, GPU
from tests.support.placed import assert_same_tensors, checksums, exported, loop, pretrained

MAIN = 0 if GPU else "cpu"


def cpu(source, scratch):
    if not GPU:  # without one, a device map's "cpu" is no offload
        return accelerate.cpu_offload(pretrained(source), torch.device("cpu"))
    return pretrained(source, device_map=_beside_rotary_embedding("cpu"))


def disk(source, scratch):
    """Its index points into the source, but for fused experts."""
    return pretrained(source, device_map=_beside_rotary_embedding("disk"), offload_folder=scratch)


def chained(source, scratch):
    """A file for each key, the tied ones included, and two hooks on each module."""
    model = accelerate.disk_offload(pretrained(source), scratch, torch.device(DEVICE), offload_buffers=True)
    for module in model.modules():
        add_hook_to_module(module, ModelHook(), append=True)
    return model


def _beside_rotary_embedding(place):
    return dict.fromkeys(["model.embed_tokens", "model.layers", "model.norm", "lm_head"], place) | {
        "model.rotary_emb": MAIN
    }


@pytest.fixture(params=[cpu, disk, chained])
def both(request, tmp_path):
    """Makes a model twice, offloaded and in memory, and in the end checks its source."""
    source, before = tmp_path / "source", {}

    def make(kind="llama"):
        tiny(kind, num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(source)
        before.update(checksums(source))
        return request.param(source, tmp_path / "scratch"), pretrained(source).to(DEVICE)

    yield make
    assert checksums(source) == before


@torch.no_grad()
def assert_same_logits(model, plain):
    assert torch.equal(model(IDS).logits.cpu(), plain(IDS).logits.cpu())
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("kind", "recipe", "method"),
    [
        ("llama", "nvfp4", "max"),
        ("qwen3_moe", "fp8", "gptq"),
        ("llama", "w4a16", "gptq"),
        ("llama", "int8", "smoothquant"),
    ],
)
def test_results_equal_those_in_memory(both, kind, recipe, method):
    model, plain = (tq.quantize(each, recipe, loop, method=method) for each in both(kind))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_same_tensors(exported(model), exported(plain))
    assert [(row.scales, row.error) for row in tq.report(model)] == [
        (row.scales, row.error) for row in tq.report(plain)
    ]
    with tq.reuse_weights(model):
        assert_same_logits(model, plain)
    assert_same_logits(tq.compress(model), tq.compress(plain))


def test_every_parameter_is_written_back_once_even_after_an_error(both):
    model, plain = both("qwen3_moe")
    for each in (model, plain):
        with pytest.raises(ZeroDivisionError), tq.weight_access(each):
            for parameter in each.parameters():
                parameter.data.mul_(2)
            each(IDS)
            raise ZeroDivisionError
    assert_same_logits(model, plain)
    for each in (model, plain):
        with tq.weight_access(each.lm_head):  # and so the embedding
            each.lm_head.weight.neg_()
    assert_same_logits(model, plain)


def test_a_tie_is_kept_or_the_change_refused_on_a_model_never_seen_whole(both, request):
    model, plain = both()
    if "chained" in request.node.name:
        with pytest.raises(tq.QuantizationError, match=r"lm_head\.weight may be tied to model\.embed_tokens"):
            tq.weight_access(model.lm_head).__enter__()
        with tq.weight_access(model):
            pass
    for each in (model, plain):
        with tq.weight_access(each.lm_head):
            each.lm_head.weight.neg_()
    assert_same_logits(model, plain)


def test_offloaded_weights_pass_gradients_on_only_if_frozen(both):
    model, plain = (tq.quantize(each, "w4a16") for each in both())
    with pytest.raises(tq.QuantizationError, match=r"layers\.1\..*: an offloaded weight cannot be trained"):
        model(IDS).logits.sum().backward()
    x = torch.randn(1, 8, plain.config.hidden_size, dtype=plain.dtype, device=DEVICE, requires_grad=True)
    outputs = (each.requires_grad_(False)(inputs_embeds=x).logits.sum() for each in (model, plain))
    torch.testing.assert_close(*(torch.autograd.grad(output, x) for output in outputs))


@pytest.mark.parametrize("autocast", [False, True] if GPU else [True])
def test_no_view_of_the_experts_outlives_the_forward_pass(autocast):
    """ZeRO-3 frees a weight by giving the parameter other data."""
    model = tq.quantize(tiny("qwen3_moe", torch.float32 if autocast else torch.bfloat16), "w4a16")
    with torch.autocast(torch.device(DEVICE).type, torch.bfloat16, autocast):
        loss = model(IDS).logits.sum()
    weight = model.model.layers[0].mlp.experts.down_proj
    expected = torch.autograd.grad(loss, model.model.embed_tokens.weight, retain_graph=True)
    storage, weight.data = StorageWeakRef(weight.untyped_storage()), weight.data.clone()
    assert storage.expired()
    torch.testing.assert_close(torch.autograd.grad(loss, model.model.embed_tokens.weight), expected)


def test_reading_writes_nothing(both, tmp_path):
    model, _ = both()
    before = checksums(tmp_path)
    tq.report(tq.quantize(model, "nvfp4", loop))
    exported(model)
    with tq.weight_access(model):
        pass
    assert checksums(tmp_path) == before


def test_hooks_can_come_and_go_around_the_quantizers():
    model = tiny()
    expected, quantized = model(IDS).logits, tq.quantize(model, "nvfp4", loop)(IDS).logits
    accelerate.cpu_offload(model, torch.device(DEVICE))
    assert torch.equal(model(IDS).logits, quantized)
    assert torch.equal(tq.remove(model)(IDS).logits, expected)
    tq.quantize(model, "nvfp4", loop)
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(model(IDS).logits, quantized)
    assert torch.equal(tq.quantize(tq.remove(model), "nvfp4", loop)(IDS).logits, quantized)


def test_a_packed_model_runs_offloaded():
    model = tq.compress(tq.quantize(tiny(), "nvfp4", loop))
    expected = model(IDS).logits
    assert torch.equal(accelerate.cpu_offload(model, torch.device(DEVICE))(IDS).logits, expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
def test_codes_and_scales_that_were_offloaded_as_buffers_are_refused(recipe, packed):
    model = tq.quantize(tiny(), recipe, loop, method="mse")
    accelerate.cpu_offload(tq.compress(model) if packed else model, torch.device(DEVICE), offload_buffers=True)
    with pytest.raises(tq.QuantizationError, match="offload_buffers=True"):
        model(IDS)


def test_a_broken_deepspeed_does_not_matter(monkeypatch, tmp_path):
    model = accelerate.cpu_offload(tiny(), torch.device(DEVICE))
    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('no compiler')")
    monkeypatch.syspath_prepend(tmp_path)
    assert exported(tq.quantize(model, "nvfp4", loop, method="gptq"))


def test_what_cannot_be_reached_is_refused():
    model = accelerate.cpu_offload(tiny(), torch.device(DEVICE), preload_module_classes=["LlamaMLP"])
    with pytest.raises(tq.QuantizationError, match=r"mlp\.gate_proj: .* without preload_module_classes"):
        tq.prepare(model, "w4a16")
    with tq.weight_access(model.lm_head, write=False), pytest.raises(tq.QuantizationError, match="write=False"):
        tq.weight_access(model.lm_head).__enter__()
