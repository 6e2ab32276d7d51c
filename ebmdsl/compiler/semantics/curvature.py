"""Whether an energy is linear in its parameters, and a loss convex in its energies."""

import functools
import math
from collections.abc import Collection, Sequence

from ebmdsl.compiler.operations import SIGNS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula, Rule
from ebmdsl.program.program import ENERGY, HAMMING, Query


def nonlinear_rule(rules: Sequence[Rule], parameters: Collection[str]) -> Rule | None:
    """The first rule that is not affine in these parameters, if any."""

    @functools.cache
    def degree(expr: Expr) -> float:
        """As a polynomial in the parameters; inf if it is none."""
        if not expr.depends_on("param"):
            return 0
        if expr.op == Op.READ and expr.data.role == "let":
            return degree(ex.let_body(expr))
        degrees = [degree(arg) for arg in expr.args]
        if expr.op == Op.READ and not any(degrees):
            return expr.data.role == "param" and expr.data.name in parameters
        if expr.op in (Op.MULTIPLY, Op.CONVOLVE):
            return sum(degrees)
        # For each operation, the positions of the operands in which it is linear.
        linear = {Op.ADD: (0, 1), Op.SUBTRACT: (0, 1), Op.NEGATIVE: (0,), Op.DIVIDE: (0,), Op.SUM: (1,)}
        linear |= {Op.IF: (1, 2), Op.ARRAY: (1,), Op.ELEMENT: (0,)}
        nonlinear = [inner for slot, inner in enumerate(degrees) if slot not in linear.get(expr.op, ())]
        return math.inf if any(nonlinear) else max(degrees)

    return next((rule for rule in rules if degree(rule.body) > 1 or degree(rule.condition)), None)


def is_perceptron(loss: Formula) -> bool:
    """Whether the loss is `min(E over truth) - min(E over all)`."""
    right, best = (ex.node(Op.QUERY, "real", data=Query(over, math.inf)) for over in ("truth", "all"))
    return loss.body is ex.apply(Op.SUBTRACT, right, best)


def is_hinge_like(loss: Formula) -> bool:
    """Whether it is a maximum of linear functions of the energies, when every label is given."""

    def holds(expr: Expr, sign: int) -> bool:
        """Convex for the sign 1, and concave for -1."""
        op, args = expr.op, expr.args
        if not expr.depends_on("query", "param"):
            return True
        if op == Op.QUERY:
            query = expr.data
            return not query.mean_of and (
                dict(query.summands).get(ENERGY) is None
                or query.over == "truth"
                or (sign < 0 and query.beta == math.inf)
            )
        if signs := SIGNS.get(op):
            return all(holds(arg, sign * slope) for arg, slope in zip(args, signs, strict=True))
        if op == (Op.MAXIMUM if sign > 0 else Op.MINIMUM):
            return all(holds(arg, sign) for arg in args)
        for scale, other in _scalings(expr):
            size = scale.args[0] if scale.op == Op.TO_REAL else scale
            if scale.op == Op.CONST or size.op == Op.SIZE:
                return holds(other, -sign if scale.op == Op.CONST and scale.data < 0 else sign)
        return False

    return holds(loss.body, 1) and any(query.over != "truth" for query in loss.queries)


def is_never_negative(loss: Formula) -> bool:
    """Whether a loss that `is_hinge_like` is plainly at least 0, if every label is given."""

    def bounds(expr: Expr, factor: float) -> set[tuple[float, float]]:
        """Pairs (a, c) for which `factor * expr` is at least a times the labels' energy, plus c."""
        op, args = expr.op, expr.args
        if op == Op.CONST:
            return {(0, factor * expr.data)}
        if op == Op.TO_REAL:
            return bounds(args[0], factor)
        if op == Op.QUERY:  # a minimum over all is at most the value at the labels
            is_bounded = expr.data.over == "truth" or (expr.data.over == "all" and factor < 0)
            is_bounded &= dict(expr.data.summands).keys() <= {ENERGY, HAMMING}  # another cost need not be 0 there
            return {(factor * dict(expr.data.summands).get(ENERGY, 0), 0)} if is_bounded else set()
        if op == Op.NEGATIVE:
            return bounds(args[0], -factor)
        if op in (Op.ADD, Op.SUBTRACT):
            second = bounds(args[1], factor if op == Op.ADD else -factor)
            return {(a + b, c + d) for a, c in bounds(args[0], factor) for b, d in second}
        if op == (Op.MAXIMUM if factor > 0 else Op.MINIMUM):
            return {bound for arg in args for bound in bounds(arg, factor)}
        for scale, other in _scalings(expr):
            if scale.op == Op.CONST and scale.data:
                return bounds(other, factor * scale.data if op == Op.MULTIPLY else factor / scale.data)
            if (scale.args[0] if scale.op == Op.TO_REAL else scale).op == Op.SIZE:
                return {(0, 0) for a, c in bounds(other, factor) if a == 0 <= c}
        return set()

    return any(a == 0 <= c for a, c in bounds(loss.body, 1))


def _scalings(expr: Expr) -> Sequence[tuple[Expr, ...]]:
    """Each way to read a product or a quotient as a multiple or divisor, and the operand that it scales."""
    return {Op.MULTIPLY: (expr.args, expr.args[::-1]), Op.DIVIDE: (expr.args[::-1],)}.get(expr.op, ())
