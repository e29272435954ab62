"""Codes and scales: against fake quantization, against other libraries' number types, and kernel against twin."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from te_quant import Format, QuantizationError, fake_quantize, numerics
from te_quant.formats import reference
from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.encoded import encode_matrices
from te_quant.formats.grids import ELEMENTS, SCALE_TYPES
from te_quant.packed import PackedWeight
from tests.support.machine import DEVICE, GPU
from tests.support.samples import FORMATS, awkward, same_bits

NVFP4, INT8_ROWS = Format.of("nvfp4"), Format("int8", "row", symmetric=False)
BLOCKS = Format("e4m3", "block", block_shape=(16, 32))
NUMBER_TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def assert_same(got, expected):
    assert torch.equal(got.codes.cpu(), expected.codes.cpu())
    for ours, theirs in zip(got.scales, expected.scales, strict=True):
        assert ours is theirs is None or same_bits(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_encoded_and_packed_values_are_the_fake_quantized_ones(format, dtype):
    x = awkward(27, 384, dtype).to(DEVICE)
    encoded = numerics.encode(x, format)
    assert same_bits(encoded.value(dtype), fake_quantize(x, format))
    packed = PackedWeight(encoded).half().to(torch.float64)
    assert_same(packed.encoded(), encoded)
    ids = torch.tensor([[26, 0], [3, 3]], device=DEVICE)
    assert same_bits(packed.embedding(ids, dtype), fake_quantize(x, format)[ids])


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_packed_weight_holds_its_bits_and_its_scales_and_no_more(format):
    packed = PackedWeight(numerics.encode([torch.randn(96, 384, device=DEVICE)] * 2, format)[1])
    height, width = format.block(96, 384)
    bits, scales = ELEMENTS[format.element].bits, -(-96 // height) * (384 // width)
    per_scale = SCALE_TYPES[format.scale_type].bits + (0 if format.symmetric else bits)
    held = sum(tensor.untyped_storage().nbytes() for tensor in packed.buffers())
    assert held == -(-(96 * 384 * bits + scales * per_scale) // 8) + 4 * format.has_global_scale


@pytest.mark.parametrize("element", NUMBER_TYPES)
def test_float_codes_are_the_standard_bit_patterns(element):
    numbers = np.arange(2 ** ELEMENTS[element].bits, dtype=np.uint8).view(NUMBER_TYPES[element]).astype(np.float32)
    numbers = numbers[np.isfinite(numbers)] + 0
    codes = numerics.encode(torch.from_numpy(numbers)[None].to(DEVICE), Format(element)).codes
    assert codes[0].tolist() == numbers.astype(NUMBER_TYPES[element]).view(np.uint8).tolist()


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_the_first_code_lies_in_the_lowest_bits(bits):
    codes = torch.randint(2**bits, (32,), dtype=torch.uint8)
    stream = sum(code << bits * place for place, code in enumerate(codes.tolist())).to_bytes(4 * bits, "little")
    words = torch.frombuffer(bytearray(stream), dtype=torch.int32)
    assert torch.equal(pack_bits(codes, bits, torch.int32), words)
    assert torch.equal(unpack_bits(words, bits, 32), codes)


@pytest.mark.parametrize("format", [Format.of("fp8"), NVFP4, INT8_ROWS, BLOCKS], ids=str)
def test_rows_keep_their_scales(format):
    encoded = numerics.encode(list(torch.randn(2, 40, 64)), format)
    for rows in (slice(16, None), [*range(16, 32), *range(16)]):
        assert same_bits(encoded.rows(rows).value(torch.float32), encoded.value(torch.float32)[:, rows])
    if format.block_shape:
        with pytest.raises(QuantizationError, match="blocks of 16 rows"):
            encoded.rows(slice(20, None))


@pytest.mark.usefixtures("triton_kernels")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
class TestKernel:
    @staticmethod
    def check(x, format, blocks=None):
        on_device = x.to(DEVICE) if isinstance(x, torch.Tensor) else [matrix.to(DEVICE) for matrix in x]
        got = numerics.encode(on_device, format, None, None if blocks is None else blocks.to(DEVICE))
        assert_same(got, encode_matrices(x, format, reference.measure(x), blocks))

    @pytest.mark.parametrize("format", FORMATS, ids=str)
    def test_matches_bit_for_bit(self, format):
        x = awkward(2000 if GPU else 27, 384, torch.bfloat16)
        self.check(x, format)
        x[9, 7], x[10, 200] = float("nan"), float("inf")
        self.check(x[:12], format)

    @pytest.mark.parametrize("format", [Format.of("fp8"), NVFP4, INT8_ROWS, BLOCKS], ids=str)
    def test_experts_held_extents_and_transposed_weights(self, format):
        experts = [torch.randn(40, 64) * 10**power for power in (-2, 1)]
        self.check(experts, format)
        self.check([torch.randn(64, 40).half().T] * 2, format)
        if format.granularity != "tensor":
            height, width = format.block(40, 64)
            self.check(experts, format, torch.rand(2, -(-40 // height), 64 // width, 2))

    def test_rows_longer_than_a_program_holds(self):
        self.check(torch.randn(2, 40000), INT8_ROWS)

    @pytest.mark.skipif(GPU, reason="the other tests compile it")
    def test_compiles_for_sm_90(self):
        program = """
from tests.support.compile_kernels import FORMATS, install, numerics, torch
install()
x = torch.zeros(48, 384, dtype=torch.bfloat16)
for format in {(f.is_integer, f.symmetric, f.granularity, f.has_global_scale): f for f in FORMATS}.values():
    numerics.encode([x, x] if format.has_global_scale else x, format)
"""
        subprocess.run([sys.executable, "-c", program], check=True)
