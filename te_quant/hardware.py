"""The machine's devices and memory."""

import ctypes
import os
from functools import cache

import torch

from te_quant.errors import QuantizationError


@cache
def is_hopper(device: torch.device) -> bool:
    """The FP8 GEMMs' scale layouts and the widest tiles' shared memory are those of this generation."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def usable_device(name: torch.device | str | None) -> torch.device:
    """The device of this name, or without one the GPU if there is one."""
    try:
        probe = torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe.item()
    except (RuntimeError, AssertionError) as error:
        raise QuantizationError(f"the device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return probe.device


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def return_freed_memory() -> None:
    """glibc keeps the holes that tensors leave between smaller objects, and they add up to several layers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
