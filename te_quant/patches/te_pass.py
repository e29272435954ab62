"""One forward or backward pass through a Transformer Engine layer: which operands its GEMMs get."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from te_quant.formats.reference import Codes
from te_quant.patches import fp8_gemm
from te_quant.quantizer import QuantizedWeight, Quantizers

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
    path: str | None = None
    norm_output: Tensor | None = None
    input_codes: Codes | None = None
    fp8_gradients: bool = False
    cast_gradient: tuple[Tensor, Any] | None = None

    def backward(self) -> Callable[[], "Pass"]:
        """Makes a new pass for each backward, so that the graph keeps none of the tensors of either."""
        return partial(Pass, self.quantizers, self.weight, DGRAD, fp8_gradients=self.fp8_gradients)

    def quantize_input(self, x: Tensor, in_place: bool, keep_values: bool = True) -> Tensor:
        """Without `keep_values`, the result holds none if the forward GEMM takes codes."""
        codes = self.input_codes = fp8_gemm.input_codes(self.quantizers, self.weight, x)
        return self.quantizers.activation("input", x, in_place, codes, codes is not None and not keep_values)

    def gemm(self, original: Any, first: Any, second: Any, *args: Any, **options: Any) -> Any:
        """`original`, which is one of TE's GEMMs, on quantized operands."""
        layout = options.get("layout", FPROP)
        if self.fp8_gradients and layout != FPROP and fp8_gemm.is_plain(original, options):
            return self._fp8_backward(original, first, second, *args, **options)
        if layout == self.layout:
            self.path = "Transformer Engine's GEMM"
            on_codes = self.input_codes is not None and fp8_gemm.is_plain(original, options)
            if on_codes and (output := self._fp8_forward(second, options)) is not None:
                return output, None, None, None
            if self.weight is not None:  # under autocast, TE has cast the weight
                value = self.weight.value()
                first = value.to(first.dtype) if isinstance(first, Tensor) else list(value.to(first[0].dtype))
        return original(first, second, *args, **options)

    def _fp8_forward(self, x: Tensor, options: dict[str, Any]) -> Tensor | None:
        if self.input_codes is not None and self.input_codes.codes.numel() != x.numel():
            # TE has gathered the quantized input. Quantizing that again gives all ranks' codes.
            self.quantize_input(x, in_place=False, keep_values=False)
        if self.input_codes is None or self.weight is None or options["out_dtype"] != x.dtype:
            return None
        self.fp8_gradients = fp8_gemm.has_fp8_gradients(self.quantizers, x.dtype)
        self.path = "FP8 GEMMs with FP8 gradients" if self.fp8_gradients else "FP8 GEMM"
        weight = self.weight.codes(with_value=not self.fp8_gradients)
        return fp8_gemm.fprop(x, self.input_codes, weight, options.get("bias"))

    def _fp8_backward(self, original: Any, first: Any, dy: Tensor, *args: Any, **options: Any) -> Any:
        """TE multiplies, because its GEMM can add to `main_grad` and PyTorch's cannot."""
        weight = self.weight
        assert weight is not None
        if self.cast_gradient is None or self.cast_gradient[0] is not dy:
            self.cast_gradient = dy, fp8_gemm.cast_gradient(dy)
        bias = options.pop("bias", None)
        if options["layout"] == DGRAD:
            operand = weight.derived("transposed", lambda: fp8_gemm.with_transpose(weight.codes(with_value=False)))
        else:
            if isinstance(first, Tensor):  # TE saved values, and not codes
                self.quantize_input(first, in_place=False, keep_values=False)
            operand = fp8_gemm.with_transpose(self.input_codes or first)
        result, _, *others = original(operand, self.cast_gradient[1], *args, **options)
        return result, None if bias is None else dy.flatten(0, -2).sum(0), *others
