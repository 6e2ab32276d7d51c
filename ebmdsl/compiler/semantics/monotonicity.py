"""Whether a loss rises or falls with each of its queries, which decides the side from which to bound them.

A *query* is a reduction of the energy, such as `softmin(E over all)`. Approximate inference bounds a soft minimum from
the side that can only raise the loss.
"""

import dataclasses
import functools
import math

from ebmdsl.compiler.operations import REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula
from ebmdsl.program.program import Query

_RISING = (Op.TO_REAL, Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIGMOID, Op.SOFTPLUS, Op.RELU, Op.FLOOR, Op.SIGN)
# How an operation moves with each argument. An argument that is not listed may move it either way.
_SIGNS: dict[Op, dict[int, int]] = {
    **{op: {0: 1} for op in (*_RISING, Op.ENSURE)},
    **{op: {0: 1, 1: 1} for op in (Op.ADD, Op.MINIMUM, Op.MAXIMUM, Op.LOGADDEXP)},
    **{op: {1: 1} for op in REDUCTIONS},
    Op.SUBTRACT: {0: 1, 1: -1},
    Op.NEGATIVE: {0: -1},
    Op.IF: {1: 1, 2: 1},
}
_NEVER_NEGATIVE = (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT, Op.EXP, Op.SQRT, Op.SIGMOID, Op.SOFTPLUS, Op.RELU, Op.ABS)


def signed_queries(loss: Formula) -> tuple[Query, ...]:
    """The loss's queries, where each soft minimum has the sign of the loss's slope for it, if that is sure."""

    @functools.cache
    def signs(expr: Expr, query: Query) -> frozenset[int]:
        """The sign of the slope along each path from the expression to the query; 0 where it is not sure."""
        if expr.op == Op.QUERY or not expr.depends_on("query"):
            return frozenset([1] if expr.op == Op.QUERY and expr.data == query else [])
        inner = [(slope_sign(expr, slot), signs(arg, query)) for slot, arg in enumerate(expr.args)]
        return frozenset(outer * sign for outer, found in inner for sign in found)

    def signed(query: Query) -> Query:
        found = signs(loss.body, query)
        is_sum = query.beta < math.inf and query.over in ("all", "truth") and not query.mean_of
        return dataclasses.replace(query, sign=min(found)) if is_sum and len(found) == 1 else query

    return tuple(map(signed, loss.queries))


def slope_sign(expr: Expr, slot: int) -> int:
    """Of the expression's slope for one argument; 0 if it is not sure."""
    if expr.op in (Op.MULTIPLY, Op.TIMES) or (expr.op == Op.DIVIDE and slot == 0):
        return _value_sign(expr.args[1 - slot])
    if expr.op == Op.POWER and slot == 0 and _value_sign(expr.args[0]) > 0:
        return _value_sign(expr.args[1])
    return _SIGNS.get(expr.op, {}).get(slot, 0)


def is_even_power(expr: Expr) -> bool:
    """Whether it is a power with a constant, positive and even exponent."""
    return expr.op == Op.POWER and (exponent := expr.args[1]).op == Op.CONST and exponent.data > 0 == exponent.data % 2


@functools.lru_cache(maxsize=1024)
def _value_sign(expr: Expr) -> int:
    """1 if it is never negative, -1 if it is never positive, and 0 if that is not sure."""
    if expr.op == Op.CONST:
        return 1 if expr.data >= 0 else -1
    if expr.op in _NEVER_NEGATIVE or is_even_power(expr):
        return 1
    if expr.op == Op.READ and expr.data.role == "let":
        return _value_sign(ex.let_body(expr))
    if expr.op not in (Op.TO_REAL, Op.NEGATIVE, Op.MULTIPLY, Op.DIVIDE, Op.ADD, Op.MAXIMUM):
        return 0
    signs = [_value_sign(arg) for arg in expr.args]
    if expr.op in (Op.ADD, Op.MAXIMUM):
        return signs[0] if signs[0] == signs[1] else int(expr.op == Op.MAXIMUM and 1 in signs)
    return -signs[0] if expr.op == Op.NEGATIVE else math.prod(signs)
