"""A checkpoint as a model of transformers, whose quantized layers are packed and never held unquantized."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.export import modelopt
from te_quant.export.detection import Quantization, quantization_of
from te_quant.export.stored import Stored
from te_quant.formats import Format
from te_quant.formats.reference import extent_for
from te_quant.hardware import usable_device
from te_quant.huggingface.kv_cache import QuantizedCache
from te_quant.huggingface.names import Matrix, Names, each_expert, matrices
from te_quant.huggingface.prediction_layers import is_for_prediction
from te_quant.packed import PackedWeight
from te_quant.packed_layers import PackedGemm, Piece, forbid_save_pretrained, install
from te_quant.quantizer import Quantizers
from te_quant.weights.checkpoint import Checkpoint, Location, read_config

_KV_CACHE = Format("e4m3", calibrated=True)
_FORMER_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")
"""Constants that earlier releases of transformers saved with the weights."""


def load_model(location: Location, device: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    device = usable_device(device)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise QuantizationError(f"dtype must be a torch.dtype, or None for the checkpoint's own, not {dtype!r}.")
    checkpoint = Checkpoint(location)
    quantization = quantization_of(checkpoint)
    shell = empty_model(checkpoint, dtype, trust_remote_code)
    reader = PackedReader(checkpoint, quantization, shell, device) if quantization else None
    gemms = dict(reader.gemms()) if reader else {}
    caches = reader.caches() if reader else {}
    state = {key: _plain(checkpoint, key) for key in checkpoint if not (reader and key in reader.taken)}
    # transformers fills in the rest, and meets each packed weight as one number that is repeated.
    state |= {key: torch.zeros((), dtype=gemm.dtype).expand(gemm.shape) for key, gemm in gemms.items()}
    model = filled(shell, state, checkpoint)
    for key, gemm in gemms.items():
        module, _, parameter = key.rpartition(".")
        install(model.get_submodule(module), parameter, gemm)
    if gemms:
        forbid_save_pretrained(model)
    for name, cache in caches.items():
        cache.attach(model.get_submodule(name))
    if model.can_generate() and (checkpoint.folder / "generation_config.json").exists():
        with _naming(checkpoint.folder / "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder.resolve())
    return model.to(device).eval()


def filled(shell: Any, state: dict[str, Tensor], checkpoint: Checkpoint, **options: Any) -> Any:
    """A model like the empty one, with these tensors. They must be all that it needs, and no others."""
    with _quietly():
        model, report = type(shell).from_pretrained(
            None,
            config=shell.config,
            state_dict=state,
            dtype=shell.config.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    _require_complete(checkpoint, report)
    return model


def parse_config(folder: Path, trust_remote_code: bool) -> Any:
    path, stored = folder / "config.json", read_config(folder)
    if stored.get("model_type") not in transformers.CONFIG_MAPPING and not trust_remote_code:
        remedy = "pass trust_remote_code to run its code" if "auto_map" in stored else "upgrade transformers"
        raise QuantizationError(f"{path}: transformers has no model_type {stored.get('model_type')!r}; {remedy}.")
    with _naming(path), _quietly():
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    config = parse_config(checkpoint.folder, trust_remote_code)
    with _naming(checkpoint.folder / "config.json"), _quietly(), torch.device("meta"):
        vars(config).pop("quantization_config", None)
        config.dtype = dtype or config.dtype or torch.float32
        own_code = trust_remote_code and "auto_map" in checkpoint.config
        named = None if own_code else getattr(transformers, (config.architectures or ["_"])[0], None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            model = named._from_config(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    checkpoint.require_room(sum(parameter.numel() for parameter in model.parameters()))
    return model


class PackedReader:
    """The quantized part of a checkpoint, repacked on the device where it will run."""

    def __init__(self, checkpoint: Checkpoint, quantization: Quantization, shell: Any, device: torch.device) -> None:
        self.checkpoint, self.quantization, self.shell, self.device = checkpoint, quantization, shell, device
        self.taken: set[str] = set()
        self.matrices = {matrix.key: matrix for matrix in matrices(shell)}
        self.modules = {key.rpartition(".")[0] for key in checkpoint}

    def _stored(self, name: str, shape: tuple[int, int], kind: str) -> Stored:
        """A checkpoint may have been saved from the model without its head, as GPT-2's was."""
        name = name if name in self.modules else name.removeprefix(f"{self.shell.base_model_prefix}.")
        return Stored(self.checkpoint, name, shape, kind, self.taken, self.device)

    def gemms(self, keys: Iterable[str] | None = None) -> Iterator[tuple[str, PackedGemm]]:
        """The packed weights one by one, under their parameters' names: all, or those among `keys`."""
        names = Names(self.shell)
        for key in self.matrices if keys is None else keys:
            if (matrix := self.matrices.get(key)) and (gemm := self._gemm(matrix, names.pieces(matrix))) is not None:
                yield key, gemm

    def _gemm(self, matrix: Matrix, pieces: dict[str, range]) -> PackedGemm | None:
        packed: list[Piece] = []
        plain, inputs, scales = [], set(), []
        for name, rows in pieces.items():
            for each in each_expert(name, matrix.experts):
                stored = self._stored(each, (len(rows), matrix.shape[1]), matrix.kind)
                if (loaded := self.quantization.read(stored)) is None:
                    plain.append(stored)
                    continue
                packed.append(Piece(PackedWeight(loaded.weight), loaded.order))
                inputs.add(loaded.inputs)
                scales.append(loaded.input_scale)
                self._drop_zero_bias(matrix, stored)
        if not packed:
            return None
        if plain or len(inputs) > 1:
            raise (plain or [stored])[0].error("weight", f"is missing, or not quantized as the rest of {matrix.key} is")
        quantizers = Quantizers(inputs=inputs.pop()).to(self.device)
        quantizers.site.name = matrix.key.removesuffix(".weight")
        _hold(quantizers, "input", scales)
        count = len(matrix.experts) or 1
        return PackedGemm([packed[expert::count] for expert in range(count)], quantizers, matrix.weight)

    def _drop_zero_bias(self, matrix: Matrix, stored: Stored) -> None:
        """AutoGPTQ gave every layer a bias."""
        key = f"{stored.name}.bias"
        if "bias" in stored and getattr(matrix.place.module, "bias", None) is None and not self.checkpoint[key].any():
            self.taken.add(key)

    def caches(self) -> dict[str, QuantizedCache]:
        if not self.quantization.has_kv_cache:
            return {}
        caches, suffixes = {}, self.quantization.layout.CACHE_SCALES
        for name, module in self.shell.named_modules():
            if hasattr(module, "k_proj"):
                stored, quantizers = Stored(self.checkpoint, name, taken=self.taken), Quantizers(kv_cache=_KV_CACHE)
                quantizers.site.name = name
                # ModelOpt can leave both out, and serving stacks then take them to be one.
                present = self.quantization.layout is not modelopt or any(suffix in stored for suffix in suffixes)
                for kind, suffix in zip(("key", "value"), suffixes, strict=True):
                    _hold(quantizers, kind, [stored.scale(suffix) if present else torch.ones(1, 1)])
                caches[name] = QuantizedCache(quantizers)
        return caches


def _hold(quantizers: Quantizers, kind: str, scales: Sequence[Any]) -> None:
    """Layers that run as one GEMM take the largest of their scales, as they do in vLLM."""
    if kind in quantizers.calibrated_kinds:
        quantizers.hold(**{f"{kind}_extent": extent_for(quantizers.formats[kind], torch.stack(list(scales)).max())})


def _plain(checkpoint: Checkpoint, key: str) -> Tensor:
    tensor = checkpoint[key]
    if key.endswith(".weight") and tensor.element_size() == 1:
        raise QuantizationError(
            f"{checkpoint.file(key)}: {key} holds codes, but its scales or the quantization_config are missing; "
            "copy the checkpoint again."
        )
    return tensor


def _require_complete(checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    """transformers would warn, and go on with random weights."""
    problems = {key: f"has shape {list(found)}, not {list(wanted)}" for key, found, wanted in report["mismatched_keys"]}
    problems |= dict.fromkeys(sorted(report["missing_keys"]), "is missing")
    unexpected = [key for key in sorted(report["unexpected_keys"]) if not key.endswith(_FORMER_BUFFERS)]
    unexpected = [key for key in unexpected if not is_for_prediction(key, checkpoint.config)]
    problems |= dict.fromkeys(unexpected, "has no place in the model")
    for key, problem in problems.items():
        raise QuantizationError(
            f"{checkpoint.file(key)}: {key} {problem}; use the config files that were written with these weights."
        )


@contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config's values reach the model's own code unchecked
        raise QuantizationError(f"{path} cannot be used: {error}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """What transformers would log about a checkpoint is raised here."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
