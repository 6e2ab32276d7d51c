"""Choosing operands that a nest should read transposed, so that a loop which could not be vectorised can be.

In `sqnorm(x[t] - y[u])` with a few numbers in a row, the long loop is over u, and it steps through y a row at a time.
With y transposed it reads consecutive numbers. The copy pays if the nest reads each entry several times.
"""

import dataclasses
import math
from collections.abc import Callable

from ebmdsl.compiler.loops import schedule
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

# Gives an operand with one of its axes moved to the end, or None if it cannot be had.
Transpose = Callable[[Stored, int], Stored | None]
_COPY_COST = 3  # instructions for each entry
_LEAST_GAIN = 1.3  # since the costs are rough


def with_layouts(nest: Nest, transpose: Transpose) -> Nest:
    """The nest, reading transposed operands if that makes it cheaper, their copies included."""
    best, least = nest, schedule.nest_cost(nest) / _LEAST_GAIN
    for index in schedule.vector_candidates(nest):
        reads = {part: _transposed_read(part, index, transpose) for part in ex.parts(nest.value) if part.op == Op.READ}
        if replaced := {old: new for old, new in reads.items() if new is not None}:
            other = dataclasses.replace(nest, value=ex.rewrite(nest.value, replaced.get))
            entries = {read.data: _entries_read(read, index, nest) for read in replaced.values()}
            if (cost := schedule.nest_cost(other) + _COPY_COST * sum(entries.values())) < least:
                best, least = other, cost
    return best


def _transposed_read(read: Expr, index: Index, transpose: Transpose) -> Expr | None:
    """The same entry from a copy in which it moves to its neighbour with the index; None if that is no gain."""
    places = [place for place, position in enumerate(read.args) if index in position.free]
    if read.kind != "real" or len(places) != 1 or places[0] == len(read.args) - 1:
        return None
    place, position = places[0], read.args[places[0]]
    spans_axes = position.op == Op.INDEX and index.extent is not read.data.axes[place].extent  # a joined loop's does
    if spans_axes or not schedule.step_of(position, index) or (copy := transpose(read.data, place)) is None:
        return None
    return ex.read(copy, *read.args[:place], *read.args[place + 1 :], position)


def _entries_read(read: Expr, index: Index, nest: Nest) -> float:
    """Roughly how many entries the operand has. A loop that only shifts a row's number, as in x[t - d], adds none."""
    rows = nest.loops[: nest.box.depth + 1] if nest.box else ()
    shifts = index not in rows and len(read.args[-1].free) > 1
    return math.prod(schedule.usual_length(loop) for loop in read.free if not (shifts and loop is index))
