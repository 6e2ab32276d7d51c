"""Naming the entries of parameters by their features and labels, and formatting reports."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Index
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.runtime.engine import Engine


class EntryNames:
    """Gives readable names to the entries of a model's parameters."""

    def __init__(self, engine: Engine, graph: Graph) -> None:
        self._engine, self._vocabulary = engine, functools.cache(engine.axis_labels)
        reads = (part for rule in graph.rules for part in ex.parts(rule.body, into_lets=True) if part.op == Op.READ)
        self._axes = {read.data.name: read.data.axes for read in reads if read.data.role == "param"}

    def of(self, parameter: str, entry: int) -> str:
        """The name of a stored entry, such as "W[word[t]=the, B-NP]"."""
        pattern = self._engine.params.pattern(parameter)
        # A sparse parameter stores only some entries, and `keys` holds their row-major positions.
        places = np.unravel_index(entry if pattern.keys is None else pattern.keys[entry], pattern.shape)
        axes: Sequence[Index | None] = self._axes.get(parameter) or [None] * len(places)
        names = [self._name(axis, int(place)) for axis, place in zip(axes, places, strict=True)]
        return f"{parameter}[{', '.join(names)}]" if names else parameter

    def _name(self, axis: Index | None, place: int) -> str:
        """The label or feature at this place on a parameter's axis; the number itself if the axis has no names."""
        if axis is None or axis.type is None or axis.type.kind not in ("domain", "features"):
            return str(place)
        names = self._vocabulary(axis.type.name)
        return str(names[place]) if place < len(names) else "<unseen>"


def largest(sizes: Array, count: int) -> list[int]:
    """The indices of up to `count` of the largest positive values, in descending order."""
    places = np.argsort(-sizes, kind="stable")[:count]
    return list(places[sizes[places] > 0].tolist())


def format_value(value: Any) -> str:
    """The text of a value in a report: six significant digits of a float, and nothing for None."""
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def columns(
    rows: Sequence[Sequence[Any]], indent: str = "", justify: Callable[[str, int], str] = str.rjust
) -> list[str]:
    """The rows as lines of an aligned table: the first column flush left, and by default the others flush right."""
    cells = [list(map(format_value, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        (indent + "  ".join([row[0].ljust(widths[0]), *map(justify, row[1:], widths[1:])])).rstrip() for row in cells
    ]


class Report(dict[str, Any]):
    """A dict of plain data that prints as a page of text."""

    def __init__(self, data: dict[str, Any], lines: Sequence[str]) -> None:
        super().__init__(data)
        self._text = "\n".join(lines)

    def __repr__(self) -> str:
        return self._text
