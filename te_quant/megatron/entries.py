"""From the whole parts of a Megatron model to what the writers take."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from te_quant.collectives import Groups
from te_quant.errors import QuantizationError
from te_quant.export.source import Cache, Entry, Module, Outline, Quantized, Source
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Scales
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.mapping import (
    EMBEDDING,
    OUTPUT_LAYER,
    Counterparts,
    Part,
    counterparts,
    hf_names,
    require_whole,
)

Fetch = Callable[[Part], Tensor | Quantized | Cache]
"""A part over all ranks. With experts, a tensor or a weight is their stack."""


def source_of(blueprint: Blueprint, parts: list[Part], begin: Callable[[], Fetch], groups: Groups = ()) -> Source:
    """Raise if the parts cannot be served. `begin` is called each time that the entries are asked for."""
    require_whole(parts, blueprint)
    parts = [part for part in parts if not (blueprint.tied and part.name == OUTPUT_LAYER)]
    pairs = [(part, None if part.kv_cache else counterparts(part, blueprint)) for part in parts]
    modules: dict[str, Module] = {}
    for part, theirs in pairs:
        if theirs is not None and len(part.shape) == 2:
            modules |= _modules(part, theirs)
    if blueprint.tied:
        modules[str(blueprint.names["output_layer"])] = Module(next(iter(modules.values())).shape)

    def entries() -> Iterator[Entry]:
        fetch = begin()
        for part, theirs in pairs:
            if theirs is None:
                yield hf_names(part, blueprint)[0], fetch(part)
            else:
                yield from _divide(part, theirs, fetch(part))

    kv_cache = next((part.kv_cache for part in parts if part.kv_cache), None)
    return Source(Outline(_config(blueprint, parts[0]), modules, kv_cache), entries, blueprint.folder, groups=groups)


def refuse_if_tied(quantized: str, blueprint: Blueprint) -> None:
    """Takes the name of a quantized module."""
    if blueprint.tied and f"{quantized}.weight" in (EMBEDDING, OUTPUT_LAYER):
        raise QuantizationError(
            f"{quantized}: the embedding and the output layer share a weight, which a checkpoint holds once and "
            "unquantized; leave both out of include."
        )


def _config(blueprint: Blueprint, embedding: Part) -> dict[str, Any]:
    dtype, config = str(embedding.dtype).removeprefix("torch."), blueprint.config
    outdated = {"torch_dtype": dtype, "num_nextn_predict_layers": 0}
    return config | {"dtype": dtype} | {key: value for key, value in outdated.items() if key in config}


def _modules(part: Part, theirs: Counterparts) -> dict[str, Module]:
    if (format := part.formats.weights) and format.block_shape and len(theirs.names) > 1:
        height = format.block_shape[0]
        if any(size % height for size in (theirs.sizes if theirs.turns > 1 else theirs.sizes[:-1])):
            raise QuantizationError(
                f"{part.name.removesuffix('.weight')}: it is served as {len(theirs.names)} layers, whose rows lie in "
                f"runs of {', '.join(map(str, theirs.sizes))}, and blocks of {height} rows would straddle them; "
                "use smaller blocks, or skip this layer."
            )
    kind: Any = "embedding" if part.name == EMBEDDING else "router" if ".router." in part.name else "linear"
    shapes = theirs.shapes(part.experts).items()
    return {name.removesuffix(".weight"): Module((rows, width), part.formats, kind) for name, (rows, width) in shapes}


def _divide(part: Part, theirs: Counterparts, whole: Tensor | Quantized | Cache) -> Iterator[Entry]:
    dim = int(part.experts > 0)
    for index, name in enumerate(theirs.names):
        if isinstance(whole, Quantized):
            weight = _cut(whole.weight, theirs, index, dim)
            yield name.removesuffix(".weight"), Quantized(weight, whole.input_extent, range(part.experts))
            continue
        assert isinstance(whole, Tensor)
        tensor = theirs.cut(whole + 1 if part.zero_centred else whole, index, dim)
        for expert, own in enumerate(tensor if part.experts else [tensor]):
            yield name.replace("*", str(expert)), own


def _cut(weight: Encoded, theirs: Counterparts, index: int, dim: int) -> Encoded:
    format, (scale, zero_point, global_scale) = weight.format, weight.scales
    if format.granularity != "tensor":
        height = format.block(*weight.shape)[0]
        scale = theirs.cut(scale, index, dim, height)
        zero_point = None if zero_point is None else theirs.cut(zero_point, index, dim, height)
    return Encoded(format, theirs.cut(weight.codes, index, dim), Scales(scale, zero_point, global_scale))
