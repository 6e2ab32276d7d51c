"""Printing a command's result, as text or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from ebmdsl.cli.signature import Option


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
