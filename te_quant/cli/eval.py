"""`te-quant eval`."""

from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from te_quant.cli.options import DATASET, Device, Precision, TrustRemoteCode, tracker
from te_quant.errors import QuantizationError


def evaluate(
    model: Annotated[str, Argument(help="An export or a plain checkpoint: a folder, or a name on the Hub.")],
    dataset: Annotated[str, Option(help=DATASET)],
    reference: Annotated[str | None, Option(help="A model to measure the KL divergence from.")] = None,
    seq_len: Annotated[int, Option(min=2, help="Tokens in a window.")] = 1024,
    windows: Annotated[int, Option(min=0, help="How many windows to score, from the start; 0 takes all.")] = 32,
    dtype: Annotated[Precision, Option(help="What the models compute in.")] = Precision.float32,
    layer_by_layer: Annotated[
        bool, Option("--layer-by-layer", help="Hold one decoder layer in memory at a time.")
    ] = False,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score a model on a text: perplexity, and KL divergence from a reference model."""
    import torch
    import transformers

    from te_quant.api import load
    from te_quant.hardware import usable_device
    from te_quant.huggingface.evaluation import cut_windows, run_in_advance, score
    from te_quant.huggingface.samples import load_tokenizer, read_tokens, require_fit
    from te_quant.huggingface.shell import Shell
    from te_quant.weights.checkpoint import locate

    transformers.logging.disable_progress_bar()
    names = [model] if reference is None else [model, reference]
    tokenizers = (load_tokenizer(locate(name, weights=False), trust_remote_code) for name in names)
    tokens, *others = (read_tokens(dataset, tokenizer, windows * seq_len or None) for tokenizer in tokenizers)
    if others and others[0] != tokens:
        raise QuantizationError(f"{reference} has another tokenizer than {model}; compare models that share one.")
    rows = cut_windows(tokens, seq_len, windows, dataset)
    options: dict[str, Any] = {"device": usable_device(device), "dtype": getattr(torch, dtype)}
    options["trust_remote_code"] = trust_remote_code
    opened = [Shell(name, packed=True, **options) if layer_by_layer else load(name, **options) for name in names]
    for each in opened:
        require_fit(each.model if layer_by_layer else each, rows)
    tracked = tracker()
    with ExitStack() as shells:
        if layer_by_layer:
            layers = partial(tracked, description="Running layers")
            opened = [shells.enter_context(run_in_advance(shell, rows, layers)) for shell in opened]
        scores = score(opened[0], tracked(rows, "Scoring"), *opened[1:])
    print(f"Scored {len(rows)} windows of {seq_len} tokens.")
    print(f"perplexity            {scores.perplexity:.3f}")
    if reference is not None:
        print(f"reference perplexity  {scores.reference_perplexity:.3f}")
        print(f"KL divergence         {scores.divergence:.5f} nats a token")
        print(f"same first choice     {scores.agreement:.2%}")
