"""`te-quant train`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Option

from te_quant.cli.export import FORMATS
from te_quant.cli.options import (
    DATASET,
    GroupSize,
    Include,
    Only,
    RecipeName,
    Skip,
    Symmetric,
    given,
    in_panel,
    main_console,
    quiet_megatron,
)
from te_quant.documents import user_path
from te_quant.errors import QuantizationError, require_one_of
from te_quant.methods import METHODS
from te_quant.recipe import Recipe

if TYPE_CHECKING:
    from te_quant.megatron.job import Job, PretrainedJob
    from te_quant.megatron.text import Corpus
    from te_quant.megatron.trainer import Losses, Progress

_PHASES = {
    "calibrate": "Calibrating layers",
    "pretrain": "Pretraining",
    "baseline": "Continuing unquantized",
    "qat": "Continuing with QAT",
}


def train(
    model: Annotated[
        str | None,
        Option(help="A Hugging Face model: a folder, or a name on the Hub.", show_default="a small one, from scratch"),
    ] = None,
    dataset: Annotated[str | None, Option(help=DATASET, show_default="Python's documentation")] = None,
    recipe: RecipeName = "nvfp4",
    output: Annotated[
        Path | None,
        Option(help="A folder for checkpoints and the export. The same command resumes from it, in any layout."),
    ] = None,
    format: Annotated[str, Option(help=f"Of the export: {', '.join(FORMATS)}, or none.")] = FORMATS[0],
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints in --output.")] = 100,
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    only: Only = None,
    skip: Skip = None,
    include: Include = None,
    kv_cache: Annotated[str | None, in_panel("Preset", "'fp8' quantizes attention's keys and values too.")] = None,
    method: Annotated[str | None, in_panel("With --model", f"Calibration: {', '.join(METHODS)}.", "gptq")] = None,
    samples: Annotated[int | None, in_panel("With --model", "Sequences to calibrate on.", 64)] = None,
    distill: Annotated[
        bool | None, in_panel("With --model", "Learn the original's predictions, and not the text.", "on")
    ] = None,
    layers: Annotated[int | None, in_panel("Without --model", None, 1)] = None,
    hidden_size: Annotated[int | None, in_panel("Without --model", None, 64)] = None,
    experts: Annotated[int | None, in_panel("Without --model", "0 makes a dense model.", 4)] = None,
    steps: Annotated[int | None, in_panel("Training", "Steps before QAT; with --model, steps of QAT.", 700)] = None,
    qat_steps: Annotated[int | None, in_panel("Training", "Steps of QAT.", "800; 200 with --model")] = None,
    batch_size: Annotated[
        int | None,
        in_panel("Training", "Sequences a step, over all ranks.", "256, or 24 on a CPU; with --model 32, or 4"),
    ] = None,
    micro_batch_size: Annotated[
        int | None,
        Option(min=1, help="The most sequences in one pass; fewer take less memory.", rich_help_panel="Training"),
    ] = None,
    seq_len: Annotated[int | None, in_panel("Training", None, "64; 512 with --model")] = None,
    learning_rate: Annotated[float | None, in_panel("Training", None, "1e-2; 2e-5 with --model")] = None,
    moving_average: Annotated[
        float | None, in_panel("Training", "Input scales follow the activations, with a decay such as 0.9.")
    ] = None,
    seed: Annotated[int, Option(rich_help_panel="Training")] = 0,
    tp: Annotated[int, Option(min=1, help="Tensor-parallel ranks.", rich_help_panel="Under torchrun")] = 1,
    pp: Annotated[int, Option(min=1, help="Pipeline stages.", rich_help_panel="Under torchrun")] = 1,
    ep: Annotated[int, Option(min=1, help="Expert-parallel ranks.", rich_help_panel="Under torchrun")] = 1,
) -> None:
    """Train a model with QAT in Megatron, compare that with calibration alone, and export it for serving."""
    require_one_of("--format", format, [*FORMATS, "none"])
    output = output and user_path(output)
    chosen = given(layers=layers, hidden_size=hidden_size, experts=experts, steps=steps, qat_steps=qat_steps)
    chosen |= given(batch_size=batch_size, seq_len=seq_len, learning_rate=learning_rate, seed=seed)
    chosen |= given(moving_average=moving_average, method=method, samples=samples, distill=distill)
    preset = given(group_size=group_size, symmetric=symmetric, only=only, skip=skip, include=include, kv_cache=kv_cache)
    chosen["recipe"] = Recipe.from_argument(recipe, **preset)
    job, corpus = _from_scratch(chosen, dataset) if model is None else _pretrained(chosen, model, dataset, output)

    from te_quant.megatron.runtime import megatron_runtime

    console = main_console()
    with megatron_runtime() as runtime, _folder(output) as path:
        from te_quant.megatron.comparison import Comparison
        from te_quant.megatron.fine_tuning import FineTuning
        from te_quant.megatron.gpt import Layout

        quiet_megatron()
        kind: Any = FineTuning if model else Comparison
        trainer = kind(runtime, job, Layout(tp=tp, pp=pp, ep=ep), corpus, micro_batch_size)
        folder = trainer.open(path, None if format == "none" else format)
        text = dataset or "Python's documentation"
        console.print(f"Running {runtime}.\nTraining {job.title} on {text}; recipe {recipe}.")
        with _progress(console, "divergence" if getattr(job, "distill", False) else "loss") as progress:
            losses = trainer.run(folder, save_every if output else job.all_steps, progress)
        _print_losses(console, losses, job.all_steps, corpus.unit)
        if model is None:
            _print_recovery(console, losses)
        if format != "none":
            with warnings.catch_warnings():
                if output is None:
                    warnings.filterwarnings("ignore", "transformers loads")  # it never will, since this is not kept
                export = trainer.export(folder, format)
            console.print(f"Exported as {format}" + (f" to {export}." if output else "; --output would keep it."))
            if model is None and not console.quiet:
                console.print(f"Reloaded with packed weights, its loss is {trainer.reloaded_loss(export):.4f}.")


def _from_scratch(chosen: dict[str, Any], dataset: str | None) -> "tuple[Job, Corpus]":
    for name in chosen.keys() & {"method", "samples", "distill"}:
        raise QuantizationError(f"--{name} applies to a Hugging Face model; name one with --model, or leave it out.")

    from te_quant.megatron.job import Job
    from te_quant.megatron.runtime import has_gpu
    from te_quant.megatron.text import Corpus, enough_for, read_text

    chosen.setdefault("batch_size", 256 if has_gpu() else 24)
    job = Job(**chosen)
    text = read_text(dataset, enough_for(job.all_steps, job.batch_size, job.seq_len))
    return job, Corpus(text, job.seq_len, job.batch_size, job.seed)


def _pretrained(
    chosen: dict[str, Any], model: str, dataset: str | None, output: Path | None
) -> "tuple[PretrainedJob, Corpus]":
    for name in chosen.keys() & {"layers", "hidden_size", "experts"}:
        raise QuantizationError(f"--{name.replace('_', '-')} is the model's own with --model; leave it out.")
    if "steps" in chosen and chosen.setdefault("qat_steps", chosen["steps"]) != chosen.pop("steps"):
        raise QuantizationError("with --model every step is QAT; give --steps or --qat-steps, not both.")
    if dataset is None or output is None:
        raise QuantizationError("--model needs a --dataset to train on, and an --output for the result.")

    from te_quant.export.folder import require_outside
    from te_quant.huggingface.samples import load_tokenizer, read_tokens
    from te_quant.megatron.job import PretrainedJob
    from te_quant.megatron.loading import Pretrained
    from te_quant.megatron.runtime import has_gpu
    from te_quant.megatron.text import Corpus, enough_for

    pretrained = Pretrained(model)
    blueprint, weights = pretrained.blueprint, pretrained.checkpoint.digest()
    assert blueprint.folder is not None
    require_outside(output, folder := blueprint.folder.resolve())
    model = str(folder) if user_path(model).is_dir() else model
    defaults: dict[str, Any] = {"batch_size": 32 if has_gpu() else 4, "seq_len": min(512, blueprint.positions)}
    job = PretrainedJob(model=model, config=blueprint.config, weights=weights, **defaults | chosen)
    count = enough_for(max(job.all_steps, -(-job.samples // job.batch_size)), job.batch_size, job.seq_len)
    tokens = read_tokens(dataset, load_tokenizer(folder, trust_remote_code=False), count)
    return job, Corpus(tokens, job.seq_len, job.batch_size, job.seed)


@contextmanager
def _folder(output: Path | None) -> Iterator[Path]:
    """Both continuations start from one checkpoint, so there has to be somewhere to put it."""
    import torch.distributed as dist

    if output is not None:
        yield output
        return
    if os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        raise QuantizationError("on several machines, name a folder that they share with --output.")
    with TemporaryDirectory(prefix="te-quant-") as temporary:
        first = [temporary]
        dist.broadcast_object_list(first)
        yield Path(first[0])


@contextmanager
def _progress(console: Console, loss_name: str) -> Iterator["Progress"]:
    """Bars on a terminal, and a few lines in a log."""
    from rich import progress

    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), "{task.fields[loss]}"
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, disable=not console.is_terminal
    ) as bars:

        def show(phase: str, done: int, total: int, loss: float | None) -> None:
            text = "" if loss is None else f"{loss_name} {loss:#.4g}"
            if phase not in tasks:
                tasks[phase] = bars.add_task(_PHASES[phase], total=total, loss=text)
            bars.update(tasks[phase], completed=done, loss=text)
            if not console.is_terminal and (done == total or done % max(total // 4, 1) == 0):
                console.print(f"{_PHASES[phase]}: " + (f"step {done}/{total}, {text}" if text else f"{done}/{total}"))

        yield show


def _print_losses(console: Console, losses: "Losses", steps: int, unit: str) -> None:
    console.print(f"\nHeld-out loss after {steps} steps, in nats per {unit}:")
    console.print(f"  unquantized        {losses.unquantized:.4f}")
    for label, loss in (("calibration alone", losses.calibrated), ("after QAT", losses.qat)):
        console.print(f"  {label:18} {loss:.4f}  ({loss - losses.unquantized:+.4f})")


def _print_recovery(console: Console, losses: "Losses") -> None:
    if (cost := losses.calibrated - losses.unquantized) < 0.002:
        console.print("Calibration alone costs next to nothing here, which leaves QAT nothing to recover.")
    elif losses.qat >= losses.calibrated:
        console.print("QAT recovered nothing here. It needs a model near convergence, so try more steps.")
    else:
        console.print(f"QAT recovered {(losses.calibrated - losses.qat) / cost:.0%} of what calibration alone costs.")
