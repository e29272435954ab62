"""Perplexity on a text, and how far a model's predictions are from another's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.distillation import distillation_loss
from te_quant.errors import QuantizationError
from te_quant.huggingface.shell import Shell

_ROWS = 256  # of logits at a time, whose float32 copies would otherwise outweigh a small model


class Scores(NamedTuple):
    """`divergence` is KL(reference || model) in nats a token, and `agreement` the share of equal first choices."""

    perplexity: float
    reference_perplexity: float | None = None
    divergence: float | None = None
    agreement: float | None = None


def cut_windows(tokens: list[int], length: int, limit: int | None, source: object) -> Tensor:
    """As many whole windows as there are, or the first `limit`."""
    if (count := len(tokens) // length) == 0:
        raise QuantizationError(
            f"{source} has {len(tokens)} tokens, less than one window of {length}; lower --seq-len."
        )
    count = min(count, limit or count)
    return torch.tensor(tokens[: count * length]).view(count, length)


@contextmanager
def run_in_advance(shell: Shell, windows: Tensor, track: Callable[[list[Any]], Iterable[Any]] = iter) -> Iterator[Any]:
    """Take all windows through one decoder layer at a time. The model that this yields answers each once, in order."""
    with torch.no_grad():
        recorder = shell.record(windows.split(1))
        for block in track(list(recorder.blocks())):
            with shell.loaded(shell.keys(block.module)):
                block.advance()
    with shell.loaded(shell.outside), recorder.replaying():
        yield shell.model


def require_head(model: Any) -> None:
    if model.get_output_embeddings() is None:
        raise QuantizationError(f"{model.name_or_path} has no output layer over its vocabulary, so no perplexity.")


@torch.no_grad()
def score(model: Any, windows: Iterable[Tensor], reference: Any = None) -> Scores:
    """Every token of a window but its first is predicted from those before it."""
    models = [model] if reference is None else [model, reference]
    for each in models:
        require_head(each)
    device = model.get_input_embeddings().weight.device
    sums, count = torch.zeros(4, dtype=torch.float64, device=device), 0
    for window in windows:
        window = window.to(device)
        logits = [each(window[None], use_cache=False).logits[0, :-1] for each in models]
        # A vocabulary may be padded with rows that no token stands for.
        vocabulary = min(each.shape[-1] for each in logits)
        for targets, *parts in zip(window[1:].split(_ROWS), *(each.split(_ROWS) for each in logits), strict=True):
            for index, part in enumerate(parts):
                sums[index] += torch.nn.functional.cross_entropy(part.float(), targets, reduction="sum")
            if reference is not None:
                ours, theirs = (part[:, :vocabulary] for part in parts)
                sums[2] += distillation_loss(ours, theirs).sum()
                sums[3] += (ours.argmax(-1) == theirs.argmax(-1)).sum()
        count += len(window) - 1
    means = sums / count
    means[:2].exp_()
    return Scores(*means.tolist()[: 1 if reference is None else 4])
