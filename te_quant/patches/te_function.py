"""A quantized version of one of Transformer Engine's autograd functions.

TE's own code still runs, on the real parameters, so its communication, `main_grad` accumulation and
offloading are untouched. It is handed a quantized input, which it saves for wgrad, and its fprop and
dgrad GEMMs are handed the quantized weight. That is the straight-through estimator.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from te_quant.errors import QuantizationError
from te_quant.patches.layer import quantize_activation
from te_quant.patches.swap import Current, Swap, once
from te_quant.patches.te_pass import MlpPass, Pass
from te_quant.patches.te_releases import FUNCTIONS, Layout, Name, layout
from te_quant.quantizer import Quantizers


class ForModule(NamedTuple):
    """A patch's value, which counts only inside TE's own `forward` of this module."""

    module: Any
    value: Any


def refuse_fp8_autocast(te: Layout, quantizers: Quantizers) -> None:
    if te.in_fp8_autocast():
        raise QuantizationError(
            f"{quantizers.site.name}: it runs inside Transformer Engine's FP8 autocast, which would quantize it "
            "a second time; turn FP8 training off, or skip this layer."
        )


def patch_of(function: str, direct: Callable[..., Any] | None = None) -> Swap[Any]:
    """A swap of the TE function of this name, whose value is the `Quantizers` of its GEMM, or an MLP's pair.

    `ForModule` keeps that value from other layers, such as an adapter that a subclass's forward pass calls.
    `direct(te, quantizers, module, ...)` may run the module's whole forward pass instead, or return None.
    """
    te = layout(function)
    operands = _operand_swap(te.gemms[0])
    swap: Swap[Any] = Swap(
        (te.namespace, function, lambda original, _: _quantized_function(te, swap, operands, original)),
        (te.module_class, "forward", partial(_quantized_forward, te, direct)),
    )
    return swap


def _quantized_forward(te: Layout, direct: Callable[..., Any] | None, original: Any, current: Current[Any]) -> Any:
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # TE would call a custom op, and not its function
            return torch.compiler.disable(forward)(module, *args, **kwargs)
        quantizers = entered = current.value
        if isinstance(entered, ForModule):
            quantizers = entered.value if entered.module is module else None
        if quantizers is None:
            return original(module, *args, **kwargs)
        if direct is not None and (result := direct(te, quantizers, module, *args, **kwargs)) is not None:
            return result
        current.value = quantizers
        try:
            result = original(module, *args, **kwargs)
        finally:
            current.value = entered
        # Not inside the function, because a row-parallel layer adds its bias after that.
        last = quantizers[-1] if te.activation else quantizers
        if "output" not in last.formats:
            return result
        if isinstance(result, Tensor):
            return quantize_activation(last, "output", result)
        return quantize_activation(last, "output", result[0]), *result[1:]

    return wraps(original)(forward)


@once
def _operand_swap(gemm: Name) -> Swap[Any]:
    """In 1.x, two of TE's functions call one GEMM of one owner. They must share its swap."""
    targets: dict[Name, Any] = {}
    for te in (te for te in map(layout, FUNCTIONS) if gemm in te.gemms):
        targets |= dict.fromkeys(te.gemms, _quantized_gemm)
        if te.norm:
            targets[te.norm] = _quantized_norm
        if te.activation:
            targets |= zip(te.activation, (_quantized_activations, _quantized_activation), strict=True)
    return Swap(*((*name, wrap) for name, wrap in targets.items()))


def _quantized_function(te: Layout, swap: Swap[Any], operands: Swap[Any], original: Any) -> type:
    def forward(ctx: Any, *args: Any) -> Any:
        if (value := swap.current.value) is None or isinstance(value, ForModule):
            with operands(None):  # this may be a recomputation inside a quantized layer's backward pass
                return original.forward(ctx, *args)
        every = value if te.activation else [value]
        refuse_fp8_autocast(te, every[0])
        passes = [Pass(own, own.weight(weight)) for own, weight in zip(every, te.weights_among(args), strict=True)]
        first, this = passes[0], MlpPass(passes) if te.activation else passes[0]
        if te.norm is None:
            x = args[te.input]
            if (quantized := first.quantize_input(x, in_place=False)) is not x:
                # Some releases decide on dgrad from this flag.
                args = (*args[: te.input], quantized.requires_grad_(x.requires_grad), *args[te.input + 1 :])
        with operands(this):
            result = original.forward(ctx, *args)
        for done in passes:
            done.finish()
        if ctx is not None:
            ctx.start_backward = this.backward(te.recomputes) if isinstance(this, MlpPass) else this.backward()
        if first.norm_output is None or not isinstance(result, tuple) or result[1] is None:
            return result
        return result[0], _as_returned(te, every[0], first.norm_output, result[1]), *result[2:]

    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "start_backward"):
            return original.backward(ctx, *grads)
        with swap.held(), operands(ctx.start_backward()):
            return original.backward(ctx, *grads)

    # A subclass, because TE reaches its own helpers through the name that this replaces.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    # ModelOpt leaves an `apply` on TE's class that is bound to it, and would pass ours by.
    methods["apply"] = vars(Function)["apply"]
    return type(f"_Quantized{te.function[1:]}", (original,), methods)


def _quantized_gemm(original: Any, current: Current[Pass | MlpPass]) -> Any:
    def gemm(*args: Any, **options: Any) -> Any:
        this = current.value
        return original(*args, **options) if this is None else this.gemm(original, *args, **options)

    return wraps(original)(gemm)


def _quantized_norm(original: Any, current: Current[Pass | MlpPass]) -> Any:
    """The norm's output is what TE gathers, multiplies and saves; the norm's own backward never reads it."""

    def norm(*args: Any, **kwargs: Any) -> Any:
        output, *statistics = original(*args, **kwargs)
        if current.value is not None:
            current.value.normalized(output)
        return output, *statistics

    return norm


def _quantized_activation(original: Any, current: Current[Pass | MlpPass]) -> Any:
    """Likewise for an MLP's activation, whose backward reads only its input."""

    def activation(*args: Any, **kwargs: Any) -> Tensor:
        output = original(*args, **kwargs)
        if isinstance(current.value, MlpPass):
            current.value.activated(output)
        return output

    return activation


def _quantized_activations(original: Any, current: Current[Pass | MlpPass]) -> Any:
    def forward_and_backward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        forward, *backward = original(*args, **kwargs)
        return _quantized_activation(forward, current), *backward

    return forward_and_backward


def _as_returned(te: Layout, quantizers: Quantizers, unquantized: Tensor, returned: Tensor) -> Tensor:
    """The unquantized norm output, in the shape in which TE returns the quantized one."""
    if unquantized.numel() != returned.numel():
        groups = quantizers.site.groups("input", per_row=False)
        if not groups:
            raise QuantizationError("return_layernorm_output_gathered needs a layer that te_quant.prepare has seen.")
        unquantized = te.namespace.gather_along_first_dim(unquantized, groups[0])[0]
    return unquantized.view(returned.shape).detach()
