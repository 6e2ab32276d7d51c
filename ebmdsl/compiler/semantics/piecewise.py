"""Whether an energy is a quadratic with kinks and linear constraints, so that its minimum is a quadratic program.

A *kink* is the absolute value of an affine function of the real elements. A *constraint* is an affine function that
must not be negative, since the energy is inf there. closed_forms.py defines the other terms.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import SIGNS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.closed_forms import Part, Summand, expanded, row_of, summands_in, summed_inside
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop, Term

_MOST_PIECES = 64  # a sum of n absolute values has 2 ** n


@dataclass(frozen=True)
class PiecewiseForm:
    """The monomials of the quadratic, and of the affine function in each kink and each constraint.

    A kink's are multiplied by its weight, or are NaN if that is negative.
    """

    quadratic: Sequence[Part]
    kinks: Sequence[Part]
    constraints: Sequence[Part]


def piecewise_form(terms: Sequence[Term]) -> PiecewiseForm | None:
    """None unless the terms have a kink or a constraint, and join no real variable to a discrete one."""
    quadratic, kinks, constraints, numbers = list[Part](), list[Part](), list[Part](), itertools.count()
    for term in (term for term in terms if term.body.depends_on("continuous")):
        finite, required = _without_constraints(unchecked(term.body))
        body = ex.rewrite(finite, _as_absolute_value)
        smooth = ex.rewrite(body, lambda part: ex.const(0.0) if _is_kink(part) else None)
        monomials, found = expanded(smooth), _kinks(body)
        if term.scope or term.totals or monomials is None or found is None:
            return None
        quadratic += [Part(term, summed_inside(monomial)) for monomial in monomials if monomial.reads]
        for kink in found:
            weight = ex.choose(ex.apply(Op.LESS, kink.weight, ex.ZERO), ex.const(math.nan), kink.weight)
            kinks += row_of(term, kink, weight, next(numbers))
        for constraint in required:
            constraints += row_of(term, constraint, constraint.weight, next(numbers))
    has_rows = any(part.monomial.reads for part in (*kinks, *constraints))
    return PiecewiseForm(quadratic, kinks, constraints) if has_rows else None


def _without_constraints(energy: Expr) -> tuple[Expr, list[Summand]]:
    """The energy where some constraints hold, and those constraints."""
    if energy.op == Op.IF and energy.args[0].depends_on("continuous"):
        test, *branches = energy.args
        for truth, (kept, other) in ((True, branches), (False, branches[::-1])):
            if ex.is_const(other, math.inf) and (required := _constraints(test, truth)) is not None:
                finite, further = _without_constraints(kept)
                return finite, required + further
    return energy, []


def _constraints(condition: Expr, truth: bool) -> list[Summand] | None:
    """Constraints that hold where the condition has this value; None if that set is no polyhedron.

    What reads no real variable is left out, since no point can change it.
    """
    op, args = condition.op, condition.args
    if not condition.depends_on("continuous"):
        return []
    if op == Op.LOGICAL_NOT:
        return _constraints(args[0], not truth)
    if op in (Op.LESS, Op.LESS_EQUAL):
        pieces = _pieces(ex.apply(Op.SUBTRACT, *args), -1 if truth else 1)
        return None if pieces is None else [Summand(loops, ex.ONE, affine) for loops, affine in pieces]
    if op != Op.IF:
        return None
    # `and` and `or` arrive as choices. Where the test has one value, the other branch must not fail.
    test, *branches = args
    cases = list(zip((True, False), branches, strict=True))
    if not test.depends_on("continuous"):
        guarded = [(_is(test, value), _constraints(branch, truth)) for value, branch in cases]
    elif not any(branch.depends_on("continuous") for branch in branches):
        may_fail = [(value, branch) for value, branch in cases if not ex.is_const(branch, truth)]
        guarded = [(_is(branch, not truth), _constraints(test, not value)) for value, branch in may_fail]
    elif failing := [value for value, branch in cases if ex.is_const(branch, not truth)]:
        guarded = [(ex.ONE, _constraints(test, not failing[0])), (ex.ONE, _constraints(branches[failing[0]], truth))]
    else:
        return None
    if any(found is None for _, found in guarded):
        return None
    return [
        Summand(each.loops, ex.apply(Op.TIMES, guard, each.weight), each.affine)
        for guard, found in guarded
        for each in found or ()
    ]


def _is(condition: Expr, truth: bool) -> Expr:
    return condition if truth else ex.apply(Op.LOGICAL_NOT, condition)


def _pieces(expr: Expr, sign: int) -> list[tuple[tuple[Loop, ...], Expr]] | None:
    """Affine functions, each for every turn of some loops, whose minimum is `sign * expr`; None if there are none."""
    op, args = expr.op, expr.args
    if _is_affine(expr):
        return [((), expr if sign > 0 else ex.apply(Op.NEGATIVE, expr))]
    if op == Op.MIN and sign > 0 and args[0].is_fixed:
        inner = _pieces(args[1], sign)
        return inner and [((Loop(expr.data, args[0]), *loops), affine) for loops, affine in inner]
    if op in SIGNS:
        operands = [(arg, sign * own) for arg, own in zip(args, SIGNS[op], strict=True)]
    elif op == Op.ABS and sign < 0:
        operands = [(args[0], 1), (args[0], -1)]
    elif op == (Op.MINIMUM if sign > 0 else Op.MAXIMUM):
        operands = [(arg, sign) for arg in args]
    else:
        return None
    found = [pieces for operand in operands if (pieces := _pieces(*operand)) is not None]
    if len(found) < len(operands) or math.prod(map(len, found)) > _MOST_PIECES:
        return None
    if op not in (Op.ADD, Op.SUBTRACT):
        return [piece for pieces in found for piece in pieces]
    if all(any(loops for loops, _ in pieces) for pieces in found):  # that would list every pair of turns
        return None
    return [(a + b, ex.apply(Op.ADD, left, right)) for (a, left), (b, right) in itertools.product(*found)]


def _as_absolute_value(expr: Expr) -> Expr | None:
    """A rule for `rewrite` that writes relu, minimum and maximum of affine functions through abs."""
    if expr.op not in (Op.RELU, Op.MINIMUM, Op.MAXIMUM) or not expr.depends_on("continuous"):
        return None
    first, second = (*expr.args, ex.ZERO)[:2]
    kink = ex.apply(Op.ABS, ex.apply(Op.SUBTRACT, first, second))
    total = ex.apply(Op.SUBTRACT if expr.op == Op.MINIMUM else Op.ADD, ex.apply(Op.ADD, first, second), kink)
    return ex.apply(Op.DIVIDE, total, ex.const(2)) if _is_kink(kink) else expr


def _is_kink(expr: Expr) -> bool:
    return expr.op == Op.ABS and expr.depends_on("continuous") and _is_affine(expr.args[0])


def _is_affine(expr: Expr) -> bool:
    return (monomials := expanded(expr)) is not None and all(len(monomial.reads) < 2 for monomial in monomials)


def _kinks(expr: Expr) -> list[Summand] | None:
    """The absolute values in an expression; None unless it is linear in them."""
    if _is_kink(expr):
        return [Summand((), ex.ONE, expr.args[0])]
    return summands_in(expr, _kinks) if any(map(_is_kink, ex.parts(expr))) else []
