"""`ebmdsl render`: draw a diagram of a model or of one sample."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import ebmdsl
from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Argument, Option, flag, one_of
from ebmdsl.compiler.semantics.checker import check_model
from ebmdsl.data.formats.by_suffix import NETWORK_SUFFIXES, network_name, read_network, suffix_of
from ebmdsl.data.formats.network_source import NetworkSource
from ebmdsl.draw import render as diagrams
from ebmdsl.draw.names import HIDEABLE
from ebmdsl.draw.notation import THEMES
from ebmdsl.errors import Source, UsageError
from ebmdsl.model import Model
from ebmdsl.program.options import Inference

_Pairs = list[str] | None


def render(
    model: Annotated[Path, Argument("MODEL", "An .ebm file, a trained file, or a .bif or .uai file.")],
    output: Annotated[
        Path | None, output_option("FILE", "An .svg, .png, .pdf, .dot, .tex or .tikz file; by default MODEL.svg.")
    ] = None,
    view: Annotated[
        str | None,
        one_of(diagrams.VIEWS, f"{', '.join(diagrams.VIEWS[:-1])} or {diagrams.VIEWS[-1]}.", "NAME"),
    ] = None,
    sizes: Annotated[_Pairs, Option("NAME=N", "Unroll at this size.", ["--size"])] = None,
    sample: options.Sample = 0,
    clamp: options.Clamp = False,
    answer: Annotated[
        bool | None,
        Option(None, "Draw the answer; by default, with data and a trained model."),
    ] = None,
    start: Annotated[_Pairs, Option("NAME=N", "The first index to draw along a size.")] = None,
    limit: Annotated[int | None, Option("N", "The most to draw along an axis.")] = None,
    theme: Annotated[str, one_of(THEMES, "The colours.")] = "light",
    legend: Annotated[bool, flag("--legend", "Explain the notation.")] = False,
    math: Annotated[bool, flag("--math", "Write names as mathematics, with subscripts and Greek letters.")] = False,
    labels: Annotated[_Pairs, Option("NAME=TEXT", "Write this for a name; $...$ is a formula.", ["--label"])] = None,
    hide: Annotated[
        list[str] | None, one_of(HIDEABLE, f"Leave out the {', '.join(HIDEABLE[:-1])} or {HIDEABLE[-1]}.", "PART")
    ] = None,
    pins: Annotated[_Pairs, Option("NAME=X,Y", "Put a node here, in points from the top left.", ["--pin"])] = None,
    table_order: options.TableOrder = None,
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Draw the factor graph, the architecture, a trellis or another view."""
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
        math,
        options.pairs("--label", labels),
        hide or (),
        _positions(pins),
    )
    is_network = suffix_of(model) in NETWORK_SUFFIXES
    name = network_name(model) if is_network else model.stem
    target = output or Path(f"{name}.svg")
    files.require_writable(target, [model, *samples.files, *setup.files])
    if table_order and not is_network:
        raise UsageError("--table-order applies to UAI files")
    network = read_network(model, table_order) if is_network else None
    if network and diagrams.shows_network_alone(request) and not setup.settings:
        written = diagrams.render_network(network, name, target, request)
        report(as_json, {"output": str(written)}, f"wrote {written}")
        return
    if network:
        source, constants = Source(str(model), str(NetworkSource(network, name))), setup.constants()
    else:
        source, constants = setup.source_and_constants(model)
    graph, opened = check_model(source, constants), None
    if diagrams.needs_model(graph, request):  # the other views work without a plan for inference
        opened = _compiled(source, setup, inference) if is_network else setup.open(model, inference)
        graph = opened.compilation.graph
        request = dataclasses.replace(request, data=samples.read(opened) if samples.are_given else None)
    written = diagrams.render(graph, target, request, opened)
    report(as_json, {"output": str(written)}, f"wrote {written}")


def _compiled(source: Source, setup: Setup, inference: Inference | str) -> Model:
    dtype = setup.dtype or "float32"
    return ebmdsl.compile(
        source=source.text, backend=setup.backend, dtype=dtype, threads=setup.threads, inference=inference
    )


def _positions(items: Sequence[str] | None) -> dict[str, tuple[float, float]]:
    try:
        pairs = {name: text.split(",") for name, text in options.pairs("--pin", items).items()}
        return {name: (float(x), float(y)) for name, (x, y) in pairs.items()}
    except ValueError:
        raise UsageError("--pin takes a node's name and two numbers, as in y=40,0") from None


def _numbers(option: str, items: Sequence[str] | None) -> dict[str, int]:
    try:
        return {name: int(text) for name, text in options.pairs(option, items).items()}
    except ValueError:
        raise UsageError(f"{option} takes a size's name and a whole number, as in T=5") from None
