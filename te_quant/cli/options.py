"""What several commands take, and where they print."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from te_quant.recipe import PRESETS

SEQ_LEN = 2048
DATASET = "A text file, JSON Lines with 'text' or 'messages', or a data set's NAME:CONFIG:SPLIT."

Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="a GPU if there is one")]
MaxMemory = Annotated[
    str | None,
    Option(
        help="For weights and activations, such as 20GB. A larger MoE layer goes a few experts at a time.",
        show_default="half of the device's",
    ),
]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run a checkpoint's own code.")]


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def in_panel(panel: str, help: str | None, default: Any = False, *names: str) -> Any:
    return Option(*names, help=help, show_default=default and str(default), rich_help_panel=panel)


Model = Annotated[str, Argument(help="A Hugging Face model: a folder, or a name on the Hub.")]
RecipeName = Annotated[str, Option(help=f"One of {', '.join(PRESETS)}, or a recipe's JSON file.")]
GroupSize = Annotated[int | None, in_panel("Preset", "Weights under one scale.")]
Symmetric = Annotated[bool | None, in_panel("Preset", "Of integer weights.", False, "--symmetric/--asymmetric")]
Only = Annotated[list[str] | None, in_panel("Preset", "Quantize just the layers that match.")]
Skip = Annotated[list[str] | None, in_panel("Preset", "Leave the layers that match alone.")]
Include = Annotated[list[str] | None, in_panel("Preset", "Also quantize this embedding, output layer or vision tower.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def main_console() -> Console:
    """Under torchrun, only the first rank prints."""
    return Console(quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False, soft_wrap=True)


def tracker() -> Callable[..., Iterable[Any]]:
    """Takes items and a description, and shows a bar on a terminal while they are consumed."""
    from rich.progress import track

    bars = Console(stderr=True)
    return partial(track, console=bars, transient=True, disable=not bars.is_terminal)


def quiet_megatron() -> None:
    import transformers

    logging.getLogger("megatron").setLevel(logging.ERROR)  # its notices are about our choices, not the user's
    warnings.filterwarnings("ignore", module=r"(megatron|torch|transformer_engine)\.")
    transformers.logging.disable_progress_bar()
