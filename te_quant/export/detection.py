"""Which format a checkpoint is in, and its settings, from whichever file holds them."""

from pathlib import Path
from typing import NamedTuple

from te_quant.documents import read_json
from te_quant.errors import QuantizationError
from te_quant.export.layout import Config, Layout, Loaded
from te_quant.export.stored import CheckpointError, Stored
from te_quant.export.tensors import LAYOUTS
from te_quant.weights.checkpoint import Checkpoint

_OTHER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "gptq"}
_SYNONYMS = {"wbits": "bits", "groupsize": "group_size"}  # GPTQ-triton's


class Quantization(NamedTuple):
    layout: Layout
    config: Config
    path: Path

    def read(self, stored: Stored) -> Loaded | None:
        try:
            return self.layout.read(self.config, stored)
        except CheckpointError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise QuantizationError(
                f"{self.path} does not describe {stored.name} as its format prescribes "
                f"({type(error).__name__}: {error}); use the file that was written with these weights."
            ) from error

    @property
    def has_kv_cache(self) -> bool:
        scheme = self.config.get("kv_cache_scheme") or self.config.get("kv_cache_quant_algo")
        fp8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        if scheme and scheme != "FP8" and not fp8:
            raise QuantizationError(f"{self.path}: only an FP8 KV cache can be loaded, not {scheme}.")
        return bool(scheme)


def quantization_of(checkpoint: Checkpoint) -> Quantization | None:
    path, config = checkpoint.folder / "config.json", checkpoint.config.get("quantization_config")
    if config is None:
        if (name := next((name for name in _OTHER_FILES if (checkpoint.folder / name).exists()), None)) is None:
            return None
        config = read_json(path := checkpoint.folder / name)
        if not isinstance(config := config.get("quantization", config), dict):
            raise QuantizationError(f"{path}: quantization must be a JSON object, not {type(config).__name__}.")
        config = {"quant_method": _OTHER_FILES[name], **config}
    elif isinstance(config, dict) and (other := checkpoint.folder / "quantize_config.json").exists():
        beside = read_json(other)
        for key in ("bits", "group_size", "sym", "checkpoint_format"):
            if key in beside and config.setdefault(key, beside[key]) != beside[key]:
                raise QuantizationError(f"{path} and {other.name} disagree on {key}; use the files of these weights.")
    method = config.get("quant_method") if isinstance(config, dict) else None
    if not isinstance(method, str) or method not in LAYOUTS:
        raise QuantizationError(f"{path}: cannot load the quant_method {method!r}, only {', '.join(LAYOUTS)}.")
    return Quantization(LAYOUTS[method], Config({_SYNONYMS.get(key, key): x for key, x in config.items()}), path)
