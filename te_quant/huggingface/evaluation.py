"""Perplexity on a text, and how far a model's predictions are from another's."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from te_quant.errors import QuantizationError

_ROWS = 256  # of logits at a time, whose float32 copies would otherwise outweigh a small model


class Scores(NamedTuple):
    """`divergence` is KL(reference || model) in nats a token, and `agreement` the share of equal first choices."""

    perplexity: float
    reference_perplexity: float | None = None
    divergence: float | None = None
    agreement: float | None = None


def tokenize(folder: Path, text: str, trust_remote_code: bool) -> list[int]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise QuantizationError(f"{folder} has no tokenizer that can be read: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up from a config alone
        raise QuantizationError(f"{folder} has no tokenizer; copy the tokenizer's files there.")
    return tokenizer(text, verbose=False).input_ids


def cut_windows(tokens: list[int], length: int, limit: int | None, source: object) -> Tensor:
    """As many whole windows as there are, or the first `limit`."""
    if (count := len(tokens) // length) == 0:
        raise QuantizationError(
            f"{source} has {len(tokens)} tokens, less than one window of {length}; lower --seq-len."
        )
    count = min(count, limit or count)
    return torch.tensor(tokens[: count * length]).view(count, length)


def require_fit(model: Any, windows: Tensor) -> None:
    config = model.config.get_text_config()
    if windows.shape[1] > (positions := getattr(config, "max_position_embeddings", math.inf)):
        raise QuantizationError(f"{model.name_or_path} has {positions} positions; lower --seq-len.")
    if windows.max() >= config.vocab_size:
        raise QuantizationError(
            f"{model.name_or_path}: its tokenizer has more than the model's {config.vocab_size} ids."
        )


@torch.no_grad()
def score(model: Any, windows: Iterable[Tensor], reference: Any = None) -> Scores:
    """Every token of a window but its first is predicted from those before it."""
    models = [model] if reference is None else [model, reference]
    sums, count = torch.zeros(4, dtype=torch.float64, device=model.device), 0
    for window in windows:
        window = window.to(model.device)
        logits = [each(window[None], use_cache=False).logits[0, :-1] for each in models]
        # A vocabulary may be padded with rows that no token stands for.
        vocabulary = min(each.shape[-1] for each in logits)
        for targets, *parts in zip(window[1:, None].split(_ROWS), *(each.split(_ROWS) for each in logits), strict=True):
            logs = [part.float().log_softmax(-1) for part in parts]
            for index, log in enumerate(logs):
                sums[index] -= log.gather(1, targets).sum()
            if reference is not None:
                ours, theirs = (log[:, :vocabulary] for log in logs)
                sums[2] += (theirs.exp() * (theirs - ours)).sum()
                sums[3] += (ours.argmax(-1) == theirs.argmax(-1)).sum()
        count += len(window) - 1
    means = sums / count
    means[:2].exp_()
    return Scores(*means.tolist()[: 1 if reference is None else 4])
