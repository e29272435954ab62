import pytest
import torch

from tests.support import libraries

libraries.set_up()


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
