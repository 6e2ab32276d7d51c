"""`ebmdsl eval`: score a model on labelled data."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ebmdsl.cli import options
from ebmdsl.cli.results import report, table
from ebmdsl.cli.samples import Samples, Spread
from ebmdsl.cli.setup import Setup
from ebmdsl.errors import warn
from ebmdsl.explain.entries import columns

_MAX_ROWS = 50  # the most labels in a table of scores


def eval(
    model: options.ReadyModel,
    loss: options.Loss = None,
    *,
    samples: Samples,
    scheduler: options.Scheduler = None,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Report accuracy and the mean loss, the figures of each output, and precision, recall and F1 for each label."""
    samples.require()
    opened = setup.open_ready(model, inference)
    figures = opened.evaluate(samples.source(opened, Spread(scheduler)), loss, per_label=True, cluster=scheduler)
    if figures["samples"] and all(value is None for name, value in figures.items() if name != "samples"):
        warn(f"{opened.name} has neither outputs nor a loss, so there is nothing to score; predict gives its energies")
    overall = {name: value for name, value in figures.items() if name not in ("outputs", "labels", "spans")}
    report(as_json, figures, "\n\n".join([table(overall), *_output_table(figures), *_score_tables(figures)]))


def _output_table(figures: Mapping[str, Any]) -> Iterator[str]:
    """A table with a row for each output and a column for each metric, if there are metrics by output."""
    if outputs := figures.get("outputs"):
        names = list(
            dict.fromkeys(name for scores in outputs.values() for name, value in scores.items() if value is not None)
        )
        rows = [[output, *(_cell(name, scores.get(name)) for name in names)] for output, scores in outputs.items()]
        yield "\n".join(columns([["output", *names], *rows]))


def _score_tables(figures: Mapping[str, Any]) -> Iterator[str]:
    """Tables of precision, recall and F1: one for the labels of each output, and one for its spans."""
    for kind in ("labels", "spans"):
        for name, scores in figures.get(kind, {}).items():
            rows = [[label, *itertools.starmap(_cell, each.items())] for label, each in scores.items()]
            lines = columns([[f"{kind} of {name}", "precision", "recall", "f1", "support"], *rows[:_MAX_ROWS]])
            if len(rows) > _MAX_ROWS:
                lines.append(f"and {len(rows) - _MAX_ROWS} more; see --json")
            yield "\n".join(lines)


def _cell(name: str, value: Any) -> Any:
    """Scores get four decimals. MAE and RMSE may have any scale, so they keep their significant digits."""
    return f"{value:.4f}" if isinstance(value, float) and name not in ("mae", "rmse") else value
