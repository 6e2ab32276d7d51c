"""Removing the range checks that can be proven to pass, so that no code has to make them.

A check is a WITHIN around an index. The proofs use the ranges of loops, the conditions of any `if` around the read, and
`min` and `max`, as in `x[max(t - 1, 0)]`.
"""

import functools
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import implies, range_conditions
from ebmdsl.compiler.semantics.expr import Expr


def without_proven_checks(expr: Expr, known: Sequence[Expr] = ()) -> Expr:
    """The same expression with fewer range checks, where the `known` conditions hold."""

    @functools.cache
    def visit(part: Expr, facts: tuple[Expr, ...]) -> Expr:
        if not part.depends_on("check") or part.op == Op.VARIABLE:  # a term knows its variables by these very reads
            return part
        inner = [facts] * len(part.args)
        if part.op == Op.IF:
            inner[1:] = (*facts, part.args[0]), (*facts, ex.apply(Op.LOGICAL_NOT, part.args[0]))
        args = tuple(map(visit, part.args, inner))
        if part.op == Op.WITHIN and _is_in_range(args[0], args[1], facts):
            return args[0]
        return part if args == part.args else ex.node(part.op, part.kind, *args, data=part.data)

    return visit(expr, tuple(known))


def _is_in_range(position: Expr, extent: Expr, facts: tuple[Expr, ...]) -> bool:
    known = list(facts)
    for part in ex.parts(position):
        bound = part.data.extent if part.op == Op.INDEX else part.data.bound if part.op == Op.VARIABLE else None
        if bound is not None:
            # A bound that reads another index may be out of date, since substitution does not reach it.
            known += range_conditions(part, bound)[: 1 if bound.free else 2]

    def is_at_most(lesser: Expr, greater: Expr) -> bool:
        if lesser.op in (Op.MINIMUM, Op.MAXIMUM):
            return (any if lesser.op == Op.MINIMUM else all)(is_at_most(arg, greater) for arg in lesser.args)
        if greater.op in (Op.MINIMUM, Op.MAXIMUM):
            return (any if greater.op == Op.MAXIMUM else all)(is_at_most(lesser, arg) for arg in greater.args)
        return implies(known, ex.apply(Op.LESS_EQUAL, lesser, greater))

    return is_at_most(ex.ZERO, position) and is_at_most(position, ex.apply(Op.SUBTRACT, extent, ex.ONE))
