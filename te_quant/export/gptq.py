"""GPTQ: integer weights, transposed. Version 1 stores each zero point less one, and version 2 as it is."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.export.layout import Config, Loaded, is_output_layer, regex, unquantized
from te_quant.export.patterns import Patterns
from te_quant.export.source import Module, Outline
from te_quant.export.stored import Stored
from te_quant.formats import Format
from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.encoded import Encoded, code_offset
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.reference import Scales

CACHE_SCALES = ()


def refusal(module: Module, dtype: torch.dtype) -> str | None:
    weights, other = module.formats.weights, 'use format="compressed-tensors"'
    assert weights is not None
    if not weights.is_integer or weights.granularity not in ("row", "group"):
        return f"GPTQ holds integers by row or group, not {weights}; {other}"
    if module.formats.inputs:
        return f"GPTQ cannot say that its inputs are quantized; {other}"
    if module.kind == "embedding":
        return f"GPTQ has no quantized embeddings; {other}"
    if weights.scale_type not in ("half", "float16"):
        return f'GPTQ stores scales in float16, which would round {weights.scale_type} scales; use scale_type="half"'
    if any(side % (count := 32 // ELEMENTS[weights.element].bits) for side in module.shape):
        return (
            f"GPTQ packs both sides of a {module.shape} weight in words of {count} codes; skip this layer, or {other}"
        )
    return None


def _settings(format: Format | None) -> dict[str, Any]:
    assert format is not None
    return {"bits": ELEMENTS[format.element].bits, "group_size": format.group_size or -1, "sym": format.symmetric}


def configs(outline: Outline) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    (first, example), *others = outline.quantized.items()
    settings = _settings(example.formats.weights)
    for name, module in others:
        if _settings(module.formats.weights) != settings:
            raise QuantizationError(
                f"{name}: a GPTQ checkpoint has one format, but this layer has {module.formats.weights} and {first} "
                f'has {example.formats.weights}; use format="compressed-tensors".'
            )
    usual = {name for name, module in outline.modules.items() if module.kind == "embedding" or is_output_layer(name)}
    config = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq" if settings["sym"] else "gptq_v2",  # version 1 cannot hold a zero point of 0
        **settings,
        "desc_act": False,
        "lm_head": any(map(is_output_layer, outline.quantized)),
    }
    if skipped := [name for name in unquantized(outline) if name not in usual]:
        config["dynamic"] = {f"-:{regex(name)}": {} for name in skipped}
    return config, {"quantize_config.json": config}


def write(weight: Encoded, inputs: Format | None, scales: Scales | None, dtype: torch.dtype) -> dict[str, Tensor]:
    format, (scale, zero_point, _) = weight.format, weight.scales
    bits, columns = ELEMENTS[format.element].bits, weight.shape[1]
    if zero_point is None:
        zeros = weight.codes.new_full(scale.mT.shape, code_offset(format) - 1)
    else:
        zeros = zero_point.mT.to(torch.uint8)
    groups = _groups(columns, format.group_size or columns, scale.device)
    return {
        "qweight": pack_bits(weight.codes, bits, torch.int32).mT.contiguous(),
        "qzeros": pack_bits(zeros, bits, torch.int32),
        "scales": scale.new_empty(scale.mT.shape, dtype=torch.float16).copy_(scale.mT),
        "g_idx": groups.expand(*scale.shape[:-2], columns),
    }


@cache
def _groups(columns: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(columns, dtype=torch.int32, device=device) // size


def read(config: Config, stored: Stored) -> Loaded | None:
    if "qweight" not in stored:
        return None
    config = Config(config | (_overrides(config).first(stored.name) or {}))
    (rows, columns), bits = stored.shape, config["bits"]
    size = config["group_size"] if config["group_size"] > 0 else None
    groups = -(-columns // (size or columns))
    if config.get("desc_act") and size and "g_idx" not in stored:
        raise stored.error("g_idx", "is missing, and desc_act needs it; copy the checkpoint again")
    codes = unpack_bits(stored.take("qweight", (-(-columns * bits // 32), rows), torch.int32).T, bits, columns)
    zero_point = _zero_points(config, stored, stored.take("qzeros", (groups, -(-rows * bits // 32)), torch.int32))
    if config.get("sym") and (zero_point != 2 ** (bits - 1)).any():
        raise stored.error("qzeros", "is not that of a symmetric weight; check sym and checkpoint_format in the config")
    weight, order = stored.integers(codes, bits, size, stored.scale("scales", (groups, rows)).T, zero_point.T, "g_idx")
    return Loaded(weight, order=order)


@lru_cache(1)
def _overrides(config: Config) -> Patterns[dict[str, Any]]:
    """GPTQModel's settings for single layers."""
    rules = (config.get("dynamic") or {}).items()
    return Patterns((key.removeprefix("+:"), rule) for key, rule in rules if key[:2] != "-:")


def _zero_points(config: dict[str, Any], stored: Stored, words: Tensor) -> Tensor:
    bits, rows = config["bits"], stored.shape[0]
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2"):
        raise stored.error("qweight", f"is in the {version} layout; save the model as gptq or gptq_v2")
    if version == "gptq_v2":
        return unpack_bits(words, bits, rows)
    if 32 % bits == 0:
        if "gptqmodel" in str((config.get("meta") or {}).get("quantizer")):  # it subtracts from whole words
            return unpack_bits(words + sum(1 << shift for shift in range(0, 32, bits)), bits, rows)
        if (words >> 32 - 2 * bits == -1).any():
            raise stored.error(
                "qzeros",
                "held a zero point of 0, which GPTQ v1 stores as -1, and whose sign bits have overwritten its "
                "neighbours; quantize the model again, symmetrically or to v2",
            )
    return unpack_bits(words, bits, rows) + 1 & 2**bits - 1
