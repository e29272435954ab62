"""The plain definition, against three independent implementations. Each test names the peer's convention."""

import pytest
import torch

import te_quant as tq
from te_quant import Format

E2M1_TIES = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])


def sample(ties, size=1.0):
    """Random rows, a row of zeros, and rows of ties and of subnormal codes under a power-of-two scale."""
    x = torch.randn(32, 128) * size
    x[0] = 0
    x[1] = torch.cat([ties, -ties]).repeat(128)[:128]
    x[2, 1:] *= 1e-4
    return x


def assert_agree(ours, theirs):
    """Peers order their multiplications differently, which moves the last bits. A code would move far more."""
    torch.testing.assert_close(ours, theirs.float().view_as(ours), rtol=5e-7, atol=0)


def compressed_tensors(x, **arguments):
    from compressed_tensors import quantization

    args = arguments.get("args") or quantization.QuantizationArgs(**arguments)
    blocks = x.view(1, 1, -1) if args.strategy == "tensor" else x.view(len(x), -1, args.group_size or x.shape[1])
    shared = quantization.utils.generate_gparam(x.min(), x.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = quantization.utils.calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, shared)
    return quantization.fake_quantize(x, scale, zero_point, args, global_scale=shared)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_compressed_tensors_symmetric_integers_are_our_full_grid(bits):
    x = sample(torch.tensor([2 ** (bits - 1) - 0.5, 0.5, 1.5, 1.0]))
    ours = tq.fake_quantize(x, Format(f"int{bits}", "group", 32, scale_type="float32"))
    assert_agree(ours, compressed_tensors(x, num_bits=bits, group_size=32, strategy="group"))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_compressed_tensors_asymmetric_integers(bits):
    """It adds the zero point before rounding, so ties agree where that is even, as it is here."""
    x = sample(torch.tensor([0.0]))
    x[1] = torch.tensor([2**bits - 1, 0.5, 1.5, 2.5]).repeat(32)
    ours = tq.fake_quantize(x, Format(f"int{bits}", "row", symmetric=False, scale_type="float32"))
    assert_agree(ours, compressed_tensors(x, num_bits=bits, symmetric=False, strategy="channel"))


@pytest.mark.parametrize(("granularity", "strategy"), [("tensor", "tensor"), ("row", "channel")])
def test_compressed_tensors_fp8_is_amax_over_448(granularity, strategy):
    x = sample(torch.tensor([448, 17, 19, 2.0**-10, 3 * 2.0**-10, 432]))
    ours = tq.fake_quantize(x, Format("e4m3", granularity))
    assert_agree(ours, compressed_tensors(x, num_bits=8, type="float", strategy=strategy))


def nvfp4_sample():
    """Peers part ways on blocks whose scale is under E4M3's normal range, so there are none but zeros."""
    x = sample(E2M1_TIES * 448, size=100)
    x[2, ::16] = 10
    return x


def test_compressed_tensors_nvfp4_stores_the_reciprocal_global_scale():
    from compressed_tensors.quantization import preset_name_to_scheme

    x = nvfp4_sample()
    assert_agree(
        tq.fake_quantize(x, "nvfp4"), compressed_tensors(x, args=preset_name_to_scheme("NVFP4A16", []).weights)
    )


@pytest.fixture(autouse=True)
def without_torchscript(monkeypatch):
    """ModelOpt 0.49 scripts a helper at import, and torch 2.16 has no TorchScript."""
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)


def modelopt(x, amax=None, **attributes):
    import modelopt.torch.quantization as mtq

    quantizer = mtq.nn.TensorQuantizer(mtq.config.QuantizerAttributeConfig(**attributes))
    if amax is not None:
        quantizer.amax = torch.tensor(amax)
    return quantizer(x)


@pytest.mark.parametrize("bits", [4, 8])
def test_modelopt_integers_are_our_narrow_grid(bits):
    x = sample(torch.tensor([2 ** (bits - 1) - 1, 0.5, 1.5, 2.5]))
    ours = tq.fake_quantize(x, Format(f"int{bits}", "row", grid="narrow", scale_type="float32"))
    assert_agree(ours, modelopt(x, num_bits=bits, axis=0))


def test_modelopt_fp8_saturates_under_a_calibrated_amax():
    x = sample(torch.tensor([448, 17, 19, 2.0**-10, 3 * 2.0**-10, 1e4]), size=300)
    quantizers = tq.patches.Quantizers(inputs=Format("e4m3", calibrated=True))
    quantizers.hold(input_extent=torch.tensor([448.0, 100.0]))
    assert_agree(quantizers.activation("input", x), modelopt(x, amax=448.0, num_bits=(4, 3), axis=None))


def test_modelopt_nvfp4_export():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = nvfp4_sample()
    packed, scale, global_scale = NVFP4QTensor.quantize(x.clone(), 16)
    theirs = packed.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    assert_agree(tq.fake_quantize(x, "nvfp4"), theirs)


def test_modelopt_mxfp4_export_rounds_scales_up_but_ties_towards_zero():
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    x = sample(E2M1_TIES)
    packed, scale = MXFP4QTensor.quantize(x.clone(), 32)
    theirs = packed.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
    ours = tq.fake_quantize(x, "mxfp4")
    assert_agree(ours[2:], theirs[2:])
    assert ours[1, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
    assert theirs[1, :8].tolist() == [6, 0, 0.5, 1, 1.5, 2, 3, 4]


@pytest.mark.parametrize(
    ("element", "dtype", "ties"),
    [
        ("e2m1", torch.float4_e2m1fn_x2, E2M1_TIES.tolist()),
        ("e2m3", "fp6_e2m3", [7.5, 0.0625, 0.1875, 4.25]),
        ("e3m2", "fp6_e3m2", [28, 0.03125, 0.09375, 18]),
        ("e4m3", torch.float8_e4m3fn, [448, 2.0**-10, 3 * 2.0**-10, 17]),
        ("e5m2", torch.float8_e5m2, [57344, 2.0**-17, 3 * 2.0**-17, 9]),
    ],
)
def test_torchao_mx_in_its_rceil_mode(element, dtype, ties):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = sample(torch.tensor(ties))
    theirs = MXTensor.to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL).dequantize(torch.float32)
    assert torch.equal(tq.fake_quantize(x, Format(element, "group", 32, scale_type="e8m0")), theirs)


def test_torchao_nvfp4_with_a_per_tensor_scale():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x = nvfp4_sample()
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    assert_agree(tq.fake_quantize(x, "nvfp4"), theirs.dequantize(torch.float32))


def test_torchao_fp8_blocks_are_amax_over_448():
    from torchao.quantization import quant_primitives as primitives

    x = torch.randn(256, 256) * torch.logspace(-3, 0, 256)
    scale = primitives._choose_scale_float8(x, [128, 128])
    theirs = primitives._dequantize_affine_float8(primitives._quantize_affine_float8(x, scale), scale)
    assert_agree(tq.fake_quantize(x, Format("e4m3", "block", block_shape=(128, 128))), theirs)
