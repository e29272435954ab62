"""What the GPU can do."""

from functools import cache

import torch


@cache
def is_hopper(device: torch.device) -> bool:
    """The FP8 GEMMs' scale layouts and the widest tiles' shared memory are those of this generation."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
