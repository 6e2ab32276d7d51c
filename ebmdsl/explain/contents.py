"""What a model holds: its source, settings, sizes and strongest weights."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.explain.entries import EntryNames, Report, columns, format_value, largest
from ebmdsl.runtime.engine import Engine

_LARGEST_SHOWN_CONSTANT = 12  # a constant with more elements is shown only by its shape


def inspect(engine: Engine, graph: Graph, loss: str | None, training: Mapping[str, Any], top: int) -> Report:
    """A report of the model's source, training settings, vocabulary sizes, and each parameter's `top` entries.

    `training` is the trained file's record of its run, with the keys "options" and "history".
    """
    schema, has_vocabulary = graph.schema, engine.vocabulary.is_learned
    constants = {name: _shown_constant(value) for name, value in graph.constants.items()}
    history = training.get("history", [])
    last: Mapping[str, Any] = next((record for record in history if record.get("kept")), history[-1] if history else {})
    settings = {
        "dtype": engine.dtype.name,
        "loss": loss or (graph.loss and graph.loss.span.text),
        **training.get("options", {}),
    }
    settings |= {key: last[key] for key in ("optimizer", "objective") if key in last}
    if history:
        settings["epochs"] = len(history)
    named = [domain.name for domain in schema.domains if has_vocabulary or domain.values]
    named += [field.name for field in schema.fields if field.kind == "features" and has_vocabulary]
    sizes = {name: len(engine.axis_labels(name)) for name in named}
    names = EntryNames(engine, graph)
    with_known_shape = [
        declared
        for declared in schema.parameters
        if has_vocabulary or all(isinstance(extent, int) for extent in declared.shape)
    ]
    parameters = {declared.name: _parameter(engine, names, declared.name, top) for declared in with_known_shape}
    data = {"model": engine.name, "source": graph.source.text, "settings": settings, "constants": constants}
    lines = ["Source", textwrap.indent(graph.source.text.strip("\n"), "  ")]
    for title, values in (("Settings", settings), ("Constants that were given", constants), ("Sizes", sizes)):
        rows = [f"  {name:<16}{format_value(value)}" for name, value in values.items() if value is not None]
        lines += ["", title, *rows] if rows else []
    for name, summary in parameters.items():
        counts = f"{summary['entries']:,} entries, {summary['nonzero']:,} of them not 0"
        lines += ["", f"Parameter {name}{summary['shape'] or ''}: {counts}"]
        lines += columns(list(summary["strongest"].items()), "  ") if summary["strongest"] else []
    return Report(data | {"sizes": sizes, "parameters": parameters}, lines)


def _shown_constant(value: Constant) -> Any:
    if isinstance(value, LookupTable):
        return f"a table from {len(value.keys):,} keys to {value.value_type}"
    return value.tolist() if value.size <= _LARGEST_SHOWN_CONSTANT else f"an array of shape {list(value.shape)}"


def _parameter(engine: Engine, names: EntryNames, name: str, top: int) -> dict[str, Any]:
    """A parameter's shape, its counts of stored and nonzero entries, and the `top` entries by magnitude."""
    pattern, values = engine.params.stored(name)
    flat = values.reshape(-1)
    strongest = {names.of(name, place): float(flat[place]) for place in largest(np.abs(flat), top)}
    return {
        "shape": list(pattern.shape),
        "entries": flat.size,
        "nonzero": int(np.count_nonzero(flat)),
        "strongest": strongest,
    }
