"""An optimizer's float32 copies of the weights, which its next step would write over any change."""

from collections.abc import Callable
from typing import Any

from te_quant.errors import QuantizationError
from te_quant.structure import Model, chunks, is_a

_MARKS = {"main_param": "Megatron", "_hp_mapping": "DeepSpeed", "_z3_optimizer": "DeepSpeed"}
"""What an optimizer leaves on each parameter that it has copied."""


def master_refresher(model: Model, optimizer: Any) -> Callable[[], object]:
    """What to call once the weights have changed. Raises now if there are copies that it could not reach."""
    if hasattr(optimizer, "reload_model_params"):
        return optimizer.reload_model_params
    holder: Any
    for holder in (optimizer, *chunks(model)):
        while is_a(holder, "deepspeed.DeepSpeedEngine", "accelerate.AcceleratedOptimizer"):
            holder = holder.optimizer
        if hasattr(holder, "refresh_fp32_params"):
            return holder.refresh_fp32_params
    marks = {mark for chunk in chunks(model) for parameter in chunk.parameters() for mark in vars(parameter)}
    for mark, library in _MARKS.items():
        if mark in marks:
            raise QuantizationError(
                f"this method changes weights of which {library}'s optimizer holds master copies; pass it as optimizer."
            )
    if any("master_param" in state for state in getattr(optimizer, "state", {}).values()):
        raise QuantizationError("this optimizer's master weights cannot be refreshed; calibrate before its first step.")
    return lambda: None
