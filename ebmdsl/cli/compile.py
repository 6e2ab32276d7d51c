"""`ebmdsl compile`."""

from pathlib import Path
from typing import Annotated

from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.cli.setup import Setup


def compile(
    model: options.AnyModel,
    output: Annotated[Path, output_option("DIR", "The package's folder; its name is what you import.")],
    *,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Write an importable package that runs without the compiler."""
    setup.open(model, inference).write_package(output)
    report(as_json, {"output": str(output)}, f"wrote the package {output}")
