"""Starting other processes with chosen library releases on their path."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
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


def start(arguments, output, ranks=1, releases=(), folder=ROOT):
    """Start what torchrun would, on one card if there is one. The first and the last rank write to `output`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for rank in range(ranks):
        variables = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        # NCCL lets ranks share a card if it takes them for different machines.
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_HOSTID": f"rank{rank}"}
        options = {"env": environment(*releases) | {name: str(value) for name, value in variables.items()}}
        options["stdout"] = output if rank in (0, ranks - 1) else subprocess.DEVNULL
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.STDOUT, process_group=0, **options))
        if sys.platform == "linux" and not GPU:  # or gloo's many threads keep interrupting the other ranks
            os.sched_setscheduler(processes[-1].pid, os.SCHED_BATCH, os.sched_param(0))
    return processes


def kill(processes):
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(arguments, ranks=1, releases=(), succeeds=True, folder=ROOT):
    """What the ranks printed."""
    with tempfile.TemporaryFile("a+") as output:
        processes = start(arguments, output, ranks, releases, folder)
        try:
            codes = [process.wait(timeout=900) for process in processes]
        finally:
            kill(processes)
        output.seek(0)
        text = output.read()
    assert all((code == 0) == succeeds for code in codes), f"exit codes {codes}\n{text}"
    return text


if __name__ == "__main__":  # python -m tests.support.launch RANKS PYTHON-ARGUMENTS ...
    print(run(sys.argv[2:], int(sys.argv[1])))
