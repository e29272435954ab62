"""Milliseconds of a QAT step of Hugging Face models, beside BF16, ModelOpt and torchao. The arms take turns."""

import contextlib
import copy
import gc
import io
import time
from functools import partial
from statistics import median

import modelopt.torch.quantization as mtq
import torch
import transformers
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

import te_quant as tq
from benchmarks.peer import CONFIGS

TOKENS, MICROBATCHES, WARM_UP = 4096, 4, 1
_COMMON = {"vocab_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_hidden_layers": 1}
MODELS = {
    "llama-3-8b": ("llama", _COMMON | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "qwen3-30b-a3b": ("qwen3_moe", _COMMON | _EXPERTS | {"hidden_size": 2048, "num_key_value_heads": 4}),
}


def _torchao_nvfp4():
    from torchao.prototype.qat.nvfp4 import NVFP4FakeQuantizeConfig

    return QATConfig(activation_config=NVFP4FakeQuantizeConfig(), weight_config=NVFP4FakeQuantizeConfig())


TORCHAO = {
    "w4a16": lambda: QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=128)),
    "fp8-dynamic": lambda: QATConfig(Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())),
    "nvfp4": _torchao_nvfp4,
}


class Arm:
    """A model that shares the BF16 arm's parameters, and so its optimizer. `scope` surrounds a step's microbatches."""

    def __init__(self, base, batches):
        self.model = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()})
        self.batches, self.scope, self.has_experts = batches, contextlib.nullcontext, True

    def calibrate(self, model):
        model(self.batches[0], use_cache=False)

    def step(self, optimizer):
        start = time.perf_counter()
        with self.scope():
            for ids in self.batches:
                loss = self.model(ids, labels=ids, use_cache=False).loss
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()  # which also waits for the GPU
        return (time.perf_counter() - start) * 1e3


def ours(arm, preset, reuse=True):
    tq.quantize(arm.model, preset, arm.calibrate)
    if reuse:
        arm.scope = partial(tq.reuse_weights, arm.model)


def modelopt(arm, preset, cached=False):
    with contextlib.redirect_stdout(io.StringIO()):
        mtq.quantize(arm.model, CONFIGS[preset], arm.calibrate)
    quantizers = [(name, each) for name, each in arm.model.named_modules() if isinstance(each, mtq.nn.TensorQuantizer)]
    arm.has_experts = any(".experts." in name and "weight" in name and each.is_enabled for name, each in quantizers)
    if cached:
        mtq.utils.enable_weight_cache(arm.model)
        arm.scope = partial(mtq.utils.weight_cache_scope, arm.model)


def torchao(arm, preset):
    quantize_(arm.model.model.layers, TORCHAO[preset]())
    changed = [name for name, each in arm.model.named_modules() if type(each).__module__.startswith("torchao")]
    assert changed
    arm.has_experts = any(".experts" in name for name in changed)


PEERS = {"ModelOpt": modelopt, "ModelOpt cached": partial(modelopt, cached=True), "torchao": torchao}
ARMS = {"BF16": lambda arm, preset: None, "te_quant": ours, "te_quant without reuse": partial(ours, reuse=False)}


def compare(base, batches, optimizer, preset, rounds):
    arms, row, is_moe = {}, {}, any(".experts." in name for name, _ in base.named_parameters())
    for name, prepare in (ARMS | PEERS).items():
        try:
            prepare(arm := Arm(base, batches), preset)
            for _ in range(WARM_UP):
                arm.step(optimizer)
            arms[name] = arm
        except Exception as error:
            if name in ARMS:
                raise
            optimizer.zero_grad()
            row[name] = f"failed with {type(error).__name__}: {str(error)[:100]}"
    turns = [{name: arm.step(optimizer) for name, arm in arms.items()} for _ in range(rounds)]
    times = {name: median(turn[name] for turn in turns) for name in arms}
    partly = [name for name, arm in arms.items() if is_moe and not arm.has_experts]
    if partly:
        row["cannot quantize the experts"] = " and ".join(partly)
    added = {name: median(turn[name] - turn["BF16"] for turn in turns) for name in arms}
    if peers := [added[name] for name in PEERS if name in added and name not in partly]:
        row["ours adds over what the better peer adds"] = added["te_quant"] / min(peers)
    return times | row


def run(runtime, args):
    device = "cuda" if runtime.gpu else "cpu"
    for name, (kind, settings) in MODELS.items():
        with torch.device(device):
            config = transformers.AutoConfig.for_model(kind, **settings)
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            batches = list(torch.randint(config.vocab_size, (MICROBATCHES, 1, TOKENS)))
        optimizer = torch.optim.AdamW(base.parameters(), lr=1e-6, fused=True)
        for preset in [preset for preset in args.presets if preset in TORCHAO]:
            yield {"model": name, "preset": preset, **compare(base, batches, optimizer, preset, args.rounds)}
            gc.collect()
