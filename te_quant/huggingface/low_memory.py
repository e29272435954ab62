"""`from_pretrained` that packs each weight as it arrives.

transformers still finds the files, builds the model and converts the checkpoint's tensors, one parameter at a time.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from math import prod
from typing import Any

import torch
from accelerate import dispatch_model
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from te_quant.compression import packed_gemm, require_packable
from te_quant.errors import QuantizationError
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Scales
from te_quant.hardware import return_freed_memory
from te_quant.huggingface.device_map import device_of, packed_device_map
from te_quant.numerics import encode, rows_at_a_time
from te_quant.packed_layers import PackedGemm, forbid_save_pretrained, install
from te_quant.patches.layer import Layer
from te_quant.patches.swap import Current, Swap
from te_quant.preparation import plan
from te_quant.recipe import Recipe

_WORTH_MAPPING = 2**22  # elements, which take longer to copy than a file's header takes to parse
_ONE_BY_ONE = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass
class _Unread:
    """A tensor in an open safetensors file, which an index reads. No page of the file stays resident."""

    path: str
    file: Any
    key: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        if prod(self.file.get_slice(self.key).get_shape()) < _WORTH_MAPPING:
            return self.file.get_tensor(self.key)[index]
        with safe_open(self.path, "pt") as mapped:  # a mapping of its own, which ends with the tensor
            return mapped.get_slice(self.key)[index]


@dataclass
class _Load:
    """One call of `from_pretrained`."""

    recipe: Recipe
    gpu_share: float
    device_map: Any
    max_memory: dict[Any, Any] | None
    layers: dict[tuple[nn.Module, str], Layer] = field(default_factory=dict)
    gemms: dict[Layer, PackedGemm] = field(default_factory=dict)
    tied: set[Layer] = field(default_factory=set)

    def read(self, original: Callable[..., Any], model: Any, state: Any, files: Any, config: Any, **more: Any) -> Any:
        if config.hf_quantizer is not None:
            raise QuantizationError(f"{model.name_or_path} is quantized already; use te_quant.load.")
        if config.device_mesh is not None or is_deepspeed_zero3_enabled():
            raise QuantizationError("packed weights cannot be sharded; spread the model with device_map.")
        layers, _ = plan(model, self.recipe)
        require_packable(layers)
        self.layers = {(layer.module, layer.parameter): layer for layer in layers}
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.tied = {layer for layer in layers if f"{layer.name}.weight" in tied}
        self.device_map = packed_device_map(model, layers, self.device_map, self.max_memory, self.gpu_share)
        with ExitStack() as stack:
            if state is None and files[0].endswith(".safetensors"):  # transformers would keep whole files mapped
                opened = {path: stack.enter_context(safe_open(path, "pt", backend="pread")) for path in files}
                state = {key: _Unread(path, file, key) for path, file in opened.items() for key in file.offset_keys()}
            stack.enter_context(_without_reading_ahead())
            stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._arrive))
            return original(model, state, files, config, **more)

    def _arrive(self, module: nn.Module, name: str, weight: Any) -> Any:
        """A weight waits for those that share its scale. One that is tied waits until transformers has tied it."""
        if (layer := self.layers.get((module, name))) is None or layer in self.tied:
            return None
        module._parameters[name] = weight
        if not any(each.matrices()[0].is_meta for each in layer.fused):
            self._pack([layer, *layer.fused])
        return module._parameters[name]

    def _pack(self, fused: Sequence[Layer]) -> None:
        """What stays in a weight's place, for transformers to finish with, is one number that is repeated."""
        for layer in fused:
            weight = getattr(layer.module, layer.parameter).detach().to(device_of(layer.name, self.device_map))
            layer.module._parameters[layer.parameter] = nn.Parameter(weight)
            layer.switches.reusing = True  # so that they are measured once
        for layer in fused:
            self.gemms[layer] = packed_gemm(layer, (_encode(layer, matrix) for matrix in layer.matrices()))
        for layer in fused:
            layer.switches.forget_weight()
            gemm = self.gemms[layer]
            stand_in: Any = nn.Parameter(torch.zeros((), dtype=gemm.dtype, device="cpu").expand(gemm.shape))
            stand_in._is_hf_initialized = True
            layer.module._parameters[layer.parameter] = stand_in
        if gemm.device.type == "cpu":
            return_freed_memory()

    def finish(self, model: Any) -> None:
        for layer in self.layers.values():
            if layer not in self.gemms:
                self._pack([layer, *layer.fused])
        for layer, gemm in self.gemms.items():
            install(layer.module, layer.parameter, gemm)
        forbid_save_pretrained(model)
        # With the CPU as the main device, layers that no GPU has room for run where they are.
        main: Any = "cpu" if "cpu" in self.device_map.values() else None
        dispatch_model(model, self.device_map, main, skip_keys=model._skip_keys_device_placement)


@torch.no_grad()
def _encode(layer: Layer, matrix: torch.Tensor) -> Encoded:
    weight = layer.quantizers.weight(matrix)
    assert weight is not None
    format = weight.format
    step = rows_at_a_time(matrix, format.block_shape[0] if format.block_shape else 1)
    if step >= len(matrix):
        return encode(matrix, format, weight.whole)
    codes, parts = torch.empty(matrix.shape, dtype=torch.uint8, device=matrix.device), []
    for rows, room in zip(matrix.split(step), codes.split(step), strict=True):
        part = encode(rows, format, weight.whole)
        room.copy_(part.codes)
        parts.append(part.scales)
    if format.granularity == "tensor":
        return Encoded(format, codes, parts[0])
    scales, zero_points, (global_scale, *_) = zip(*parts, strict=True)
    zero_point = None if format.symmetric else torch.cat(zero_points)
    return Encoded(format, codes, Scales(torch.cat(scales), zero_point, global_scale))


@contextmanager
def _without_reading_ahead() -> Iterator[None]:
    """transformers' threads would read the whole checkpoint while the first layers are being packed."""
    before = os.environ.get(_ONE_BY_ONE)
    os.environ[_ONE_BY_ONE] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ONE_BY_ONE]
        else:
            os.environ[_ONE_BY_ONE] = before


def _wrap_from_pretrained(original: Any, current: Current[tuple[Recipe, float]]) -> Any:
    @wraps(original.__func__)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        if current.value is None:
            return original.__func__(cls, *args, **kwargs)
        load = _Load(*current.value, kwargs.pop("device_map", None), kwargs.pop("max_memory", None))
        with _READING(load):
            result = original.__func__(cls, *args, **kwargs)
        if not load.layers:
            raise QuantizationError(f"{cls.__name__} loads its weights in its own way; load it, then call compress.")
        load.finish(result[0] if isinstance(result, tuple) else result)
        return result

    return classmethod(from_pretrained)


def _wrap_reading(original: Any, current: Current[_Load]) -> Any:
    def read(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if current.value is None else current.value.read(original, *args, **kwargs)

    return staticmethod(read)


_LOADING: Swap[tuple[Recipe, float]] = Swap((PreTrainedModel, "from_pretrained", _wrap_from_pretrained))
_READING: Swap[_Load] = Swap((PreTrainedModel, "_load_pretrained_model", _wrap_reading))


def loading_packed(recipe: Recipe, gpu_share: float) -> AbstractContextManager[object]:
    if isinstance(gpu_share, bool) or not (isinstance(gpu_share, int | float) and 0 < gpu_share <= 1):
        raise QuantizationError(f"gpu_share must be a number above 0 and at most 1, not {gpu_share!r}.")
    return _LOADING((recipe, gpu_share))
