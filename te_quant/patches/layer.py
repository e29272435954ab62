"""What every layer family answers: which weights it has, how they are sharded, how its GEMM is reached."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from te_quant.collectives import Groups, spanning
from te_quant.errors import QuantizationError
from te_quant.formats.reference import Matrices
from te_quant.numerics import measure, straight_through
from te_quant.patches.swap import Override, Swap
from te_quant.quantizer import CHILD, CHOSEN, FLAG, Quantizers, Site, identity_of
from te_quant.structure import Model, Place, is_a, is_from, megatron_group, modules
from te_quant.weights import wait_for_weights, weight_access
from te_quant.weights.offload import forward_name, refuse_gradients
from te_quant.weights.whereabouts import compute_device, is_away
from te_quant.weights.zero import measure_partitioned


class Outcome(NamedTuple):
    """What a calibration method has to say of a layer. `output_error` is relative, on the calibration data."""

    output_error: float | None = None
    notes: tuple[str, ...] = ()


class Layer(Site):
    """One GEMM of a module, with its quantizers. Subclasses are the layer families."""

    classes: ClassVar[tuple[str, ...]]
    """The module classes of this family, as "package.Class"."""
    observed: ClassVar[tuple[str, ...]] = ("input",)
    """The activations that calibration checks, even where no scale is held for them."""
    patch: ClassVar[Callable[[], Swap[Any]] | None] = None
    """Gives the swap that `run` enters, if it enters one."""
    shardable: ClassVar[bool] = False
    """Whether it can say what shape its weights have while FSDP2 or ZeRO-3 has them in parts."""

    def __init__(self, place: Place, quantizers: Quantizers) -> None:
        self.place, self.module, self.name = place, place.module, place.label
        self.quantizers, self.switches = quantizers, quantizers.switches
        self.experts = place.experts()
        self.fused: list[Layer] = []
        self.idle_experts: tuple[int, ...] = ()
        self.outcome = Outcome()
        self.split = self.find_split()
        self._overrides: list[Override] = []
        self._tripwire: RemovableHandle | None = None
        self._loaded: set[str] = set()
        self._missing: list[str] = []
        self._chosen_came_last = False
        self._measured: set[object] = set()
        quantizers.site = self

    # What a family says

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        return is_a(module, *cls.classes)

    @staticmethod
    def gemms(module: Any) -> tuple[str, ...]:
        """The names of the module's GEMMs, if it has several. The first that is quantized runs them all."""
        return ()

    def weights(self) -> Matrices | None:
        """The weight as [out, in], one per expert if grouped, or None if the layer owns none."""
        return self.module.weight

    def assign(self, expert: int, matrix: Tensor) -> None:
        """Overwrite one of `matrices`."""
        self.matrices()[expert].detach().copy_(matrix)

    def biases(self) -> list[Tensor]:
        """Vectors that together run along the rows of all `matrices`, or none."""
        bias = self.module._parameters.get("bias")
        return [] if bias is None else [bias]

    def shape(self) -> tuple[int, int]:
        """This rank's numbers of output and input features."""
        rows, columns = self.matrices()[0].shape
        return rows, columns

    def find_split(self) -> str | None:
        """How tensor parallelism divides the weight: "column" (its rows), "row" (its columns) or not at all."""
        return None

    def tp_group(self) -> Any:
        return None

    def refusal(self) -> str | None:
        """Why this layer cannot be quantized as it is built, and the remedy."""
        return None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The quantized forward pass. `self.plain` is the unquantized one."""
        raise NotImplementedError

    # What follows from that

    def matrices(self) -> list[Tensor]:
        weights = self.weights()
        return [] if weights is None else [weights] if isinstance(weights, Tensor) else list(weights)

    @property
    def parameter(self) -> str:
        """The name of the weight in a module of PyTorch or transformers."""
        return self.place.gemm or "weight"

    @property
    def is_gated(self) -> bool:
        """Whether this rank's rows are those of a gate projection, followed by those of an up projection."""
        config = getattr(self.module, "config", None)
        interleaved = self.experts and getattr(config, "moe_mlp_glu_interleave_size", None)
        return self.place.leaf == "linear_fc1" and getattr(config, "gated_linear_unit", False) and not interleaved

    def groups(self, kind: str, per_row: bool) -> Groups:
        if per_row:  # as in serving, a row-parallel layer's per-token input scale is local to its shard
            divided = self.split == {"weight": "row", "output": "column"}.get(kind, "")
            return spanning(self.tp_group()) if divided else ()
        if kind == "weight":
            return spanning(self.tp_group()) if self.split else ()
        around = [place.module for place in (self.place, *self.place.ancestors())]
        context = megatron_group(around, "cp") if is_from(self.module, "megatron") else None
        return spanning(self.tp_group(), context)

    def readable(self) -> AbstractContextManager[None]:
        """`weight_access` if the weights are offloaded or sharded, at next to no cost if not."""
        return weight_access(self.module, write=False, recurse=False) if is_away(self.module) else nullcontext()

    def measure_fused(self, into: Tensor) -> None:
        for other in self.fused:
            if hasattr(weight := other.module._parameters.get("weight"), "ds_id"):
                torch.maximum(into, measure_partitioned(other.name, weight), out=into)
                continue
            wait_for_weights(other.module)
            with other.readable():
                measure(other.matrices()[0].to(into.device), into=into)

    def reused_extent(self) -> Tensor | None:
        if not self.fused or not self.quantizers.formats["weight"].has_tensor_scale:
            return None
        self._measured = {identity_of(layer.matrices()[0]) for layer in (self, *self.fused)}
        for other in self.fused:
            reused = other.switches.reused
            if reused is not None and other._measured == self._measured and other.quantizers.weight_extent is None:
                return None if reused.whole is None else reused.whole.to(self.matrices()[0].device)
        return None

    def weights_changed(self) -> None:
        for layer in (self, *self.fused):
            layer.switches.forget_weight()

    def chosen_shapes(self) -> dict[str, tuple[int, ...]]:
        if (format := self.quantizers.formats.get("weight")) is None:
            return {}
        count, (rows, columns) = self.experts.local if self.experts else 1, self.shape()
        height, width = format.block(rows, columns)
        shapes: dict[str, tuple[int, ...]] = {}
        if format.has_tensor_scale:
            shapes["weight_extent"] = (count, 1, 1, 2)
        if format.granularity != "tensor":
            shapes["weight_block_extent"] = (count, -(-rows // height), columns // width, 2)
        return shapes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        if self._tripwire is not None:
            self._tripwire.remove()
            self._tripwire = None
        switches = self.switches
        if not switches.enabled:
            return self.plain(*args, **kwargs)
        if "_hf_hook" in self.module.__dict__:
            refuse_gradients(self.module, self.name)
        switches.path = None
        result = self.run(*args, **kwargs)
        if switches.path is None:
            raise QuantizationError(
                f"{self.name}: {type(self.module).__name__} ran without reaching its quantized GEMM; "
                "build it from the standard layers, prepare it before anything wraps its forward, or skip it."
            )
        return result

    def quantize(self, kind: str, x: Tensor) -> Tensor:
        return quantize_activation(self.quantizers, kind, x)

    def sibling(self, gemm: str) -> Quantizers:
        """The quantizers of one of the module's GEMMs, which are empty if that one is left out."""
        return self.module._modules[CHILD]._modules.get(gemm) or Quantizers()

    def override(self, owner: Any, name: str, replacement: Any) -> Override:
        """Replace a method until the layer is detached."""
        self._overrides.append(Override(owner, name, replacement))
        return self._overrides[-1]

    def source(self) -> nn.Module:
        """The module whose weights this layer's scales depend on most directly: its parent, if it has none."""
        return self.place.parent.module if self.place.parent and self.weights() is None else self.module

    def device(self) -> torch.device:
        return compute_device(self.source())

    def attach(self) -> None:
        self.quantizers.to(self.device()).train(self.module.training)
        if CHILD not in self.module._modules:
            self.module.add_module(CHILD, nn.ModuleDict() if self.place.gemm else self.quantizers)
            self.plain = self.override(self.module, forward_name(self.module), self.forward)
            own = self.module._parameters
            weight = own.get("weight", next((x for x in own.values() if x is not None and x.dim() > 1), None))
            if weight is not None and weight.requires_grad:
                self._tripwire = weight.register_hook(self._bypassed)
        if self.place.gemm:
            self.module._modules[CHILD][self.place.gemm] = self.quantizers
        # Before 0.19.1, ZeRO-3 sets an attribute on every module's parameters, which a plain dict does not allow.
        self.quantizers._parameters = self.module._modules[CHILD]._parameters = OrderedDict()
        self._load_hook = self.source().register_load_state_dict_pre_hook(self._before_load)

    def _bypassed(self, grad: Tensor | None) -> None:
        """Called if the weight gets a gradient before the layer has ever run. Idle experts are given zeros."""
        if self.switches.enabled and grad is not None and grad.any():
            raise QuantizationError(
                f"{self.name}: the model reads its weight without calling it, so it would train unquantized; "
                "call the layer, or skip it. If the gradient is a weight penalty's, run the layer once first."
            )

    def _before_load(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *details: Any) -> None:
        """A checkpoint may come file by file, the scales before their weights.

        A key that repeats begins another, and so does any key after a load that left none missing.
        """
        weights = {name for name, _ in module.named_parameters() if prefix + name in state_dict}
        names = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
        ours = {name for name in names if CHILD in name.split(".")}
        arriving = weights | {name for name in ours if not name.endswith(FLAG)}
        if not (self._missing and arriving.isdisjoint(self._loaded)):
            self._loaded = set()
        _metadata, _strict, self._missing, *_ = details  # the list grows until this load ends
        if weights:
            if not any(CHILD in name.split(".") for name in self._loaded):
                self.switches.weights_loading_on = self.device()
                in_doubt = self._chosen_came_last or (self.quantizers.chosen_in_doubt and bool(self._loaded))
                self.quantizers.chosen_in_doubt = in_doubt and not any(name.endswith((*CHOSEN, FLAG)) for name in ours)
            self.weights_changed()
        self._chosen_came_last |= any(name.endswith(CHOSEN) for name in arriving)
        self._chosen_came_last &= not weights
        self._loaded |= arriving

    def detach(self) -> None:
        self.switches.enabled = False
        self.switches.forget_weight()
        for hook in filter(None, (self._load_hook, self._tripwire)):
            hook.remove()
        while self._overrides:
            self._overrides.pop().undo()
        if vars(self.module).get(name := forward_name(self.module)) == self.forward:  # accelerate has moved it since
            vars(self.module)[name] = self.plain.previous or MethodType(type(self.module).forward, self.module)
        for other in self.fused:
            other.fused.remove(self)
        self.module._modules.pop(CHILD, None)


class ParallelLayer(Layer):
    """A layer of Transformer Engine, Megatron or Apex, which may be one shard of a tensor-parallel layer."""

    def find_split(self) -> str | None:
        # Megatron communicates for its experts itself, and tells TE that they are not parallel.
        for split, name in (("row", "RowParallel"), ("column", "ColumnParallel")):
            variants = f"{name}Linear", f"TE{name}Linear", f"TE{name}GroupedLinear"
            if is_a(self.module, f"apex.{name}Linear", *(f"megatron.{variant}" for variant in variants)):
                return split
        return getattr(self.module, "parallel_mode", None)

    def tp_group(self) -> Any:
        attributes = vars(self.module)
        return attributes.get("_tp_group") or attributes.get("tp_group")


def quantize_activation(quantizers: Quantizers, kind: str, x: Tensor) -> Tensor:
    """An activation, quantized outside any autograd function."""
    if kind in quantizers.formats and quantizers.switches.observer is None:
        return straight_through(x, lambda x: quantizers.activation(kind, x))
    return quantizers.activation(kind, x)


def layers(model: Model) -> list[Layer]:
    """The model's quantized layers, in its own order."""
    sites = (module.site for module in modules(model) if isinstance(module, Quantizers))
    return [site for site in sites if isinstance(site, Layer)]
