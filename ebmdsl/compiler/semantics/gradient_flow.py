"""Whether a loss has any gradient, read off its formula.

A *query* is a reduction such as `min(E - cost over all)`, and its `summands` are the energy and the costs in it.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence

from ebmdsl.compiler.operations import SIGNS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula, Graph
from ebmdsl.program.program import ENERGY, HAMMING, Query

_ANY_ENERGY = "the energy"  # put among `names` to assume that the energy has a gradient
_PIECEWISE_CONSTANT = (Op.SIGN, Op.FLOOR, Op.FLOOR_DIVIDE)
# A weighted sum of terms, each of which has a gradient. It is empty for an expression that has none.
_Combination = dict[Hashable, float]


def is_flat(graph: Graph, loss: Formula, inputs: Collection[str] = ()) -> bool:
    """Whether the formula itself leaves the parameters and these inputs no gradient, whatever the factors are."""
    names = [*(parameter.name for parameter in graph.schema.parameters), *inputs]
    return bool(names) and not has_gradient(graph, loss, [*names, _ANY_ENERGY])


def has_gradient(graph: Graph, loss: Formula, names: Collection[str], has_labels: bool = True) -> bool:
    """False if the loss's gradient for the named parameters and inputs is 0, whatever their values and the data.

    That is so if they reach it only through comparisons and rounding, through the choice of a best or a sampled
    configuration, or through terms that cancel. Without `has_labels`, the samples are taken to give no label.
    """

    def vanishes(name: str, query: Query) -> bool:
        """Whether it is a cost that is 0 all over the query's set."""
        if name == HAMMING:
            return query.over == "truth" or not has_labels
        return name != ENERGY and not has_labels and all(t.rule.body.depends_on("truth") for t in loss.costs[name])

    def of_query(query: Query) -> _Combination:
        if not has_labels and query.over in ("flips", "noisy"):
            return {}
        if query.mean_of and vanishes(query.mean_of, query):
            return {}
        summands = tuple((name, scale) for name, scale in query.summands if scale and not vanishes(name, query))
        query = dataclasses.replace(query, summands=summands)
        rules = [graph.rules if name == ENERGY else [t.rule for t in loss.costs[name]] for name in query.names]
        is_assumed = _ANY_ENERGY in names and ENERGY in dict(query.summands)
        if not is_assumed and not _reaches((rule.body for group in rules for rule in group), names):
            return {}
        if not has_labels and query.over != "wrong":  # a chain of samples then starts at the model's own distribution
            query = Query("all", 1.0 if query.over == "samples" else query.beta, summands, mean_of=query.mean_of)
        return {query: 1.0}

    @functools.cache
    def combination(expr: Expr) -> _Combination:
        """The expression as a weighted sum of parts that have a gradient, so that equal parts can cancel."""
        if expr.op == Op.QUERY:
            return of_query(expr.data)
        if expr.op == Op.READ and expr.data.role == "let":
            return combination(ex.let_body(expr))
        if not (operands := _linear_operands(expr)):
            is_live = _is_named(expr, names) or any(map(combination, _differentiable_operands(expr)))
            return {expr: 1.0} if is_live else {}
        total: _Combination = {}
        for operand, scale in operands:
            for term, weight in combination(operand).items():
                total[term] = total.get(term, 0.0) + scale * weight
        return {term: weight for term, weight in total.items() if weight}

    return bool(combination(loss.body))


def _is_named(expr: Expr, names: Collection[str]) -> bool:
    return expr.op == Op.READ and expr.data.role in ("param", "input") and expr.data.name in names


def _differentiable_operands(expr: Expr) -> Sequence[Expr]:
    if expr.kind != "real" or expr.op in _PIECEWISE_CONSTANT:
        return ()
    return [expr.data.content] if expr.op == Op.READ and expr.data.role == "let" else expr.args


def _linear_operands(expr: Expr) -> Sequence[tuple[Expr, float]]:
    """Each operand with its multiple, if the expression is a sum of constant multiples of them."""
    if signs := SIGNS.get(expr.op):
        return list(zip(expr.args, signs, strict=True))
    if expr.op == Op.MULTIPLY:
        return [(other, float(scale.data)) for scale, other in (expr.args, expr.args[::-1]) if scale.op == Op.CONST]
    if expr.op == Op.DIVIDE and expr.args[1].op == Op.CONST and expr.args[1].data:
        return [(expr.args[0], 1 / float(expr.args[1].data))]
    return ()


def _reaches(bodies: Iterable[Expr], names: Collection[str]) -> bool:
    """Whether a gradient can flow from one of the expressions to a named array."""
    seen, stack = set(), list(bodies)
    while stack:
        if (expr := stack.pop()) not in seen:
            if _is_named(expr, names):
                return True
            seen.add(expr)
            stack += _differentiable_operands(expr)
    return False
