"""What a model holds: its source, settings, sizes and strongest weights."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.explain.entries import EntryNames, Report, columns, largest
from ebmdsl.runtime.engine import Engine

_LARGEST_SHOWN_CONSTANT = 12


def inspect(engine: Engine, graph: Graph, loss: str | None, training: Mapping[str, Any], top: int) -> Report:
    schema, is_known = graph.schema, engine.vocabulary.is_learned
    constants = {
        name: value.tolist() if value.size <= _LARGEST_SHOWN_CONSTANT else f"an array of shape {list(value.shape)}"
        for name, value in graph.constants.items()
    }
    history = training.get("history", [])
    last: Mapping[str, Any] = next((record for record in history if record.get("kept")), history[-1] if history else {})
    settings = {
        "dtype": engine.dtype.name,
        "loss": loss or (graph.loss and graph.loss.span.text),
        **training.get("options", {}),
    }
    settings |= {key: last[key] for key in ("optimizer", "objective") if key in last} | (
        {"epochs": len(history)} if history else {}
    )
    named = [own.name for own in schema.domains if is_known or own.values]
    named += [field.name for field in schema.fields if field.kind == "features" and is_known]
    sizes = {name: len(engine.axis_labels(name)) for name in named}
    names = EntryNames(engine, graph)
    ready = [own for own in schema.parameters if is_known or all(isinstance(extent, int) for extent in own.shape)]
    parameters = {own.name: _parameter(engine, names, own.name, top) for own in ready}
    data = {"model": engine.name, "source": graph.source.text, "settings": settings, "constants": constants}
    lines = ["Source", textwrap.indent(graph.source.text.strip("\n"), "  ")]
    for title, values in (("Settings", settings), ("Constants that were given", constants), ("Sizes", sizes)):
        rows = [f"  {name:<16}{value:{'.6g' * isinstance(value, float)}}" for name, value in _plain(values).items()]
        lines += ["", title, *rows] * bool(rows)
    for name, own in parameters.items():
        lines += [
            "",
            f"Parameter {name}{own['shape'] or ''}: {own['entries']:,} entries, {own['nonzero']:,} of them not 0",
        ]
        lines += columns(list(own["strongest"].items()), "  ") if own["strongest"] else []
    return Report(data | {"sizes": sizes, "parameters": parameters}, lines)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, float) else str(value) for name, value in values.items() if value is not None
    }


def _parameter(engine: Engine, names: EntryNames, name: str, top: int) -> dict[str, Any]:
    pattern, values = engine.params.stored(name)
    flat = values.reshape(-1)
    strongest = {names.of(name, place): float(flat[place]) for place in largest(np.abs(flat), top)}
    return {
        "shape": list(pattern.shape),
        "entries": flat.size,
        "nonzero": int(np.count_nonzero(flat)),
        "strongest": strongest,
    }
