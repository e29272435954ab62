"""Hugging Face weights in Megatron and back, against the same model in transformers."""

import json

import pytest
import torch
from megatron.core.package_info import MINOR
from safetensors.torch import load_file, save_file

import te_quant as tq
from te_quant import Format, Recipe
from te_quant.megatron import architectures, load_hf, register_architecture
from te_quant.megatron.gpt import Layout, build_optimizer, wrap
from te_quant.megatron.steps import global_mean, run_batch, train_step
from tests.ranks.conftest import RUNTIME
from tests.ranks.models import everywhere, extents, worst
from tests.ranks.pretrained import (
    CLOSE,
    TOKENS,
    case,
    disagreement,
    exported,
    hugging_face,
    logits,
    megatron,
    on_first_rank,
    saved,
    unfilled,
)
from tests.ranks.test_training import raises_everywhere

DP, TP, PP, EP = Layout(), Layout(tp=2), Layout(pp=2), Layout(ep=2)
NVFP4, ROWS = Recipe.preset("nvfp4a16"), Recipe.preset("w8a16")
TENSOR, BLOCKS = Recipe(weights="fp8"), Recipe(weights=Format("e4m3", "block", block_shape=(16, 16)))
ASYMMETRIC = Recipe.preset("w4a16", group_size=16, symmetric=False)


@pytest.mark.parametrize(
    ("kind", "layout", "recipe", "settings"),
    [
        case("llama", TP, NVFP4),
        case("llama", PP, ROWS),
        case("llama-biased", TP, ROWS),
        case("llama-biased", Layout(pp=2, virtual_stages=2), ASYMMETRIC),
        case("mistral", TP, BLOCKS),
        case("qwen2", TP, ASYMMETRIC),
        case("qwen2", PP, BLOCKS),
        case("qwen3", TP, TENSOR),
        case("mixtral", EP, NVFP4),
        case("mixtral", TP, ROWS, moe_grouped_gemm=False),
        case("qwen3_moe", Layout(tp=2, ep=2, etp=1), TENSOR),
        case("qwen3_moe", PP, NVFP4),
        case("deepseek_v3", TP, NVFP4),
        case("deepseek_v3", EP, ASYMMETRIC, moe_grouped_gemm=False),
        case("deepseek_v3", DP, BLOCKS),
        case("deepseek_v3", Layout(tp=2, ep=2), NVFP4, ranks=4),
        case("mixtral", Layout(tp=2, pp=2, ep=2, etp=1), ASYMMETRIC, ranks=4),
    ],
)
def test_logits_and_exports_equal_those_of_transformers(kind, layout, recipe, settings, folder):
    reference = hugging_face(kind)
    model = megatron(saved(reference, folder), layout, **settings)
    assert disagreement(model, reference) < CLOSE
    tq.quantize(model, recipe)
    assert disagreement(model, reference) > 1e-3
    assert disagreement(model, tq.quantize(reference, recipe)) < CLOSE
    assert everywhere(exported(model) == exported(reference))


def test_latent_attention_without_a_query_rank(folder):
    reference = hugging_face("deepseek_v3-lite")
    if MINOR == 16:
        assert disagreement(megatron(saved(reference, folder)), reference) < CLOSE
    else:  # later releases put a norm before q_proj, which the model does not have
        with raises_everywhere("linear_q_proj.layer_norm_weight has no counterpart"):
            megatron(saved(reference, folder))


@pytest.mark.parametrize("layout", [EP, TP], ids=["ep", "tp"])
def test_an_moe_gets_the_input_scales_that_it_gets_in_transformers(layout, folder):
    reference = hugging_face("mixtral")
    model = tq.quantize(megatron(saved(reference, folder), layout), "fp8", logits)
    tq.quantize(reference, "fp8", lambda model: model(TOKENS.to(RUNTIME.device)))
    ours, theirs = ({n: x for n, x in tq.export_tensors(m) if n.endswith("input_scale")} for m in (model, reference))
    assert "model.layers.1.block_sparse_moe.experts.3.w2.input_scale" in ours
    assert everywhere(ours.keys() == theirs.keys())
    assert worst(max((ours[name] / theirs[name] - 1).abs() for name in ours)) < CLOSE
    assert disagreement(model, reference) < disagreement(model, tq.remove(hugging_face("mixtral"))) / 2


@pytest.mark.skipif(not RUNTIME.transformer_engine, reason="only Transformer Engine's norms have it")
def test_zero_centred_gamma(folder):
    reference = hugging_face("qwen3")
    model = megatron(saved(reference, folder), TP, layernorm_zero_centered_gamma=True)
    assert model[0].decoder.final_layernorm.weight.mean().abs() < 0.1
    assert disagreement(model, reference) < CLOSE
    norms = {name: x for name, x in tq.export_tensors(tq.quantize(model, NVFP4)) if name.endswith("norm.weight")}
    assert len(norms) == 9
    assert worst(max((x - reference.get_parameter(name)).abs().max() for name, x in norms.items())) < 1e-6


def test_a_padded_vocabulary_does_not_change_the_loss(folder):
    reference = hugging_face("mistral")
    model, tokens = megatron(saved(reference, folder), TP), torch.cat((TOKENS, TOKENS[:, :1]), 1)
    assert model[0].vocab_size == 102
    expected = reference(tokens.to(RUNTIME.device), labels=tokens.to(RUNTIME.device)).loss.item()
    assert global_mean(run_batch(model, tokens, 1)) == pytest.approx(expected, rel=CLOSE)


def test_loading_into_a_wrapped_and_quantized_model_with_an_optimizer(folder):
    reference = hugging_face("deepseek_v3")
    model = wrap(unfilled(saved(reference, folder), EP, params_dtype=torch.bfloat16))
    optimizer = build_optimizer(tq.quantize(model, "fp8", logits), lr=0.0)
    with raises_everywhere("pass optimizer"):
        load_hf(model, folder)
    load_hf(model, folder, optimizer=optimizer)
    with raises_everywhere("scale is not calibrated"):
        tq.export_tensors(model)
    assert len(extents(tq.calibrate(model, logits))) == 16
    train_step(model, optimizer, torch.cat((TOKENS, TOKENS[:, :1]), 1), 1)
    tensors, original = dict(tq.export_tensors(model)), reference.state_dict()
    assert everywhere(torch.equal(tensors["lm_head.weight"], original["lm_head.weight"].bfloat16()))
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert everywhere(torch.equal(tensors[bias], original[bias]))


def edit(folder, config=None, tensors=lambda tensors: None):
    """Change a saved checkpoint."""

    def rewrite():
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
        tensors(state := {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()})
        save_file(state, folder / "model.safetensors")

    everywhere(True)  # nobody is still reading it
    on_first_rank(rewrite)


def test_checkpoints_as_they_are_really_saved(folder):
    reference = hugging_face("mixtral")
    stacked = saved(reference, folder / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    assert disagreement(megatron(stacked, TP), reference) < CLOSE
    assert disagreement(megatron(saved(reference, folder / "sharded", max_shard_size="100KB"), EP), reference) < CLOSE

    reference, old = hugging_face("llama"), folder / "old"
    state = reference.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    config = reference.config.to_dict()
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    on_first_rank(lambda: old.mkdir() or torch.save(state, old / "pytorch_model.bin"))
    on_first_rank(lambda: (old / "config.json").write_text(json.dumps(config), encoding="utf-8-sig"))
    model = megatron(old, TP)
    assert disagreement(model, reference) < CLOSE
    assert torch.allclose(model[0].rotary_pos_emb.inv_freq, reference.model.rotary_emb.inv_freq, atol=0)

    reference = hugging_face("deepseek_v3")
    edit(saved(reference, folder / "mtp"), tensors=lambda t: t.update({"model.layers.2.enorm.weight": torch.ones(64)}))
    assert disagreement(megatron(folder / "mtp"), reference) < CLOSE


LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gemma"}, {}, "no mapping to Megatron is known for the model_type 'gemma'"),
        ({"rms_norm_eps": 1e-3}, {}, "layernorm_epsilon is 1e-06, not 0.001"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "is quantized already"),
        ({"vocab_size": 200}, {}, "has 101 rows, and .* needs 200"),
        ({}, {"score.weight": torch.ones(2, 64)}, "safetensors: score.weight has no counterpart in the Megatron"),
        ({}, {LAST: None}, f"lacks {LAST}"),
        ({}, {LAST: torch.ones(64, 256)}, rf"{LAST} has shape \(64, 256\)"),
        ({}, {"lm_head.weight": torch.ones(101, 64)}, "lm_head.weight differs from model.embed_tokens.weight"),
    ],
    ids=["architecture", "setting", "quantized", "vocabulary", "extra", "missing", "shape", "untied"],
)
def test_what_does_not_map_raises_on_all_ranks_and_changes_nothing(config, tensors, message, folder):
    model = unfilled(saved(hugging_face("llama"), folder), PP)
    before = [parameter.clone() for parameter in model[0].parameters()]
    edit(
        folder, config, lambda state: [state.pop(n) if x is None else state.update({n: x}) for n, x in tensors.items()]
    )
    with raises_everywhere(message):
        load_hf(model, folder)
    assert everywhere(all(map(torch.equal, before, model[0].parameters())))


def test_a_megatron_model_that_is_not_the_checkpoints(folder):
    model = unfilled(saved(hugging_face("llama"), folder), PP, rope_scaling_factor=8.0, window_size=(4, 0))
    with raises_everywhere(r"window_size is \(4, 0\), not None.*rope_scaling_factor is 8.0, not 32.0"):
        load_hf(model, folder)
    model = unfilled(folder, PP)
    if model[0].post_process:
        model[0].decoder.layers[0].mlp.gain = torch.nn.Parameter(torch.ones(1))
    with raises_everywhere("decoder.layers.1.mlp.gain has no counterpart"):
        load_hf(model, folder)
    model = unfilled(saved(hugging_face("llama-biased"), folder / "deep"), Layout(pp=2, virtual_stages=2))
    with raises_everywhere("lacks decoder.layers.2.*pass all of each rank's chunks"):
        load_hf(model[0], folder / "deep")


def test_a_registered_architecture(folder, monkeypatch):
    reference = hugging_face("llama")

    def rename(state):
        state.update({name.replace("down_proj", "out"): state.pop(name) for name in list(state)}, step=torch.ones(1))

    edit(saved(reference, folder), {"model_type": "alpaca", "rms_norm_eps": 1.0, "eps": 1e-6}, rename)
    monkeypatch.setitem(architectures.ARCHITECTURES, "alpaca", None)
    register_architecture(
        "alpaca",
        like="llama",
        names={"decoder.layers.*.mlp.linear_fc2": "model.layers.*.mlp.out"},
        settings=lambda config: {"layernorm_epsilon": config.eps},
        ignored=["step"],
    )
    model = megatron(folder, TP)
    assert disagreement(model, reference) < CLOSE
    expected = {name.replace("down_proj", "out"): x for name, x in exported(tq.quantize(reference, NVFP4)).items()}
    assert everywhere(exported(tq.quantize(model, NVFP4)) == expected)
