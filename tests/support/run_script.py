"""Run a script as it is, over the CPU stand-ins if there is no GPU: python -m tests.support.run_script SCRIPT ..."""

import os
import runpy
import sys
from collections import defaultdict

import torch

from tests.support import libraries
from tests.support.machine import GPU

if __name__ == "__main__":
    libraries.set_up()
    if not GPU:  # what `megatron.training` asks of CUDA beyond what Megatron-Core does
        torch.accelerator.memory.empty_host_cache = lambda: None
        torch.cuda.memory_stats = lambda *args: defaultdict(int)
        for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
            setattr(torch.cuda, name, lambda *args: 0)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    if not GPU and torch.distributed.is_initialized():  # gloo's threads can abort a Python that is shutting down
        torch.distributed.barrier()
        sys.stdout.flush()
        os._exit(0)
