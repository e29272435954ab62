"""`te-quant train`, on a model small enough to train in a moment."""

import re
import subprocess
import time

import pytest

from te_quant import QuantizationError, Recipe
from te_quant.megatron import read_recipe
from te_quant.megatron.text import Corpus, read_text
from tests.support.launch import kill, run, start
from tests.support.machine import GPU

SMALL = "--layers 2 --hidden-size 32 --seq-len 32 --batch-size 16 --steps 12 --qat-steps 12"
TRAIN = "-m", "te_quant", "train", *SMALL.split()


def losses(output):
    found = dict(re.findall(r"^  (unquantized|calibration alone|after QAT) +(\d\.\d+)", output, re.MULTILINE))
    assert len(found) == 3, output
    return [float(loss) for loss in found.values()]


@pytest.fixture(scope="module")
def uninterrupted():
    return run(TRAIN)


def test_it_says_what_it_runs_on_and_learns(uninterrupted):
    assert ("Triton kernels on" if GPU else "plain PyTorch on the CPU") in uninterrupted
    assert "Continuing with QAT: step 12/12" in uninterrupted
    assert "Warning" not in uninterrupted
    assert len(set(losses(uninterrupted))) == 3
    assert max(losses(uninterrupted)) < 4  # guessing scores 5.5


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
    names = ["baseline-0000024", "pretrain-0000012", "qat-0000024", "run.json"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert read_recipe(tmp_path / "qat-0000024") == Recipe.preset("nvfp4")
    assert "another learning_rate" in run([*command, "--learning-rate", 0.5], succeeds=False)


@pytest.mark.parametrize("layout", ["--tp", "--pp", "--ep"])
def test_a_run_resumes_in_another_layout(layout, tmp_path):
    command = *TRAIN, "--output", tmp_path, "--recipe", "fp8", "--kv-cache", "fp8"
    expected = losses(run([*command, layout, 2], ranks=2))
    for phase in ("baseline", "qat"):
        (tmp_path / f"{phase}-0000024").rename(tmp_path / f"{phase}-earlier")
    assert losses(run(command)) == pytest.approx(expected, abs=0.01)


def test_torchrun_and_a_dense_model():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 1 if GPU else 2, "--master-addr", "127.0.0.1"
    assert max(losses(run([*torchrun, "--master-port", 29617, *TRAIN, "--experts", 0]))) < 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--recipe nvfp5", "unknown preset 'nvfp5'"),
        ("--dataset absent.txt", "absent.txt: No such file"),
        ("--qat-steps 0", "--qat-steps must be positive"),
        ("--recipe w4a16", "32 input features do not divide into groups of 128; use group_size=32"),
        ("--tp 2", "start a multiple of 2 with torchrun"),
        ("--pp 3", "--pp 3 does not divide the 2 layers"),
        ("--output tests", "tests holds other files"),
    ],
)
def test_bad_arguments_get_a_message_before_any_training(arguments, message):
    output = run([*TRAIN, *arguments.split()], succeeds=False)
    assert message in output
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
    with pytest.raises(QuantizationError, match="has 100 bytes"):
        Corpus("a" * 100, sequence_length=16, batch_size=1, seed=0)
