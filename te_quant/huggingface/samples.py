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
from te_quant.methods import Method
from te_quant.recipe import Recipe

_GPU_TOKENS, _CPU_TOKENS = 16384, 2048
_MARGIN = 256  # tokens, since the last few before a cut may differ from those of the whole text
_POOL = 16  # times the tokens that are drawn at random


def needs_data(recipe: Recipe, method: Method) -> bool:
    return recipe.is_calibrated or method.changes_weights


def batch_size(samples: Tensor, device: torch.device) -> int:
    return max((_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS) // samples.shape[1], 1)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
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


def require_fit(model: Any, windows: Tensor) -> None:
    if not isinstance(windows, Tensor) or windows.dim() != 2 or windows.is_floating_point() or not windows.numel():
        raise QuantizationError("the samples must be a tensor of token ids, as [sequences, length].")
    config = model.config.get_text_config()
    if windows.shape[1] > (positions := getattr(config, "max_position_embeddings", math.inf)):
        raise QuantizationError(f"{model.name_or_path} has {positions} positions; lower --seq-len.")
    if windows.max() >= config.vocab_size or windows.min() < 0:
        raise QuantizationError(
            f"{model.name_or_path}: its tokenizer has more than the model's {config.vocab_size} ids."
        )
