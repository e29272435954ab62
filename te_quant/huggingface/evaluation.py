"""Perplexity on a text, and how far a model's predictions are from another's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_quant.distillation import distillation_loss
from te_quant.errors import QuantizationError
from te_quant.huggingface.loading import load_model
from te_quant.huggingface.samples import load_tokenizer, read_tokens, require_fit
from te_quant.huggingface.shell import Shell
from te_quant.weights.checkpoint import locate

_ROWS = 256  # of logits at a time, whose float32 copies would otherwise outweigh a small model


class Scores(NamedTuple):
    """`divergence` is KL(reference || model) in nats a token, and `agreement` the share of equal first choices."""

    perplexity: float
    reference_perplexity: float | None = None
    divergence: float | None = None
    agreement: float | None = None


Track = Callable[[Any, str], Iterable[Any]]
"""Hands out the items, and shows how far the work of this description is."""


def read_windows(models: Sequence[str], dataset: str, length: int, limit: int, trust_remote_code: bool) -> Tensor:
    """As many whole windows as there are, or the first `limit`, in the tokens that the models must share."""
    tokenizers = (load_tokenizer(locate(name, weights=False), trust_remote_code) for name in models)
    tokens, *others = (read_tokens(dataset, tokenizer, limit * length or None) for tokenizer in tokenizers)
    if others and others[0] != tokens:
        raise QuantizationError(f"{models[1]} has another tokenizer than {models[0]}; compare models that share one.")
    if (count := len(tokens) // length) == 0:
        raise QuantizationError(
            f"{dataset} has {len(tokens)} tokens, less than one window of {length}; lower --seq-len."
        )
    return torch.tensor(tokens[: count * length]).view(count, length)


def score_checkpoints(
    names: Sequence[str],
    windows: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool,
    layer_by_layer: bool,
    track: Track,
) -> Scores:
    """Of a model, and if there is a second name against that one."""
    options = device, dtype, trust_remote_code
    opened = [Shell(name, *options, packed=True) if layer_by_layer else load_model(name, *options) for name in names]
    for each in opened:
        require_fit(each.model if layer_by_layer else each, windows)
    with ExitStack() as shells:
        if layer_by_layer:
            opened = [shells.enter_context(_run_in_advance(shell, windows, track)) for shell in opened]
        return score(opened[0], track(windows, "Scoring"), *opened[1:])


@contextmanager
def _run_in_advance(shell: Shell, windows: Tensor, track: Track) -> Iterator[Any]:
    """Take all windows through one decoder layer at a time. The model that this yields answers each once, in order."""
    with torch.no_grad():
        recorder = shell.record(windows.split(1))
        for block in track(list(recorder.blocks()), "Running layers"):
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
