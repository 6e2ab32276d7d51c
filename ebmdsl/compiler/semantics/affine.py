"""Reasoning about indices: linear forms, and whether conditions on them can hold together.

An *atom* is an expression that a linear form treats as an unknown, such as an index or a size.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from ebmdsl.compiler.operations import COMPARISONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr

# Integer multiples of expressions that are not themselves linear; the key ONE holds the constant.
Form = dict[Expr, int]
# Forms that are all at least 0.
_System = list[Form]
_MOST_CASES = 256  # bounds the systems of a disjunction, and the inequalities that eliminating one atom adds


def linear(expr: Expr) -> Form:
    """An integer expression as a linear form."""
    if expr.op == Op.CONST:
        return _combine({}, {ex.ONE: 1}, int(expr.data))
    if expr.op == Op.WITHIN:
        return linear(expr.args[0])
    if expr.op in (Op.ADD, Op.SUBTRACT):
        return _combine(linear(expr.args[0]), linear(expr.args[1]), 1 if expr.op == Op.ADD else -1)
    if expr.op == Op.NEGATIVE:
        return _combine({}, linear(expr.args[0]), -1)
    if expr.op == Op.MULTIPLY:
        for scale, other in (expr.args, expr.args[::-1]):
            if scale.op == Op.CONST:
                return _combine({}, linear(other), scale.data)
    return {unchecked(expr): 1}


def unchecked(expr: Expr) -> Expr:
    """The expression without its checks of ranges and conditions."""
    return ex.rewrite(expr, lambda part: unchecked(part.args[0]) if part.op in (Op.WITHIN, Op.ENSURE) else None)


def _combine(first: Form, second: Form, scale: int) -> Form:
    """`first + scale * second`."""
    total = first.copy()
    for atom, multiple in second.items():
        if combined := total.get(atom, 0) + scale * multiple:
            total[atom] = combined
        else:
            total.pop(atom, None)
    return total


def difference(a: Expr, b: Expr) -> int | None:
    """a - b, where that is a constant."""
    form = _combine(linear(a), linear(b), -1)
    return form.get(ex.ONE, 0) if set(form) <= {ex.ONE} else None


def slack(condition: Expr) -> Expr | None:
    """An integer that is at least 0 exactly where the condition holds; None if it is no inequality."""
    is_negated = condition.op == Op.LOGICAL_NOT
    comparison = condition.args[0] if is_negated else condition
    if comparison.op not in (Op.LESS, Op.LESS_EQUAL) or comparison.args[0].kind != "int":
        return None
    lesser, greater = comparison.args[::-1] if is_negated else comparison.args
    is_strict = (comparison.op == Op.LESS) != is_negated
    return ex.apply(Op.SUBTRACT, ex.apply(Op.SUBTRACT, greater, lesser), ex.const(int(is_strict)))


def neighbour_step(first: Expr, second: Expr) -> tuple[int, int] | None:
    """The axis along which two elements of one variable are neighbours, and +1 if the second is later."""
    if first.data is not second.data:
        return None
    gaps = [(axis, difference(b, a)) for axis, (a, b) in enumerate(zip(first.args, second.args, strict=True))]
    moves = [(axis, gap) for axis, gap in gaps if gap != 0]
    return (moves[0][0], moves[0][1]) if len(moves) == 1 and moves[0][1] in (1, -1) else None


def lags_along_axis(reads: Sequence[Expr]) -> tuple[int, tuple[int, ...]] | None:
    """For several elements of one variable at fixed distances along one axis: the axis, and how far each lies before
    the last. None for any other reads."""
    if len(reads) < 2 or any(read.data is not reads[0].data for read in reads):
        return None
    gaps = [[difference(first, read.args[axis]) for read in reads] for axis, first in enumerate(reads[0].args)]
    moving = [axis for axis, along in enumerate(gaps) if set(along) != {0}]
    lags = [gap for axis in moving for gap in gaps[axis] if gap is not None]
    is_window = len(moving) == 1 and len(set(lags)) == len(reads)
    return (moving[0], tuple(lag - min(lags) for lag in lags)) if is_window else None


def range_conditions(position: Expr, extent: Expr) -> list[Expr]:
    """`0 <= position` and `position < extent`."""
    position = position.args[0] if position.op == Op.WITHIN else position
    return [ex.apply(Op.LESS_EQUAL, ex.ZERO, position), ex.apply(Op.LESS, position, extent)]


def is_possible(conditions: Iterable[Expr]) -> bool:
    """False only if the conditions cannot all hold, whatever the sizes and the data."""
    return any(_is_feasible(system) for system in _systems(conditions))


def lower_bound(known: Iterable[Expr], value: Expr) -> float:
    """A whole number that an integer is at least, wherever the conditions hold; -inf if none was found."""
    if set(form := linear(value)) <= {ex.ONE}:
        return form.get(ex.ONE, 0)
    bounds = []
    for system in _systems(known):
        # INF is no atom of an integer, so it can stand for an unknown that is at least the value.
        left = _eliminated([*system, _combine({ex.INF: 1}, form, -1)], but=ex.INF)
        if all(ex.INF in each or each.get(ex.ONE, 0) >= 0 for each in left):
            found = [-(each.get(ex.ONE, 0) // each[ex.INF]) for each in left if ex.INF in each]
            bounds.append(max(found, default=-math.inf))
    return min(bounds, default=math.inf)


def _systems(conditions: Iterable[Expr]) -> list[_System]:
    systems: list[_System] = [[]]
    for condition in conditions:
        systems = _both(systems, _cases(condition, True))
    return systems


def implies(known: Sequence[Expr], condition: Expr) -> bool:
    """True only if the condition holds whenever the known ones do. False may mean that no proof was found."""
    return not is_possible([*known, ex.apply(Op.LOGICAL_NOT, condition)])


def _both(first: list[_System], second: list[_System]) -> list[_System]:
    """The conjunction of two disjunctions of systems."""
    if len(first) * len(second) > _MOST_CASES:
        return first  # forgetting a condition errs towards "possible"
    return [a + b for a, b in itertools.product(first, second)]


def _cases(condition: Expr, holds: bool) -> list[_System]:
    """Systems of inequalities, one of which is true whenever the condition has the value `holds`."""
    op, args = condition.op, condition.args
    if op == Op.CONST:
        return [[]] if condition.data == holds else []
    if op == Op.LOGICAL_NOT:
        return _cases(args[0], not holds)
    if op == Op.IF and condition.is_fixed:
        cases = _both(_cases(args[0], True), _cases(args[1], holds))
        cases += _both(_cases(args[0], False), _cases(args[2], holds))
        return cases if len(cases) <= _MOST_CASES else [[]]
    if op not in COMPARISONS or args[0].kind != "int":
        # Any other condition is an atom of its own: at least 1 if it holds, and at most 0 if not.
        return [[{condition: 1, ex.ONE: -1} if holds else {condition: -1}]]
    gap = _combine(linear(args[1]), linear(args[0]), -1)
    at_most, at_least = gap, _combine({}, gap, -1)
    below, above = _combine(at_most, {ex.ONE: 1}, -1), _combine(at_least, {ex.ONE: 1}, -1)
    if op in (Op.LESS, Op.LESS_EQUAL):
        return [[(below if holds else at_least) if op == Op.LESS else (at_most if holds else above)]]
    return [[at_most, at_least]] if (op == Op.EQUAL) == holds else [[below], [above]]


def _known_bounds(atom: Expr) -> _System:
    """What always holds of an atom: a length is never negative, and a remainder is below its divisor."""
    if atom.op == Op.MOD and (atom.args[1].op == Op.SIZE or (atom.args[1].op == Op.CONST and atom.args[1].data > 0)):
        return [{atom: 1}, _combine(linear(atom.args[1]), {atom: 1, ex.ONE: 1}, -1)]
    return [{atom: 1}] if atom.op in (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT) else []


def _is_feasible(system: _System) -> bool:
    return all(form.get(ex.ONE, 0) >= 0 for form in _eliminated(system))


def _eliminated(system: _System, but: Expr | None = None) -> _System:
    """What follows from the system for just one atom, or for none, by Fourier-Motzkin elimination."""
    system = system + [bound for atom in _atoms(system) for bound in _known_bounds(atom)]
    for atom in (atom for atom in _atoms(system) if atom is not but):
        lower = [form for form in system if form.get(atom, 0) > 0]
        upper = [form for form in system if form.get(atom, 0) < 0]
        system = [form for form in system if atom not in form]
        if len(lower) * len(upper) <= _MOST_CASES:
            system += [_combine(_combine({}, a, -b[atom]), b, a[atom]) for a in lower for b in upper]
    return system


def _atoms(system: _System) -> list[Expr]:
    return [atom for atom in dict.fromkeys(itertools.chain(*system)) if atom is not ex.ONE]
