"""Setting up a process for the Transformer Engine and Megatron-Core that are on its path."""

from importlib.util import find_spec

from tests.support.machine import GPU


def set_up():
    if not GPU and find_spec("transformer_engine"):
        from tests.support import te_extension

        te_extension.install()
