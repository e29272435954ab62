"""Run snippets of the docs that take the reader to have a Megatron model: python -m tests.support.snippets CODE ..."""

import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import torch

from tests.support import libraries

libraries.set_up()

import te_quant as tq  # noqa: E402
from te_quant.megatron.runtime import megatron_runtime  # noqa: E402


def placeholders(runtime):
    import transformer_engine.pytorch as te
    from megatron.core import dist_checkpointing

    from te_quant.megatron.blueprint import Blueprint
    from te_quant.megatron.gpt import Layout, build_like
    from te_quant.megatron.steps import run_batch

    sizes, tokens, path = Layout().activate(seed=0), torch.randint(96, (2, 17)), Path(mkdtemp(dir="."))

    def build_model():
        return build_like(runtime, Blueprint.read("model"), gradient_accumulation_fusion=False, **sizes)[0]

    def forward_loop(model):
        run_batch([model], tokens, 1)

    def forward_backward(*_):
        model.config.finalize_model_grads_func = None
        run_batch([model], tokens, 1, backward=True)

    model, teacher, te_linear, x = build_model(), build_model(), te.Linear(32, 32), torch.randn(4, 32)
    dist_checkpointing.save(tq.quantize(build_model(), "nvfp4", forward_loop).sharded_state_dict(), path)
    return locals()


with megatron_runtime() as runtime:
    for code in sys.argv[1:]:
        names = placeholders(runtime) | {"tq": tq}
        if "reuse_weights" in code:
            tq.quantize(names["model"], "mxfp4")
        with mock.patch("te_quant.megatron.runtime.megatron_runtime", lambda: nullcontext(runtime)):  # it is open
            exec(code, names)
        print("ran a snippet")
