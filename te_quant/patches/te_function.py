"""A quantized version of one of Transformer Engine's autograd functions.

TE's own code still runs, on the real parameters, so its communication, `main_grad` accumulation and
offloading are untouched. It is handed a quantized input, which it saves for wgrad, and its fprop and
dgrad GEMMs are handed the quantized weight. That is the straight-through estimator.
"""

from functools import partial, wraps
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.autograd import Function

from te_quant.errors import QuantizationError
from te_quant.patches.swap import Current, Swap, once
from te_quant.patches.te_pass import FPROP, Pass
from te_quant.patches.te_releases import Layout, layout
from te_quant.quantizer import Quantizers


def refuse_fp8_autocast(te: Layout, quantizers: Quantizers) -> None:
    if te.in_fp8_autocast():
        raise QuantizationError(
            f"{quantizers.site.name}: it runs inside Transformer Engine's FP8 autocast, which would quantize it "
            "a second time; turn FP8 training off, or skip this layer."
        )


def function_target(function: str) -> tuple[Any, str, Any]:
    """What a `Swap` needs to replace the TE function of this name."""
    te = layout(function)
    return te.namespace, function, partial(_quantized_function, te, _operand_swap(function))


@once
def _operand_swap(function: str) -> Swap[Pass]:
    te = layout(function)
    return Swap((*te.gemm, _quantized_gemm), *([(*te.norm, _quantized_norm)] if te.norm else []))


def _quantized_function(te: Layout, operands: Swap[Pass], original: Any, current: Current[Quantizers]) -> type:
    grouped = te.function == "_GroupedLinear"

    def forward(ctx: Any, *args: Any) -> Any:
        quantizers = current.value
        if quantizers is None:
            return original.forward(ctx, *args)
        refuse_fp8_autocast(te, quantizers)
        weights = list(takewhile(_is_matrix, args[te.weight :])) if grouped else args[te.weight]
        this = Pass(quantizers, quantizers.weight(weights))
        if te.norm is None:
            x = args[te.input]
            if (quantized := this.quantize_input(x, in_place=False)) is not x:
                # Some releases decide on dgrad from this flag.
                args = (*args[: te.input], quantized.requires_grad_(x.requires_grad), *args[te.input + 1 :])
        with operands(this):
            result = original.forward(ctx, *args)
        if this.path is None:
            raise QuantizationError(
                f"{quantizers.site.name}: Transformer Engine took a GEMM that te_quant cannot reach; "
                "turn use_grouped_tensor off, or skip this layer."
            )
        quantizers.switches.path = this.path
        if ctx is not None and this.weight is not None:
            ctx.start_backward = this.backward()
        if not isinstance(result, tuple):
            return quantizers.activation("output", result)
        output, *others = result
        if this.norm_output is not None and others[0] is not None:
            others[0] = _as_returned(te, quantizers, this.norm_output, others[0])
        return quantizers.activation("output", output), *others

    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "start_backward"):
            return original.backward(ctx, *grads)
        with operands(ctx.start_backward()):
            return original.backward(ctx, *grads)

    # A subclass, because TE reaches its own helpers through the name that this replaces.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    # ModelOpt leaves an `apply` on TE's class that is bound to it, and would pass ours by.
    methods["apply"] = vars(Function)["apply"]
    return type(f"_Quantized{te.function[1:]}", (original,), methods)


def _is_matrix(x: Tensor | None) -> bool:
    return x is not None and x.dim() > 1


def _quantized_gemm(original: Any, current: Current[Pass]) -> Any:
    def gemm(*args: Any, **options: Any) -> Any:
        this = current.value
        return original(*args, **options) if this is None else this.gemm(original, *args, **options)

    return wraps(original)(gemm)


def _quantized_norm(original: Any, current: Current[Pass]) -> Any:
    """The norm's output is what TE gathers, multiplies and saves; the norm's own backward never reads it."""

    def norm(*args: Any, **kwargs: Any) -> Any:
        this = current.value
        output, *statistics = original(*args, **kwargs)
        if this is not None and this.layout == FPROP:
            if this.quantizers.site.may_return_norm_output():
                this.norm_output = output.clone()
            # In place, because in 1.x this may be the communication buffer.
            this.quantize_input(output, in_place=True)
        return output, *statistics

    return norm


def _as_returned(te: Layout, quantizers: Quantizers, unquantized: Tensor, returned: Tensor) -> Tensor:
    """The unquantized norm output, in the shape in which TE returns the quantized one."""
    if unquantized.numel() != returned.numel():
        groups = quantizers.site.groups("input", per_row=False)
        if not groups:
            raise QuantizationError("return_layernorm_output_gathered needs a layer that te_quant.prepare has seen.")
        unquantized = te.namespace.gather_along_first_dim(unquantized, groups[0])[0]
    return unquantized.view(returned.shape).detach()
