"""The snippets of the README and the docs, as they are written, on a tiny model that goes by their names."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import te_quant as tq
from te_quant.megatron.architectures import ARCHITECTURES
from tests.support.language_models import IDS, tiny, word_tokenizer
from tests.support.launch import ROOT, run
from tests.support.machine import DEVICE, GPU
from tests.test_cli import here

pytestmark = pytest.mark.skipif(GPU, reason="the tests of each feature cover the device")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = {
    "make ": "this is what runs the tests",
    "pip install": "the Makefile installs the package",
    "parse_and_validate_args": "test_examples.py runs the whole script",
    "register_pre_wrap_hook": "needs Megatron-Bridge",
    "run/iter_0001000": "test_cli.py exports a checkpoint of Megatron-LM",
}
NEEDS_MEGATRON = re.compile(r"load_hf|dist_checkpointing|megatron\.distill|te_linear")
SHORTER = {"train": "--steps 2 --qat-steps 2 --batch-size 2", "gptq": "--nsamples 2", "eval": "--windows 2"}
SHORTER |= {"quantize": "--samples 2", "report": "--samples 2 --windows 1"}


def snippets(page):
    """With their languages. Each command of a shell is one."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.DOTALL):
        parts = block.replace("\\\n", "").splitlines() if language.endswith("sh") else [block]
        yield from ((language, part) for part in parts if not any(sign in part for sign in ELSEWHERE))


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ARCHITECTURES, "my_model", None)
    tiny(dtype=torch.float32, num_hidden_layers=2, attention_bias=False).save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    for name in ("MODEL", "HuggingFaceTB/SmolLM2-135M"):
        shutil.copytree("model", name)
    text = " ".join(f"w{index * index % 96}" for index in range(8000))
    for name in ("text.txt", "book.txt", "wikitext-2", "wikitext-2.valid.txt", "wikitext-2-raw.test.txt"):
        Path(name).write_text(text)
    Path("data.jsonl").write_text(f'{{"text": "{text}"}}')
    return tmp_path


def run_command(line, folder):
    words = shlex.split(line, comments=True)
    ranks = 2 if words[0] == "torchrun" else 1
    words = words[words.index("te_quant") + 1 :] if ranks > 1 else words[1:]
    words += SHORTER.get(words[0], "").split()
    words += ["--samples", "2"] if words[0] == "train" and "--model" in words else []
    if words[0] == "train" or ranks > 1:
        shutil.rmtree("run", ignore_errors=True)
        assert "Exported as" in run(["-m", "te_quant", *words], ranks, folder=folder)
    else:
        assert re.search("Exported as|perplexity|KL divergence|float32 .* ok", here(*words))


def placeholders():
    """What the snippets take the reader to have."""
    model, weight = transformers.AutoModelForCausalLM.from_pretrained("model").to(DEVICE), torch.randn(128, 128)
    return {
        "tq": tq,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "Trainer": transformers.Trainer,
        "model": model,
        "name": "model",
        "ids": IDS,
        "samples": IDS,
        "steps": 2,
        "send": lambda name, tensor: None,
        "weight": weight,
        "q": weight,
        "k": weight,
        "v": weight,
        "stack": weight.expand(2, -1, -1),
        "forward_loop": lambda model: model(IDS),
        "forward_backward": lambda *_: model(IDS, labels=IDS).loss.backward(),
        "optimizer": torch.optim.SGD(model.parameters(), 1e-3),
        "arguments": transformers.TrainingArguments("trainer", max_steps=1, use_cpu=True, save_strategy="no"),
        "data": [{"input_ids": row, "labels": row} for row in IDS],
    }


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem)
def test_snippets(page, workplace):
    if page.stem == "checkpoints":
        run_command("te-quant train --output run", workplace)
    names = placeholders()
    for language, code in snippets(page):
        if language.endswith("sh"):
            run_command(code, workplace)
        elif language == "json":
            assert tq.Recipe.from_json(code)
        elif not NEEDS_MEGATRON.search(code):
            exec(code, names)


def test_snippets_that_need_megatron(workplace):
    codes = [code for page in PAGES for _, code in snippets(page) if NEEDS_MEGATRON.search(code)]
    releases = ["transformer-engine-2.21.0"]
    assert run(["-m", "tests.support.snippets", *codes], 1, releases, folder=workplace).count("ran a snippet") == len(
        codes
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
