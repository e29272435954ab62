"""A model of transformers without weights, whose parts are read from its checkpoint for as long as they are needed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from te_quant.calibration.blocks import Enough, Recorder, decoder_layers
from te_quant.calibration.observations import watched_by
from te_quant.errors import QuantizationError
from te_quant.export import LAYOUTS
from te_quant.export.detection import quantization_of
from te_quant.hardware import return_freed_memory
from te_quant.huggingface.fp8_source import PlainTensors
from te_quant.huggingface.loading import PackedReader, empty_model, filled
from te_quant.huggingface.prediction_layers import is_for_prediction
from te_quant.packed_layers import install
from te_quant.patches.fused_experts import FusedExperts
from te_quant.patches.layer import layers
from te_quant.patches.swap import Override
from te_quant.weights.checkpoint import Checkpoint, Location


class Shell:
    """Opening it checks every tensor's name and shape. With `packed`, an export's layers run as `load` has them.

    Attributes:
        stack: the decoder layers.
        slots: the empty parameters and stored buffers by name. Tied ones are one object.
        outside: the names of those that are in no decoder layer.
        carried: the checkpoint's tensors for multi-token prediction, which have no slot.
    """

    def __init__(
        self,
        location: Location,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        trust_remote_code: bool = False,
        packed: bool = False,
    ) -> None:
        self.checkpoint = checkpoint = Checkpoint(location)
        self.device = torch.device(device)
        empty = empty_model(checkpoint, dtype or _stored_dtype(checkpoint), trust_remote_code)
        self._reader = _packed_reader(checkpoint, empty, self.device) if packed else None
        shapes = {key: gemm.shape for key, gemm in self._reader.gemms()} if self._reader else {}
        caches = self._reader.caches() if self._reader else {}
        self._plain = PlainTensors(checkpoint, self._reader.taken if self._reader else ())
        shapes |= {key: torch.Size(checkpoint.shape(key)) for key in self._plain.keys}
        state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        self.model = filled(empty, state, checkpoint, device_map="meta", use_kernels=False)
        self.model.eval().requires_grad_(False)
        self.model.name_or_path = str(checkpoint.folder)
        self._compute_buffers()
        self.slots: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._names = {module: name for name, module in self.model.named_modules()}
        self.carried: list[str] = []
        self._find_sources()
        self._tie_copies()
        self.stack = decoder_layers(self.model)
        self.outside = self._keys_outside()
        for name, cache in caches.items():
            cache.attach(self.model.get_submodule(name))

    def _compute_buffers(self) -> None:
        """Those that no checkpoint holds, such as rotary frequencies, in the way that `from_pretrained` does."""
        for module in self.model.modules():
            vars(module).pop("_is_hf_initialized", None)
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = torch.empty_like(buffer, device=self.device)
        self.model.initialize_weights()

    def _find_sources(self) -> None:
        """For each slot, the checkpoint's tensors by the pattern that they match in a converter, if they need one."""
        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        self._sources: dict[str, dict[str | None, list[str]]] = {}
        for source in sorted(self._plain.keys, key=core_model_loading.dot_natural_key):
            key, pattern = core_model_loading.rename_source_key(
                source, renamings, converters, self.model.base_model_prefix, self.slots
            )
            if key not in self.slots:
                key, pattern = source, None
            if key in self.slots:
                self._sources.setdefault(key, defaultdict(list))[pattern].append(source)
            elif is_for_prediction(source, self.checkpoint.config):
                self.carried.append(source)

    def _tie_copies(self) -> None:
        """Pickled checkpoints hold a tied weight twice. As in transformers, two that differ stay apart."""
        for copy, key in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if self._sources.keys() >= {copy, key} and torch.equal(self._read(copy)[copy], self._read(key)[key]):
                del self._sources[copy]
                self.slots[copy] = self.slots[key]
        self._place(self.slots)
        self.checkpoint.release()

    def _keys_outside(self) -> list[str]:
        inside = {key: layer for layer in self.stack for key in self.keys(layer)}
        owners: dict[int, nn.Module | None] = {}
        for key, slot in self.slots.items():
            if owners.setdefault(id(slot), inside.get(key)) is not inside.get(key):
                self._refuse(f"{key} is shared between layers")
        if not self.stack:
            self._refuse("it has no list of decoder layers")
        return [key for key in self.slots if key not in inside]

    def _refuse(self, cause: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuantizationError(
            f"{self.checkpoint.folder} cannot run a layer at a time, as {cause}; load the whole model, and use "
            "te_quant.quantize."
        )

    def name(self, module: nn.Module) -> str:
        return self._names[module]

    def keys(self, module: nn.Module, without: Collection[nn.Module] = ()) -> list[str]:
        prefix, others = f"{self.name(module)}.", tuple(f"{self.name(other)}." for other in without)
        return [key for key in self.slots if key.startswith(prefix) and not key.startswith(others)]

    def _read(self, key: str, experts: slice | None = None) -> dict[str, Tensor]:
        """A converter can make several slots' tensors from one. Experts lie in a stack, or each apart."""
        sources = self._sources[key]
        if None in sources:
            return {key: self._read_as(key, sources[None][0], experts)}
        converter: Any = deepcopy(self._converters[str(next(iter(sources)))])
        for pattern, names in sources.items():
            stacked = len(self.checkpoint.shape(names[0])) == 3
            for name in names if stacked or experts is None else names[experts]:
                converter.add_tensor(
                    key, name, pattern, partial(self._read_as, key, name, experts if stacked else None)
                )
        converted = converter.convert(key, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _read_as(self, key: str, source: str, experts: slice | None) -> Tensor:
        stored = self._plain.read(source, experts)
        tensor = stored.to(self.slots[key].dtype)
        if tensor.dtype == torch.float16 != stored.dtype and (tensor.isinf() != stored.isinf()).any():
            raise QuantizationError(
                f"{self.checkpoint.file(source)}: {source} overflows the model's float16; set dtype in config.json to "
                "that of the weights."
            )
        return tensor

    def read_carried(self, key: str) -> Tensor:
        """As it is stored, unless that is in FP8."""
        tensor = self._plain.read(key)
        self.checkpoint.release()
        return tensor.to(self.model.config.dtype) if self._plain.is_fp8(key) else tensor

    def _place(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            module, _, name = key.rpartition(".")
            owner = self.model.get_submodule(module)
            owner._modules.pop(name, None)  # a packed weight
            if name in owner._buffers:
                owner._buffers[name] = tensor
            else:
                owner._parameters[name] = tensor

    @contextmanager
    def holding(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """A context in which these slots are filled. It keeps no other reference to the tensors."""
        empty = {key: self.slots[key] for key in tensors}
        self._place(tensors)
        del tensors
        try:
            yield
        finally:
            self._place(empty)
            return_freed_memory()

    @contextmanager
    def loaded(self, keys: Collection[str], experts: slice | None = None) -> Iterator[None]:
        """A context in which these slots hold their weights on the device; with `experts`, those of each stack."""
        # A converter that may have to transpose looks at the shape of its slot.
        with self.holding({key: self.slots[key] if experts is None else self.slots[key][experts] for key in keys}):
            self._fill(keys, experts)
            yield

    def _fill(self, keys: Collection[str], experts: slice | None) -> None:
        values: dict[int, Tensor] = {}
        for key in filter(self._sources.__contains__, keys):
            for name, value in self._read(key, experts).items():
                value = value.to(self.device, self.slots[name].dtype).contiguous()
                values[id(self.slots[name])] = nn.Parameter(value, requires_grad=False)
        self._place({key: values[id(self.slots[key])] for key in keys if id(self.slots[key]) in values})
        for key, gemm in self._reader.gemms(keys) if self._reader else ():
            module, _, parameter = key.rpartition(".")
            install(self.model.get_submodule(module), parameter, gemm)
        self.checkpoint.release()

    def run(self, batches: Sequence[Tensor]) -> None:
        for batch in batches:
            with suppress(Enough):
                self.model(batch.to(self.device), use_cache=False)

    def record(self, batches: Sequence[Tensor]) -> Recorder:
        """What each decoder layer is called with. The first runs once, to show what a layer returns."""
        first = self.stack[0]
        experts = [module for module in first.modules() if FusedExperts.takes(module)]
        refuse = partial(self._refuse, "its decoder layers do not each take just the output of the one before")
        with ExitStack() as context:
            context.enter_context(self.loaded(self.outside + self.keys(first, without=experts)))
            context.enter_context(watched_by(dict.fromkeys(layers(self.model))))
            for module in experts:
                context.callback(Override(module, "forward", lambda x, *_, **__: torch.zeros_like(x)).undo)
            for layer in self.stack[1:]:
                context.callback(Override(layer, "forward", refuse).undo)
            with Recorder(self.stack, stop=True) as recorder:
                self.run(batches)
        if not recorder.is_chain or len(recorder.states) != len(batches):
            refuse()
        return recorder


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """That of the weights, if the config names none."""
    if checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"):
        return None
    return next((dtype for dtype in map(checkpoint.float_type, checkpoint) if dtype and dtype.itemsize > 1), None)


def _packed_reader(checkpoint: Checkpoint, empty: Any, device: torch.device) -> PackedReader | None:
    config = checkpoint.config.get("quantization_config")
    if isinstance(config, dict) and str(config.get("quant_method")) not in LAYOUTS:
        return None  # it is read as FP8, or refused there
    quantization = quantization_of(checkpoint)
    return quantization and PackedReader(checkpoint, quantization, empty, device)
