"""Recognising a running sum: one whose summands are the same wherever it stands, and only their number varies.

`sum(x[u] for u in t)`, for each t, takes quadratic time as it is written, and linear time as a prefix sum.
"""

from typing import NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.boxes import Range, with_ranges
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop


class Prefix(NamedTuple):
    """The sum of the `summand` over the first `length` values of the sum's index. The length may be negative."""

    length: Expr
    summand: Expr


def summed_range(index: Index, extent: Expr, summand: Expr) -> tuple[Expr, Expr, Expr]:
    """The start and the stop of a sum, which take in the bounds of any `if`; and what is left of the summand."""
    if summand.op != Op.IF or not ex.is_const(summand.args[2], 0):
        return ex.ZERO, extent, summand
    narrowed, *others = with_ranges([Loop(index, extent), summand.args[0]])
    assert isinstance(narrowed, Range)
    conditions = [condition for condition in others if isinstance(condition, Expr)]
    return narrowed.start, narrowed.stop, ex.choose(ex.all_of(conditions), *summand.args[1:])


def as_prefix(total: Expr) -> Prefix | None:
    """A SUM whose first or last summands other indices pick, by its extent or a condition; None for any other."""
    start, stop, summand = summed_range(index := total.data, *total.args)
    if bool(start.free) == bool(stop.free):
        return None
    # A suffix is a prefix from the other end.
    op, first = (Op.SUBTRACT, ex.apply(Op.SUBTRACT, stop, ex.ONE)) if start.free else (Op.ADD, start)
    summand = ex.substitute(summand, {index: ex.apply(op, first, ex.index(index))})
    return Prefix(ex.apply(Op.SUBTRACT, stop, start), summand)
