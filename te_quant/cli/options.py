"""What several commands take, and where they print."""

import logging
import os
import warnings
from typing import Annotated, Any

from rich.console import Console
from typer import Option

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


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def main_console() -> Console:
    """Under torchrun, only the first rank prints."""
    return Console(quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False, soft_wrap=True)


def quiet_megatron() -> None:
    import transformers

    logging.getLogger("megatron").setLevel(logging.ERROR)  # its notices are about our choices, not the user's
    warnings.filterwarnings("ignore", module=r"(megatron|torch|transformer_engine)\.")
    transformers.logging.disable_progress_bar()
