"""The lines of a `lattice` statement as they were written, from which its recurrence is generated."""

from dataclasses import dataclass

from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.errors import Span

State = tuple[Expr, ...]  # a place along each axis


@dataclass(frozen=True)
class Assignment:
    """`sets output[indices] = value`."""

    output: Stored
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class Line:
    """A node, start, arc or end. It applies for all values of its `loops` that meet the conditions."""

    kind: str
    span: Span
    loops: tuple[Index, ...]  # the variables come first
    conditions: tuple[Expr, ...]  # each may guard the reads of those after it
    energy: Expr
    sources: tuple[State, ...]  # none for a start or a node, and one for an end
    target: State  # empty for an end or a node
    sets: tuple[Assignment, ...] = ()
    label: Expr | None = None  # for the way back to report: the label that it emits, or a negative number


@dataclass(frozen=True)
class Bigram:
    """Energies to add up: for each two consecutive `labels`; and in terms of the second, for the first and the last."""

    span: Span
    labels: tuple[Index, Index]
    before: Index  # runs over the labels, and then none
    pairs: tuple[Expr, ...]
    first: tuple[Expr, ...]
    last: tuple[Expr, ...]


@dataclass(frozen=True)
class Rules:
    """States along `axes`, for each value of the `variables`, and the `lines` that join them."""

    name: str
    span: Span
    variables: tuple[Index, ...]  # each named after a single discrete output or latent
    axes: tuple[Index, ...]
    exists: tuple[Expr, ...]  # the conditions on a state
    lines: tuple[Line, ...]
    # Only where the lines spell an output: the variables that are outputs too; and for a sequence, an array that stands
    # for a given one, with an unused first entry.
    outputs: tuple[Index, ...] | None = None
    given: Stored | None = None
    bigram: Bigram | None = None  # that the sequence is composed with
