"""Linear conditions on indices: a normal form, solving for an index, and the bounds of loops.

An *inequality* is a linear form (`semantics/affine.py`) that is at least 0. A *number* is an integer that no index
affects, such as a size.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from ebmdsl.compiler.operations import COMPARISONS, Op
from ebmdsl.compiler.semantics import affine
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import Form, implies, is_possible, linear, range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index

_LINEAR = (Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.MULTIPLY)
_REMEMBERED_PROOFS = 4096


def expression(form: Form) -> Expr:
    """The form as an expression, which is the same whatever the order of its atoms."""
    total = ex.ZERO
    for atom, multiple in sorted(form.items(), key=lambda item: (item[0] is ex.ONE, item[1] < 0, repr(item[0]))):
        op = Op.ADD if multiple > 0 else Op.SUBTRACT
        total = ex.apply(op, total, ex.apply(Op.MULTIPLY, ex.const(abs(multiple)), atom))
    return total


def simplified(expr: Expr) -> Expr:
    """The expression with each sum of integers collected, so that t - 1 + 1 is t."""

    def collected(part: Expr) -> Expr | None:
        is_sum = part.kind == "int" and part.op in _LINEAR and not part.depends_on("check")
        return expression(linear(part)) if is_sum and all(atom.op not in _LINEAR for atom in linear(part)) else None

    return ex.rewrite(expr, collected)


def replaced(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    """`ex.substitute`, and then `simplified`."""
    return expr if expr.free.isdisjoint(values) else simplified(ex.substitute(expr, values))


def minus(first: Expr, second: Expr) -> Expr:
    """The simplified difference of two integers."""
    return simplified(ex.apply(Op.SUBTRACT, first, second))


def plus(first: Expr, second: Expr) -> Expr:
    """The simplified sum of two integers."""
    return simplified(ex.apply(Op.ADD, first, second))


def multiple_of(position: Expr, index: Index) -> int | None:
    """The index's coefficient in an integer; None unless the integer is linear in it."""
    form = linear(position)
    multiple = form.pop(ex.index(index), 0)
    return None if any(index in atom.free for atom in form) else multiple


def slack(condition: Expr) -> Expr | None:
    """`affine.slack`, simplified."""
    return None if (value := affine.slack(condition)) is None else simplified(value)


def _at_least_zero(value: Expr) -> Expr:
    form = linear(value)
    lesser, greater = ({atom: sign * n for atom, n in form.items() if sign * n > 0} for sign in (-1, 1))
    return ex.apply(Op.LESS_EQUAL, expression(lesser), expression(greater))


def normalised(conditions: Iterable[Expr]) -> tuple[Expr, ...]:
    """Conditions with the same conjunction, as far as possible inequalities of one form, and with no repeats."""
    return tuple(dict.fromkeys(part for c in conditions for part in _conjuncts(c) if part is not ex.TRUE))


def _conjuncts(condition: Expr) -> list[Expr]:
    op, args = condition.op, condition.args
    if op == Op.IF and args[2] is ex.FALSE:
        return _conjuncts(args[0]) + _conjuncts(args[1])
    if op == Op.EQUAL and args[0].kind == "int":
        return [_at_least_zero(minus(*args)), _at_least_zero(minus(*args[::-1]))]
    if (value := slack(condition)) is None:
        return [condition]
    for atom, multiple in linear(value).items():
        if atom.op == Op.ABS and multiple == -1:  # a band, as in abs(t - s) <= 10
            signed = (atom.args[0], ex.apply(Op.NEGATIVE, atom.args[0]))
            return [part for x in signed for part in _conjuncts(ex.apply(Op.LESS_EQUAL, x, plus(value, atom)))]
    return [_at_least_zero(value)]


def ranges(indices: Iterable[Index]) -> tuple[Expr, ...]:
    """The conditions that each index is in its range."""
    return normalised(condition for index in indices for condition in range_conditions(ex.index(index), index.extent))


@functools.lru_cache(_REMEMBERED_PROOFS)
def follows(facts: tuple[Expr, ...], condition: Expr) -> bool:
    """True only if the condition holds wherever the facts do."""
    return condition in facts or implies(facts, condition)


def can_hold(conditions: Sequence[Expr]) -> bool:
    """False only if the conditions contradict each other."""
    return ex.FALSE not in conditions and is_possible(conditions)


def solve(places: Mapping[Index, Expr], unknowns: Sequence[Index]) -> tuple[dict[Index, Expr], list[Expr]] | None:
    """Values for some of the `unknowns` that make each index equal to its place, and the conditions that remain.

    No place may read the keys of `places`. Returns None if a place has unknowns, but is not one of them plus the rest.
    """
    values: dict[Index, Expr] = {}
    conditions = []
    for index, given in places.items():
        place = replaced(given, values)
        candidates = [unknown for unknown in unknowns if unknown in place.free]
        solvable = [unknown for unknown in candidates if multiple_of(place, unknown) in (1, -1)]
        if not candidates:
            conditions.append(ex.apply(Op.EQUAL, ex.index(index), place))
        elif not solvable:
            return None
        else:
            unknown, gap = solvable[0], minus(ex.index(index), place)
            value = (plus if multiple_of(place, unknown) == 1 else minus)(ex.index(unknown), gap)
            values = {other: replaced(known, {unknown: value}) for other, known in values.items()} | {unknown: value}
    return values, conditions


def is_number(expr: Expr) -> bool:
    """Whether it is an integer that no index affects, and that is neither a constant nor a sum of others."""
    is_leaf = expr.kind == "int" and not expr.free and expr.op != Op.CONST
    return is_leaf and linear(expr) == {expr: 1} and not _reads_operand(expr)


def _reads_operand(expr: Expr) -> bool:
    return any(part.op == Op.READ and part.data.content is OPERAND for part in ex.parts(expr))


# The `content` of every array that generated code is given.
OPERAND = "an operand of a recurrence"


def is_linear(expr: Expr) -> bool:
    """Whether an integer is a sum of multiples of indices and numbers, or a boolean is made of comparisons of such."""
    if expr.kind == "int":
        return all(atom.op in (Op.CONST, Op.INDEX) or is_number(atom) for atom in linear(expr))
    is_logic = expr.op in (Op.CONST, Op.IF, Op.LOGICAL_NOT, *COMPARISONS)
    return expr.kind == "bool" and is_logic and all(map(is_linear, expr.args))


def necessary(conditions: Sequence[Expr], facts: Sequence[Expr], may_prove: Callable[[Expr], bool]) -> list[Expr]:
    """The conditions less those that follow from the facts, and from the others that `may_prove` accepts."""
    kept = list(conditions)
    for condition in reversed(conditions):
        if follows((*facts, *(other for other in kept if other is not condition and may_prove(other))), condition):
            kept.remove(condition)
    return kept
