"""A data set as a model's tokens, cut into sequences."""

import math
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from torch import Tensor

from te_quant.dataset import read_dataset
from te_quant.errors import QuantizationError
from te_quant.huggingface.loading import parse_config
from te_quant.weights.checkpoint import locate, read_config, text_config

_GPU_TOKENS, _CPU_TOKENS = 16384, 2048
_MARGIN = 256  # tokens, since the last few before a cut may differ from those of the whole text
_POOL = 16  # times the tokens that are drawn at random


def batch_size(samples: Tensor, device: torch.device) -> int:
    return max((_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS) // samples.shape[1], 1)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if read_config(folder).get("model_type") in transformers.CONFIG_MAPPING:
        parse_config(folder, trust_remote_code)  # or its faults would pass for the tokenizer's
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise QuantizationError(f"{folder} has no tokenizer that can be read: {error!r}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up from a config alone
        raise QuantizationError(f"{folder} has no tokenizer; copy the tokenizer's files there.")
    return tokenizer


def tokenize(tokenizer: Any, text: str) -> list[int]:
    """A chat template may have put the first special token there already."""
    begun = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=not begun, verbose=False).input_ids


def read_tokens(dataset: str | Path, tokenizer: Any, count: int | None = None, empty_lines: bool = True) -> list[int]:
    """All tokens, or up to the first `count`, for which little more of the data set is read than they take."""
    if count is None:
        return tokenize(tokenizer, read_dataset(dataset, tokenizer, None, empty_lines))
    characters = 5 * (count + _MARGIN)
    while True:
        tokens = tokenize(tokenizer, text := read_dataset(dataset, tokenizer, characters, empty_lines))
        if len(tokens) >= count + _MARGIN or len(text) < characters:
            return tokens[:count]
        characters *= 2


def read_samples(dataset: str | Path, tokenizer: Any, count: int, length: int, seed: int | None = None) -> Tensor:
    """[count, length] tokens: the first ones, or with a seed sequences that begin at random places."""
    tokens = read_tokens(dataset, tokenizer, count * length * (1 if seed is None else _POOL), empty_lines=False)
    if len(tokens) < count * length:
        raise QuantizationError(
            f"{dataset} has {len(tokens):,} tokens, and {count} samples of {length} take {count * length:,}; "
            "use more data, fewer samples or a lower --seq-len."
        )
    if seed is None:
        return torch.tensor(tokens).view(count, length)
    random = Random(seed)
    starts = [random.randint(0, max(len(tokens) - length - 1, 0)) for _ in range(count)]
    return torch.tensor([tokens[start : start + length] for start in starts])


def read_calibration(
    model: str,
    dataset: str,
    count: int,
    length: int | None,
    trust_remote_code: bool,
    usual_length: int,
    seed: int | None = None,
) -> Tensor:
    """`read_samples` with a checkpoint's tokenizer. The length defaults to the usual one, if the model allows that."""
    folder = locate(model, weights=False)
    config = text_config(read_config(folder))
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    length = length or min(usual_length, positions if type(positions) is int and positions > 0 else usual_length)
    return read_samples(dataset, load_tokenizer(folder, trust_remote_code), count, length, seed)


def require_fit(model: Any, windows: Tensor) -> None:
    if not isinstance(windows, Tensor) or windows.dim() != 2 or windows.is_floating_point() or not windows.numel():
        raise QuantizationError("the samples must be a tensor of token ids, as [sequences, length].")
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", math.inf)
    require_room(model.name_or_path, windows, windows.shape[1], positions, config.vocab_size)


def require_room(model: object, tokens: Tensor, length: int, positions: float, vocabulary: int) -> None:
    if length > positions:
        raise QuantizationError(f"{model} has {positions} positions; lower --seq-len.")
    if tokens.max() >= vocabulary or tokens.min() < 0:
        raise QuantizationError(f"{model}: its tokenizer has more than the model's {vocabulary} ids.")
