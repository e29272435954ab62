"""GPTQ-triton's folder: one file of weights in GPTQ v1, without `g_idx`, and its own `quant_config.json`."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from te_quant.documents import read_json
from te_quant.errors import QuantizationError
from te_quant.export.folder import write_json
from te_quant.export.shards import save_tensors
from te_quant.formats.bits import pack_bits, unpack_bits

FILES = {"gptq-triton": "model.pt", "gptq-triton-safetensors": "model.safetensors"}


def written_as(format: str) -> str:
    """The layout of the shards and the configs that `join` starts from."""
    return "gptq" if format in FILES else format


def join(shards: Sequence[Path], folder: Path, format: str) -> None:
    """`folder` has the shards' configs. The shards are mapped and not read, so they need not fit in memory."""
    config = read_json(folder / "config.json")
    settings = config["quantization_config"]
    tensors = {key: x for shard in shards for key, x in load_file(shard).items() if not key.endswith(".g_idx")}
    if settings["checkpoint_format"] == "gptq_v2":
        tensors |= {key: _less_one(key, x, settings["bits"]) for key, x in tensors.items() if key.endswith(".qzeros")}
        settings["checkpoint_format"] = "gptq"
    write_json(folder / "config.json", config)
    write_json(folder / "quantize_config.json", settings)
    write_json(folder / "quant_config.json", {"wbits": settings["bits"], "groupsize": settings["group_size"]})
    if (path := folder / FILES[format]).suffix == ".safetensors":
        save_tensors(tensors, path)
    else:
        with path.open("wb") as file:  # so that a full disk is an OSError
            torch.save(tensors, file)


def _less_one(key: str, words: Tensor, bits: int) -> Tensor:
    zero_points = unpack_bits(words, bits, words.shape[1] * 32 // bits)
    if not zero_points.all():
        raise QuantizationError(f'{key}: GPTQ v1 cannot hold its zero point of 0; use format="gptq", which writes v2.')
    return pack_bits(zero_points - 1, bits, torch.int32)
