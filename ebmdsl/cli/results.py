"""Printing a command's result, as text or as JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ebmdsl.cli.signature import Option

_MAX_ROWS = 50  # the most labels in a table of scores


def output_option(metavar: str, help: str) -> Option:
    """The option `-o` or `--output`."""
    return Option(metavar, help, ["-o", "--output"])


def report(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    """Print `result` as JSON under `--json`, and `text` otherwise."""
    print(json.dumps(result) if as_json else text)


def table(figures: Mapping[str, Any], digits: int = 6) -> str:
    """Aligned lines of name and value, with floats at `digits` significant digits. None values are left out."""
    shown = {name: f"{value:.{digits}g}" if isinstance(value, float) else value for name, value in figures.items()}
    width = max([16, *map(len, shown)]) + 2
    return "\n".join(f"{name:<{width}}{value}" for name, value in shown.items() if value is not None)


def score_tables(figures: Mapping[str, Any]) -> Iterator[str]:
    """Tables of precision, recall and F1: one for the labels of each output, and one for its spans."""
    from ebmdsl.explain.entries import columns

    for kind in ("labels", "spans"):
        for name, scores in figures.get(kind, {}).items():
            rows = [
                [label, *(f"{value:.4f}" if isinstance(value, float) else value for value in label_scores.values())]
                for label, label_scores in scores.items()
            ]
            lines = columns([[f"{kind} of {name}", "precision", "recall", "f1", "support"], *rows[:_MAX_ROWS]])
            if len(rows) > _MAX_ROWS:
                lines.append(f"and {len(rows) - _MAX_ROWS} more; see --json")
            yield "\n".join(lines)
