"""Turning a term's conditions into the bounds of its loops, so that no instance has to be listed and then dropped.

A term's *steps* are its nested loops and the conditions between them. `for t in T` with the condition `0 <= t - 1`
becomes the range from 1 to T. Steps that are all ranges, none of which depends on another's index, are a *box*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import Form, difference, implies, linear, slack
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop, Step

_BOUND_ATOMS = (Op.CONST, Op.INDEX, Op.SIZE, Op.EXTENT, Op.LABEL_COUNT)
_LARGEST_MULTIPLE = 1 << 20  # so that no bound can overflow


@dataclass(frozen=True)
class Range:
    """A loop of `index` from `start` to just below `stop`. It is empty where `stop` is the lesser."""

    index: Index
    start: Expr
    stop: Expr

    @property
    def extent(self) -> Expr:
        """`stop - start`, which may be negative."""
        if ex.is_const(self.start, 0):
            return self.stop
        return _expression(linear(ex.apply(Op.SUBTRACT, self.stop, self.start)))


def with_ranges(steps: Sequence[Step]) -> list[Range | Expr]:
    """Steps with the same instances in the same order, in which each bound has moved from a condition to its loop."""
    result: list[Range | Expr] = []
    can_move = True  # a bound must not skip an instance at which an earlier step would have reported an error
    for step in steps:
        if isinstance(step, Loop):
            result.append(Range(step.index, ex.ZERO, step.extent))
            can_move &= not overflow.has_checks(step.extent)
            continue
        can_move &= not overflow.has_checks(step)
        kept = [part for part in _conjuncts(step) if not (can_move and _narrow(result, part))]
        result += [ex.all_of(kept)] if kept else []
    return result


def box_of(steps: Sequence[Step]) -> list[Range] | None:
    """The ranges of steps that are a box whose bounds read only sizes and constants; otherwise None."""
    narrowed = with_ranges(steps)
    ranges = [step for step in narrowed if isinstance(step, Range)]
    bounds = [bound for each in ranges for bound in (each.start, each.stop)]
    is_box = len(ranges) == len(narrowed) and all(bound.is_structural and not bound.free for bound in bounds)
    return ranges if is_box else None


def _conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == Op.IF and condition.args[2] is ex.FALSE:
        return _conjuncts(condition.args[0]) + _conjuncts(condition.args[1])
    return [condition]


def _narrow(steps: list[Range | Expr], condition: Expr) -> bool:
    """Narrows the innermost range whose index the condition reads, if the condition bounds it. Says whether it did."""
    form = {} if (value := slack(condition)) is None else linear(value)
    if not all(atom.op in _BOUND_ATOMS and abs(multiple) < _LARGEST_MULTIPLE for atom, multiple in form.items()):
        return False
    for place, step in reversed(list(enumerate(steps))):
        if isinstance(step, Range) and (multiple := form.pop(ex.index(step.index), 0)):
            if multiple == 1:
                start = _expression({atom: -other for atom, other in form.items()})
                steps[place] = Range(step.index, _extreme(Op.MAXIMUM, step.start, start), step.stop)
            elif multiple == -1:
                stop = _expression(form | {ex.ONE: form.get(ex.ONE, 0) + 1})
                steps[place] = Range(step.index, step.start, _extreme(Op.MINIMUM, step.stop, stop))
            return abs(multiple) == 1
    return False


def _extreme(op: Op, first: Expr, second: Expr) -> Expr:
    """The MINIMUM or MAXIMUM of two bounds, which is just one of them where their order is known."""
    if (gap := difference(first, second)) is not None:
        return first if (gap <= 0) == (op == Op.MINIMUM) else second
    for lesser, greater in ((first, second), (second, first)):
        if implies([], ex.apply(Op.LESS_EQUAL, lesser, greater)):
            return lesser if op == Op.MINIMUM else greater
    return ex.apply(op, first, second)


def _expression(form: Form) -> Expr:
    total = ex.ZERO
    for atom, multiple in sorted(form.items(), key=lambda item: (item[0] is ex.ONE, item[1] < 0)):
        op = Op.ADD if multiple > 0 else Op.SUBTRACT
        total = ex.apply(op, total, ex.apply(Op.MULTIPLY, ex.const(abs(multiple)), atom))
    return total
