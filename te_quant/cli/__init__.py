"""The `te-quant` command: argument parsing and printing. Commands import torch only when they run."""

import re
import sys
import warnings

import typer

from te_quant.cli.doctor import doctor
from te_quant.cli.eval import evaluate
from te_quant.cli.export import export
from te_quant.cli.gptq import gptq
from te_quant.cli.quantize import quantize
from te_quant.cli.report import report
from te_quant.cli.train import train
from te_quant.errors import QuantizationError

_EXTRAS = {
    "transformers": "huggingface",
    "huggingface_hub": "huggingface",
    "accelerate": "huggingface",
    "datasets": "datasets",
    "matplotlib": "plot",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(train)
app.command()(quantize)
app.command()(gptq)
app.command()(export)
app.command("eval")(evaluate)
app.command()(report)
app.command()(doctor)


@app.callback()
def _overview() -> None:
    """Quantization-aware training in Transformer Engine and Megatron-Core."""


def main() -> None:
    warnings.formatwarning = lambda message, *place, **line: f"warning: {message}\n"
    try:
        app(prog_name="te-quant")
    except QuantizationError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        sys.exit("error: out of memory; use fewer or shorter sequences at a time, or more devices.")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"error: {error.name} is not installed; install te_quant with its {_EXTRAS[error.name]!r} extra.")
