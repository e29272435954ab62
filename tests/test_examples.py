"""The examples, run as users run them."""

import re

import pytest

from te_quant import Recipe
from te_quant.megatron import read_recipe
from te_quant.megatron.stored_tensors import StoredTensors
from tests.support.launch import run
from tests.support.machine import GPU

TE = "transformer-engine-2.21.0"


def example(name, *arguments, **options):
    return run(["-m", "tests.support.run_script", f"examples/megatron/{name}.py", *arguments], **options)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss:? +(\d[\d.E+-]*)", output)]


def test_qat_loop():
    output = example("qat_loop")
    assert losses(output)[-1] < losses(output)[0] / 2
    assert re.search(r"decoder.layers.1.mlp.linear_fc2 +weight: E2M1", output)


def test_moe_grouped_gemm():
    output = example("moe_grouped_gemm", ranks=2, releases=[TE])
    assert losses(output)[-1] < losses(output)[0] - 1
    assert re.search(r"mlp.experts.linear_fc1 +weight: E2M1", output)
    assert re.search(r"linear_qkv +weight: E4M3", output)


def test_calibrate_tp2():
    assert "All ranks hold the same scales: True" in example("calibrate_tp2", ranks=2)


MEGATRON_LM = """
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-3 --eval-iters 1 --eval-interval 3
    --tokenizer-type NullTokenizer --vocab-size 256 --no-gradient-accumulation-fusion --hidden-dropout 0
    --attention-dropout 0 --log-interval 1 --num-workers 0 --save-interval 3 --quant-calibration-steps 2
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --disable-jit-fuser
"""
ON_THIS_MACHINE = "--bf16" if GPU else "--distributed-backend gloo --transformer-impl local --no-persist-layer-norm"
ON_THIS_MACHINE += "" if GPU else " --no-masked-softmax-fusion --no-rope-fusion"


def megatron_lm(*arguments, **options):
    flags = f"{MEGATRON_LM} {ON_THIS_MACHINE}".split()
    return example("pretrain_gpt_qat", *flags, *arguments, ranks=2, releases=[TE], **options)


def by_iteration(output):
    return {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", output)}


def test_megatron_lm_resumes_without_being_told_the_recipe(tmp_path):
    recipe = "--quant-recipe", "nvfp4", "--quant-kv-cache", "fp8"
    again = "--quant-recalibrate-every", 4, "--quant-moving-average", 0.9
    whole = by_iteration(megatron_lm(*recipe, *again, "--save", tmp_path, "--save-interval", 1))
    first, second = (StoredTensors(tmp_path / f"iter_000000{step}") for step in (2, 3))
    key = next(key for key in first.shapes if key.endswith("input_extent"))
    assert not first.read(key).equal(second.read(key))
    assert read_recipe(tmp_path / "iter_0000003") == Recipe.preset("nvfp4", kv_cache="fp8")
    resumed = by_iteration(megatron_lm(*again, "--load", tmp_path, "--ckpt-step", 3))
    assert resumed == pytest.approx({step: whole[step] for step in (4, 5, 6)}, rel=1e-3 if GPU else 0, abs=0)
    assert whole[6] < whole[1]


@pytest.mark.skipif(GPU, reason="nothing in it depends on the device")
@pytest.mark.slow
def test_megatron_lm_starts_from_an_unquantized_checkpoint_in_another_layout(tmp_path):
    assert "random weights" in megatron_lm("--quant-recipe", "fp8", succeeds=False)
    megatron_lm("--save", tmp_path / "plain")
    assert "validation set" in megatron_lm("--quant-recipe", "fp8", "--load", tmp_path / "plain", "--skip-train")
    assert read_recipe(tmp_path / "plain" / "iter_0000006") is None
    layout = "--pipeline-model-parallel-size", 2, "--num-layers-per-virtual-pipeline-stage", 1
    paths = "--pretrained-checkpoint", tmp_path / "plain", "--load", tmp_path / "qat", "--save", tmp_path / "qat"
    assert by_iteration(megatron_lm("--quant-recipe", "fp8", *layout, *paths))[1] < 5
    assert "another recipe" in megatron_lm("--quant-recipe", "int8", *layout, *paths, succeeds=False)


@pytest.mark.slow
def test_megatron_lm_distills_and_resumes_with_the_same_teacher(tmp_path):
    plain, layout = tmp_path / "plain", ("--pipeline-model-parallel-size", 2, "--quant-recipe", "mxfp4")
    megatron_lm("--save", plain)
    output = megatron_lm(*layout, "--pretrained-checkpoint", plain, "--quant-distill", "--save", tmp_path / "qat")
    whole, validation = by_iteration(output), float(re.search(r"validation set \| lm loss value: (\S+)", output)[1])
    assert 0 < whole[1] < 0.1 and validation > 3  # a divergence, and a cross entropy
    resumed = by_iteration(megatron_lm(*layout, "--quant-distill", plain, "--load", tmp_path / "qat", "--ckpt-step", 3))
    assert resumed == pytest.approx({step: whole[step] for step in (4, 5, 6)}, rel=0.05 if GPU else 0, abs=0)
