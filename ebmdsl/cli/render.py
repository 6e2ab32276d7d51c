"""`ebmdsl render`: draw a diagram of a model or of one sample."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Option, flag, one_of
from ebmdsl.compiler.semantics.checker import check_model
from ebmdsl.draw import render as diagrams
from ebmdsl.draw.notation import THEMES
from ebmdsl.errors import UsageError

_Numbers = list[str] | None


def render(
    model: options.AnyModel,
    output: Annotated[
        Path | None, output_option("FILE", "An .svg, .png, .pdf, .dot, .tex or .tikz file; by default MODEL.svg.")
    ] = None,
    view: Annotated[
        str | None,
        one_of(diagrams.VIEWS, "plates, unrolled, trellis, junction, lattice or arcs.", "NAME"),
    ] = None,
    sizes: Annotated[_Numbers, Option("NAME=N", "Unroll at this size.", ["--size"])] = None,
    sample: options.Sample = 0,
    clamp: options.Clamp = False,
    answer: Annotated[
        bool | None,
        Option(None, "Draw the answer; by default, with data and a trained model."),
    ] = None,
    start: Annotated[_Numbers, Option("NAME=N", "The first index to draw along a size.")] = None,
    limit: Annotated[int | None, Option("N", "The most to draw along an axis.")] = None,
    theme: Annotated[str, one_of(THEMES, "The colours.")] = "light",
    legend: Annotated[bool, flag("--legend", "Explain the notation.")] = False,
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Draw the factor graph, its trellis or its junction tree."""
    numbers = _numbers("--size", sizes), _numbers("--start", start)
    request = diagrams.Request(
        view,
        samples if samples.are_given else None,
        sample,
        numbers[0],
        clamp,
        answer,
        numbers[1],
        limit,
        theme,
        legend,
    )
    target = output or Path(f"{model.stem}.svg")
    files.require_writable(target, [model, *samples.files, *setup.files])
    if diagrams.view_of(request) == "plates":  # needs only the checked graph, so it works without a plan
        written = diagrams.render(check_model(*setup.source_and_constants(model)), target, request)
    else:
        opened = setup.open(model, inference)
        request = dataclasses.replace(request, data=samples.read(opened) if samples.are_given else None)
        written = diagrams.render(opened.compilation.graph, target, request, opened)
    report(as_json, {"output": str(written)}, f"wrote {written}")


def _numbers(option: str, items: Sequence[str] | None) -> dict[str, int]:
    try:
        return {name: int(text) for name, text in options.pairs(option, items).items()}
    except ValueError:
        raise UsageError(f"{option} takes a size's name and a whole number, as in T=5") from None
