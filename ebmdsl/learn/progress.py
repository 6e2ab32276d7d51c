"""The progress bar of a training run, on standard error."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ebmdsl.learn.lbfgs import iterations_left
from ebmdsl.learn.train import Record

# Where standard error is a file, a line is written this often.
_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress_bar(optimizer: str, planned: int | None) -> Iterator[Callable[[Sequence[Record]], None]]:
    """A context that gives a function to call with the history after each epoch, and prints a summary at its end.

    `planned` is the number of epochs, or None for a run that goes on until it converges.
    """
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = TextColumn(optimizer), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=planned)
    last: Record | None = None
    printed = time.monotonic()

    def show(history: Sequence[Record]) -> None:
        nonlocal last, printed
        last = history[-1]
        done = len(history)
        # The estimate reads at most the last 41 objectives: two spans of 20 iterations.
        left = planned - done if planned else iterations_left([record["objective"] for record in history[-41:]])
        text = f"{_summary(history[-1])}  {_time_left(history, left, planned is None)}"
        bar.update(task, description=text, completed=done, total=None if left is None else done + left)
        if not console.is_terminal and time.monotonic() - printed >= _SECONDS_BETWEEN_LINES:
            console.print(f"{optimizer}  {text}")
            printed = time.monotonic()

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show
    if last is not None:
        console.print(f"{optimizer}  {_summary(last)}  {last['seconds']:.1f} s")


def _summary(record: Record) -> str:
    text = f"epoch {record['epoch']}  objective {record['objective']:.6g}" + (
        f"  gap {record['gap']:.2g}" if "gap" in record else ""
    )
    for name in ("f1", "accuracy", "mae", "loss"):
        if record.get("valid", {}).get(name) is not None:
            return f"{text}  valid {name} {record['valid'][name]:.4f}"
    return text


def _time_left(history: Sequence[Record], epochs: int | None, is_estimate: bool) -> str:
    recent = history[-10:]
    if epochs is None or len(recent) < 2:
        return "time left unknown"
    seconds = math.ceil(epochs * (recent[-1]["seconds"] - recent[0]["seconds"]) / (len(recent) - 1))
    return f"{'about ' if is_estimate else ''}{seconds // 60}:{seconds % 60:02} left"
