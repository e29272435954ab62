"""Which device each part of a model goes to, by its size once it is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import check_device_map, get_max_memory
from torch import nn
from transformers.integrations.accelerate import _get_device_map, check_and_set_device_map

from te_quant.errors import QuantizationError
from te_quant.formats.grids import ELEMENTS
from te_quant.formats.stored_scales import SCALE_DTYPES
from te_quant.patches.layer import Layer


def packed_device_map(
    model: nn.Module, layers: Sequence[Layer], device_map: Any, max_memory: dict[Any, Any] | None, gpu_share: float
) -> dict[str, Any]:
    """`model` is on the meta device. `device_map` is what `from_pretrained` takes; by default GPUs fill in turn."""
    device_map = check_and_set_device_map("sequential" if device_map is None else device_map)
    if max_memory is None and isinstance(device_map, str):
        max_memory = {name: free if name == "cpu" else int(free * gpu_share) for name, free in get_max_memory().items()}
    weights = {layer: getattr(layer.module, layer.parameter) for layer in layers}
    sizes = {layer: packed_bytes(layer) for layer in layers}
    try:
        for layer, size in sizes.items():
            packed = torch.empty(size, dtype=torch.uint8, device="meta")
            layer.module._parameters[layer.parameter] = nn.Parameter(packed, requires_grad=False)
        found = _get_device_map(model, device_map, max_memory, None)  # type: ignore[arg-type]
    finally:
        for layer, weight in weights.items():
            layer.module._parameters[layer.parameter] = weight
    check_device_map(model, found)
    for name, device in found.items():
        if device == "disk":
            raise QuantizationError(
                f"{name or 'the model'}: packed weights cannot be offloaded to disk; allow more memory, or quantize "
                "the checkpoint with `te-quant quantize`."
            )
    return {name: "cpu" if str(device) == "cpu" else device for name, device in found.items()}


def packed_bytes(layer: Layer) -> int:
    format, (rows, columns) = layer.quantizers.formats["weight"], layer.shape()
    (height, width), bits = format.block(rows, columns), ELEMENTS[format.element].bits
    block_bits = 8 * SCALE_DTYPES[format.scale_type].itemsize + (0 if format.symmetric else bits)
    return len(layer.matrices()) * (rows * columns * bits + -(-rows // height) * (columns // width) * block_bits) // 8


def device_of(name: str, device_map: dict[str, Any]) -> torch.device:
    around = (key for key in device_map if not key or f"{name}.".startswith(f"{key}.") or key == f"{name}.weight")
    return torch.device(device_map[max(around, key=len)])
