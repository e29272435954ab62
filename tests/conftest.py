"""With a GPU, tests run the real kernels. Without one they run Triton's interpreter."""

import os
from pathlib import Path

import pytest

from tests.support.machine import GPU

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # float32 tests mean float32
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_ignore_collect(collection_path, config):
    """These folders change their whole process, so they run only when named. test_suites.py starts them."""
    if collection_path.parent == Path(__file__).parent and collection_path.name in ("te", "ranks", "sharded"):
        return not any(Path(arg.split("::")[0]).resolve().is_relative_to(collection_path) for arg in config.args)
    return None


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def record_copies(monkeypatch):
    """Starts a list that gets a weak reference to each quantized copy of a weight."""
    from torch.multiprocessing.reductions import StorageWeakRef

    from te_quant import quantized_weight

    copies, round_trip = [], quantized_weight.round_trip

    def recording(*args):
        copies.append(StorageWeakRef((result := round_trip(*args)).untyped_storage()))
        return result

    def start():
        monkeypatch.setattr(quantized_weight, "round_trip", recording)
        return copies

    return start


@pytest.fixture
def triton_kernels(monkeypatch):
    """te_quant takes its Triton paths, wherever the test's tensors are."""
    if not GPU:
        from te_quant import numerics
        from tests.support import interpreter

        interpreter.behave_as_a_gpu(monkeypatch)
        interpreter.skip_needless_work(monkeypatch)
        monkeypatch.setattr(numerics, "TRITON_DEVICES", {"cpu"})


@pytest.fixture
def fp8_gemms(monkeypatch):
    """Even small layers multiply codes. Without a GPU, plain PyTorch stands in for CUDA's FP8 GEMM."""
    import torch

    from te_quant.patches import fp8_gemm

    def scaled_mm(a, b, a_scales, b_scales, out_dtype, use_fast_accum):
        def scaled(codes, scales):
            for axis, count in enumerate(scales.shape):
                scales = scales.repeat_interleave(codes.shape[axis] // count, axis)
            return codes.float() * scales

        return (scaled(a, a_scales) @ scaled(b, b_scales)).to(out_dtype)

    monkeypatch.setattr(fp8_gemm, "SMALLEST_PRODUCT", 1)
    if not GPU:
        monkeypatch.setattr(fp8_gemm, "is_hopper", lambda device: True)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
