"""The public verbs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from te_quant.calibration import ForwardLoop, calibrate_model
from te_quant.compression import pack_model, packed_as_layers, require_unpacked
from te_quant.errors import QuantizationError
from te_quant.export import write_export
from te_quant.export.one_weight import pack_weight
from te_quant.export.shards import SHARD_SIZE
from te_quant.export.tensors import tensors
from te_quant.formats import Format
from te_quant.formats.reference import Matrices
from te_quant.huggingface.saving import save_under_own_keys
from te_quant.huggingface.source import huggingface_source, with_files
from te_quant.megatron.checkpoint import attach_with_checkpointing
from te_quant.megatron.serving import megatron_source
from te_quant.methods import Method
from te_quant.numerics import round_trip, straight_through
from te_quant.preparation import detach
from te_quant.recipe import Recipe
from te_quant.reporting import Report, build_report
from te_quant.structure import Model, megatron_ranks
from te_quant.weights.checkpoint import Location


def quantize[M: Model](
    model: M,
    recipe: Recipe | str,
    forward_loop: ForwardLoop | None = None,
    *,
    method: Method | str = "max",
    optimizer: object = None,
) -> M:
    """`prepare`, then `calibrate`, in place. If either fails, the model is as it was."""
    method = Method.of(method)
    prepare(model, recipe)
    try:
        return calibrate(model, forward_loop, method=method, optimizer=optimizer)
    except BaseException:
        remove(model)
        raise


def prepare[M: Model](model: M, recipe: Recipe | str) -> M:
    """Attach quantizers to a module or a list of pipeline chunks, wrapped or not.

    Parameters keep their identity and their checkpoint keys, and modules their classes.
    """
    require_unpacked(model)
    attach_with_checkpointing(model, Recipe.of(recipe))
    save_under_own_keys(model)
    return model


def calibrate[M: Model](
    model: M, forward_loop: ForwardLoop | None = None, *, method: Method | str = "max", optimizer: object = None
) -> M:
    """Set the held scales, calling `forward_loop(model)` unquantized, in eval mode and without grad.

    `method` is one of `te_quant.methods`, or its name. Those that change weights refresh the master copies of
    `optimizer`. Every rank must call this.
    """
    method = Method.of(method)
    if forward_loop is not None and not callable(forward_loop):
        raise QuantizationError(f"forward_loop must be a function of the model, not {type(forward_loop).__name__}.")
    with packed_as_layers(model, method):
        calibrate_model(model, forward_loop, method, optimizer)
    return model


def remove[M: Model](model: M) -> M:
    """Take te_quant out of the model for good. The weights stay as they were trained, unquantized."""
    detach(model)
    return model


def report(model: Model) -> Report:
    """Each layer's formats, scales and error, or why it was left out. Tensor-parallel ranks must all call it."""
    return build_report(model)


def compress[M: Model](model: M) -> M:
    """Replace the quantized weights by their packed codes, in place, for inference. Input quantizers stay."""
    pack_model(model)
    return model


def export(
    model: Model,
    path: Location,
    *,
    format: str = "compressed-tensors",
    source: Any = None,
    shard_size: int = SHARD_SIZE,
) -> None:
    """Write a Hugging Face folder that serving stacks read, as "compressed-tensors", "gptq" or "modelopt".

    `source` is the Hugging Face checkpoint that has the tokenizer, and a Megatron model's config. By default
    it is the one that the model was loaded from. Every rank must call this.
    """
    if megatron_ranks(model) is not None:
        write_export(megatron_source(model, source), path, format, shard_size)
    else:
        write_export(with_files(huggingface_source(model), model, source), path, format, shard_size)


def export_tensors(
    model: Model, *, format: str = "compressed-tensors", source: Location | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that `export` writes, one by one, on the model's device. Every rank must consume them all.

    Unquantized tensors may be the model's own, and others may share memory, so copy what you mean to change.
    """
    return tensors(
        huggingface_source(model) if megatron_ranks(model) is None else megatron_source(model, source), format
    )


def pack(
    name: str,
    weight: Matrices,
    recipe: Recipe | str,
    *,
    format: str = "compressed-tensors",
    fused_with: Sequence[Matrices] | None = None,
) -> dict[str, Tensor]:
    """What `export` writes for one whole [out, in] weight with this Hugging Face name, but for input scales.

    A tensor that the recipe leaves alone comes back as it is. A name with a "*" takes a stack of experts.
    `fused_with` are the weights that share a per-tensor or global scale with this one: for q_proj, k's and v's.
    """
    return pack_weight(name, weight, Recipe.of(recipe), format, fused_with)


def load(
    path: Location,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A model of transformers with packed layers, from a folder or a name on the Hub, in any format of `export`."""
    from te_quant.huggingface.loading import load_model

    return load_model(path, device, dtype, trust_remote_code)


def init_quantized_weights(recipe: Recipe | str, *, gpu_share: float = 0.8) -> AbstractContextManager[object]:
    """A context in which this thread's `from_pretrained` gives a compressed model, and never holds the unquantized one.

    Unless it is given a `device_map` or `max_memory`, it fills `gpu_share` of each GPU's free memory, then the CPU's.
    If the recipe has calibrated input scales, call `calibrate` next.
    """
    from te_quant.huggingface.low_memory import loading_packed

    return loading_packed(Recipe.of(recipe), gpu_share)


def fake_quantize(x: Tensor, format: Format | str) -> Tensor:
    """`x` rounded to a format and back, with scales taken from it and a straight-through gradient.

    `format` is a `Format`, or "fp8", "int8", "int4", "nvfp4", "mxfp4", "mxfp6" or "mxfp8".
    Groups and tokens run along the last dimension, and 2-D blocks over a matrix.
    """
    resolved = Format.of(format)
    if not isinstance(x, Tensor):
        raise QuantizationError(f"fake_quantize takes a tensor, not {type(x).__name__}.")
    if x.dim() == 0:
        return fake_quantize(x[None], resolved)[0]
    if resolved.block_shape and x.dim() != 2:
        raise QuantizationError(f"2-D blocks need a matrix, not a tensor of shape {tuple(x.shape)}.")
    return straight_through(x, lambda x: round_trip(x, resolved))
