"""A quantized version of one of Transformer Engine's autograd functions.

TE's own code still runs, on the real parameters, so its communication, `main_grad` accumulation and
offloading are untouched. It is handed a quantized input, which it saves for wgrad, and its fprop and
dgrad GEMMs are handed the quantized weight. That is the straight-through estimator.
"""

from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats.reference import Codes
from te_quant.patches import fp8_gemm
from te_quant.patches.swap import Current, Swap, once
from te_quant.patches.te_releases import Layout, layout
from te_quant.quantizer import QuantizedWeight, Quantizers

FPROP, DGRAD, WGRAD = "TN", "NN", "NT"


@dataclass(slots=True)
class Pass:
    """One forward or backward pass through a TE function, and the GEMM whose weight it replaces.

    Recomputation can run other layers' forward passes inside a backward pass. They find `gemm` set
    to dgrad, and are left alone.
    """

    quantizers: Quantizers
    weight: QuantizedWeight | None
    gemm: str
    path: str | None = None
    norm_output: Tensor | None = None
    input_codes: Codes | None = None
    gradients: fp8_gemm.Gradients | None = None

    def quantize_input(self, x: Tensor, in_place: bool) -> Tensor:
        self.input_codes = fp8_gemm.input_codes(self.quantizers, self.weight, x)
        return self.quantizers.activation("input", x, in_place, self.input_codes)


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
        this = Pass(quantizers, quantizers.weight(weights), FPROP)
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
            ctx.quantized_pass = Pass(quantizers, this.weight, DGRAD, gradients=this.gradients)
        if not isinstance(result, tuple):
            return quantizers.activation("output", result)
        output, *others = result
        if this.norm_output is not None and others[0] is not None:
            others[0] = _as_returned(te, quantizers, this.norm_output, others[0])
        return quantizers.activation("output", output), *others

    def backward(ctx: Any, *grads: Any) -> Any:
        this = getattr(ctx, "quantized_pass", None)
        if this is None:
            return original.backward(ctx, *grads)
        with operands(this):
            result = original.backward(ctx, *grads)
        if this.gradients is not None:
            this.gradients.finish()
        return result

    # A subclass, because TE reaches its own helpers through the name that this replaces.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"_Quantized{te.function[1:]}", (original,), methods)


def _is_matrix(x: Tensor | None) -> bool:
    return x is not None and x.dim() > 1


def _quantized_gemm(original: Any, current: Current[Pass]) -> Any:
    def gemm(first: Any, *args: Any, **options: Any) -> Any:
        this = current.value
        if this is None:
            return original(first, *args, **options)
        layout = options.get("layout", FPROP)
        if this.gradients is not None and layout != FPROP and fp8_gemm.is_plain(original, options):
            if layout == WGRAD:
                return this.gradients.wgrad(original, first, *args, **options)
            return this.gradients.dgrad(original, *args, **options)
        if layout == this.gemm:
            this.path = "Transformer Engine"
            on_codes = this.input_codes is not None and fp8_gemm.is_plain(original, options)
            if on_codes and (output := _multiply_codes(this, args[0], options)) is not None:
                return output, None, None, None
            if this.weight is not None:  # under autocast, TE has cast the weight
                value = this.weight.value()
                first = value.to(first.dtype) if isinstance(first, Tensor) else list(value.to(first[0].dtype))
        return original(first, *args, **options)

    return gemm


def _multiply_codes(this: Pass, x: Tensor, options: dict[str, Any]) -> Tensor | None:
    if this.input_codes is not None and this.input_codes.codes.numel() != x.numel():
        # TE has gathered the quantized input. Quantizing that changes no value, and gives all ranks' codes.
        this.quantize_input(x, in_place=True)
    if this.input_codes is None or this.weight is None or options["out_dtype"] != x.dtype:
        return None
    this.path = "FP8 GEMM"
    if fp8_gemm.Gradients.wanted(this.quantizers, x.dtype):
        this.path, this.gradients = "FP8 GEMMs in both passes", fp8_gemm.Gradients(this.weight, this.input_codes)
    return fp8_gemm.fprop(x, this.input_codes, this.weight.codes(), options.get("bias"))


def _quantized_norm(original: Any, current: Current[Pass]) -> Any:
    """The norm's output is what TE gathers, multiplies and saves; the norm's own backward never reads it."""

    def norm(*args: Any, **kwargs: Any) -> Any:
        this = current.value
        output, *statistics = original(*args, **kwargs)
        if this is not None and this.gemm == FPROP:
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
