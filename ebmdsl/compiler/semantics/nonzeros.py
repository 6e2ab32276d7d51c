"""Finding the loops that only the nonzero entries of a constant matrix survive, as in `for n in N if checks[m, n]`.

A term's *steps* are its nested loops and the conditions between them. Such a loop need visit only those entries.
"""

from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.boxes import Range
from ebmdsl.compiler.semantics.expr import Expr


def _matrix_reads(expr: Expr) -> list[Expr]:
    """The reads of given matrices of numbers, at indices that need no check."""
    reads = (part for part in ex.parts(expr) if part.op == Op.READ and part.data.role == "const")
    return [read for read in reads if len(read.args) == 2 and read.kind != "text" and not read.depends_on("check")]


def _vanishes_with(expr: Expr, read: Expr) -> bool:
    """Whether an integer or a condition is 0, or false, wherever the read is."""
    return _is_zero(ex.rewrite(expr, {read: ex.cast(ex.ZERO, read.kind)}.get))


def _is_zero(expr: Expr, depth: int = 8) -> bool:
    if expr.op == Op.CONST or expr.kind == "real" or not depth:  # 0 times a real number may be NaN
        return ex.is_const(expr, 0)
    if expr.op == Op.IF:
        test, then, otherwise = expr.args  # `a and b` is b if a else a
        return _is_zero(then, depth - 1) and (test is ex.cast(otherwise, "bool") or _is_zero(otherwise, depth - 1))
    return expr.op in (Op.MULTIPLY, Op.BITWISE_AND, Op.TO_INT) and any(_is_zero(arg, depth - 1) for arg in expr.args)


def nonzero_conditions(summand: Expr) -> list[Expr]:
    """Conditions without which an integer, such as `checks[m, n] * bit[n]`, is 0."""
    reads = [] if summand.depends_on("check") else _matrix_reads(summand)
    return [ex.cast(read, "bool") for read in reads if read.is_fixed and _vanishes_with(summand, read)]


def deciding_read(loop: Range, later: Sequence[Range | Expr]) -> tuple[Expr, int] | None:
    """A read that must not be 0 for a turn of the loop to pass the `later` steps, and its axis that the loop covers."""
    index = ex.index(loop.index)
    for condition in later:
        if isinstance(condition, Range) or condition.depends_on("check"):
            break  # a turn that is skipped must not have reported an error
        for read in _matrix_reads(condition):
            axes = [axis for axis, arg in enumerate(read.args) if loop.index in arg.free]
            if len(axes) != 1 or read.args[axes[0]] is not index:
                continue
            is_whole = ex.is_const(loop.start, 0) and loop.stop is read.data.axes[axes[0]].extent
            is_line = read.args[1 - axes[0]].op == Op.INDEX and read.free <= condition.free
            if is_whole and is_line and _vanishes_with(condition, read):
                return read, axes[0]
    return None
