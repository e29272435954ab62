"""`te-quant train` and `te-quant export`, on models small enough to train in a moment."""

import copy
import json
import re
import shutil
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import te_quant as tq
from te_quant import QuantizationError, Recipe
from te_quant.cli import app
from te_quant.cli.export import FORMATS
from te_quant.export import LAYOUTS
from te_quant.huggingface.evaluation import score
from te_quant.megatron import read_recipe, text
from te_quant.megatron.text import Corpus, read_text
from tests.support.language_models import tiny, word_tokenizer
from tests.support.launch import kill, run, start
from tests.support.machine import GPU
from tests.test_examples import megatron_lm

SMALL = "--layers 2 --hidden-size 32 --seq-len 32 --batch-size 16 --steps 12 --qat-steps 12"
TRAIN = "-m", "te_quant", "train", *SMALL.split()
SIZES = {"num_hidden_layers": 2, "vocab_size": 97, "tie_word_embeddings": True, "num_experts": 4}


def losses(output):
    found = dict(re.findall(r"^  (unquantized|calibration alone|after QAT) +(\d\.\d+)", output, re.MULTILINE))
    assert len(found) == 3, output
    return [float(loss) for loss in found.values()]


def reloaded(output):
    return float(re.search(r"Reloaded with packed weights, its loss is (\d\.\d+)", output)[1])


def here(*arguments):
    """A command that starts no Megatron, in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def uninterrupted():
    return run(TRAIN)


def test_it_says_what_it_runs_on_and_learns(uninterrupted):
    assert ("Triton kernels on" if GPU else "plain PyTorch on the CPU") in uninterrupted
    assert "Continuing with QAT: step 12/12" in uninterrupted
    assert "Warning" not in uninterrupted
    assert len(set(losses(uninterrupted))) == 3
    assert max(losses(uninterrupted)) < 4  # guessing scores 5.5
    assert reloaded(uninterrupted) == pytest.approx(losses(uninterrupted)[2], abs=0.01 if GPU else 3e-4)


def test_it_resumes_after_a_kill_during_a_save_in_every_phase(uninterrupted, tmp_path):
    command = *TRAIN, "--output", tmp_path, "--save-every", 4
    interrupted = []
    for phase in ("pretrain", "baseline", "qat"):
        processes = start(command, subprocess.DEVNULL)
        while not (list(tmp_path.glob(f"{phase}-*")) and list(tmp_path.glob(f"te-quant-partial-{phase}-*"))):
            assert processes[0].poll() is None
            time.sleep(0.001)
        kill(processes)
        interrupted += tmp_path.glob("te-quant-partial-*")
    assert interrupted
    resumed = run(command)
    assert "Pretraining" not in resumed
    assert losses(resumed) == pytest.approx(losses(uninterrupted), abs=0.02 if GPU else 0)
    names = ["baseline-0000024", "export", "pretrain-0000012", "qat-0000024", "run.json"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert read_recipe(tmp_path / "qat-0000024") == Recipe.preset("nvfp4")
    sizes = {"layers": 2, "hidden_size": 32, "experts": 4, "seq_len": 32, "batch_size": 16, "steps": 12}
    settings = json.loads((tmp_path / "run.json").read_text())  # a new key would lock existing runs out
    assert settings.keys() - sizes.keys() == {
        "recipe",
        "qat_steps",
        "learning_rate",
        "moving_average",
        "seed",
        "dataset",
    }
    assert settings.items() >= sizes.items()
    here("export", tmp_path, "--output", tmp_path / "again")
    assert files(tmp_path / "again") == files(tmp_path / "export")
    with pytest.raises(QuantizationError, match="pretrain-0000012 is not quantized"):
        here("export", tmp_path / "pretrain-0000012")
    assert "differs in its learning_rate" in run([*command, "--learning-rate", 0.5], succeeds=False)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tp", "--pp", "--ep"])
def test_a_run_resumes_in_another_layout(layout, tmp_path):
    command = *TRAIN, "--output", tmp_path, "--recipe", "fp8", "--kv-cache", "fp8", "--format", "none"
    expected = losses(run([*command, layout, 2], ranks=2))
    for phase in ("baseline", "qat"):
        (tmp_path / f"{phase}-0000024").rename(tmp_path / f"{phase}-earlier")
    assert losses(run(command)) == pytest.approx(expected, abs=0.01)


def test_torchrun_and_a_dense_model():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 1 if GPU else 2, "--master-addr", "127.0.0.1"
    output = run([*torchrun, "--master-port", 29617, *TRAIN, "--experts", 0, "--format", "modelopt"])
    assert max(losses(output)) < 4
    assert reloaded(output) == pytest.approx(losses(output)[2], abs=0.01 if GPU else 3e-4)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder with a model, and a text that counts through its words."""
    folder = tmp_path_factory.mktemp("pretrained")
    tiny("qwen3_moe", **SIZES).save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" ".join(f"w{index % 96}" for index in range(3300)))
    return folder


def counting_loss(model):
    """On the two whole batches that the last tenth of that text fills."""
    starts = 2970 + 33 * (torch.arange(8) * 10 // 8)
    tokens = (starts[:, None] + torch.arange(33)) % 96
    return model(tokens, labels=tokens).loss.item()


def test_a_hugging_face_model_trains_resumes_in_another_layout_and_serves(pretrained, tmp_path):
    source, close = files(pretrained / "model"), 0.03 if GPU else 5e-4
    command = "-m", "te_quant", "train", "--model", pretrained / "model", "--dataset", pretrained / "text.txt"
    command += "--output", tmp_path, "--steps", 10, "--seq-len", 32, "--batch-size", 4, "--learning-rate", 3e-3
    command += "--no-distill", "--method", "max"
    unquantized, calibrated, qat = losses(run([*command, "--tp", 2], ranks=2))
    assert unquantized == pytest.approx(counting_loss(tq.load(pretrained / "model", dtype=torch.float32)), abs=close)
    assert qat == pytest.approx(counting_loss(tq.load(tmp_path / "export")), abs=close)
    assert unquantized != calibrated and qat < calibrated - 0.5
    assert files(tmp_path / "export")["tokenizer.json"] == source["tokenizer.json"]

    resumed = run([*command, "--format", "modelopt"])
    assert "step 10/10" not in resumed
    assert losses(resumed) == pytest.approx([unquantized, calibrated, qat], abs=close)
    here("export", tmp_path / "qat-0000010", "--output", tmp_path / "again", "--format", "modelopt")
    assert files(tmp_path / "again") == files(tmp_path / "export")
    assert files(pretrained / "model") == source


def on_counting(folder, output, *arguments, ranks=1):
    command = "-m", "te_quant", "train", "--model", folder / "model", "--dataset", folder / "text.txt"
    return run([*command, "--output", output, "--seq-len", 32, "--batch-size", 4, *arguments], ranks)


@pytest.mark.parametrize("layout", ["--tp", "--pp", "--ep"])
def test_distillation_wins_back_the_original_and_does_not_learn_the_text(layout, pretrained, tmp_path):
    recipe = Recipe(weights=tq.Format("int2", "group", 32))
    (tmp_path / "int2.json").write_text(recipe.to_json())
    options = f"--recipe {tmp_path}/int2.json --method max --steps 40 --learning-rate 2e-4"
    unquantized, _, qat = losses(on_counting(pretrained, tmp_path / "run", *options.split(), layout, 2, ranks=2))
    assert qat == pytest.approx(unquantized, abs=0.03)
    tokens, original = torch.arange(96).view(3, 32), tq.load(pretrained / "model", dtype=torch.float32)
    rounded = tq.quantize(copy.deepcopy(original), recipe)
    trained = tq.load(tmp_path / "run" / "export", dtype=torch.float32)
    assert score(trained, tokens, original).divergence < 0.5 * score(rounded, tokens, original).divergence


def test_recalibration_keeps_to_the_method_and_a_moving_average_does_not(pretrained, tmp_path):
    recipe, scales = Recipe(weights=tq.Format("int8", "row"), inputs=tq.Format("int8", calibrated=True)), []
    (tmp_path / "r.json").write_text(recipe.to_json())
    options = f"--recipe {tmp_path}/r.json --method mse --no-distill --learning-rate 1e-12 --samples 8 --steps".split()
    for name, rest in {"once": [1], "twice": [101], "moving": [1, "--moving-average", 0.5]}.items():
        on_counting(pretrained, tmp_path / name, *options, *rest)
        tensors = load_file(tmp_path / name / "export" / "model.safetensors")
        scales.append({key: x.item() for key, x in tensors.items() if key.endswith("input_scale")})
    assert scales[0] == scales[1] != scales[2]


def test_by_default_it_starts_from_gptq_and_resumes_with_its_scales(pretrained, tmp_path):
    options = "--steps", 4, "--samples", 8, "--moving-average", 0.9
    output = on_counting(pretrained, tmp_path, *options, "--tp", 2, ranks=2)
    assert "Calibrating layers: 2/2" in output and "step 4/4, divergence" in output
    exported = files(tmp_path / "export")
    resumed = on_counting(pretrained, tmp_path, *options)
    assert "step 4/4" not in resumed and "Calibrating" not in resumed
    assert files(tmp_path / "export") == exported


def test_enough_text_is_read_for_more_samples_than_steps(pretrained, tmp_path, monkeypatch):
    from te_quant.cli.train import _pretrained

    monkeypatch.setattr(text, "FEWEST_READ", 1)
    chosen = {"recipe": Recipe.preset("w8a16"), "seed": 0, "steps": 1, "samples": 40, "batch_size": 4, "seq_len": 32}
    job, corpus = _pretrained(chosen, str(pretrained / "model"), str(pretrained / "text.txt"), tmp_path)
    assert sum(map(len, corpus.first_batches(job.samples))) == 40


def test_a_run_is_not_resumed_from_other_weights_or_damaged_files(pretrained, tmp_path):
    shutil.copytree(pretrained, tmp_path, dirs_exist_ok=True)
    command = "-m", "te_quant", "train", "--model", tmp_path / "model", "--dataset", tmp_path / "text.txt"
    command += "--output", tmp_path / "run", "--seq-len", 32, "--batch-size", 4, "--steps", 1, "--method", "max"
    run(command)
    (tmp_path / "run" / "qat-0000001" / "metadata.json").write_text("{")
    assert "qat-0000001 is damaged" in run(command, succeeds=False)
    torch.manual_seed(1)
    tiny("qwen3_moe", **SIZES).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", tmp_path / "model")
    assert "differs in its weights" in run(command, succeeds=False)


def test_weights_that_are_not_finite_do_not_replace_a_checkpoint(tmp_path):
    code = "import torch, te_quant.cli as c; from te_quant.megatron import runtime; runtime.import_megatron(); "
    code += "from te_quant.megatron.trainer import Trainer; "
    code += "Trainer.rate_of = lambda self, group, step: torch.inf if step else 0.0; c.main()"
    output = run(["-c", code, *TRAIN[2:], "--output", tmp_path, "--save-every", 1], succeeds=False)
    assert "a weight after step 2 is" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pretrain-0000001", "run.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output {out} --method gtpq", "did you mean 'gptq'"),
        ("--output {out} --moving-average 1", "below 1"),
        ("--output {out} --moving-average 0.9 --recipe w4a16", "no calibrated scale"),
        ("--output {out} --method percentile --recipe w4a16", "this --recipe has none"),
        ("--output {out} --layers 2", "--layers is the model's own"),
        ("--output {out} --steps 2 --qat-steps 3", "not both"),
        ("", "an --output for the result"),
        ("--output {model}/run", "in the model's own folder"),
        ("--output {out} --seq-len 400", "the text has 3,300 tokens"),
        ("--output {out} --format awq", "unknown --format 'awq'"),
    ],
)
def test_bad_arguments_with_a_model(arguments, message, pretrained, tmp_path):
    arguments = arguments.format(out=tmp_path / "run", model=pretrained / "model").split()
    with pytest.raises(QuantizationError, match=message):
        here("train", "--model", pretrained / "model", "--dataset", pretrained / "text.txt", *arguments)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_of_megatron_lm_exports_the_model_that_it_validated(tmp_path):
    llama = "--swiglu --no-bias-swiglu-fusion --normalization RMSNorm --disable-bias-linear --rotary-base 500"
    llama += " --position-embedding-type rope --group-query-attention --num-query-groups 2 --ffn-hidden-size 128"
    recipe = "--quant-recipe nvfp4 --quant-kv-cache fp8 --quant-recalibrate-every 4 --tensor-model-parallel-size 2"
    output = megatron_lm(*f"{llama} {recipe}".split(), "--save", tmp_path / "run")
    validated = float(re.search(r"on validation set \| lm loss value: (\S+)", output)[1])
    assert "no tokenizer" in here("export", tmp_path / "run")

    text = read_text(None)
    windows = torch.tensor(list(text[: len(text) // 10].encode())).unfold(0, 33, 1)
    tokens = windows[torch.randint(len(windows), (24,), generator=torch.Generator().manual_seed(0))[16:]]
    logits = tq.load(tmp_path / "run-compressed-tensors")(tokens[:, :-1]).logits.float()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(validated, abs=0.02 if GPU else 1e-4)

    shutil.copytree(tmp_path / "run-compressed-tensors", other := tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("500.0", "10000.0"))
    with pytest.raises(QuantizationError, match="rotary_base is 500, not 10000"):
        here("export", tmp_path / "run" / "iter_0000003", "--source", other)
    with pytest.raises(QuantizationError, match="other is not a Megatron distributed checkpoint"):
        here("export", other)


@pytest.mark.skipif(GPU, reason="GPU machines may be offline")
def test_smollm2_in_megatron():
    print(run(["-m", "pytest", "-p", "no:cacheprovider", "-rP", "tests/ranks/test_smollm2.py"]))


@pytest.mark.skipif(GPU, reason="it is about a machine without one")
def test_a_cuda_build_of_torch_trains_without_a_gpu():
    """That is the build that pip installs on Linux."""
    code = "import torch; torch._C._accelerator_getAccelerator = lambda: torch.device('cuda'); import te_quant.cli as c"
    assert losses(run(["-c", f"{code}; c.main()", *TRAIN[2:]]))


def test_help_and_the_megatron_package_import_nothing_heavy():
    code = "import sys, te_quant.cli; assert 'torch' not in sys.modules; import te_quant.megatron; "
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'megatron', 'transformers'} & {*sys.modules}"], check=True
    )
    assert tuple(LAYOUTS) == FORMATS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--recipe nvfp5", "unknown preset 'nvfp5'"),
        ("--dataset absent.txt", "absent.txt: No such file"),
        ("--qat-steps 0", "--qat-steps must be positive"),
        ("--recipe w4a16", "32 input features do not divide into groups of 128; use group_size=32"),
        ("--tp 2", "start a multiple of 2 with torchrun"),
        ("--pp 3", "--pp 3 does not divide the 2 layers"),
        ("--format gptq", "model.layers.0.*: GPTQ"),
        ("--output tests", "tests holds other files"),
    ],
)
def test_bad_arguments_get_a_message_before_any_training(arguments, message):
    output = run([*TRAIN, *arguments.split()], succeeds=False)
    assert re.search(message, output)
    assert "Traceback" not in output
    assert "step" not in output.replace("-steps", "")


def test_text_as_windows_saves_it(tmp_path):
    text = "To be, or not to be: naïve.\n" * 100
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(tmp_path / "windows.txt") == text
    (tmp_path / "wide.txt").write_bytes(text.encode("utf-16"))
    with pytest.raises(QuantizationError, match=r"wide\.txt is not UTF-8"):
        read_text(tmp_path / "wide.txt")


def test_held_out_text_is_never_trained_on():
    corpus = Corpus("a" * 900 + "b" * 100, sequence_length=16, batch_size=64, seed=0)
    assert all((corpus.training_batch(step) == ord("a")).all() for step in range(50))
    assert all((batch == ord("b")).all() and batch.shape == (64, 17) for batch in corpus.held_out_batches())
    assert len(corpus.first_batches(56)) == 1
    with pytest.raises(QuantizationError, match="fills 56 sequences, and calibration takes 57"):
        corpus.first_batches(57)
    with pytest.raises(QuantizationError, match="has 100 bytes"):
        Corpus("a" * 100, sequence_length=16, batch_size=1, seed=0)
