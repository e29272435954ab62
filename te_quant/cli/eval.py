"""`te-quant eval`."""

from typing import Annotated

from typer import Argument, Option

from te_quant.cli.options import DATASET, Device, Precision, TrustRemoteCode, tracker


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

    from te_quant.hardware import usable_device
    from te_quant.huggingface.evaluation import read_windows, score_checkpoints

    transformers.logging.disable_progress_bar()
    names = [model] if reference is None else [model, reference]
    rows = read_windows(names, dataset, seq_len, windows, trust_remote_code)
    options = usable_device(device), getattr(torch, dtype), trust_remote_code
    scores = score_checkpoints(names, rows, *options, layer_by_layer, tracker())
    print(f"Scored {len(rows)} windows of {seq_len} tokens.")
    print(f"perplexity            {scores.perplexity:.3f}")
    if reference is not None:
        print(f"reference perplexity  {scores.reference_perplexity:.3f}")
        print(f"KL divergence         {scores.divergence:.5f} nats a token")
        print(f"same first choice     {scores.agreement:.2%}")
