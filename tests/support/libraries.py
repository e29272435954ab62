"""Setting up a process for the Transformer Engine and Megatron-Core that are on its path."""

import typing
from importlib.util import find_spec

import typing_extensions

from tests.support.machine import GPU


def set_up():
    # The only thing that Megatron-Core 0.21 needs from Python 3.12.
    vars(typing).setdefault("override", typing_extensions.override)
    if not GPU and find_spec("transformer_engine"):
        from tests.support import te_extension

        te_extension.install()
