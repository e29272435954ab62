"""Two ranks run these tests in step, on the real FSDP2, DDP and DeepSpeed."""

import os
import shutil
import tempfile
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.machine import GPU


@pytest.fixture(scope="session", autouse=True)
def process_group():
    dist.init_process_group("nccl" if GPU else "gloo", timeout=timedelta(seconds=60))
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def deepspeed():
    if not GPU:
        os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": os.environ["RANK"]}
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # or it would compile for a minute
    return import_module("deepspeed")


@pytest.fixture
def folder():
    """An empty folder that the ranks share."""
    path = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(path)
    yield Path(path[0])
    if dist.get_rank() == 0:
        shutil.rmtree(path[0])
