"""`Linear` and `LayerNormLinear` without tensor parallelism: their kernels, and little else on the host."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.formats.reference import Codes
from te_quant.patches import fp8_gemm
from te_quant.patches.direct import Weights, asks_for_more, is_ordinary
from te_quant.patches.te_function import refuse_fp8_autocast
from te_quant.patches.te_pass import DGRAD, WGRAD, Pass
from te_quant.patches.te_releases import Layout, norm_backward, norm_forward
from te_quant.quantizer import Quantizers

WIDEST_NORM = 16384


def dense_forward(
    te: Layout,
    quantizers: Quantizers,
    module: Any,
    inp: Tensor,
    is_first_microbatch: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The module's result, or None if TE must run it."""
    if args or asks_for_more(kwargs) or not _is_served(te, module, inp):
        return None
    refuse_fp8_autocast(te, quantizers)
    parameters = module._parameters
    weights = Weights.of([parameters["weight"]], module.fuse_wgrad_accumulation, is_first_microbatch)
    output = _DenseFunction.apply(
        inp.contiguous(),
        _Call(te, module, quantizers, weights),
        parameters["bias"] if module.apply_bias else None,
        parameters.get("layer_norm_weight"),
        parameters.get("layer_norm_bias"),
        *weights.in_graph(quantizers, inp),
    )
    return (output, module.bias) if module.return_bias else output


def _is_served(te: Layout, module: Any, x: Tensor) -> bool:
    parameters = module._parameters
    return (
        te.has_plain_kernels
        and fp8_gemm.is_te(te.namespace.general_gemm)
        and module.tp_size == 1
        and module.fsdp_group is None
        and is_ordinary(module, x, parameters.get("weight"))
        and all(parameter is None or parameter.dtype == x.dtype for parameter in parameters.values())
        and (module.use_bias or not module.return_bias)
        and not (te.norm and module.return_layernorm_output)
        and x.dim() > 1
        and x.numel() > 0
    )


def _fuses_with_norm(quantizers: Quantizers, x: Tensor) -> bool:
    """Whether one program can both normalize a token and find its scales."""
    format = quantizers.formats.get("input")
    return (
        format is not None
        and (format.calibrated or not format.has_tensor_scale)
        and quantizers.switches.observer is None
        and quantizers.switches.follower is None
        and x.shape[-1] <= WIDEST_NORM
        and x.shape[-1] % format.width_multiple == 0
    )


class _Call(NamedTuple):
    te: Layout
    module: Any
    quantizers: Quantizers
    weights: Weights


class _DenseFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        call: _Call,
        bias: Tensor | None,
        gain: Tensor | None,
        shift: Tensor | None,
        *in_graph: Tensor,
    ) -> Tensor:
        te, module, quantizers, weights = call
        this = Pass(quantizers, quantizers.weight(weights.tensors[0]), direct=True)
        norm_state: tuple[Tensor | None, ...] = ()
        if gain is None:
            operand = this.quantize_input(x, in_place=False, keep_values=False)
        elif shift is None and _fuses_with_norm(quantizers, x):
            operand, rsigma = this.quantize_normalized(x, gain, module.eps, module.zero_centered_gamma)
            norm_state = (x, gain, None, rsigma)
        else:
            operand, *statistics = norm_forward(te, module, x, gain, shift)
            operand, norm_state = this.quantize_input(operand, in_place=True, keep_values=False), (x, gain, *statistics)
        y = this.gemm(te.namespace.general_gemm, weights.tensors[0], operand, out_dtype=x.dtype, bias=bias)[0]
        quantizers.switches.path = f"{this.path}, called directly"
        saved = this.input_codes or (operand, None)
        ctx.save_for_backward(*(saved if weights.trained else (None, None)), bias, *norm_state)
        ctx.call, ctx.start_backward = call, this.backward()
        return quantizers.activation("output", y, in_place=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (te, module, _, weights), this, dy = ctx.call, ctx.start_backward(), dy.contiguous()
        operand, scales, bias, *norm_state = ctx.saved_tensors
        needs_dx, _, needs_dbias, _, _, *in_graph = ctx.needs_input_grad
        gemm = partial(this.gemm, te.namespace.general_gemm, grad=True, use_split_accumulator=True)
        weights.require_unchanged()
        dx = dbias = dgain = dshift = dweight = None
        if needs_dx or norm_state:
            dx = gemm(weights.tensors[0], dy, layout=DGRAD, out_dtype=dy.dtype)[0]
        if operand is not None:
            out = weights.main_grads()[0] if weights.fused else None
            dweight, dbias, *_ = gemm(
                operand if scales is None else Codes(operand, scales),
                dy,
                layout=WGRAD,
                out=out,
                out_dtype=dy.dtype if out is None else out.dtype,
                accumulate=weights.fused and not weights.overwrite,
                bias=bias,
            )
        elif needs_dbias:
            dbias = dy.flatten(0, -2).sum(0)
        if norm_state:
            dx, dgain, dshift = norm_backward(te, module, dx, *norm_state)
        dweights = () if not in_graph else weights.dummy_gradients() if weights.fused else (dweight,)
        return dx, None, dbias if needs_dbias else None, dgain, dshift, *dweights
