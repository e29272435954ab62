"""A source's entries as the tensors of a checkpoint format, once the format has agreed to hold them."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from te_quant.errors import QuantizationError, require_one_of
from te_quant.export import compressed_tensors, gptq, modelopt
from te_quant.export.layout import Layout, with_any_expert
from te_quant.export.source import Cache, Entry, Module, Outline, Quantized, Source
from te_quant.formats import Format
from te_quant.formats.reference import Scales
from te_quant.numerics import encode
from te_quant.preparation import FUSED
from te_quant.recipe import Formats

LAYOUTS: dict[str, Layout] = {"compressed-tensors": compressed_tensors, "gptq": gptq, "modelopt": modelopt}


def check(outline: Outline, format: str) -> None:
    """Raise unless this checkpoint format can express the model. That takes no tensor, so it can precede training."""
    require_one_of("checkpoint format", format, LAYOUTS)
    layout, kv_cache = LAYOUTS[format], outline.kv_cache
    refusal = cache(lambda module: _refusal(module) or layout.refusal(module, outline.dtype))
    for name, module in outline.quantized.items():
        if problem := refusal(module):
            raise QuantizationError(f"{name}: {problem}.")
    if kv_cache and not layout.CACHE_SCALES:
        raise QuantizationError(f'{format} holds no KV-cache scales; leave kv_cache out, or use "compressed-tensors".')
    if kv_cache and (kv_cache.element, kv_cache.scale_type) != ("e4m3", "float32"):
        raise QuantizationError(f'serving stacks hold no KV cache in {kv_cache}; use kv_cache="fp8".')
    if not outline.quantized and not (kv_cache and layout is compressed_tensors):
        raise QuantizationError(f"no weight is quantized, which {format} cannot say; give the weights a format.")
    layout.configs(outline)


def _refusal(module: Module) -> str | None:
    if module.formats.weights is None:
        return "no checkpoint format quantizes a layer's activations without its weights; give the weights a format"
    if module.formats.outputs:
        return "serving stacks do not quantize a layer's output; leave outputs out of the recipe"
    if module.kind == "router":
        return "serving stacks do not quantize routers; leave it out of include"
    return None


def warn_of_readers(outline: Outline, format: str) -> None:
    """Where a checkpoint is right, and some reader fails on it."""
    _warn_of_divided_gemms(outline)
    for name, module in outline.quantized.items() if format == "compressed-tensors" else ():
        weights = module.formats.weights
        if module.kind == "conv1d" or (weights and weights.has_global_scale and with_any_expert(name) != name):
            what = "quantized Conv1D layers" if module.kind == "conv1d" else "experts in NVFP4"
            message = f"transformers loads {what} wrongly, and says nothing; use te_quant.load or vLLM."
            warnings.warn(message, stacklevel=4)
            return


def _warn_of_divided_gemms(outline: Outline) -> None:
    """The formats can hold these, and transformers and `load` can run them."""
    gemms: dict[object, dict[Formats, str]] = defaultdict(dict)
    for name, module in outline.modules.items():
        parent, _, leaf = with_any_expert(name).rpartition(".")
        gemm = parent if parent.endswith("*") else next(((parent, names) for names in FUSED if leaf in names), name)
        gemms[gemm].setdefault(module.formats, name)
    for names in gemms.values():
        if len(names) > 1:
            listed = " and ".join(names.values())
            warnings.warn(f"vLLM will not load this checkpoint: it needs one format for {listed}.", stacklevel=5)
            return


def tensors(source: Source, format: str) -> Iterator[tuple[str, Tensor]]:
    """Checks the format now, and makes the tensors as they are asked for."""
    check(source.outline, format)
    return (pair for entry in source.entries() for pair in lay_out(entry, source.outline, format))


def lay_out(entry: Entry, outline: Outline, format: str) -> list[tuple[str, Tensor]]:
    name, content = entry
    layout = LAYOUTS[format]
    if isinstance(content, Tensor):
        return [(name, content.detach())]
    if isinstance(content, Cache):
        assert outline.kv_cache is not None
        scales = (_held_scales(outline.kv_cache, extent).scale[0] for extent in content)
        return [(f"{name}.{suffix}", scale) for suffix, scale in zip(layout.CACHE_SCALES, scales, strict=True)]
    return _lay_out_module(name, content, outline, layout)


def _lay_out_module(name: str, content: Quantized, outline: Outline, layout: Layout) -> list[tuple[str, Tensor]]:
    weight, extent, experts = content
    names = [name.replace("*", str(expert)) for expert in experts] or [name]
    module, scales = outline.modules[names[0]], None
    inputs = module.formats.inputs
    if inputs and extent is not None:
        held = _held_scales(inputs, extent.to(weight.codes.device))
        scales = Scales(*(None if part is None else part.expand(*weight.codes.shape[:-2], 1, 1) for part in held))  # type: ignore[arg-type]
    laid_out = layout.write(weight, inputs, scales, outline.dtype)
    if module.kind == "conv1d" and "weight" in laid_out:  # vLLM transposes whatever a Conv1D calls its weight
        laid_out["weight"] = laid_out["weight"].mT.contiguous()
    parts = {suffix: tensor.unbind() if experts else [tensor] for suffix, tensor in laid_out.items()}
    return [(f"{name}.{suffix}", parts[suffix][index]) for index, name in enumerate(names) for suffix in parts]


def _held_scales(format: Format, extent: Tensor) -> Scales:
    """From the kernel that quantizes, in one launch where `choose_scales` would take ten."""
    return encode(extent.new_zeros(1, format.width_multiple, dtype=torch.float32), format, extent).scales
