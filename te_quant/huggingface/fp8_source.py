"""A checkpoint's unquantized tensors. Weights that it holds in FP8 are dequantized as they are read."""

from collections.abc import Container

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats.stored_scales import restore_scale
from te_quant.weights.checkpoint import Checkpoint

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WEIGHT_SCALES = ("_scale_inv", "_scale")  # both multiply the codes, whatever the first name says
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_PACKED = (".qweight", ".weight_packed", "_proj_blocks")


class PlainTensors:
    """`keys` are those of the unquantized model, without any that are `taken` by another reader."""

    def __init__(self, checkpoint: Checkpoint, taken: Container[str] = ()) -> None:
        self.checkpoint, keys = checkpoint, [key for key in checkpoint if key not in taken]
        for key in keys:
            if key.endswith(_PACKED) or (key.endswith(".weight") and checkpoint.float_type(key) is None):
                raise QuantizationError(
                    f"{checkpoint.file(key)}: {key} is quantized already; start from the model in 16 bits or FP8."
                )
        self._scales = {key: self._scale_of(key) for key in keys if checkpoint.float_type(key) in _FP8}
        used = set(self._scales.values())
        self.keys = [key for key in keys if key not in used and not (used and key.endswith(_ACTIVATION_SCALES))]
        for key in self._scales:
            self._block(key)

    def _scale_of(self, key: str) -> str:
        for suffix in _WEIGHT_SCALES:
            if key + suffix in self.checkpoint:
                return key + suffix
        raise QuantizationError(
            f"{self.checkpoint.file(key)}: {key} holds FP8 codes, but has no scales; copy the checkpoint again."
        )

    def _block(self, key: str) -> tuple[int, int]:
        """The rows and columns under one scale. A last block may be short, so shapes alone do not say."""
        shape, scales = self.checkpoint.shape(key), self.checkpoint.shape(self._scales[key])
        (rows, columns), grid = shape[-2:], (*scales[len(shape) - 2 :], 1, 1)[:2]
        config = self.checkpoint.config.get("quantization_config") or {}
        groups = (config.get("config_groups") or {}).values()
        named = [config.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
        even = [(rows // grid[0], columns // grid[1])] if rows % grid[0] == columns % grid[1] == 0 else []
        for height, width in (*filter(None, named), *even):
            if (-(-rows // height), -(-columns // width)) == grid:
                return height, width
        raise QuantizationError(
            f"{self.checkpoint.file(key)}: {key} has shape {list(shape)}, which scales of shape {list(scales)} do not "
            "cover; use the config files that were written with these weights."
        )

    def is_fp8(self, key: str) -> bool:
        return key in self._scales

    def read(self, key: str, experts: slice | None = None) -> Tensor:
        """A weight in FP8 comes as float32. `experts` are some of a stack."""
        tensor = self.checkpoint[key] if experts is None else self.checkpoint.rows(key, experts)
        if not self.is_fp8(key):
            return tensor
        (height, width), (rows, columns) = self._block(key), tensor.shape[-2:]
        scale = restore_scale(self.checkpoint[self._scales[key]])
        scale = scale.reshape(-1, -(-rows // height), -(-columns // width))
        scale = scale if experts is None or len(scale) == 1 else scale[experts]
        values = tensor.float()
        for band, scales in zip(values.view(-1, rows, columns).split(height, 1), scale.split(1, 1), strict=True):
            band.mul_(scales.repeat_interleave(width, 2)[..., :columns])
        return values
