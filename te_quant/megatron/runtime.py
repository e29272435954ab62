"""Starting a Megatron process on whatever this machine has."""

import os
import queue
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import torch
import torch.distributed as dist

from te_quant.errors import QuantizationError
from te_quant.megatron import cpu_mode


@dataclass(frozen=True)
class Runtime:
    gpu: bool
    transformer_engine: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.gpu else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.gpu else torch.float32

    def __str__(self) -> str:
        layers = "its own layers"
        if self.transformer_engine:
            layers = f"Transformer Engine {version('transformer_engine')}"
        place = f"Triton kernels on {torch.cuda.get_device_name()}" if self.gpu else "plain PyTorch on the CPU"
        return f"Megatron-Core {version('megatron-core')} with {layers}, and {place}"


def has_gpu() -> bool:
    return torch.cuda.is_available() and not cpu_mode.enable.cache_info().currsize


def import_megatron() -> Runtime:
    """Import Megatron-Core, in CPU mode if there is no GPU."""
    if find_spec("megatron") is None:
        raise QuantizationError("Megatron-Core is not installed; install te_quant with its 'megatron' extra.")
    if gpu := has_gpu():
        transformer_engine = find_spec("transformer_engine") is not None
    else:
        cpu_mode.enable()
        # Megatron imports Transformer Engine if it can, which fails without a driver.
        transformer_engine = sys.modules.setdefault("transformer_engine", None) is not None  # type: ignore[arg-type]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each optional package that is absent
        import_module("megatron.core.optimizer")
        import_module("megatron.core.models.gpt.gpt_layer_specs")
    # Without Transformer Engine, Megatron-Core 0.16 uses this name and never defines it.
    vars(import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)
    # And its MLA takes Transformer Engine to be there in any case.
    vars(import_module("megatron.core.transformer.multi_latent_attention"))["HAVE_TE"] = transformer_engine
    if find_spec(writer := "megatron.core.dist_checkpointing.strategies.filesystem_async"):
        # For this queue 0.16 would start a second Python and import everything again. Only async saves need that.
        vars(import_module(writer))["_results_queue"] = queue.Queue()
    if not gpu:  # YaRN makes a torch.device of the current device's number, which takes a real accelerator
        yarn = import_module("megatron.core.models.common.embeddings.yarn_rotary_pos_embedding").YarnRotaryEmbedding
        build = yarn.__init__
        yarn.__init__ = lambda *args, **kwargs: build(*args, **kwargs | {"use_cpu_initialization": True})
    return Runtime(gpu, transformer_engine)


@contextmanager
def megatron_runtime() -> Iterator[Runtime]:
    """Megatron-Core and a process group: torchrun's, or one of this process alone."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # tensor parallelism relies on launch order
    runtime = import_megatron()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    backend = "nccl" if runtime.gpu else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield runtime
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()
