"""`ebmdsl compile`: write a model as a Python package or a C library, or print the result of one compiler pass."""

from pathlib import Path
from typing import Annotated

import click

from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Option, one_of
from ebmdsl.errors import UsageError


def _complete_pass(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from ebmdsl.compiler.driver import PASSES  # too slow to import for every `--help`

    return [name for name in PASSES if name.startswith(typed)]


def compile(
    model: options.AnyModel,
    output: Annotated[
        Path | None, output_option("DIR", "The folder to write; a package's name is what you import.")
    ] = None,
    *,
    target: Annotated[
        str, one_of(["python", "c"], "A Python package, or a C library that needs no Python.")
    ] = "python",
    show: Annotated[
        str | None, Option("PASS", "Print the result of one of the compiler's passes.", complete=_complete_pass)
    ] = None,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Write a Python package that runs without the compiler, or a C library."""
    if show is not None and output is None:
        from ebmdsl.compiler import driver

        text = driver.show(driver.Job(*setup.source_and_constants(model), inference.candidates), show)
        report(as_json, {"pass": show, "text": text}, text)
    elif output is not None and show is None and target == "c":
        written = [str(path) for path in setup.open(model, inference).write_c(output)]
        report(as_json, {"output": str(output), "files": written}, f"wrote {', '.join(written)}")
    elif output is not None and show is None:
        setup.open(model, inference).write_package(output)
        report(as_json, {"output": str(output)}, f"wrote the package {output}")
    else:
        raise UsageError("give either -o DIR, to write a package or a library, or --show PASS")
