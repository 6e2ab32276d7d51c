"""Whether a loss rises or falls with each of its queries, which decides the side from which to bound them."""

import dataclasses
import functools
import math

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula
from ebmdsl.program.program import Query

_RISING = ("real", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "relu", "floor", "sign")
# How an operation moves with each argument. An argument that is not listed may move it either way.
_SIGNS: dict[str, dict[int, int]] = {
    **{op: {0: 1} for op in (*_RISING, "ensure")},
    **{op: {0: 1, 1: 1} for op in ("add", "minimum", "maximum", "logaddexp")},
    **{op: {1: 1} for op in ex.REDUCTIONS},
    "subtract": {0: 1, 1: -1},
    "negative": {0: -1},
    "if": {1: 1, 2: 1},
}
_NEVER_NEGATIVE = ("size", "extent", "label_count", "exp", "sqrt", "sigmoid", "softplus", "relu", "abs")


def signed_queries(loss: Formula) -> tuple[Query, ...]:
    """The loss's queries, where each soft minimum has the sign of the loss's slope for it, if that is sure."""

    @functools.cache
    def signs(expr: Expr, query: Query) -> frozenset[int]:
        if expr.op == "query" or not expr.depends_on("query"):
            return frozenset([1] if expr.op == "query" and expr.data == query else [])
        inner = [(_slope_sign(expr, slot), signs(arg, query)) for slot, arg in enumerate(expr.args)]
        return frozenset(outer * sign for outer, found in inner for sign in found)

    def signed(query: Query) -> Query:
        found = signs(loss.body, query)
        is_sum = query.beta < math.inf and query.over in ("all", "truth")
        return dataclasses.replace(query, sign=min(found)) if is_sum and len(found) == 1 else query

    return tuple(map(signed, loss.queries))


def _slope_sign(expr: Expr, slot: int) -> int:
    """Of the expression's slope for one argument; 0 if it is not sure."""
    if expr.op in ("multiply", "times") or (expr.op == "divide" and slot == 0):
        return _value_sign(expr.args[1 - slot])
    if expr.op == "power" and slot == 0 and _value_sign(expr.args[0]) > 0:
        return _value_sign(expr.args[1])
    return _SIGNS.get(expr.op, {}).get(slot, 0)


def _value_sign(expr: Expr) -> int:
    """1 if it is never negative, -1 if it is never positive, and 0 if that is not sure."""
    if expr.op == "const":
        return 1 if expr.data >= 0 else -1
    if expr.op in _NEVER_NEGATIVE:
        return 1
    if expr.op not in ("real", "negative", "multiply", "divide", "add", "maximum"):
        return 0
    signs = [_value_sign(arg) for arg in expr.args]
    if expr.op in ("add", "maximum"):
        return signs[0] if signs[0] == signs[1] else int(expr.op == "maximum" and 1 in signs)
    return -signs[0] if expr.op == "negative" else math.prod(signs)
