"""Seconds for every public function and command: python -m benchmarks.interfaces

The model is a Qwen3-MoE with dense and MoE layers in turn, in sizes that nothing was tuned for. The last two columns
take ten times the large one's layers or tokens, so a figure far above ten times its own shows a wrong growth.
"""

import contextlib
import copy
import io
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import te_quant as tq
from te_quant.cli import app
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.runtime import megatron_runtime

GPU = torch.cuda.is_available()
DEVICE, VOCABULARY, LENGTH = "cuda" if GPU else "cpu", 3000, 384 if GPU else 96


class Size(NamedTuple):
    width: int
    layers: int
    sequences: int


LARGE = Size(896, 2, 16) if GPU else Size(256, 2, 8)
SIZES = {
    "small": Size(128, 2, 4),
    "large": LARGE,
    "10x layers": LARGE._replace(layers=10 * LARGE.layers),
    "10x tokens": LARGE._replace(sequences=10 * LARGE.sequences),
}


def save(size, folder):
    shape = {"hidden_size": size.width, "intermediate_size": 5 * size.width, "moe_intermediate_size": size.width}
    shape |= {"num_attention_heads": size.width // 64, "num_key_value_heads": 1, "num_hidden_layers": size.layers}
    experts = {"num_experts": 12, "num_experts_per_tok": 3, "decoder_sparse_step": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, **shape, **experts)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for each in (model, transformers.PreTrainedTokenizerFast(tokenizer_object=words)):
        each.save_pretrained(folder / "model")
    tokens = torch.randint(VOCABULARY, (4 * size.sequences, LENGTH))
    (folder / "text").write_text("".join(" ".join(f"w{token}" for token in row) + "\n" for row in tokens.tolist()))
    return model, tokens[: size.sequences].to(DEVICE)


def functions(plain, tokens, folder):
    """Each name is yielded just before its work, and None before work that does not count."""

    def forward(model):
        for ids in tokens.split(4):
            model(ids, use_cache=False)

    def passes(model):
        for ids in tokens.split(4):
            model(ids, labels=ids, use_cache=False).loss.backward()

    model, names = copy.deepcopy(plain), [name for name, _ in plain.named_modules() if name.endswith("o_proj")]
    yield "forward and backward, unquantized"
    passes(model)
    yield "Recipe, to and from JSON"
    recipe = tq.Recipe.from_json(tq.Recipe.preset("nvfp4", skip=names[::2]).to_json())
    yield "prepare"
    tq.prepare(model, recipe)
    yield "calibrate"
    tq.calibrate(model, forward)
    for context in (tq.reuse_weights, tq.moving_scales, tq.disabled):
        yield f"forward and backward in {context.__name__}"
        with context(model):
            passes(model)
    yield "weight_access"
    with tq.weight_access(model):
        pass
    yield "report"
    repr(tq.report(model))
    yield "export_tensors"
    dict(tq.export_tensors(model))
    yield "export"
    tq.export(model, folder / "export", source=folder / "model")
    yield "compress"
    tq.compress(model)
    yield "load"
    packed = tq.load(folder / "export", device=DEVICE)
    yield "generate 8 tokens, packed"
    packed.generate(tokens[:1, :8], min_new_tokens=8, max_new_tokens=8, do_sample=False)
    yield "generate 8 tokens, unquantized"
    plain.generate(tokens[:1, :8], min_new_tokens=8, max_new_tokens=8, do_sample=False)
    yield "init_quantized_weights"
    with tq.init_quantized_weights("nvfp4a16"):
        transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    for method in ("percentile", "mse", "smoothquant", "awq", "gptq"):
        yield None
        model = copy.deepcopy(plain)
        yield f"quantize with {method}"
        tq.quantize(model, "w4a16" if method in ("awq", "gptq") else "nvfp4", forward, method=method)
    yield "remove"
    tq.remove(model)
    yield "pack, each weight"
    for name, weight in plain.named_parameters():
        tq.pack(name.replace(".experts.", ".experts.*.") + ".weight" * (weight.dim() == 3), weight, "w4a16")
    yield None
    student, teacher = torch.randn(2, tokens.numel(), 3008, device=DEVICE, dtype=torch.bfloat16)
    yield "fake_quantize, of logits"
    tq.fake_quantize(student, "nvfp4")
    yield "distillation_loss, with backward"
    tq.distillation_loss(student.requires_grad_(), teacher).sum().backward()
    yield None


def commands(size, folder):
    data, samples = f"--dataset {folder}/text --seq-len {LENGTH}", f"--samples {size.sequences}"
    return {
        "quantize": f"quantize {folder}/model --output {folder}/a",
        "quantize --method gptq": f"quantize {folder}/model --output {folder}/b --method gptq {data} {samples}",
        "gptq": f"gptq --model {folder}/model --save {folder}/c --wbits 4 {data} --nsamples {size.sequences}",
        "eval": f"eval {folder}/a --reference {folder}/model {data} --windows {size.sequences}",
        "eval --layer-by-layer": f"eval {folder}/a --layer-by-layer {data} --windows {size.sequences}",
        "report": f"report {folder}/model {data} --windows {size.sequences} --plot {folder}/a.png",
    }


def megatron_commands(size, folder):
    """These come last, because on a CPU Megatron changes torch for the rest of the process."""
    steps = f"--seq-len {LENGTH} --batch-size 4 --steps {size.sequences // 4} --samples {size.sequences}"
    return {
        "train": f"train --model {folder}/model --dataset {folder}/text {steps} --output {folder}/run",
        "export": f"export {folder}/run",
    }


def megatron_functions(size, folder):
    with megatron_runtime() as runtime:
        from megatron.core import dist_checkpointing

        from te_quant.megatron.gpt import Layout, build_like, wrap
        from te_quant.megatron.steps import run_batch

        settings = Layout().activate(seed=0) | {"perform_initialization": False}
        (model,), (teacher,) = (build_like(runtime, Blueprint.read(folder / "model"), **settings) for _ in range(2))
        tq.megatron.load_hf(teacher, folder / "model")
        yield "megatron.load_hf"
        tq.megatron.load_hf(model, folder / "model")
        yield None
        tq.prepare(model, "nvfp4a16")
        (saved := folder / "saved").mkdir()
        dist_checkpointing.save(model.sharded_state_dict(), saved)
        yield "megatron.read_recipe"
        tq.megatron.read_recipe(saved)
        yield "megatron.loading_from, with the load"
        with tq.megatron.loading_from(model, saved):
            model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), saved))
        yield None
        wrapped, tokens = wrap([model]), torch.randint(VOCABULARY, (size.sequences, LENGTH + 1))
        yield "forward and backward in megatron.distill"
        with tq.megatron.distill(wrapped, teacher):
            run_batch(wrapped, tokens, 4, backward=True)
        yield None
        job = SimpleNamespace(model=tq.remove(wrapped))
        yield "QuantizationHook, calibration and a step"
        hook = tq.megatron.QuantizationHook("nvfp4", lambda chunks: run_batch(chunks, tokens, 4))
        hook.pre_wrap([model])
        hook.on_train_start(job)
        hook.on_train_step_start(job)
        run_batch(wrapped, tokens, 4, backward=True)
        hook.on_train_step_end(job)
        if runtime.transformer_engine:
            yield None
            tq.remove(wrapped)
            yield "forward and backward in patches"
            with contextlib.ExitStack() as patches:
                for patch in (tq.patches.linear, tq.patches.layernorm_linear, tq.patches.grouped_linear):
                    patches.enter_context(patch(tq.patches.Quantizers("nvfp4", "mxfp8")))
                run_batch(wrapped, tokens, 4, backward=True)
        yield None


def invoked(lines):
    for name, line in lines.items():
        yield f"te-quant {name}"
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    yield None


def timed(work):
    times, running, start = {}, None, 0
    with contextlib.redirect_stdout(io.StringIO()):
        for name in work:
            if GPU:
                torch.cuda.synchronize()
            times[running], running, start = time.perf_counter() - start, name, time.perf_counter()
    del times[None]
    return times


def process_seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def start_up():
    yield "te-quant --help", min(process_seconds("-m", "te_quant", "--help") for _ in range(3))
    yield "te-quant doctor", process_seconds("-m", "te_quant", "doctor")
    for name, statement in (("import te_quant", "import te_quant"), ("and all its names", "from te_quant import *")):
        code = f"import time, torch; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        yield f"{name}, after torch", float(subprocess.check_output([sys.executable, "-c", code]))


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    columns = {name: {} for name in SIZES}
    order = ["small", "large", *SIZES]  # the first two only warm the kernels
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(index)) for index in range(len(order))]
        for name, folder in zip(order, folders, strict=True):
            columns[name] |= timed(functions(*save(SIZES[name], folder), folder))
            columns[name] |= timed(invoked(commands(SIZES[name], folder)))
        for name, folder in zip(order, folders, strict=True):
            columns[name] |= timed(invoked(megatron_commands(SIZES[name], folder)))
            columns[name] |= timed(megatron_functions(SIZES[name], folder))
    print(" | ".join(["", "Call", *columns, ""]).strip())
    for row in columns["small"]:
        print(" | ".join(["", row, *(f"{column[row]:.2g}" for column in columns.values()), ""]).strip())
    for name, seconds in start_up():
        print(f"{name}: {seconds:.2g}")


if __name__ == "__main__":
    main()
