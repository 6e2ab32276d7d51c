"""The language of loops. A *nest* is some nested loops, at each turn of which one entry of its result is written.

Its value is a scalar expression (`semantics/expr.py`) of the loops' indices. Only these operations occur:

| `Op` | Meaning |
|---|---|
| CONST, INDEX | |
| READ | An entry of an *operand*: a C-contiguous array, or an integer that is passed by value (a *number*) |
| WITHIN | Only as an index of a READ, or of the result. Out of range, the read gives 0 and the write is skipped. |
| The elementwise ones, IF, TO_REAL, TO_INT | As in NumPy. None can trap, so both branches of an IF may be computed. |
| SUM, MIN | An inner loop |

So an expression has no effects, and may be computed anywhere that its indices are bound.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.errors import Span


@dataclass(frozen=True)
class Box:
    """Says that a nest's first loops run over the samples, and over `depth` indices whose extents the sample decides.

    Their turns are numbered in order as *rows*. `starts` [samples + 1] holds each sample's first row.
    """

    depth: int
    starts: Stored


@dataclass(frozen=True, eq=False)
class Nest:
    """`result[target] = value` at each turn of the `loops`, each of which runs its index from 0 to its extent.

    If it `accumulates`, the result starts as zeros and each value is added, so several turns may share an entry.
    """

    name: str  # a C identifier, distinct within its function
    span: Span | None  # the statement of the model that it comes from
    loops: tuple[Index, ...]
    result: Stored
    target: tuple[Expr, ...]
    value: Expr
    accumulates: bool
    box: Box | None
    space: tuple[Expr, ...]  # constants and numbers whose product is the number of turns
    reductions: tuple[tuple[Expr, ...], ...] = ()  # likewise for each reduction: its terms, over all turns

    @functools.cached_property
    def operands(self) -> list[Stored]:
        """All that it reads: the arrays, and then the numbers. The lengths of the arrays' axes are among those."""
        found: dict[Stored, None] = {self.box.starts: None} if self.box else {}
        extents = [index.extent for index in (*self.loops, *self.result.axes)]
        for root in (self.value, *self.target, *extents, *self.space, *itertools.chain(*self.reductions)):
            found |= {part.data: None for part in ex.parts(root) if part.op == Op.READ}
        for array in list(found):
            found |= {axis.extent.data: None for axis in array.axes if axis.extent.op == Op.READ}
        return sorted(found, key=is_number)

    @property
    def outer_reduction(self) -> Op | None:
        """SUM or MIN, if each entry of the result is just one such reduction, which may then be done in parts."""
        return self.value.op if self.value.op in (Op.SUM, Op.MIN) and not self.accumulates else None

    @property
    def array_count(self) -> int:
        """How many of its operands are arrays."""
        return sum(not is_number(operand) for operand in self.operands)


def is_number(operand: Stored) -> bool:
    """Whether an operand is passed by value. A real scalar is not, since it may be on a device."""
    return not operand.axes and operand.kind != "real"


def inside(position: Expr, extent: Expr) -> Expr:
    """An index that may be out of range."""
    return ex.within(position, extent, "", "")


def offset(array: Stored, indices: tuple[Expr, ...]) -> Expr:
    """The row-major position of an entry, without the range checks of its indices."""
    flat = ex.ZERO
    for number, (axis, index) in enumerate(zip(array.axes, indices, strict=True)):
        position = index.args[0] if index.op == Op.WITHIN else index
        flat = ex.apply(Op.ADD, ex.apply(Op.MULTIPLY, flat, axis.extent), position) if number else position
    return flat


def in_range(indices: tuple[Expr, ...]) -> Expr:
    """The condition that all of the indices pass their range checks."""
    checks = [index.args for index in indices if index.op == Op.WITHIN]
    return ex.all_of([ex.node(Op.WITHIN, "bool", *args) for args in checks])


def identifier(wish: str, number: int) -> str:
    """A C identifier made from a user's name. In lower case and with its number, it can be no keyword or macro."""
    stem = re.sub("[^a-z0-9]+", "_", wish.lower()).strip("_0123456789")[:32].rstrip("_")
    return f"{stem or 'x'}_{number}"
