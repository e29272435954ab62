"""Every rank runs these tests, in step. The first rank computes the one-rank references before it joins the others."""

import os
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support import libraries

libraries.set_up()

from te_quant.megatron.runtime import import_megatron  # noqa: E402

RUNTIME = import_megatron()
TIMEOUT = timedelta(seconds=600 if RUNTIME.gpu else 120)  # one rank may wait while another compiles kernels
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def pytest_collection_modifyitems(config, items):
    """A test runs on two ranks, unless it is marked for another number."""
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore"))
        if "mla" in item.name and not RUNTIME.transformer_engine:
            item.add_marker(pytest.mark.skip(reason="under TP, Megatron's MLA needs Transformer Engine to train"))
    items[:] = [item for item in items if WORLD in (item.get_closest_marker("ranks") or pytest.mark.ranks(2)).args]


def reusing_groups(create_group):
    """Each layout makes dozens of groups, which are slow to set up and which Megatron-Core 0.16 never frees."""
    groups = {}

    def create(ranks=None, **options):
        if options.get("backend"):  # these it does free
            group = create_group(ranks, **options)
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                dist.barrier(group)  # or the next layout can close it while another rank is still connecting
            return group
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = dist.new_group(ranks, TIMEOUT)
        return groups[tuple(ranks)]

    return create


@pytest.fixture(scope="session", autouse=True)
def shared_folder(request):
    from megatron.core import parallel_state

    from tests.ranks.models import save_reference

    backend, folder = "nccl" if RUNTIME.gpu else "gloo", [None]
    if RANK == 0:
        folder = [Path(tempfile.mkdtemp())]
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        items = [item for item in request.session.items if "subject" in item.fixturenames]
        with mock.patch.object(parallel_state, "create_group", reusing_groups(parallel_state.create_group)):
            for subject in {item.callspec.params["subject"] for item in items if not item.get_closest_marker("skip")}:
                save_reference(subject, folder[0])
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    dist.init_process_group(backend, timeout=TIMEOUT)
    dist.broadcast_object_list(folder)
    with mock.patch.object(parallel_state, "create_group", reusing_groups(parallel_state.create_group)):
        yield folder[0]
    if RANK == 0:
        shutil.rmtree(folder[0])


@pytest.fixture
def folder(shared_folder, request):
    """An empty folder that all ranks share."""
    path = shared_folder / f"test{request.session.items.index(request.node)}"
    path.mkdir(exist_ok=True)
    return path
