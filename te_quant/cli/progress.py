"""What post-training quantization prints: its progress, the time left and each layer's error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from te_quant.huggingface.layerwise import Step
    from te_quant.reporting import LayerReport, Report


@contextmanager
def layer_progress(console: Console) -> Iterator[Callable[["Step"], None]]:
    """A few lines for each decoder layer, above a bar on a terminal."""
    from rich import progress

    columns = progress.SpinnerColumn(), progress.BarColumn(), "{task.description}", progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task("Checking the model", total=None)
        times: dict[int, float] = {}

        def show(step: "Step") -> None:
            if step.done in times:
                print_layers(console, step.reports)
                return
            times[step.done] = monotonic()
            if (first := min(times)) < step.done:
                left = (times[step.done] - times[first]) / (step.done - first) * (step.total - step.done)
                status = f"Layer {step.done}/{step.total} done, {timedelta(seconds=round(left))} left"
            elif step.done:
                status = f"Resuming after layer {step.done} of {step.total}"
            else:
                status = f"Quantizing {step.total} layers"
            console.print(status)
            print_layers(console, step.reports)
            bars.update(task, description=status, completed=step.done, total=step.total)

        yield show


def print_layers(console: Console, reports: Iterable["LayerReport"]) -> None:
    rows = [row for row in reports if row.error is not None]
    width = max((len(row.name) for row in rows), default=0)
    for row in rows:
        # GPTQ leaves weights that are already rounded, so only the error of their output says anything.
        error = (
            f"weight error {row.error:6.2%}" if row.output_error is None else f"output error {row.output_error:6.2%}"
        )
        idle = [f"idle experts: {', '.join(map(str, row.idle_experts))}"] if row.idle_experts else []
        console.print(f"  {row.name:{width}}  " + "; ".join([error, *row.notes, *idle]))


def print_summary(console: Console, report: "Report", format: str, output: Path) -> None:
    if left_out := [row.name for row in report if row.left_out]:
        more = f" and {len(left_out) - 4} more" if len(left_out) > 4 else ""
        console.print(f"Left unquantized: {', '.join(left_out[-4:])}{more}.")
    console.print(f"Exported as {format} to {output}.")
