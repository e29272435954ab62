"""ModelOpt's Hugging Face layout, which TensorRT-LLM, vLLM and SGLang read: FP8 and NVFP4."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from te_quant import __version__
from te_quant.export.compressed_tensors import read_floats
from te_quant.export.layout import Loaded, unquantized
from te_quant.export.source import Module, Outline
from te_quant.export.stored import Stored
from te_quant.formats import Format
from te_quant.formats.bits import pack_bits
from te_quant.formats.encoded import Encoded
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Scales
from te_quant.recipe import PRESETS

CACHE_SCALES = ("k_proj.k_scale", "v_proj.v_scale")

_ALGORITHMS = {"FP8": PRESETS["fp8"], "NVFP4": PRESETS["nvfp4"], "W4A16_NVFP4": PRESETS["nvfp4a16"]}
_NAMES = {formats: name for name, formats in _ALGORITHMS.items()}


def _algorithm(module: Module) -> str | None:
    assert module.formats.weights is not None
    return _NAMES.get((module.formats.weights, module.formats.inputs))


def refusal(module: Module, dtype: torch.dtype) -> str | None:
    if module.kind == "embedding" or _algorithm(module) is None:
        return (
            "ModelOpt's layout holds linear layers in the formats of the fp8, nvfp4 and nvfp4a16 presets; "
            'use one of those, or format="compressed-tensors"'
        )
    return None


def configs(outline: Outline) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    layers = {name: str(_algorithm(module)) for name, module in outline.quantized.items()}
    groups = {used: [name for name in layers if layers[name] == used] for used in dict.fromkeys(layers.values())}
    mixed = len(groups) > 1
    shared: dict[str, Any] = {"quant_algo": "MIXED_PRECISION" if mixed else next(iter(groups))}
    if groups.keys() != {"FP8"}:
        shared["group_size"] = 16
    if mixed:
        shared["quantized_layers"] = {name: {"quant_algo": used} for name, used in layers.items()}
    excluded = unquantized(outline)
    producer = {"name": "te_quant", "version": __version__}
    config = {"quant_method": "modelopt", **shared, "ignore": excluded, "producer": producer}
    config["config_groups"] = {
        f"group_{index}": {"targets": names if mixed else ["Linear"], **_scheme(*_ALGORITHMS[used])}
        for index, (used, names) in enumerate(groups.items())
    }
    if outline.kv_cache:
        config["kv_cache_scheme"] = _arguments(outline.kv_cache)
    details = {**shared, "kv_cache_quant_algo": outline.kv_cache and "FP8", "exclude_modules": excluded}
    return config, {"hf_quant_config.json": {"producer": producer, "quantization": details}}


def _scheme(weights: Format, inputs: Format | None) -> dict[str, Any]:
    return {"weights": _arguments(weights)} | ({"input_activations": _arguments(inputs)} if inputs else {})


def _arguments(format: Format) -> dict[str, Any]:
    size = {"group_size": format.group_size} if format.group_size else {}
    return {"dynamic": False, "num_bits": ELEMENTS[format.element].bits, "type": "float", **size}


def write(weight: Encoded, inputs: Format | None, scales: Scales | None, dtype: torch.dtype) -> dict[str, Tensor]:
    scale, _, global_scale = weight.scales
    if global_scale is None:
        tensors = {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": scale[..., 0, 0]}
    else:
        tensors = {"weight": pack_bits(weight.codes, 4), "weight_scale": scale.to(torch.float8_e4m3fn)}
        tensors["weight_scale_2"] = global_scale[..., 0, 0]
    if scales is not None:
        tensors["input_scale"] = (scales.scale if scales.global_scale is None else scales.global_scale)[..., 0, 0]
    return tensors


def read(config: dict[str, Any], stored: Stored) -> Loaded | None:
    if "weight_scale" not in stored:
        return None
    algorithm = config["quant_algo"]
    if algorithm == "MIXED_PRECISION":  # ModelOpt lists a layer's experts together
        layers = config["quantized_layers"]
        algorithm = (layers.get(stored.name) or layers[stored.name.rsplit(".", 2)[0]])["quant_algo"]
    if algorithm not in _ALGORITHMS:
        raise stored.error("weight", f"is in ModelOpt's {algorithm}; only {', '.join(_ALGORITHMS)} can be loaded")
    format, inputs = _ALGORITHMS[algorithm]
    weight = read_floats(stored, format, "weight")
    if format.has_global_scale:
        weight = replace(weight, scales=weight.scales._replace(global_scale=stored.scale("weight_scale_2")))
    return Loaded(weight, inputs, stored.scale("input_scale") if inputs or "input_scale" in stored else None)
