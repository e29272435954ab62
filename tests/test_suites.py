"""Starts the suites that need a process of their own for each library release, or several ranks."""

import os

import pytest

from tests.support.launch import run
from tests.support.machine import GPU

PYTEST = "-m", "pytest", "-p", "no:cacheprovider"

pytestmark = pytest.mark.skipif(GPU, reason="on a GPU, `make test-gpu` runs them on the installed libraries")


@pytest.mark.parametrize("release", os.environ.get("TE_RELEASES", "1.13.0 2.9.0 2.10.0 2.22.0").split())
def test_transformer_engine(release):
    print(run([*PYTEST, "tests/te"], releases=[f"transformer-engine-{release}"]))


@pytest.mark.parametrize(
    ("releases", "ranks"),
    [
        pytest.param(releases, ranks, id=f"{name}-{ranks}", marks=[pytest.mark.slow] if ranks in slow else [])
        for name, releases, slow in [
            ("megatron-0.16-local", ("megatron-core-0.16.1",), [2, 4]),
            ("megatron-0.16-te-2.9", ("transformer-engine-2.9.0", "megatron-core-0.16.1"), [2, 4]),
            ("megatron-0.21-te-2.21", ("transformer-engine-2.21.0",), []),
        ]
        for ranks in (2, 4)
    ],
)
def test_parallel_layouts(releases, ranks):
    print(run([*PYTEST, "-x", "tests/ranks"], ranks, releases))


def test_layouts_on_the_oldest_megatron():
    print(run([*PYTEST, "-x", "tests/ranks/test_layouts.py"], 2, ["megatron-core-0.16.1"]))


@pytest.mark.parametrize(
    ("release", "tests"), [("0.20.4", ""), ("0.18.9", "training and (Zero2-after or Zero3-after or ZeroInit-before)")]
)
def test_sharded_models(release, tests):
    print(run([*PYTEST, "-x", "tests/sharded", "-k", tests], 2, [f"deepspeed-{release}"]))
