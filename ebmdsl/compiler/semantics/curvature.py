"""Whether an energy is linear in its parameters, and a loss convex in its energies."""

import functools
import math
from collections.abc import Collection, Sequence

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula, Rule
from ebmdsl.program.program import ENERGY, Query


def nonlinear_rule(rules: Sequence[Rule], parameters: Collection[str]) -> Rule | None:
    """The first that is more than a constant plus multiples of these parameters."""

    @functools.cache
    def degree(expr: Expr) -> float:
        if not expr.depends_on("param"):
            return 0
        if expr.op == "read" and expr.data.role == "let":
            return degree(ex.let_body(expr))
        degrees = [degree(arg) for arg in expr.args]
        if expr.op == "read" and not any(degrees):
            return expr.data.role == "param" and expr.data.name in parameters
        if expr.op in ("multiply", "convolve"):
            return sum(degrees)
        linear = {"add": (0, 1), "subtract": (0, 1), "negative": (0,), "divide": (0,), "sum": (1,), "if": (1, 2)}
        linear |= {"array": (1,), "element": (0,)}
        bent = [own for slot, own in enumerate(degrees) if slot not in linear.get(expr.op, ())]
        return math.inf if any(bent) else max(degrees)

    return next((rule for rule in rules if degree(rule.body) > 1 or degree(rule.condition)), None)


def is_perceptron(loss: Formula) -> bool:
    right, best = (ex.node("query", "real", data=Query(over, math.inf)) for over in ("truth", "all"))
    return loss.body is ex.apply("subtract", right, best)


def is_hinge_like(loss: Formula) -> bool:
    """Whether it is a maximum of linear functions of the energies, when every label is given."""

    def holds(expr: Expr, sign: int) -> bool:
        """Convex for the sign 1, and concave for -1."""
        op, args = expr.op, expr.args
        if not expr.depends_on("query", "param"):
            return True
        if op == "query":
            query = expr.data
            return (
                dict(query.summands).get(ENERGY) is None
                or query.over == "truth"
                or (sign < 0 and query.beta == math.inf)
            )
        if op in ("add", "subtract", "negative"):
            signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}[op]
            return all(holds(arg, sign * own) for arg, own in zip(args, signs, strict=True))
        if op == ("maximum" if sign > 0 else "minimum"):
            return all(holds(arg, sign) for arg in args)
        for scale, other in {"multiply": (args, args[::-1]), "divide": (args[::-1],)}.get(op, ()):
            size = scale.args[0] if scale.op == "real" else scale
            if scale.op == "const" or size.op == "size":
                return holds(other, -sign if scale.op == "const" and scale.data < 0 else sign)
        return False

    return holds(loss.body, 1) and any(query.over != "truth" for query in loss.queries)
