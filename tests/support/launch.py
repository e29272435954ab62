"""Starting other processes with chosen library releases on their path."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.machine import GPU

ROOT = Path(__file__).parents[2]
RELEASES = Path(sys.prefix) / "releases"


def environment(*releases):
    """`releases` name folders that `make` installs. With a GPU, the installed libraries run instead."""
    folders = [] if GPU else [RELEASES / release for release in releases]
    for folder in folders:
        if not folder.is_dir():
            pytest.fail(f"{folder} is missing; `make test` installs it")
    paths = [*map(str, [ROOT, *folders]), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)}


def start(arguments, ranks=1, releases=()):
    """Start what torchrun would, on one card if there is one. Returns the processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for rank in range(ranks):
        variables = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        # NCCL lets ranks share a card if it takes them for different machines.
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_HOSTID": f"rank{rank}"}
        env = environment(*releases) | {name: str(value) for name, value in variables.items()}
        output = subprocess.PIPE if rank == 0 else subprocess.DEVNULL
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT, text=True))
    return processes


def run(arguments, ranks=1, releases=(), succeeds=True):
    """The first rank's output."""
    processes = start(arguments, ranks, releases)
    try:
        output = processes[0].communicate(timeout=900)[0]
        codes = [process.wait(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all((code == 0) == succeeds for code in codes), f"exit codes {codes}\n{output}"
    return output


def has(package):
    return find_spec(package) is not None
