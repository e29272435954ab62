"""`te-quant export`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from te_quant.documents import user_path
from te_quant.errors import QuantizationError, require_one_of

FORMATS = ("compressed-tensors", "gptq", "modelopt")


def export(
    checkpoint: Annotated[Path, Argument(help="A saved step, or a folder of te-quant train or of Megatron-LM.")],
    output: Annotated[Path | None, Option(help="The folder to write.", show_default="CHECKPOINT-FORMAT")] = None,
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")] = FORMATS[0],
    source: Annotated[
        str | None,
        Option(help="The Hugging Face model with the config and the tokenizer.", show_default="what the run recorded"),
    ] = None,
    zero_centered_gamma: Annotated[
        bool, Option("--zero-centered-gamma", help="Its norms hold gamma - 1, and no run_config.yaml says so.")
    ] = False,
) -> None:
    """Export a quantized Megatron checkpoint for serving, a layer at a time."""
    require_one_of("--format", format, FORMATS)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise QuantizationError("one process exports a checkpoint of any layout; run this without torchrun.")

    from te_quant.export import write_export
    from te_quant.hardware import usable_device
    from te_quant.megatron.saved import saved_source

    saved = saved_source(checkpoint, source, usable_device(None), zero_centered_gamma)
    output = output or Path(f"{user_path(checkpoint).resolve()}-{format}")
    write_export(saved, output, format)
    print(f"Exported as {format} to {output}.")
    if saved.folder is None:
        print("It has no tokenizer; --source names a model to take one from.")
