"""`te-quant train`."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from te_quant.errors import QuantizationError
from te_quant.recipe import PRESETS, Recipe

if TYPE_CHECKING:
    from te_quant.megatron.comparison import Losses, Progress

_PHASES = {"pretrain": "Pretraining", "baseline": "Continuing unquantized", "qat": "Continuing with QAT"}


def train(
    dataset: Annotated[
        Path | None, Option(help="A UTF-8 text file, read as bytes.", show_default="Python's documentation")
    ] = None,
    recipe: Annotated[str, Option(help=f"One of {', '.join(PRESETS)}, or a recipe's JSON file.")] = "nvfp4",
    group_size: Annotated[int | None, Option(help="The preset's group size.")] = None,
    kv_cache: Annotated[str | None, Option(help="'fp8' quantizes attention's keys and values too.")] = None,
    output: Annotated[
        Path | None, Option(help="A folder for checkpoints. The same command resumes from it, in any layout.")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints in --output.")] = 100,
    layers: Annotated[int, Option(rich_help_panel="Model")] = 1,
    hidden_size: Annotated[int, Option(rich_help_panel="Model")] = 64,
    experts: Annotated[int, Option(help="0 makes a dense model.", rich_help_panel="Model")] = 4,
    steps: Annotated[int, Option(help="Steps before quantizing.", rich_help_panel="Training")] = 700,
    qat_steps: Annotated[int, Option(help="Steps after it.", rich_help_panel="Training")] = 800,
    batch_size: Annotated[
        int | None,
        Option(help="Sequences a step, over all ranks.", show_default="256; 24 on a CPU", rich_help_panel="Training"),
    ] = None,
    seq_len: Annotated[int, Option(rich_help_panel="Training")] = 64,
    learning_rate: Annotated[float, Option(rich_help_panel="Training")] = 1e-2,
    seed: Annotated[int, Option(rich_help_panel="Training")] = 0,
    tp: Annotated[int, Option(min=1, help="Tensor-parallel ranks.", rich_help_panel="Under torchrun")] = 1,
    pp: Annotated[int, Option(min=1, help="Pipeline stages.", rich_help_panel="Under torchrun")] = 1,
    ep: Annotated[int, Option(min=1, help="Expert-parallel ranks.", rich_help_panel="Under torchrun")] = 1,
) -> None:
    """Train a small Megatron GPT, quantize it, and compare calibration alone with QAT."""
    options = {name: value for name, value in (("group_size", group_size), ("kv_cache", kv_cache)) if value is not None}
    resolved = Recipe.from_argument(recipe, **options)

    from te_quant.megatron.job import Job
    from te_quant.megatron.runtime import has_gpu, megatron_runtime
    from te_quant.megatron.text import Corpus, read_text

    if batch_size is None:
        batch_size = 256 if has_gpu() else 24
    job = Job(resolved, layers, hidden_size, experts, seq_len, batch_size, steps, qat_steps, learning_rate, seed)
    corpus = Corpus(read_text(dataset), seq_len, batch_size, seed)
    console = Console(quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False, soft_wrap=True)
    with megatron_runtime() as runtime, _folder(output) as folder:
        from te_quant.megatron.comparison import Comparison
        from te_quant.megatron.gpt import Layout

        logging.getLogger("megatron").setLevel(logging.ERROR)  # its notices are about our choices, not the user's
        warnings.filterwarnings("ignore", module=r"(megatron|torch|transformer_engine)\.")
        comparison = Comparison(runtime, job, Layout(tp=tp, pp=pp, ep=ep), corpus)
        console.print(f"Running {runtime}.")
        kind = f"an MoE GPT with {experts} experts" if experts else "a dense GPT"
        source = dataset or "Python's documentation"
        console.print(f"Training {kind} (depth {layers}, width {hidden_size}) on {source}; recipe {recipe}.")
        with _progress(console) as progress:
            losses = comparison.run(folder, save_every if output else steps + qat_steps, progress)
    _print_losses(console, losses, steps + qat_steps)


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
def _progress(console: Console) -> Iterator["Progress"]:
    """Bars on a terminal, and a few lines in a log."""
    from rich import progress

    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), "loss {task.fields[loss]:.3f}"
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, disable=not console.is_terminal
    ) as bars:

        def show(phase: str, done: int, total: int, loss: float) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(_PHASES[phase], total=total, loss=loss)
            bars.update(tasks[phase], completed=done, loss=loss)
            if not console.is_terminal and (done == total or done % max(total // 4, 1) == 0):
                console.print(f"{_PHASES[phase]}: step {done}/{total}, loss {loss:.3f}")

        yield show


def _print_losses(console: Console, losses: "Losses", steps: int) -> None:
    console.print(f"\nHeld-out loss after {steps} steps, in nats per byte:")
    console.print(f"  unquantized        {losses.unquantized:.4f}")
    for label, loss in (("calibration alone", losses.calibrated), ("after QAT", losses.qat)):
        console.print(f"  {label:18} {loss:.4f}  ({loss - losses.unquantized:+.4f})")
    if (cost := losses.calibrated - losses.unquantized) >= 0.002:
        console.print(f"QAT recovered {(losses.calibrated - losses.qat) / cost:.0%} of what calibration alone costs.")
    else:
        console.print("Calibration alone costs next to nothing here, which leaves QAT nothing to recover.")
