import os

import pytest
import torch

from tests.support import libraries
from tests.support.machine import GPU

libraries.set_up()
if not GPU:  # TE's attention in plain PyTorch
    os.environ.update(NVTE_FUSED_ATTN="0", NVTE_FLASH_ATTN="0", NVTE_MASKED_SOFTMAX_FUSION="0")
    from te_quant.kernels import decode, tiles

    # The interpreter's time goes by the number of programs. test_kernels.py has the real tiles.
    tiles.QUANTIZE_TILE, decode.ROWS = 2**16, 256


@pytest.fixture
def route(request, monkeypatch):
    """16-bit cases take te_quant's own functions, unless their `through` says "te". Float32 ones never do."""
    from te_quant.patches import dense_function, te_grouped_linear

    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if parameters.get("through") == "te":
        monkeypatch.setattr(dense_function, "_is_served", lambda *args: False)
        monkeypatch.setattr(te_grouped_linear, "_takes_one_launch", lambda *args: False)
    elif "through" in parameters or parameters.get("dtype", torch.float32).itemsize == 2:
        request.getfixturevalue("triton_kernels")
