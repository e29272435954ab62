"""`te-quant eval`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from te_quant.errors import QuantizationError


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def evaluate(
    model: Annotated[str, Argument(help="An export or a plain checkpoint: a folder, or a name on the Hub.")],
    dataset: Annotated[Path, Option(help="A UTF-8 text file.")],
    reference: Annotated[str | None, Option(help="A model to measure the KL divergence from.")] = None,
    seq_len: Annotated[int, Option(min=2, help="Tokens in a window.")] = 1024,
    windows: Annotated[int, Option(min=0, help="How many windows to score, from the start; 0 takes all.")] = 32,
    dtype: Annotated[Precision, Option(help="What the models compute in.")] = Precision.float32,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run a checkpoint's own code.")] = False,
) -> None:
    """Score a model on a text: perplexity, and KL divergence from a reference model."""
    import torch
    import transformers
    from rich.progress import track

    from te_quant.api import load
    from te_quant.huggingface.evaluation import cut_windows, require_fit, score, tokenize
    from te_quant.megatron.text import read_text
    from te_quant.weights.checkpoint import locate

    transformers.logging.disable_progress_bar()
    text, names = read_text(dataset), [model] if reference is None else [model, reference]
    tokens, *others = (tokenize(locate(name, weights=False), text, trust_remote_code) for name in names)
    if others and others[0] != tokens:
        raise QuantizationError(f"{reference} has another tokenizer than {model}; compare models that share one.")
    rows = cut_windows(tokens, seq_len, windows, dataset)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = [
        load(name, device=device, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code) for name in names
    ]
    for each in models:
        require_fit(each, rows)
    bars = Console(stderr=True)
    scores = score(
        models[0], track(rows, "Scoring", console=bars, transient=True, disable=not bars.is_terminal), *models[1:]
    )
    print(f"Scored {len(rows)} windows of {seq_len} tokens.")
    print(f"perplexity            {scores.perplexity:.3f}")
    if reference is not None:
        print(f"reference perplexity  {scores.reference_perplexity:.3f}")
        print(f"KL divergence         {scores.divergence:.5f} nats a token")
        print(f"same first choice     {scores.agreement:.2%}")
