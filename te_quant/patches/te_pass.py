"""One forward or backward pass through a Transformer Engine layer: which operands its GEMMs get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.formats.reference import Codes
from te_quant.numerics import add_product, decoded, kernels
from te_quant.patches import fp8_gemm
from te_quant.patches.te_releases import as_operand
from te_quant.quantized_weight import QuantizedWeight
from te_quant.quantizer import Quantizers

FPROP, DGRAD, WGRAD = "TN", "NN", "NT"


@dataclass(slots=True)
class Pass:
    """`layout` names the GEMM whose weight is replaced.

    Recomputation can run other layers' forward passes inside a backward pass. They find `layout` set
    to dgrad, and are left alone.
    """

    quantizers: Quantizers
    weight: QuantizedWeight | None
    layout: str = FPROP
    direct: bool = False
    """The call is ours and not TE's, so PyTorch's GEMM will do, which takes a fraction of the host time."""
    fp8_gradients: bool = False
    path: str | None = None
    norm_output: Tensor | None = None
    input_codes: Codes | None = None
    cast_gradient: tuple[Tensor, Any] | None = None

    def backward(self) -> Callable[[], "Pass"]:
        """Makes a new pass for each backward, so that the graph keeps none of the tensors of either."""
        return partial(Pass, self.quantizers, self.weight, DGRAD, self.direct, self.fp8_gradients)

    def finish(self) -> None:
        if self.path is None:
            raise QuantizationError(
                f"{self.quantizers.site.name}: Transformer Engine took a GEMM that te_quant cannot reach; "
                "skip this layer."
            )
        self.quantizers.switches.path = self.path

    def quantize_input(self, x: Tensor, in_place: bool, keep_values: bool = True) -> Tensor:
        """Without `keep_values`, the result holds none if the forward GEMM takes codes."""
        codes = self.input_codes = fp8_gemm.input_codes(self.quantizers, self.weight, x)
        return self.quantizers.activation("input", x, in_place, codes, codes is not None and not keep_values)

    def _find_codes(self, quantized: Tensor) -> None:
        """Of an input that has been quantized already."""
        self.input_codes = fp8_gemm.input_codes(self.quantizers, self.weight, quantized)
        if self.input_codes is not None:
            self.quantizers.rounded("input", quantized, codes=self.input_codes, codes_only=True)

    def quantize_normalized(self, x: Tensor, gain: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
        """RMSNorm and `quantize_input` without `keep_values`, in one launch. Also gives the reciprocal deviations."""
        format = self.quantizers.formats["input"]
        extent = self.quantizers.calibrated_extent("input", x.device) if format.calibrated else None
        self.input_codes = fp8_gemm.input_codes(self.quantizers, self.weight, x)
        return kernels("norm").quantized_rms_norm(x, gain, eps, zero_centered, format, extent, self.input_codes)

    def normalized(self, output: Tensor) -> None:
        if self.layout == FPROP:
            if "input" in self.quantizers.formats and self.quantizers.site.may_return_norm_output():
                self.norm_output = output.clone()
            self.quantize_input(output, in_place=True)  # in 1.x this may be the communication buffer

    def gemm(self, original: Any, first: Any, second: Any, *args: Any, **options: Any) -> Any:
        """`original`, which is one of TE's GEMMs, on quantized operands."""
        layout = options.get("layout", FPROP)
        if self.fp8_gradients and layout != FPROP and fp8_gemm.is_plain(original, options):
            return self._fp8_backward(original, first, second, *args, **options)
        if layout == self.layout:
            on_codes = self.input_codes is not None and fp8_gemm.is_plain(original, options)
            if on_codes and (output := self._fp8_forward(second, options)) is not None:
                return output, None, None, None
            self.path = "PyTorch's GEMM" if self.direct else "Transformer Engine's GEMM"
            if self.weight is not None:
                first = self.weight.value() if self.direct else as_operand(self.weight.value(), first)
        elif isinstance(first, Codes):
            first = decoded(first, self.quantizers.formats["input"], second.dtype)
        return (_pytorch_gemm if self.direct else original)(first, second, *args, **options)

    def _fp8_forward(self, x: Tensor, options: dict[str, Any]) -> Tensor | None:
        if self.input_codes is not None and self.input_codes.codes.numel() != x.numel():
            # TE has gathered the quantized input. Quantizing that again gives all ranks' codes.
            self._find_codes(x)
        if self.input_codes is None or self.weight is None or options["out_dtype"] != x.dtype:
            return None
        self.fp8_gradients = fp8_gemm.has_fp8_gradients(self.quantizers, x.dtype)
        self.path = "FP8 GEMMs with FP8 gradients" if self.fp8_gradients else "FP8 GEMM"
        # Three bytes a weight where a layer widens and one elsewhere come to about one 16-bit copy of a transformer.
        keep_value = len(self.weight.weights) > x.shape[-1] and not self.fp8_gradients
        y = fp8_gemm.fprop(x, self.input_codes, self.weight, options.get("bias"), keep_value)
        return y if options.get("out") is None else options["out"].copy_(y.view_as(options["out"]))

    def _fp8_backward(self, original: Any, first: Any, dy: Tensor, *args: Any, **options: Any) -> Any:
        """TE multiplies, because its FP8 GEMM can add to `main_grad` and PyTorch's cannot."""
        weight = self.weight
        assert weight is not None
        if self.cast_gradient is None or self.cast_gradient[0] is not dy:
            self.cast_gradient = dy, fp8_gemm.cast_gradient(dy)
        bias = options.pop("bias", None)
        if options["layout"] == DGRAD:
            operand = weight.derived("transposed", lambda: fp8_gemm.with_transpose(weight.codes()))
        else:
            if isinstance(first, Tensor):  # TE saved values, and not codes
                self._find_codes(first)
            operand = fp8_gemm.with_transpose(self.input_codes or first)
        result, _, *others = original(operand, self.cast_gradient[1], *args, **options)
        return result, None if bias is None else dy.flatten(0, -2).sum(0), *others


def _pytorch_gemm(first: Tensor, second: Tensor, layout: str = FPROP, **options: Any) -> tuple[Tensor, Tensor | None]:
    """What TE's GEMM gives for the options that `dense_function` uses: the result, and the bias's gradient."""
    rows, bias = second.flatten(0, -2), options.get("bias")  # on three dimensions, PyTorch may multiply row by row
    if layout != WGRAD:
        y = rows.mm(first) if layout == DGRAD else nn.functional.linear(rows, first, bias)
        return y.view(*second.shape[:-1], -1).detach(), None
    operands, out = (rows.T, first.flatten(0, -2)), options["out"]
    if out is None:
        out = torch.mm(*operands)
    elif out.dtype == rows.dtype:
        out.addmm_(*operands, beta=int(options["accumulate"]))
    else:
        add_product(out, *operands, keep=options["accumulate"])
    return out, None if bias is None else rows.sum(0)


class MlpPass:
    """A pass through `LayerNormMLP`, whose GEMMs are told apart by their order.

    Forward runs fc1, then fc2. Backward may recompute up to fc2's input. Then it runs dgrad and
    wgrad of fc2, and those of fc1. Without `fprops`, what runs forward is some other layer.
    """

    def __init__(self, fprops: Sequence[Pass], dgrads: Sequence[Pass] = ()) -> None:
        self.fprops, self.waiting = fprops, {FPROP: iter(fprops), DGRAD: iter(dgrads)}
        self.running: Pass | None = None

    def backward(self, recomputes: bool) -> Callable[[], "MlpPass"]:
        fprops = [partial(Pass, this.quantizers, this.weight) for this in self.fprops if recomputes]
        dgrads = [this.backward() for this in reversed(self.fprops)]
        return lambda: MlpPass([start() for start in fprops], [start() for start in dgrads])

    def normalized(self, output: Tensor) -> None:
        if self.fprops:
            self.fprops[0].normalized(output)

    def activated(self, output: Tensor) -> None:
        if self.fprops:
            self.fprops[1].quantize_input(output, in_place=True)

    def gemm(self, original: Any, *args: Any, **options: Any) -> Any:
        layout = options.get("layout", FPROP)
        if layout != WGRAD:
            self.running = next(self.waiting[layout], None)
        result = original(*args, **options) if self.running is None else self.running.gemm(original, *args, **options)
        if layout == FPROP and options.get("gelu"):
            self.activated(result[0])
        return result
