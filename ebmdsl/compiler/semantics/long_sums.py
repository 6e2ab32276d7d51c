"""Reductions over variables inside a function, such as `sum(y) == 1`, which tie all those variables together.

A short one is *unrolled*: replaced by its items, so that one table holds it. A long sum of integers becomes a chain of
hidden variables, its *running totals*. A *guard* is an `if` whose condition the data alone decides.
"""

import math

from ebmdsl.compiler.operations import REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import linear
from ebmdsl.compiler.semantics.expr import Expr

# Up to a table of 2^this entries, writing the reduction out is the best way.
_SMALL_BITS = 12
_MOST_UNROLLED = 26  # items of a reduction
_LARGEST_MODULUS = 64
# log2 of the number of values that a variable is taken to have where the data decides it.
_UNKNOWN_BITS = 4


def spans_variables(expr: Expr) -> bool:
    """Whether it is a reduction whose own index picks the elements of variables that it reads."""
    return expr.op in REDUCTIONS and any(p.op == Op.VARIABLE and expr.data in p.free for p in ex.parts(expr))


def can_unroll(reduction: Expr) -> bool:
    """Whether the reduction has a constant length that is short enough to write out."""
    return reduction.args[0].op == Op.CONST and reduction.args[0].data <= _MOST_UNROLLED


def is_small(reduction: Expr) -> bool:
    """Whether one small table holds it."""
    return _table_bits(reduction) <= _SMALL_BITS


def _table_bits(expr: Expr) -> float:
    """log2 of the number of entries in a table over the variables that it reads; inf if it cannot be unrolled."""
    if spans_variables(expr):
        return expr.args[0].data and expr.args[0].data * _table_bits(expr.args[1]) if can_unroll(expr) else math.inf
    if expr.op == Op.VARIABLE:
        return math.log2(expr.data.bound.data) if expr.data.bound.op == Op.CONST else _UNKNOWN_BITS
    return sum(_table_bits(arg) for arg in expr.args if arg.depends_on("variable"))


def skips_variables(reduction: Expr) -> bool:
    """Whether a guard decides, at each step, if a variable is read."""
    guards = (part for part in ex.parts(reduction) if part.op == Op.IF and part.args[0].is_fixed)
    return any(reduction.data in guard.args[0].free and guard.depends_on("variable") for guard in guards)


def is_countable(reduction: Expr) -> bool:
    """Whether running totals can hold it."""
    return reduction.op == Op.SUM and reduction.kind == "int" and not reduction.depends_on("param")


def modulus_of(total: Expr, body: Expr) -> int:
    """The number whose remainder is all that the body needs of the total, or 0."""
    found: set[int] = set()

    def hide_remainder(part: Expr) -> Expr | None:
        if part.op not in (Op.MOD, Op.BITWISE_AND) or part.kind != "int" or part.args[1].op != Op.CONST:
            return None
        form, number = linear(part.args[0]), part.args[1].data
        is_hidden = any(total in ex.parts(atom) for atom in form if atom is not total)
        if total not in form or is_hidden or (part.op == Op.BITWISE_AND and number != 1):
            return None
        found.add(abs(number) if part.op == Op.MOD else 2)
        return ex.node(Op.QUERY, "int")  # a placeholder that does not hold the total

    is_needed_in_full = total in ex.parts(ex.rewrite(body, hide_remainder))
    return 0 if is_needed_in_full or math.lcm(*found) > _LARGEST_MODULUS else math.lcm(*found)
