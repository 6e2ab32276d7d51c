"""Whether an energy is linear in its parameters, and a loss convex in its energies."""

import functools
import math
from collections.abc import Collection, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula, Rule
from ebmdsl.program.program import ENERGY, Query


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
            return (
                dict(query.summands).get(ENERGY) is None
                or query.over == "truth"
                or (sign < 0 and query.beta == math.inf)
            )
        if op in (Op.ADD, Op.SUBTRACT, Op.NEGATIVE):
            signs = {Op.ADD: (1, 1), Op.SUBTRACT: (1, -1), Op.NEGATIVE: (-1,)}[op]
            return all(holds(arg, sign * slope) for arg, slope in zip(args, signs, strict=True))
        if op == (Op.MAXIMUM if sign > 0 else Op.MINIMUM):
            return all(holds(arg, sign) for arg in args)
        for scale, other in {Op.MULTIPLY: (args, args[::-1]), Op.DIVIDE: (args[::-1],)}.get(op, ()):
            size = scale.args[0] if scale.op == Op.TO_REAL else scale
            if scale.op == Op.CONST or size.op == Op.SIZE:
                return holds(other, -sign if scale.op == Op.CONST and scale.data < 0 else sign)
        return False

    return holds(loss.body, 1) and any(query.over != "truth" for query in loss.queries)
