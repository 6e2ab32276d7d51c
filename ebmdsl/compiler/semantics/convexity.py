"""Whether an energy is smooth and convex in its real variables, by the rules of disciplined convex programming.

The name "continuous" in `depends_on` stands for the real variables. The sign 1 asks for convex, and -1 for concave.
"""

import functools
from collections.abc import Sequence

from ebmdsl.compiler.operations import SIGNS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Term
from ebmdsl.compiler.semantics.monotonicity import is_even_power, slope_sign

_LINEAR = (*SIGNS, Op.SUM, Op.IF, Op.MULTIPLY, Op.DIVIDE)  # a product is so if only one factor varies
_RISING_AND_CONVEX = (Op.EXP, Op.SOFTPLUS, Op.LOGADDEXP, Op.LOGSUMEXP)


def is_smooth_and_convex(terms: Sequence[Term]) -> bool:
    """True only if that holds for any inputs, parameters and discrete values."""

    @functools.cache
    def curves(expr: Expr, sign: int) -> bool:
        op, args = expr.op, expr.args
        varying = [slot for slot, arg in enumerate(args) if arg.depends_on("continuous")]
        if not expr.depends_on("continuous"):
            return True
        if op == Op.READ:
            return not varying and (expr.data.role != "let" or curves(ex.let_body(expr), sign))
        if op == Op.MULTIPLY and len(varying) == 2:
            return sign > 0 and args[0] is args[1] and is_affine(args[0])
        if op in _LINEAR or (op in _RISING_AND_CONVEX and sign > 0):
            # The test of a choice, the length of a sum and a divisor must not vary.
            fixed = {Op.IF: 0, Op.SUM: 0, Op.LOGSUMEXP: 0, Op.DIVIDE: 1}.get(op)
            slopes = [(args[slot], slope_sign(expr, slot)) for slot in varying]
            return fixed not in varying and all(curves(a, sign * s) if s else is_affine(a) for a, s in slopes)
        if op == Op.LOG:
            return is_log_convex(args[0]) if sign > 0 else args[0].op == Op.SIGMOID and curves(args[0].args[0], -1)
        return sign > 0 and is_even_power(expr) and is_affine(args[0])

    def is_affine(expr: Expr) -> bool:
        return curves(expr, 1) and curves(expr, -1)

    def is_log_convex(expr: Expr) -> bool:
        if expr.op == Op.ADD:
            return all(map(is_log_convex, expr.args))
        return bool(expr.data > 0) if expr.op == Op.CONST else expr.op == Op.EXP and curves(expr.args[0], 1)

    varying_terms = [term for term in terms if term.body.depends_on("continuous")]
    return bool(varying_terms) and all(not term.totals and curves(unchecked(term.body), 1) for term in varying_terms)
