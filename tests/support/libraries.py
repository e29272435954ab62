"""Setting up a process for the Transformer Engine and Megatron-Core that are on its path."""

import sys
import typing
import warnings
from importlib.util import find_spec

import typing_extensions

from tests.support.machine import GPU


def set_up():
    if sys.version_info < (3, 12):  # the two things that Megatron-Core 0.21 needs from 3.12
        typing.override, warn = typing_extensions.override, warnings.warn
        warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)
    if not GPU and find_spec("transformer_engine"):
        from tests.support import te_extension

        te_extension.install()
