"""`te-quant gptq`, which takes the command line of GPTQ-triton's quantize.py."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from te_quant.cli.options import DATASET, SEQ_LEN, Device, MaxMemory, Skip, TrustRemoteCode
from te_quant.cli.quantize import layer_by_layer, parse_size
from te_quant.errors import QuantizationError, require_one_of
from te_quant.formats import Format
from te_quant.methods import GPTQ
from te_quant.recipe import Recipe


def gptq(
    model: Annotated[str, Option(help="A Hugging Face model: a folder, or a name on the Hub.")],
    dataset: Annotated[str, Option(help=f"wikitext-2, ptb, ptb-new or c4. {DATASET}")],
    wbits: Annotated[int, Option(help="2, 4 or 8.")],
    save: Annotated[Path, Option(help="The folder to write. The same command resumes a run that was killed.")],
    seed: Annotated[int, Option(help="For where the samples begin.")] = 0,
    nsamples: Annotated[int, Option(min=1, help="Sequences to calibrate on.")] = 128,
    percdamp: Annotated[float, Option(help="A share of the Hessian's mean diagonal.")] = 0.01,
    groupsize: Annotated[int, Option(help="Weights under one scale; -1 is a whole row.")] = -1,
    safetensors: Annotated[bool, Option("--safetensors", help="Write model.safetensors, not model.pt.")] = False,
    sym: Annotated[bool, Option("--sym", help="Symmetric weights.")] = False,
    act_order: Annotated[bool, Option("--act-order", help="Round the loudest inputs' columns first.")] = False,
    true_sequential: Annotated[bool, Option("--true-sequential", help="Quantize a layer's GEMMs in turn.")] = False,
    seq_len: Annotated[int | None, Option(min=1, show_default=f"{SEQ_LEN}, or the model's most")] = None,
    skip: Skip = None,
    device: Device = None,
    max_memory: MaxMemory = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Quantize with GPTQ, with the flags, the defaults and the files of GPTQ-triton."""
    require_one_of("--wbits", str(wbits), ("2", "4", "8"))
    if groupsize < 1 and groupsize != -1:
        raise QuantizationError(f"--groupsize must be positive, or -1 for a whole row, not {groupsize}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise QuantizationError("this command takes one process; under torchrun, use te-quant quantize.")
    size = None if groupsize == -1 else groupsize
    recipe = Recipe(
        weights=Format(f"int{wbits}", "group" if size else "row", size, symmetric=sym), skip=tuple(skip or ())
    )
    method = GPTQ(percdamp, act_order, true_sequential, positive_zero_points=True)
    format, limit = "gptq-triton-safetensors" if safetensors else "gptq-triton", parse_size(max_memory)

    from te_quant.huggingface.samples import read_calibration

    samples = read_calibration(model, dataset, nsamples, seq_len, trust_remote_code, SEQ_LEN, seed)
    layer_by_layer(model, recipe, save, samples, method, format, device, limit, trust_remote_code)
