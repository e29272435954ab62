"""compressed-tensors, which vLLM, SGLang and transformers read."""

import json
from collections import defaultdict
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from te_quant.export.layout import Config, Loaded, for_all_experts, is_output_layer, regex
from te_quant.export.patterns import Patterns
from te_quant.export.source import Module, Outline
from te_quant.export.stored import FLOATS, CheckpointError, Stored, element_of
from te_quant.formats import Format
from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.encoded import Encoded
from te_quant.formats.format import NAMED_FORMATS
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Scales
from te_quant.formats.stored_scales import SCALE_DTYPES, store_scale

CACHE_SCALES = ("k_scale", "v_scale")

_STRATEGIES = {"tensor": "tensor", "row": "channel", "token": "token", "group": "group", "block": "block"}
_FLOAT_ELEMENTS = {4: "e2m1", 6: "e2m3", 8: "e4m3"}
_MICROSCALED = {
    NAMED_FORMATS["nvfp4"]: "nvfp4-pack-quantized",
    NAMED_FORMATS["mxfp4"]: "mxfp4-pack-quantized",
    replace(NAMED_FORMATS["mxfp6"], element="e2m3"): "mxfp6-pack-quantized",
    NAMED_FORMATS["mxfp8"]: "mxfp8-quantized",
}


def _packing(weights: Format, inputs: Format | None) -> str | None:
    """The name that compressed-tensors gives the layout of these weights, if it has one."""
    if weights.scale_type in ("e4m3", "e8m0"):
        return _MICROSCALED.get(weights)
    if not weights.is_integer:
        return "float-quantized" if weights.element == "e4m3" else None
    if weights.block_shape or (weights.granularity == "tensor" and not weights.symmetric):
        return None
    bytewise = weights.element == "int8" and weights.symmetric and inputs and inputs.element == "int8"
    return "int-quantized" if bytewise else "pack-quantized"


def _arguments(format: Format, is_input: bool) -> dict[str, Any]:
    arguments = {
        "num_bits": ELEMENTS[format.element].bits,
        "type": "int" if format.is_integer else "float",
        "symmetric": format.symmetric,
        "strategy": "tensor_group" if format.has_global_scale else _STRATEGIES[format.granularity],
        "group_size": format.group_size,
        "block_structure": format.block_shape and list(format.block_shape),
        "dynamic": is_input and ("local" if format.has_global_scale else not format.calibrated),
    }
    if format.scale_type in ("e4m3", "e8m0"):
        arguments["scale_dtype"] = str(SCALE_DTYPES[format.scale_type])
    return arguments


def _format(arguments: dict[str, Any], is_input: bool) -> Format:
    """The inverse of `_arguments`."""
    bits, size, strategy = arguments["num_bits"], arguments.get("group_size"), arguments["strategy"]
    integer, two_levels = arguments["type"] == "int", strategy == "tensor_group"
    element = element_of(bits) if integer else _FLOAT_ELEMENTS[bits]
    granularity = "group" if two_levels else {theirs: ours for ours, theirs in _STRATEGIES.items()}[strategy]
    powers_of_two = arguments.get("scale_dtype") == "torch.uint8" or not (integer or bits == 8)
    return Format(
        element,
        granularity,
        size if granularity == "group" else None,
        arguments.get("block_structure"),
        "e4m3" if two_levels else "e8m0" if powers_of_two else "",
        arguments.get("symmetric", True),
        calibrated=is_input and arguments.get("dynamic", False) is not True,
    )


def _holds_input(inputs: Format) -> bool:
    if inputs.scale_type in ("e4m3", "e8m0"):
        return replace(inputs, calibrated=False) in _MICROSCALED and inputs.calibrated == inputs.has_global_scale
    if inputs.element not in ("e4m3", "int4", "int8") or (inputs.calibrated and not inputs.symmetric):
        return False
    return _format(_arguments(inputs, True), True) == inputs


def refusal(module: Module, dtype: torch.dtype) -> str | None:
    weights, inputs = module.formats.weights, module.formats.inputs
    assert weights is not None
    if (packing := _packing(weights, inputs)) is None:
        return f"compressed-tensors has no layout for weights in {weights}; use a preset's format"
    if inputs and not _holds_input(inputs):
        return f"compressed-tensors cannot describe inputs in {inputs}; use a preset's format"
    if inputs and inputs.has_global_scale != weights.has_global_scale:
        return "compressed-tensors pairs NVFP4 only with NVFP4; use the nvfp4 or the nvfp4a16 preset"
    exact = weights.scale_type == "half" or dtype in (torch.float32, SCALE_DTYPES[weights.scale_type])
    if packing == "pack-quantized" and not exact:
        return (
            f'readers hold its scales in {dtype}, which would round {weights.scale_type} scales; use scale_type="half"'
        )
    return None


def configs(outline: Outline) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    schemes: dict[str, list[str]] = defaultdict(list)
    describe = cache(lambda weights, inputs: json.dumps(_scheme(weights, inputs)))
    for name, module in outline.quantized.items():
        schemes[describe(module.formats.weights, module.formats.inputs)].append(name)
    groups = {}
    for index, (scheme, names) in enumerate(schemes.items()):
        # In vLLM, neither an embedding nor the output layer is a "Linear".
        others = [name for name in names if outline.modules[name].kind == "embedding" or is_output_layer(name)]
        targets = ["Linear", *_patterns(others, outline)] if len(schemes) == 1 else _patterns(names, outline)
        groups[f"group_{index}"] = {"targets": targets, **json.loads(scheme)}
    packings = {group["format"] for group in groups.values()} or {"dense"}
    plain = [name for name, module in outline.modules.items() if not module.formats and module.kind != "embedding"]
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _patterns(plain, outline),
        "kv_cache_scheme": outline.kv_cache and _arguments(outline.kv_cache, True),
    }
    return config, {}


def _scheme(weights: Format, inputs: Format | None) -> dict[str, Any]:
    return {
        "format": _packing(weights, inputs),
        "weights": _arguments(weights, False),
        "input_activations": inputs and _arguments(inputs, True),
    }


def _patterns(names: list[str], outline: Outline) -> list[str]:
    """transformers finds the experts' group by a regular expression that mentions them."""
    aliases = [outline.aliases[name] for name in names if name in outline.aliases]
    return [f"re:{regex(name)}" if "*" in name else name for name in for_all_experts(names, outline)] + aliases


def write(weight: Encoded, inputs: Format | None, scales: Scales | None, dtype: torch.dtype) -> dict[str, Tensor]:
    format, codes, (scale, zero_point, global_scale) = weight.format, weight.codes, weight.scales
    packing, bits = _packing(format, inputs), ELEMENTS[format.element].bits
    scale_dtype = SCALE_DTYPES[format.scale_type]
    if format.is_integer and (format.scale_type == "half" or dtype == torch.float32):
        scale_dtype = dtype
    tensors = {"weight_scale": store_scale(scale[..., 0] if format.granularity == "tensor" else scale, scale_dtype)}
    if packing == "pack-quantized":
        tensors["weight_packed"] = pack_bits(codes, bits, torch.int32)
        tensors["weight_shape"] = _on_device(weight.shape, codes.device).expand(*codes.shape[:-2], 2)
        if zero_point is not None:
            tensors["weight_zero_point"] = pack_bits(zero_point.mT.to(torch.uint8), bits, torch.int32).mT.contiguous()
    elif bits < 8:
        tensors["weight_packed"] = pack_bits(codes, bits)
    else:
        tensors["weight"] = (codes ^ 0x80).view(torch.int8) if format.is_integer else codes.view(torch.float8_e4m3fn)
    if global_scale is not None:
        tensors["weight_global_scale"] = global_scale[..., 0].reciprocal()
    if scales is not None and scales.global_scale is not None:
        tensors["input_global_scale"] = scales.global_scale[..., 0].reciprocal()
    elif scales is not None:
        tensors["input_scale"] = scales.scale[..., 0]
    return tensors


@cache
def _on_device(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Made once, because a copy from the host waits for the device."""
    return torch.tensor(shape, dtype=torch.int64, device=device)


def read(config: Config, stored: Stored) -> Loaded | None:
    if "weight_scale" not in stored and "weight_packed" not in stored:
        return None
    scheme = _scheme_of(config, stored)
    arguments, input_arguments = scheme["weights"], scheme.get("input_activations")
    format, inputs = _format(arguments, False), input_arguments and _format(input_arguments, True)
    if scheme.get("output_activations") or (inputs and not _holds_input(inputs)) or not _packing(format, inputs):
        raise CheckpointError(f"{stored.checkpoint.folder / 'config.json'}: cannot run the scheme of {stored.name}.")
    (rows, columns), bits, order = stored.shape, arguments["num_bits"], None
    height, width = format.block(rows, columns)
    blocks = -(-rows // height), -(-columns // width)
    if format.is_integer:
        weight, order = _read_integers(stored, format, bits, blocks)
    else:
        weight = read_floats(stored, format, "weight_packed" if bits < 8 else "weight")
    if format.has_global_scale:
        global_scale = stored.scale("weight_global_scale").reciprocal()
        weight = replace(weight, scales=weight.scales._replace(global_scale=global_scale))
    for suffix in ("weight_zero_point", "input_zero_point"):  # earlier releases stored them for symmetric formats too
        if (
            suffix in stored
            and not stored.checkpoint[key := f"{stored.name}.{suffix}"].view(-1).view(torch.uint8).any()
        ):
            stored.taken.add(key)
    if not (inputs and inputs.calibrated):
        return Loaded(weight, inputs, None, order)
    scale = stored.scale("input_global_scale").reciprocal() if inputs.has_global_scale else stored.scale("input_scale")
    return Loaded(weight, inputs, scale, order)


def read_floats(stored: Stored, format: Format, suffix: str) -> Encoded:
    """Codes and their scales, without a global scale. ModelOpt lays them out alike."""
    (rows, columns), bits = stored.shape, ELEMENTS[format.element].bits
    if misfit := format.misfit(columns, "columns"):
        raise stored.error(suffix, f"cannot be read: {misfit}")
    height, width = format.block(rows, columns)
    words = stored.take(suffix, (rows, columns * bits // 8), torch.uint8 if bits < 8 else torch.float8_e4m3fn)
    dtypes = FLOATS if format.scale_type == "float32" else (SCALE_DTYPES[format.scale_type],)
    scale = stored.scale("weight_scale", (-(-rows // height), columns // width), *dtypes)
    return Encoded(format, unpack_bits(words, bits, columns), Scales(scale))


def _read_integers(stored: Stored, format: Format, bits: int, blocks: tuple[int, int]) -> tuple[Encoded, Tensor | None]:
    (rows, columns), zero_point = stored.shape, None
    if "weight" in stored:
        codes = stored.take("weight", stored.shape, torch.int8).view(torch.uint8) + 2 ** (bits - 1)
    else:
        codes = unpack_bits(stored.take("weight_packed", (rows, -(-columns * bits // 32)), torch.int32), bits, columns)
        if (shape := stored.take("weight_shape", (2,), torch.int64, torch.int32).tolist()) != [rows, columns]:
            raise stored.error("weight_shape", f"is {shape}, and config.json makes it {[rows, columns]}")
    if not format.symmetric:
        words = stored.take("weight_zero_point", (-(-rows * bits // 32), blocks[1]), torch.int32)
        zero_point = unpack_bits(words.T, bits, rows).T
    scale = stored.scale("weight_scale", blocks)
    return stored.integers(codes, bits, format.group_size, scale, zero_point, "weight_g_idx")


@lru_cache(1)
def _targets(config: Config) -> tuple[dict[str, Any], Patterns[str]]:
    targets = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    return targets, Patterns((target[3:], target) for target in targets if target.startswith("re:"))


def _scheme_of(config: Config, stored: Stored) -> dict[str, Any]:
    """As in compressed-tensors, a name counts before a regular expression, and that before a class."""
    path = stored.checkpoint.folder / "config.json"
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise CheckpointError(f"{path}: rotated and sparse checkpoints cannot be loaded.")
    targets, patterns = _targets(config)
    for target in (stored.name, patterns.first(stored.name), "Embedding" if stored.kind == "embedding" else "Linear"):
        if target in targets:
            return targets[target]
    raise CheckpointError(f"{path}: {stored.name} is quantized, but none of the config_groups targets it.")
