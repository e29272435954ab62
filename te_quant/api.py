"""The public verbs."""

from typing import TypeVar

from torch import Tensor

from te_quant.calibration import METHODS, ForwardLoop
from te_quant.errors import QuantizationError, require_one_of
from te_quant.formats import Format
from te_quant.megatron.checkpoint import attach_with_checkpointing
from te_quant.numerics import round_trip, straight_through
from te_quant.preparation import detach
from te_quant.recipe import Recipe
from te_quant.reporting import Report, build_report
from te_quant.structure import Model

M = TypeVar("M", bound=Model)


def quantize(
    model: M,
    recipe: Recipe | str,
    forward_loop: ForwardLoop | None = None,
    *,
    method: str = "max",
    optimizer: object = None,
) -> M:
    """`prepare`, then `calibrate`, in place. If either fails, the model is as it was."""
    require_one_of("calibration method", method, METHODS)
    prepare(model, recipe)
    try:
        return calibrate(model, forward_loop, method=method, optimizer=optimizer)
    except BaseException:
        remove(model)
        raise


def prepare(model: M, recipe: Recipe | str) -> M:
    """Attach quantizers to a module or a list of pipeline chunks, wrapped or not.

    Parameters keep their identity and their checkpoint keys, and modules their classes.
    """
    attach_with_checkpointing(model, Recipe.of(recipe))
    return model


def calibrate(model: M, forward_loop: ForwardLoop | None = None, *, method: str = "max", optimizer: object = None) -> M:
    """Set the held scales, calling `forward_loop(model)` unquantized, in eval mode and without grad.

    Every rank must call it. `optimizer` is for methods that change weights, which "max" does not.
    """
    require_one_of("calibration method", method, METHODS)
    if forward_loop is not None and not callable(forward_loop):
        raise QuantizationError(f"forward_loop must be a function of the model, not {type(forward_loop).__name__}.")
    METHODS[method](model, forward_loop)
    return model


def remove(model: M) -> M:
    """Take te_quant out of the model for good. The weights stay as they were trained, unquantized."""
    detach(model)
    return model


def report(model: Model) -> Report:
    """Each layer's formats, scales and error, or why it was left out. Tensor-parallel ranks must all call it."""
    return build_report(model)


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
