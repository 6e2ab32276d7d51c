"""Where the commands' results go."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from ebmdsl import files
from ebmdsl.errors import UsageError


def output_option(metavar: str, help: str) -> Any:
    return typer.Option("-o", "--output", metavar=metavar, help=help)


def require_output(output: Path, *inputs: Path | None) -> None:
    files.require_writable(output)
    if output.is_file() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise UsageError(f"{output} is one of the inputs; write to another file")


def report(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    print(json.dumps(result) if as_json else text)


def table(figures: Mapping[str, Any], digits: int = 6) -> str:
    shown = {name: f"{value:.{digits}g}" if isinstance(value, float) else value for name, value in figures.items()}
    return "\n".join(f"{name:<18}{value}" for name, value in shown.items() if value is not None)
