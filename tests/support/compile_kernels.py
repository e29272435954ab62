"""Compile every kernel for an H100 through te_quant's own launchers, on a machine that has none."""

import os
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from te_quant import numerics
from te_quant.distillation import distillation_loss
from te_quant.formats import Format, reference
from te_quant.formats.encoded import encode_matrices
from te_quant.formats.reference import Codes
from te_quant.kernels import decode, grouped_gemm, norm, packed_gemm
from te_quant.kernels.launch import Launcher
from te_quant.packed import PackedWeight
from tests.support.samples import FORMATS, FP8_OPERANDS, PRESET_FORMATS

compiled = {}


class Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(launcher, grid, *arguments):
    kernel = launcher.kernel.warmup(*arguments, *launcher.constants, grid=grid, **launcher.options)
    assert kernel.asm["cubin"]
    exact = kernel.name != "summaries_kernel"  # which takes a logarithm, and rounds no value to a format
    assert not (exact and ".ftz" in kernel.asm["ptx"]), "subnormals would be flushed"
    assert compiled.setdefault(launcher, kernel) is kernel, (
        "a launcher would reuse a kernel compiled for other arguments"
    )


def install():
    triton.runtime.driver.set_active(Hopper())
    Launcher.__call__ = compile_only
    grouped_gemm.is_hopper = packed_gemm.is_hopper = lambda device: True
    numerics.TRITON_DEVICES.add("cpu")


def main():
    install()
    for tokens in (1, 48, 131):
        x = torch.zeros(tokens, 384, dtype=torch.bfloat16)
        for format in FORMATS:
            numerics.round_trip(x, format)
            if not format.block_shape:
                norm.quantized_rms_norm(
                    x, x[0], 1e-5, False, format, torch.ones(2) if format.has_tensor_scale else None, None
                )
        for format in FP8_OPERANDS:
            for codes_only in (False, True):
                numerics.round_trip(x, format, codes=Codes.room_for(x, format), codes_only=codes_only)
            decode.values_of_codes(Codes.room_for(x, format), format, x.dtype)
        for tensors in (x.half(), x.float(), [x, x]):
            numerics.round_trip(tensors, FORMATS[3], torch.zeros(2 * len(tensors) + 1)[1:])
            numerics.round_trip(tensors, FORMATS[2], None, numerics.measure(tensors, per_row=True))
        splits, weights = torch.tensor([tokens, 0]), torch.zeros(2, 200, 384, dtype=torch.bfloat16)
        y = grouped_gemm.matmul(x, weights, splits, transpose=True, biases=weights[:, :, 0].contiguous())
        grouped_gemm.matmul(y, list(weights), splits, transpose=False)
        grouped_gemm.matmul(x, torch.zeros(2, 256, 384, dtype=x.dtype), splits, transpose=True)
        for format in (FP8_OPERANDS[0], replace(FP8_OPERANDS[0], granularity="row")):
            stack = encode_matrices(list(weights), format, torch.ones(2, 2))
            grouped_gemm.fp8_matmul(Codes.room_for(x, format), stack, splits, None, x.dtype)
        grouped_gemm.wgrad(x, y, splits, list(weights.float()), accumulate=tokens > 1)
        grouped_gemm.wgrad(x, y, splits, weights, accumulate=False)
        distillation_loss(x.clone().requires_grad_(), x.float(), temperature=tokens).sum().backward()
        if tokens == 1:
            count = len(compiled)
    assert len(compiled) == count > len(FORMATS)
    for format in PRESET_FORMATS:
        if not format.calibrated:
            packed = PackedWeight(encode_matrices(weight := torch.zeros(200, 384), format, reference.measure(weight)))
            for tokens in (1, 3, 200):
                packed.linear(torch.zeros(tokens, 384, dtype=torch.bfloat16))
    for columns, tokens in ((1024, 1), (1024, 8), (2048, 1)):  # each way of adding up split columns
        packed = PackedWeight(encode_matrices(torch.zeros(4096, columns), Format.of("int4")))
        packed.linear(torch.zeros(tokens, columns, dtype=torch.bfloat16))


if __name__ == "__main__":
    main()
