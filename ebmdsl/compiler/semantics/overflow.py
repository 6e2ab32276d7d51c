"""Which operations on integers could pass 64 bits, and the condition under which they do not.

Bounds follow from constants, the lengths of axes and the sizes of domains, so arithmetic on indices needs no check.
"""

import math
import weakref

import numpy as np

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.data.sparse_matrix import stored_entries

_LARGEST = 2**63 - 1
_LARGEST_INPUT, _LARGEST_LENGTH = 2**62 - 1, 2**31  # assumed of an integer in the data, and of an axis
# The test runs on real numbers, which may be rounded down.
_LARGEST_TESTED = 0.9999 * _LARGEST
_CAN_GROW = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.POWER, Op.LEFT_SHIFT, Op.SUM, Op.TO_INT)

PROBLEM = "a whole number passes 2^63, the most that 64 bits hold; compute it in real numbers, as in 1.0 * n * n"

_bounds: weakref.WeakKeyDictionary[Expr, float] = weakref.WeakKeyDictionary()
_has_risk: weakref.WeakKeyDictionary[Expr, bool] = weakref.WeakKeyDictionary()


def condition(expr: Expr) -> Expr | None:
    """What must hold for this operation's result to fit; None if it always does."""
    if not _may_overflow(expr):
        return None
    reals = [ex.cast(arg, "real") for arg in expr.args]
    if expr.op == Op.SUM:
        estimate = ex.reduce(Op.SUM, expr.data, reals[1], expr.args[0])
    elif expr.op == Op.LEFT_SHIFT:
        estimate = ex.apply(Op.TIMES, reals[0], ex.apply(Op.POWER, ex.const(2.0), reals[1]))
    else:
        estimate = reals[0] if expr.op == Op.TO_INT else ex.apply(expr.op, *reals)
    return ex.apply(Op.LESS, ex.apply(Op.ABS, estimate), ex.const(_LARGEST_TESTED))


def has_checks(expr: Expr) -> bool:
    """Whether evaluating it may report an error: for a read out of range, a failed condition or an overflow."""
    return expr.depends_on("check") or has_risk(expr)


def has_risk(expr: Expr) -> bool:
    """Whether any of its operations has a `condition`."""
    if expr not in _has_risk:
        _has_risk[expr] = _may_overflow(expr) or any(map(has_risk, expr.args))
    return _has_risk[expr]


def _may_overflow(expr: Expr) -> bool:
    return expr.kind == "int" and expr.op in _CAN_GROW and _unchecked_bound(expr) > _LARGEST


def _bound(expr: Expr) -> float:
    """A bound on the expression's absolute value, once its own check has passed."""
    if expr not in _bounds:
        _bounds[expr] = {"bool": 1, "real": math.inf}.get(expr.kind) or min(_unchecked_bound(expr), _LARGEST)
    return _bounds[expr]


def _unchecked_bound(expr: Expr) -> float:
    """A bound on the absolute value of this operation's result, given that its operands fit."""
    args = expr.args
    match expr.op:
        case Op.CONST:
            return abs(int(expr.data))
        case Op.INDEX:
            return _bound(expr.data.extent)
        case Op.SIZE | Op.EXTENT | Op.LABEL_COUNT | Op.LABEL_PLACE | Op.TEXT:
            return _LARGEST_LENGTH
        case Op.LOOKUP:
            return _LARGEST_INPUT
        case Op.READ | Op.VARIABLE:
            return _bound_of_elements(expr.data)
        case Op.TO_INT | Op.NEGATIVE | Op.ABS | Op.FLOOR | Op.FLOOR_DIVIDE | Op.RIGHT_SHIFT | Op.ENSURE | Op.WITHIN:
            return _bound(args[0])
        case Op.MOD | Op.MIN:
            return _bound(args[1])
        case Op.ADD | Op.SUBTRACT:
            return _bound(args[0]) + _bound(args[1])
        case Op.MULTIPLY | Op.SUM:
            return _bound(args[0]) * _bound(args[1])
        case Op.POWER:
            return max(_bound(args[0]), 1) ** min(_bound(args[1]), 64)  # type: ignore[no-any-return]
        case Op.LEFT_SHIFT:
            return _bound(args[0]) * 2 ** min(_bound(args[1]), 64)
        case Op.MINIMUM | Op.MAXIMUM | Op.IF:
            return max(map(_bound, args[-2:]))
        case Op.BITWISE_AND | Op.BITWISE_OR | Op.BITWISE_XOR:
            return 2 * max(map(_bound, args))
    return _LARGEST


def _bound_of_elements(array: ex.Stored) -> float:
    if array.role == "let":
        return _bound(array.content)
    if array.role in ("const", "literal"):
        return int(np.abs(stored_entries(array.content)).max(initial=0))
    return _LARGEST_INPUT if array.bound is None else _bound(array.bound)
