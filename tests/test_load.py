"""`load` on files as other tools write them, and on damaged ones."""

import json
import re
import shutil
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import te_quant as tq
from te_quant import QuantizationError
from te_quant.export import write_export
from te_quant.export.layout import regex
from te_quant.export.patterns import Patterns
from te_quant.weights.checkpoint import Checkpoint
from tests.support.language_models import IDS, logits, quantized, tiny, with_kv_cache
from tests.support.machine import DEVICE
from tests.support.samples import relative_error

UP = "model.layers.0.mlp.up_proj"


def words(fields):
    """4-bit fields as GPTQ's packers combine them, along the last dimension."""
    packed = torch.zeros(*fields.shape[:-1], fields.shape[-1] // 8, dtype=torch.int32)
    for place in range(8):
        packed |= fields[..., place::8].int() << 4 * place
    return packed


def gptq_by_hand(kind, size, shuffled=False, lowest_zero=1, store_zeros=lambda zeros: words(zeros - 1)):
    """A float32 model whose weights lie on random 4-bit grids, and its checkpoint's tensors."""
    model, tensors = tiny(kind, torch.float32).cpu(), {}
    for key, parameter in model.state_dict().items():
        parent, _, leaf = key.rpartition(".")
        if parameter.dim() == 3:
            names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            parts = [(e, zip(names, weight.chunk(len(names)), strict=True)) for e, weight in enumerate(parameter)]
            modules = {f"{parent}.{expert}.{name}": part for expert, pairs in parts for name, part in pairs}
        elif parent.endswith("_proj") and leaf == "weight":
            modules = {parent: parameter}
        else:
            modules, tensors[key] = {}, parameter
        for name, weight in modules.items():
            rows, columns = weight.shape
            groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // size
            scales = ((1 + torch.rand(int(groups.max()) + 1, rows)) / 256).half()
            zeros, codes = torch.randint(lowest_zero, 16, scales.shape), torch.randint(16, weight.shape)
            weight.copy_((codes - zeros[groups].T) * scales[groups].T.float())
            stored = {"qweight": words(codes).T.contiguous(), "qzeros": store_zeros(zeros), "scales": scales}
            stored |= {"g_idx": groups.int()} if shuffled else {}
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
    return model, tensors


def assert_loads_as(folder, model):
    assert relative_error(logits(tq.load(folder, device=DEVICE)), logits(model)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("size", [32, 96], ids=["whole groups", "a short last group"])
def test_gptq_with_activation_order(kind, size, tmp_path):
    model, tensors = gptq_by_hand(kind, size, shuffled=True)
    model.config.save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": size, "desc_act": True}))
    tensors["model.layers.0.self_attn.o_proj.bias"] = tensors.get(
        "model.layers.0.self_attn.o_proj.bias", torch.zeros(128)
    )
    save_file(tensors, tmp_path / f"gptq_model-4bit-{size}g.safetensors")
    assert_loads_as(tmp_path, model)
    with pytest.raises(QuantizationError, match="sorted columns"):
        tq.export_tensors(tq.load(tmp_path))


@pytest.mark.parametrize(("name", "size"), [("model.pt", -1), ("model.safetensors", 128)])
def test_a_folder_of_gptq_triton(name, size, tmp_path):
    model, tensors = gptq_by_hand("llama", 256 if size == -1 else size)
    model.config.architectures = ["LLaMAForCausalLM"]
    model.config.save_pretrained(tmp_path)
    (tmp_path / "quant_config.json").write_text(json.dumps({"wbits": 4, "groupsize": size}), encoding="utf-8-sig")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    (torch.save if name == "model.pt" else save_file)(tensors, tmp_path / name)
    assert_loads_as(tmp_path, model)


def test_zero_points_of_0_in_version_1(tmp_path):
    def write(store_zeros, **settings):
        model, tensors = gptq_by_hand("llama", 32, lowest_zero=0, store_zeros=store_zeros)
        model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 32, **settings}
        model.config.save_pretrained(tmp_path)
        del model.config.quantization_config
        save_file(tensors, tmp_path / "model.safetensors")
        return model

    assert_loads_as(tmp_path, write(lambda zeros: words(zeros) - 0x11111111, meta={"quantizer": ["gptqmodel:7.7.0"]}))
    write(lambda zeros: words(zeros - 1))
    with pytest.raises(QuantizationError, match=r"model\.safetensors: .*qzeros held a zero point of 0"):
        tq.load(tmp_path)


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_the_kv_cache_is_quantized_as_the_checkpoint_says(format, tmp_path):
    model = quantized(tiny(dtype=torch.float32), "nvfp4a16")
    write_export(with_kv_cache(model, 0.4375, 0.875), tmp_path, format)
    loaded = tq.load(tmp_path, device=DEVICE)
    with torch.no_grad():
        plain, (got, uncached) = model(IDS), (loaded(IDS, use_cache=cached) for cached in (True, False))
    for name, scale in (("keys", 2**-10), ("values", 2**-9)):
        exact, rounded = (getattr(output.past_key_values.layers[0], name) for output in (plain, got))
        assert relative_error(rounded, (exact / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale) < 2e-3
    assert relative_error(uncached.logits, got.logits) < 1e-5 < relative_error(plain.logits, got.logits)
    assert loaded.generate(IDS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 14)
    assert dict(tq.export_tensors(loaded))["model.layers.0.self_attn.v_scale"].item() == 2**-9
    with pytest.raises(QuantizationError, match="holds no KV-cache scales"):
        write_export(with_kv_cache(quantized("llama", "w4a16"), 1, 1), tmp_path, "gptq")


def test_modelopt_settings_in_their_own_file_alone(tmp_path):
    model = quantized(tiny(dtype=torch.float32), "nvfp4a16")
    tq.export(model, tmp_path, format="modelopt")
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    assert_loads_as(tmp_path, model)


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def truncate(path, share=0.9):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def group(values):
    return values["quantization_config"]["config_groups"]["group_0"]


DAMAGE = {
    r"model\.safetensors is truncated": lambda folder: truncate(folder / "model.safetensors"),
    r"config\.json is not valid JSON": lambda folder: truncate(folder / "config.json"),
    r"config\.json is not valid JSON: it is nested": lambda folder: (folder / "config.json").write_text("[" * 100_000),
    r"config\.json: No such file": lambda folder: (folder / "config.json").unlink(),
    r"generation_config\.json cannot be used": lambda folder: truncate(folder / "generation_config.json"),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    r"safetensors: model\.norm\.weight is missing": tensors(lambda t: t.pop("model.norm.weight")),
    r"safetensors: .*up_proj\.weight is missing": tensors(lambda t: t.pop(f"{UP}.weight")),
    r"safetensors: .*up_proj\.input_scale is missing": tensors(lambda t: t.pop(f"{UP}.input_scale")),
    r"safetensors: .*up_proj\.weight holds codes": tensors(lambda t: t.pop(f"{UP}.weight_scale")),
    r"safetensors: .*weight_scale holds NaN": tensors(lambda t: t[f"{UP}.weight_scale"].fill_(float("nan"))),
    r"safetensors: .*pre_quant_scale has no place": tensors(
        lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(1)})
    ),
    r"safetensors: .* holds codes": config(lambda c: c.pop("quantization_config")),
    r"safetensors: .*gate_proj\.weight is .*\[256, 128\]": config(lambda c: c.update(intermediate_size=128)),
    r"safetensors: .* has shape \[96, 128\]": config(lambda c: c.update(vocab_size=100)),
    r"safetensors: model\.layers\.1\..* is missing": config(lambda c: c.update(num_hidden_layers=2)),
    r"safetensors: .*weight_scale is .* calls for": config(lambda c: group(c)["weights"].update(strategy="channel")),
    r"config\.json does not describe": config(lambda c: group(c)["weights"].pop("num_bits")),
    r"config\.json does not describe .*group_size": config(lambda c: group(c)["weights"].update(strategy="group")),
    r"config\.json .*cannot have 99 bits": config(lambda c: group(c)["weights"].update(type="int", num_bits=99)),
    r"config\.json .*'\*\.mlp' is not a regular": config(lambda c: group(c).update(targets=["re:*.mlp"])),
    r"config\.json .*\(' is not a regular": config(lambda c: group(c).update(targets=["re:" + "(" * 2000])),
    r"config\.json: .* none of the config_groups": config(lambda c: group(c).update(targets=[])),
    r"config\.json: rotated": config(lambda c: c["quantization_config"].update(transform_config={"config_groups": {}})),
    r"config\.json: cannot load the quant_method 'awq'": config(
        lambda c: c["quantization_config"].update(quant_method="awq")
    ),
    r"config\.json cannot be used": config(lambda c: c.update(hidden_size="wide")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_gives_an_error_that_names_the_file(message, tmp_path):
    tq.export(quantized("llama", "fp8"), tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(QuantizationError, match=message):
        tq.load(tmp_path)


def test_shards_must_match_their_index(tmp_path):
    tq.export(quantized("mixtral", "w4a16"), tmp_path, shard_size=60_000)
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copyfile(first, second)
    with pytest.raises(QuantizationError, match=f"{second.name} lacks"):
        tq.load(tmp_path)
    second.unlink()
    with pytest.raises(QuantizationError, match=f"{second.name} is missing"):
        tq.load(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    tq.export(quantized("qwen3_moe", "w4a16"), tmp_path, format="gptq")
    edit_tensors(tmp_path, lambda t: [t.pop(key) for key in list(t) if "experts.1.up_proj" in key])
    with pytest.raises(QuantizationError, match=r"safetensors: .*experts\.1\.up_proj\.weight is missing"):
        tq.load(tmp_path)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_plain_checkpoints_in_pickled_shards(kind, tmp_path):
    model = tiny(kind, torch.float32)
    model.save_pretrained(tmp_path)
    saved, index = load_file(tmp_path / "model.safetensors"), {}
    for shard in range(2):
        name, keys = f"pytorch_model-0000{shard + 1}-of-00002.bin", list(saved)[shard::2]
        torch.save({key: saved[key].clone() for key in keys}, tmp_path / name)
        index |= dict.fromkeys(keys, name)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    (tmp_path / "model.safetensors").unlink()
    assert_loads_as(tmp_path, model)
    truncate(tmp_path / name)
    with pytest.raises(QuantizationError, match=f"{name} is truncated"):
        tq.load(tmp_path)
    torch.save({key: saved[key] for key in keys}, tmp_path / name, _use_new_zipfile_serialization=False)
    with pytest.raises(QuantizationError, match=rf"{name} .* from before torch 1\.6"):
        tq.load(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(QuantizationError, match=r"model\.pt .* more than tensors"):
        Checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_asked_and_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = tmp_path / "source"
    tiny(dtype=torch.float32).save_pretrained(source)
    (source / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(source / "config.json", lambda values: values.update(auto_map=classes))
    assert type(tq.load(source)).__name__ == "LlamaForCausalLM"
    edit_json(source / "config.json", lambda values: values.update(model_type="own"))
    with pytest.raises(QuantizationError, match="pass trust_remote_code"):
        tq.load(source)
    assert not (tmp_path / "ran").exists()
    model = tq.quantize(tq.load(source, trust_remote_code=True), "w4a16")
    tq.export(model, tmp_path / "out")
    loaded = tq.load(tmp_path / "out", trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel" and torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("files", "message"), [(["config.json"], "disagree on"), (["config.json", "quantize_config.json"], "symmetric")]
)
def test_a_gptq_file_under_the_wrong_version_is_refused(files, message, tmp_path):
    tq.export(quantized("llama", "w4a16"), tmp_path, format="gptq")
    for name in files:
        edit_json(
            tmp_path / name,
            lambda values: values.get("quantization_config", values).update(checkpoint_format="gptq_v2"),
        )
    with pytest.raises(QuantizationError, match=message):
        tq.load(tmp_path)


@pytest.mark.parametrize("options", [{"device": "auto"}, {"dtype": "auto"}], ids=str)
def test_options_of_transformers_are_refused_by_name(options, tmp_path):
    with pytest.raises(QuantizationError, match=f"{next(iter(options))}.*'auto'"):
        tq.load(tmp_path, **options)


@pytest.mark.parametrize("padding", [0, 1])  # early releases of safetensors did not align the tensors
def test_parts_of_tensors_do_not_each_parse_the_header(padding, tmp_path, monkeypatch):
    tensors = {f"expert{index}": torch.randn(6, 4) for index in range(50)} | {"large": torch.randn(2048, 2048)}
    tensors |= {"stack": torch.randn(7, 5, 3).bfloat16(), "integers": torch.arange(24).view(6, 4)}
    save_file(tensors, path := tmp_path / "model.safetensors", {"format": "pt"})
    size = int.from_bytes((data := path.read_bytes())[:8], "little")
    path.write_bytes((size + padding).to_bytes(8, "little") + data[8 : 8 + size] + b" " * padding + data[8 + size :])
    checkpoint, index = Checkpoint(tmp_path), (slice(2, 5), slice(1, 3))
    monkeypatch.setattr("te_quant.weights.checkpoint.safe_open", opening := Mock(wraps=safe_open))
    monkeypatch.setattr(json, "loads", parsing := Mock(wraps=json.loads))
    assert all(torch.equal(checkpoint.part(key, index), tensor[index]) for key, tensor in tensors.items())
    for expert, matrix in enumerate(tensors["stack"]):
        assert torch.equal(checkpoint.part("stack", (expert, *index)), matrix[index])
        assert torch.equal(checkpoint.rows("stack", slice(expert, expert + 1)), matrix[None])
    assert opening.call_count + parsing.call_count == 1


def test_a_module_gets_the_first_pattern_that_matches():
    starts = [r"model\.layers\.1\.", r"model\.layers\.12\.", r"model\.layers\.1\.?", r"model.layers.\d+.", ".*", ""]
    ends = ["mlp", r"mlp\.up_proj$", "attn|.*up_proj", "m?2", "lm_head"]
    names = ["lm_head", *(f"model.layers.{n}.{leaf}" for n in (1, 2, 12) for leaf in ("mlp.up_proj", "mlp.x", "attn"))]
    generator = Random(0)
    for _ in range(300):
        chosen = [generator.choice(starts) + generator.choice(ends) for _ in range(5)]
        patterns = Patterns(zip(chosen, chosen, strict=True))
        for name in names:
            assert patterns.first(name) == next((each for each in chosen if re.match(each, name)), None)


def test_the_patterns_of_other_layers_are_not_tried(monkeypatch):
    tried = []
    with monkeypatch.context() as patch:
        patch.setattr(re, "compile", lambda pattern: SimpleNamespace(match=lambda name: tried.append(pattern)))
        patterns = Patterns((regex(f"model.layers.{layer}.mlp.experts.*.up_proj"), layer) for layer in range(100))
    patterns.first("model.layers.99.mlp.experts.3.up_proj")
    assert len(tried) == 1


def test_a_configs_patterns_are_not_compiled_again_for_each_layer(tmp_path, monkeypatch):
    tq.export(quantized("llama", "w4a16"), tmp_path / "out")
    config = json.loads((path := tmp_path / "out" / "config.json").read_text())
    patterns = [rf"absent\.{index}$" for index in range(600)]  # more than `re` remembers
    config["quantization_config"]["config_groups"]["group_0"]["targets"] += [f"re:{each}" for each in patterns]
    path.write_text(json.dumps(config))
    monkeypatch.setattr("re._compiler.compile", compiling := Mock(wraps=re._compiler.compile))
    tq.load(tmp_path / "out", device=DEVICE)
    assert [call.args[0] for call in compiling.call_args_list].count(patterns[0]) == 1
