"""Setting the scales that are held, and with some methods the weights."""

from te_quant.calibration.procedure import ForwardLoop, calibrate_block, calibrate_model

__all__ = ["ForwardLoop", "calibrate_block", "calibrate_model"]
