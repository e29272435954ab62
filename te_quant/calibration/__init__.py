"""Setting the scales that are held."""

from te_quant.calibration.max import ForwardLoop, calibrate_max

METHODS = {"max": calibrate_max}

__all__ = ["METHODS", "ForwardLoop", "calibrate_max"]
