"""The models and batches that every benchmark uses."""

import gc
import time
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

import te_quant as tq
from te_quant.megatron.gpt import Layout, build_gpt, build_optimizer, llama_config, wrap
from te_quant.megatron.steps import run_batch, train_step
from te_quant.patches.layer import layers

VOCABULARY, MICROBATCHES = 8192, 4

DENSE = {"num_attention_heads": 32, "num_query_groups": 8}
MOE = {"num_layers": 2, "hidden_size": 2048, "num_attention_heads": 32, "kv_channels": 128, "num_query_groups": 4}
MOE |= {"num_moe_experts": 128, "moe_ffn_hidden_size": 768, "moe_router_topk": 8}
MODELS = {
    "dense-8b": DENSE | {"num_layers": 4, "hidden_size": 4096, "ffn_hidden_size": 14336},
    "dense-1b": DENSE | {"num_layers": 8, "hidden_size": 2048, "ffn_hidden_size": 8192},
    "moe-128": MOE,
}

# Other shapes. docs/benchmarks.md says which of them informed tuning.
SMALL = MODELS["dense-1b"] | {"num_layers": 4}
ONE_LAYER = MOE | {"num_layers": 1}
MODELS |= {
    "moe-8": ONE_LAYER | {"num_moe_experts": 8, "moe_ffn_hidden_size": 8192, "moe_router_topk": 2},
    "moe-16": ONE_LAYER | {"num_moe_experts": 16, "moe_ffn_hidden_size": 2048, "moe_router_topk": 2},
    "moe-64": ONE_LAYER | {"num_moe_experts": 64, "moe_ffn_hidden_size": 1408, "moe_router_topk": 6},
    "moe-busy": ONE_LAYER | {"num_moe_experts": 32, "moe_ffn_hidden_size": 2048, "tokens": 8192},
    "moe-skewed": ONE_LAYER | {"skewed": True},
    "moe-fp16": ONE_LAYER | {"num_moe_experts": 64, "params_dtype": torch.float16},
    "tokens-512": SMALL | {"tokens": 512},
    "tokens-16384": SMALL | {"tokens": 16384, "num_layers": 2},
    "hidden-576": SMALL
    | {"hidden_size": 576, "ffn_hidden_size": 1536, "num_attention_heads": 9, "num_query_groups": 3},
    "hidden-5120": DENSE | {"num_layers": 2, "hidden_size": 5120, "ffn_hidden_size": 13824, "num_attention_heads": 40},
    "dense-fp16": SMALL | {"params_dtype": torch.float16},
}


@cache
def one_rank():
    """Once, because new process groups would end those of the models that are alive."""
    return Layout().activate(seed=0)


class Workload:
    """A model with its optimizer, and one step's tokens."""

    def __init__(self, runtime, name, before_wrapping=lambda workload: None):
        settings = dict(MODELS[name])
        length, skewed = settings.pop("tokens", 4096), settings.pop("skewed", False)
        config = llama_config(runtime, **settings, **one_rank())
        model_parallel_cuda_manual_seed(0)
        self.tokens = torch.randint(VOCABULARY, (MICROBATCHES, length + 1), device="cuda")
        self.model = self.chunks = build_gpt(runtime, config, VOCABULARY, length)
        for layer in self.chunks[0].decoder.layers if skewed else ():
            skew(layer.mlp.router)
        before_wrapping(self)
        self.model = wrap(self.chunks)
        self.optimizer = build_optimizer(self.model, lr=1e-6, loss_scale=1024.0 if config.fp16 else None)

    def forward_loop(self, model=None):
        run_batch(self.model, self.tokens, 1)

    def step(self, around_microbatches=None):
        self.loss = train_step(self.model, self.optimizer, self.tokens, 1, around_microbatches or nullcontext())

    @contextmanager
    def unquantized(self):
        """Every method that te_quant has replaced is put back for the moment."""
        overrides = [override for layer in layers(self.model) for override in layer._overrides]
        for override in overrides:
            override.undo()
        try:
            yield
        finally:
            for override in overrides:
                vars(override.owner)[override.name] = override.replacement

    def reusing_step(self):
        self.step(tq.reuse_weights(self.model))

    def quantize(self, preset):
        """Besides the presets: "fp8-gradients", and "none", which takes te_quant's paths and quantizes nothing."""
        recipes = {"fp8-gradients": tq.Recipe.preset("fp8", fp8_gradients=True), "none": "w8a16"}
        tq.quantize(tq.remove(self.model), recipes.get(preset, preset), self.forward_loop)
        for layer in layers(self.model) if preset == "none" else ():
            layer.quantizers.formats.clear()


def skew(router):
    """The first few experts get nearly every token, and most get none."""
    gating, preference = router.gating, -torch.arange(len(router.weight), device="cuda") / 4
    router.gating = lambda x: (logits := gating(x)) + preference.to(logits.dtype)


def milliseconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
