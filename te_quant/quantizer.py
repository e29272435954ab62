"""One layer's quantizers: its formats, the scales that it holds, and its switches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from te_quant.collectives import Groups, reduce_max
from te_quant.errors import QuantizationError
from te_quant.formats import Format
from te_quant.formats.reference import Codes, Matrices
from te_quant.numerics import measure, round_trip
from te_quant.quantized_weight import QuantizedWeight
from te_quant.recipe import PRESETS, Formats

UNCALIBRATED = -1.0
CHOSEN = ("weight_extent", "weight_block_extent")
"""What a layer holds only if a calibration method chose it."""
CHILD = "te_quant"
"""The name of a layer's `Quantizers` among its submodules, and so in `state_dict`. TE has taken "quantizers".

A module with several GEMMs has a `ModuleDict` of them there.
"""
FLAG = "_extra_state"
"""The key of `Quantizers.get_extra_state` in a state dict."""


class Site:
    """Where quantizers sit in a model. This one stands for a layer that is whole and alone."""

    name = "a patched layer"

    def groups(self, kind: str, per_row: bool) -> Groups:
        """The ranks that hold other parts of this tensor, or with `per_row` other parts of its rows."""
        return ()

    def device(self) -> torch.device | None:
        """Where the layer computes, if that is known."""
        return None

    def measure_fused(self, into: Tensor) -> None:
        """Widen an extent to the other layers' weights that are served in one GEMM with this one's."""

    def reused_extent(self) -> Tensor | None:
        """What `measure_fused` has given one of those layers, while weights are reused."""
        return None

    def weights_changed(self) -> None:
        """Drop whatever was derived from the weights."""

    def may_return_norm_output(self) -> bool:
        """Whether a fused norm's output can leave the layer, in which case it must leave unquantized."""
        return True

    def chosen_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of `CHOSEN` that this layer can hold."""
        return {}


class Observer(Protocol):
    def see(self, kind: str, x: Tensor) -> None: ...

    def count(self, tokens: Tensor | list[int]) -> None: ...


class Quantizers(nn.Module):
    """The weight, input and output quantizers of one layer, or the key and value quantizers of an attention.

    Scales are held as float32 extents (see `te_quant.formats.reference`), which are buffers and so
    travel in `state_dict`.

    The switches live here, and not in the calling thread, because on CUDA backward and recomputation
    run on autograd's own thread.
    """

    def __init__(
        self,
        weights: Format | str | None = None,
        inputs: Format | str | None = None,
        outputs: Format | str | None = None,
        kv_cache: Format | None = None,
        fp8_gradients: bool = False,
    ) -> None:
        super().__init__()
        named = Formats.from_dict({"weights": weights, "inputs": inputs, "outputs": outputs})
        self.fp8_gradients = fp8_gradients and (named.weights, named.inputs) == PRESETS["fp8"]
        kinds = {"weight": named.weights, "input": named.inputs, "output": named.outputs}
        kinds |= {"key": kv_cache, "value": kv_cache}
        self.formats = {kind: format for kind, format in kinds.items() if format}
        self.calibrated_kinds = [kind for kind, format in self.formats.items() if format.calibrated]
        self.site = Site()
        self.switches = Switches()
        for kind in self.calibrated_kinds:
            self.register_buffer(f"{kind}_extent", torch.full((2,), UNCALIBRATED, dtype=torch.float32, device="cpu"))
        for name in CHOSEN:
            self.register_buffer(name, None)
        self.chosen_in_doubt = False
        """Whether chosen scales were loaded between two loads of the weights, so that they could belong to either."""
        self._checked: dict[str, Tensor] = {}
        self._signature: tuple[object, ...] | None = None

    def extra_repr(self) -> str:
        return "; ".join(f"{kind}: {format}" for kind, format in self.formats.items())

    def activation(
        self, kind: str, x: Tensor, in_place: bool = False, codes: Codes | None = None, codes_only: bool = False
    ) -> Tensor:
        """The quantized "input", "output", "key" or "value", or `x` itself where that changes nothing."""
        if (observer := self.switches.observer) is not None:
            observer.see(kind, x)
            return x
        if (follower := self.switches.follower) is not None and kind in self.calibrated_kinds:
            follower.see(kind, x)
        return self.rounded(kind, x, in_place, codes, codes_only)

    def rounded(
        self, kind: str, x: Tensor, in_place: bool = False, codes: Codes | None = None, codes_only: bool = False
    ) -> Tensor:
        """`activation`, which nothing watches."""
        if (format := self.formats.get(kind)) is None:
            return x
        extents = (self.calibrated_extent(kind, x.device), None) if format.calibrated else self._shared_extents(kind, x)
        return round_trip(x, format, *extents, in_place, codes, codes_only)

    def calibrated_extent(self, kind: str, device: torch.device) -> Tensor:
        """Raises if there is none. Only a first use reads the device."""
        extent = self._checked.get(kind)
        if extent is None or extent.device != device:
            if (extent := self.extent(kind)) is None:
                raise QuantizationError(
                    f"{self.site.name}: its {kind} scale is not calibrated; call te_quant.calibrate(model, "
                    "forward_loop), or load a checkpoint that holds the scales."
                )
            extent = self._buffers[f"{kind}_extent"] = self._checked[kind] = _normal(extent, device)
        return extent

    def input_signature(self) -> tuple[object, ...]:
        """Equal for quantizers that make the same of an input. Only a first use reads the device."""
        if self._signature is None:
            extent = self._present("input_extent")
            self._signature = self.formats["input"], None if extent is None else extent.tolist()
        return self._signature

    def extent(self, kind: str) -> Tensor | None:
        """The calibrated extent of an activation, if there is one. This reads the device."""
        extent = self._present(f"{kind}_extent")
        return extent if extent is not None and _is_calibrated(extent) else None

    def _present(self, name: str) -> Tensor | None:
        if (extent := self._buffers.get(name)) is not None and extent.is_meta:
            raise QuantizationError(
                f"{self.site.name}: its scales are on the meta device; with offload_buffers=True, offload the model "
                "before you quantize it."
            )
        return extent

    def _shared_extents(self, kind: str, x: Matrices) -> tuple[Tensor | None, Tensor | None]:
        """The extents of the whole tensor and of its rows, where this rank's part does not settle them."""
        format = self.formats[kind]
        if format.has_tensor_scale:
            whole = measure(x)
            if kind == "weight":
                self.site.measure_fused(whole)
            return reduce_max(whole, self.site.groups(kind, per_row=False)), None
        if format.granularity in ("row", "token") and (groups := self.site.groups(kind, per_row=True)):
            return None, reduce_max(measure(x, per_row=True), groups)
        return None, None

    def weight(self, weights: Matrices) -> QuantizedWeight | None:
        """What a forward pass multiplies by now, or None if that is the weight itself."""
        switches = self.switches
        if "weight" not in self.formats or switches.observer is not None:
            return None
        first = weights if isinstance(weights, Tensor) else weights[0]
        # A replayed CUDA graph runs no Python, so it must hold the quantization itself.
        if not switches.reusing or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._quantize_weight(weights, first.device)
        identity = identity_of(first)
        if switches.reused is None or switches.reused_identity != identity:
            known = self.site.reused_extent() if switches.reused is None else None
            switches.forget_weight()
            switches.reused, switches.reused_identity = self._quantize_weight(weights, first.device, known), identity
            switches.reused.kept = {}
        return switches.reused

    def _quantize_weight(
        self, weights: Matrices, device: torch.device, measured: Tensor | None = None
    ) -> QuantizedWeight:
        if self.chosen_in_doubt:
            raise QuantizationError(
                f"{self.site.name}: its weight scales were loaded between two loads of its weights; load them again if "
                "they belong to the second, or else call te_quant.calibrate."
            )
        whole, blocks = (self._moved(name, device) for name in CHOSEN)
        whole = measured if whole is None else whole
        if whole is None:
            whole, rows = self._shared_extents("weight", weights)
            blocks = rows if blocks is None else blocks
        return QuantizedWeight(weights, self.formats["weight"], whole, blocks)

    def _moved(self, name: str, device: torch.device) -> Tensor | None:
        """A load that assigns tensors to an empty model does not say beforehand where its weights will be."""
        if (extent := self._present(name)) is not None and extent.device != device and device.type != "meta":
            extent = self._buffers[name] = _normal(extent, device)
        return extent

    def held(self) -> dict[str, Tensor | None]:
        """What `hold` needs to bring the present state back."""
        return {name: None if x is None else x.clone() for name, x in self._buffers.items()}

    def hold(self, **tensors: Tensor | None) -> None:
        """Set held extents by their buffers' names. None lets one go."""
        self._checked.clear()
        self._signature = None
        for name, tensor in tensors.items():
            current = self._buffers.get(name)
            shape = self.site.chosen_shapes().get(name) if name in CHOSEN or current is None else current.shape
            if tensor is not None and tensor.shape != shape:
                expected = f"it must have shape {tuple(shape)}" if shape else "its formats use none"
                raise QuantizationError(
                    f"{self.site.name}: cannot hold {name} of shape {tuple(tensor.shape)}; {expected}."
                )
            if name in CHOSEN and (tensor is None or current is None or not _is_like(current, tensor)):
                self._buffers[name] = None if tensor is None else _normal(tensor.clone(), tensor.device)
            elif current is not None:  # in place, because a CUDA graph may hold its address
                current = self._buffers[name] = _normal(current, current.device)
                current.fill_(UNCALIBRATED) if tensor is None else current.copy_(tensor.detach())
                if (
                    name not in CHOSEN and tensor is not None and tensor.is_cpu and _is_calibrated(tensor)
                ):  # spares the next pass a read
                    self._checked[name.removesuffix("_extent")] = current
        self.switches.forget_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model from device to device, but keep float32 and keep the values."""
        for name, buffer in self._buffers.items():
            if buffer is not None and (device := fn(buffer).device).type != "meta":
                self._buffers[name] = buffer.to(device)
        self._checked.clear()
        self.switches.forget_weight()
        return self

    def get_extra_state(self) -> Tensor:
        """Whether it holds chosen scales. `torch.distributed.checkpoint` would skip those for a model without them."""
        return torch.tensor(any(self._buffers[name] is not None for name in CHOSEN), device="cpu")

    _extra_state = property(get_extra_state)  # accelerate looks up each key of a state dict as an attribute

    def _replicate_for_data_parallel(self) -> Self:
        raise QuantizationError(
            f"{self.site.name}: a replica of nn.DataParallel would run the original's weights; start one process for "
            "each GPU with torchrun, or show this one a single GPU with CUDA_VISIBLE_DEVICES."
        )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *details: Any) -> None:
        """Scales belong to the weights that they came with, so new weights let all other scales go."""
        _metadata, _strict, _missing, unexpected, errors = details
        incoming = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        device, self.switches.weights_loading_on = self.switches.weights_loading_on, None
        held: dict[str, Tensor | None] = dict.fromkeys(self._buffers) if device else {}
        if (expected := incoming.pop(FLAG, None)) is not None and not expected:
            incoming = {name: tensor for name, tensor in incoming.items() if name not in CHOSEN}
            held |= dict.fromkeys(CHOSEN)
        elif expected and device and incoming.keys().isdisjoint(CHOSEN):  # without weights, it is one file of several
            errors.append(
                f"{self.site.name}: the checkpoint has weight scales that a calibration method chose, and the loader "
                "skipped them; run that method on the model before loading."
            )
        for name, tensor in incoming.items():
            if name in self._buffers:
                held[name] = tensor.to(device or self.site.device())
            else:
                unexpected.append(prefix + name)
        self.chosen_in_doubt &= device is not None or held.keys().isdisjoint(CHOSEN)
        try:
            self.hold(**held)
        except QuantizationError as error:
            errors.append(str(error))


@dataclass
class Switches:
    """What changes while a model runs. It is apart from the module, whose attributes are slow to set."""

    enabled: bool = True
    reusing: bool = False
    gradient_hooks: bool = True
    """Whether anything waits for a weight's gradient to pass through autograd, once it is in `main_grad`."""
    observer: Observer | None = None
    """Is shown the layer's tensors, which then stay unquantized."""
    follower: Observer | None = None
    """Is shown the activations with calibrated scales, before they are quantized."""
    reused: QuantizedWeight | None = None
    reused_identity: tuple[int, int | None] | None = None
    weights_loading_on: torch.device | None = None
    offered_input: dict[str, Any] | None = None
    """What a fused layer has made of the input that this one is about to get."""
    path: str | None = None
    """What ran the layer's last GEMM."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a model is outside the contexts that the original is in, and nothing would ever leave them."""
        return Switches, ()

    def forget_weight(self) -> None:
        if self.reused is not None:
            self.reused.kept = None  # a graph that is still alive must not pin the copy
            self.reused = None


def identity_of(weight: Tensor) -> tuple[int, int | None]:
    """Changes when the weight is replaced, or changed in place where autograd would know."""
    return weight.data_ptr(), None if torch.is_inference_mode_enabled() else weight._version


def _is_like(x: Tensor, other: Tensor) -> bool:
    return (x.shape, x.device) == (other.shape, other.device)


def _is_calibrated(extent: Tensor) -> bool:
    return all(0 <= side < float("inf") for side in extent.tolist())


def _normal(tensor: Tensor, device: torch.device) -> Tensor:
    """A dense float32 copy that can be changed in place later, even if it is made in inference mode."""
    if (
        tensor.device == device
        and tensor.dtype == torch.float32
        and tensor.is_contiguous()
        and not tensor.is_inference()
    ):
        return tensor.detach()
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=torch.float32, device=device).copy_(tensor.detach())
