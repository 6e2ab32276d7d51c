"""`ebmdsl render`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report, require_output
from ebmdsl.errors import UsageError
from ebmdsl.runtime.inference.options import Inference

_Numbers = list[str] | None


@options.with_inference
def render(
    model: options.AnyModel,
    inference: Inference,
    output: Annotated[
        Path | None, output_option("FILE", "An .svg, .png, .pdf, .dot, .tex or .tikz file; by default MODEL.svg.")
    ] = None,
    view: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="plates, unrolled, trellis, junction or lattice."),
    ] = None,
    sizes: Annotated[_Numbers, typer.Option("--size", metavar="NAME=N", help="Unroll at this size.")] = None,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    sample: Annotated[int, typer.Option(metavar="N", help="Which one, counted from 0.")] = 0,
    clamp: Annotated[bool, typer.Option("--clamp", help="Hold the labels that the data gives fixed.")] = False,
    answer: Annotated[
        bool | None,
        typer.Option(help="Draw the answer; by default, with data and a trained model.", show_default=False),
    ] = None,
    start: Annotated[_Numbers, typer.Option(metavar="NAME=N", help="The first index to draw along a size.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="The most to draw along an axis.")] = None,
    theme: Annotated[str, typer.Option(metavar="light|dark", help="The colours.")] = "light",
    legend: Annotated[bool, typer.Option("--legend", help="Explain the notation.")] = False,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Draw the factor graph, its trellis or its junction tree."""
    from ebmdsl.draw import render as diagrams  # graphviz is slow to import

    samples = options.Samples.of(paths, inputs, bind, columns) if paths or inputs or bind or columns else None
    numbers = _numbers("--size", sizes), _numbers("--start", start)
    request = diagrams.Request(view, samples, sample, numbers[0], clamp, answer, numbers[1], limit, theme, legend)
    target = output or Path(f"{model.stem}.svg")
    require_output(target, model, *(samples.files if samples else ()))
    if diagrams.view_of(request) == "plates":  # which even a model that no algorithm can take has
        written = diagrams.render(options.open_graph(model, settings), target, request)
    else:
        opened = options.open_model(model, settings, backend, dtype, threads, inference)
        request = dataclasses.replace(request, data=samples.read(opened) if samples else None)
        written = diagrams.render(opened._compiled.graph, target, request, opened)
    report(as_json, {"output": str(written)}, f"wrote {written}")


def _numbers(option: str, items: Sequence[str] | None) -> dict[str, int]:
    try:
        return {name: int(text) for name, text in options.pairs(option, items).items()}
    except ValueError:
        raise UsageError(f"{option} takes a size's name and a whole number, as in T=5") from None
