"""An optimizer's float32 copies of the weights, which its next step would write over any change."""

from collections.abc import Callable
from typing import Any

from te_quant.errors import QuantizationError
from te_quant.structure import Model, chunks


def master_refresher(model: Model, optimizer: Any) -> Callable[[], object]:
    """What to call once the weights have changed. Raises now if there are copies that it could not reach."""
    if hasattr(optimizer, "reload_model_params"):
        return optimizer.reload_model_params
    if any(hasattr(parameter, "main_param") for chunk in chunks(model) for parameter in chunk.parameters()):
        raise QuantizationError(
            "this method changes weights of which Megatron's optimizer holds master copies; pass it as optimizer."
        )
    if any("master_param" in state for state in getattr(optimizer, "state", {}).values()):
        raise QuantizationError("this optimizer's master weights cannot be refreshed; calibrate before its first step.")
    return lambda: None
