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
    if collection_path.parent == Path(__file__).parent and collection_path.name in ("te", "ranks"):
        return not any(Path(arg.split("::")[0]).resolve().is_relative_to(collection_path) for arg in config.args)
    return None


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def triton_kernels(monkeypatch):
    """te_quant takes its Triton paths, wherever the test's tensors are."""
    if not GPU:
        from te_quant import numerics
        from tests.support import interpreter

        interpreter.behave_as_a_gpu(monkeypatch)
        monkeypatch.setattr(numerics, "TRITON_DEVICES", {"cpu"})
