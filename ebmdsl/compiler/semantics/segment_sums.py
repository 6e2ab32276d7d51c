"""Turning a sum of data over a segment, on a lattice's arc, into the difference of two running sums.

As written, `sum(x[u] for u in T if s <= u < t)` takes a table over s and t, and cubic time. As a difference it takes
two tables over one index (see running_sums.py), which the recurrence reads. Such a model computes in float64, since
the subtraction loses digits. It gives NaN after a summand that is infinite, or so large that later ones would be lost.
The listed arcs then take over, and they keep the written sum.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import implies, linear, lower_bound, range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.lattice.rules import Line, Rules
from ebmdsl.compiler.semantics.range_checks import without_proven_checks
from ebmdsl.compiler.semantics.running_sums import summed_range

_LONGEST_AS_WRITTEN = 64  # segments that are never longer do not repay float64
_LARGEST_RATIO = 2.0**40  # of a running sum to its next summand, which then keeps about four digits


def with_differences(rules: Rules) -> Rules:
    """The rules with each such sum replaced; the same object if they have none."""
    lines = tuple(map(_rewritten, rules.lines))
    is_same = all(new.energy is old.energy for new, old in zip(lines, rules.lines, strict=True))
    return rules if is_same else dataclasses.replace(rules, lines=lines)


def _rewritten(line: Line) -> Line:
    if not any(part.op == Op.SUM and len(part.free) > 1 for part in ex.parts(line.energy)):
        return line
    facts = [*(c for index in line.loops for c in range_conditions(ex.index(index), index.extent)), *line.conditions]
    return dataclasses.replace(line, energy=ex.rewrite(line.energy, functools.partial(_difference, facts)))


def _difference(facts: Sequence[Expr], total: Expr) -> Expr | None:
    """The same sum as a difference, wherever the facts hold; None for anything that is no sum over a segment."""
    if total.op != Op.SUM or total.kind != "real" or not total.is_fixed or len(total.free) < 2:
        return None
    index, extent, summand = total.data, _settled(facts, total.args[0]), total.args[1]
    summand = without_proven_checks(summand, [*facts, *range_conditions(ex.index(index), extent)])
    start, stop, summand = summed_range(index, extent, summand)
    reads = [part for part in ex.parts(summand) if part.op == Op.READ]
    if overflow.has_checks(extent) or overflow.has_checks(summand):
        return None
    if any(read.kind not in ("real", "int") for read in reads) or ex.feature_factor(total):
        return None
    # In `sum(x[s + u] for u in t - s)` the segment starts at s.
    forms = (linear(at) for read in reads for at in read.args)
    form = next((form for form in forms if form.get(ex.index(index)) == 1), {})
    moving = {
        atom: n for atom, n in form.items() if atom.op == Op.INDEX and _moves(atom.data) and atom.data is not index
    }
    shift = ex.total(ex.apply(Op.MULTIPLY, ex.const(n), atom) for atom, n in moving.items())
    summand = _collected(ex.substitute(summand, {index: ex.apply(Op.SUBTRACT, ex.index(index), shift)}))
    start, stop = (_collected(ex.apply(Op.ADD, _settled(facts, end), shift)) for end in (start, stop))
    first, length = lower_bound(facts, start), ex.apply(Op.SUBTRACT, stop, start)
    if (
        any(map(_moves, summand.free - {index}))
        or not (start.free and stop.free and 0 <= first < 2**31 and lower_bound(facts, length) >= 0)
        or lower_bound(facts, ex.apply(Op.NEGATIVE, length)) >= -_LONGEST_AS_WRITTEN
    ):
        return None
    summand = ex.choose(
        ex.apply(Op.LESS_EQUAL, ex.const(int(first)), ex.index(index)), _guarded(summand), ex.const(0.0)
    )
    summand = _unless_swamped(index, summand)
    return ex.apply(Op.SUBTRACT, *(ex.reduce(Op.SUM, index, summand, end) for end in (stop, start)))


def _unless_swamped(index: Index, summand: Expr) -> Expr:
    """The summand, but NaN where the sum of the earlier ones dwarfs both it and 1."""
    earlier = index.fresh()
    before = ex.reduce(Op.SUM, earlier, ex.substitute(summand, {index: ex.index(earlier)}), ex.index(index))
    limit = ex.product([ex.const(_LARGEST_RATIO), ex.apply(Op.ADD, ex.apply(Op.ABS, summand), ex.const(1.0))])
    return ex.choose(ex.apply(Op.LESS, limit, ex.apply(Op.ABS, before)), ex.const(math.nan), summand)


def _moves(index: Index) -> bool:
    """Whether the index runs along an axis whose length is no constant."""
    return index.extent.op != Op.CONST


def _settled(facts: Sequence[Expr], bound: Expr) -> Expr:
    """A MINIMUM or MAXIMUM as the one of its operands that the facts show it to be, if they do."""
    if bound.op in (Op.MINIMUM, Op.MAXIMUM):
        operands = [_settled(facts, arg) for arg in bound.args]
        for lesser, greater in (operands, operands[::-1]):
            if implies(facts, ex.apply(Op.LESS_EQUAL, lesser, greater)):
                return lesser if bound.op == Op.MINIMUM else greater
    return bound


def _collected(expr: Expr) -> Expr:
    """The expression without the indices that cancel in its sums of integers."""

    def rule(part: Expr) -> Expr | None:
        if part.kind != "int" or part.op not in (Op.ADD, Op.SUBTRACT) or part in (form := linear(part)):
            return None
        return ex.total(ex.apply(Op.MULTIPLY, ex.const(n), _collected(atom)) for atom, n in form.items())

    return ex.rewrite(expr, rule)


def _guarded(summand: Expr) -> Expr:
    """The summand with 0 for a read out of range. A running sum also passes places that lie in no segment."""

    def rule(part: Expr) -> Expr | None:
        if part.op != Op.READ:
            return None
        places = [_guarded(at) for at in part.args]
        pairs = [(at, axis) for at, axis in zip(places, part.data.axes, strict=True) if at.free]
        exists = ex.all_of([condition for at, axis in pairs for condition in range_conditions(at, axis.extent)])
        return ex.choose(exists, ex.read(part.data, *places), ex.cast(ex.ZERO, part.kind))

    return ex.rewrite(summand, rule)
