"""Where the commands' results go."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ebmdsl.cli.signature import Option

_MOST_ROWS = 50


def output_option(metavar: str, help: str) -> Option:
    return Option(metavar, help, ["-o", "--output"])


def report(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    print(json.dumps(result) if as_json else text)


def table(figures: Mapping[str, Any], digits: int = 6) -> str:
    shown = {name: f"{value:.{digits}g}" if isinstance(value, float) else value for name, value in figures.items()}
    width = max([16, *map(len, shown)]) + 2
    return "\n".join(f"{name:<{width}}{value}" for name, value in shown.items() if value is not None)


def score_tables(figures: Mapping[str, Any]) -> Iterator[str]:
    """Of the labels and spans of each output."""
    from ebmdsl.explain.entries import columns

    for kind in ("labels", "spans"):
        for name, scores in figures.get(kind, {}).items():
            rows = [
                [label, *(f"{value:.4f}" if isinstance(value, float) else value for value in own.values())]
                for label, own in scores.items()
            ]
            lines = columns([[f"{kind} of {name}", "precision", "recall", "f1", "support"], *rows[:_MOST_ROWS]])
            yield "\n".join(lines + [f"and {len(rows) - _MOST_ROWS} more; see --json"] * (len(rows) > _MOST_ROWS))
