"""Whether single variables and chains, which have the quickest kernels, cover a graph.

A term's *scope* is the elements that it reads, each an expression with its variable in `data` and its indices in
`args`. A *link* is a term that reads several: two single (scalar) variables, or elements at fixed distances along one
axis of an array. Its *reach* is the distance from the first to the last, and a chain's *order* is the greatest reach.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics.affine import lags_along_axis
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.inference.recognition import Match

# Beyond this order only binary variables have few enough tuples, and elimination is as quick for those.
_MOST_ORDER = 8


@dataclass(frozen=True)
class ChainMatch(Match):
    """An order of all variables in which every factor reads one element, or a few that lie close together."""

    reach: int = 1  # the greatest of the energy's links

    @property
    def axes(self) -> dict[str, int | None]:
        """For each variable in order, the axis that its links run along."""
        return dict(self.order or ())

    def fit(self, terms: Sequence[Term]) -> list[Term] | None:
        """The terms, each with its scope in the order of the chain; None if any does not lie on it."""
        reach = max(self.reach, _sliding_reach(terms))
        if any(_scope_problem(term, reach) or not self._fits(term) for term in terms):
            return None
        return [dataclasses.replace(term, scope=self._in_order(term.scope)) for term in terms]

    def _fits(self, term: Term) -> bool:
        if len(term.scope) < 2:
            return True
        if found := lags_along_axis(term.scope):
            return found[0] == self.axes[term.scope[0].data.name]
        first, second = term.scope
        return abs(self._place(first) - self._place(second)) == 1

    def _place(self, read: Expr) -> int:
        return list(self.axes).index(read.data.name)

    def _in_order(self, scope: tuple[Expr, ...]) -> tuple[Expr, ...]:
        if found := lags_along_axis(scope):
            return tuple(sorted(scope, key=dict(zip(scope, found[1], strict=True)).__getitem__, reverse=True))
        return tuple(sorted(scope, key=self._place))


def recognise(graph: Graph) -> ChainMatch | str:
    """The order of the variables along the chain, or why the energy is no chain.

    Costs get their links too where they fit, since any loss may add them to the energy.
    """
    axes: dict[str, int | None] = {field.name: None for field in graph.schema.discrete}
    paths = [[name] for name in axes]  # the variables, in runs that links have joined so far
    reach = _sliding_reach(graph.terms)
    for number, term in enumerate([*graph.terms, *graph.cost_terms]):
        problem = _scope_problem(term, max(reach, _sliding_reach([term])))
        if not problem and len(term.scope) > 1:
            found = lags_along_axis(term.scope)
            problem = _link_along_axis(term.scope[0].data.name, found[0], axes) if found else _join(term, paths)
        if problem and number < len(graph.terms):
            return f"{term.rule} {problem}"
    order = tuple((name, axes[name]) for path in paths for name in path)
    # A higher order often goes to the plan for any graph, so its tables keep the form that suits that.
    return ChainMatch(order, takes_weighted_tables=reach > 1, stores_instances=reach > 1, reach=reach)


def _sliding_reach(terms: Sequence[Term]) -> int:
    """The greatest reach of the links that slide along their axis, within the limit.

    A link in one fixed place is no reason to raise the order, which every position would pay for.
    """
    windows = ((term, lags_along_axis(term.scope)) for term in terms)
    reaches = [max(found[1]) for term, found in windows if found and term.scope[0].args[found[0]].free]
    return max([1, *(reach for reach in reaches if reach <= _MOST_ORDER)])


def _scope_problem(term: Term, reach: int) -> str | None:
    """Why the term cannot lie on any chain of this order; None if it may."""
    scope = term.scope
    if term.totals or not term.has_fixed_scope:
        return "reads a sum over many variables"
    if len(scope) < 2 or ((found := lags_along_axis(scope)) and max(found[1]) <= reach):
        return None
    if len(scope) > 2:
        return f"ties together {len(scope)} variables"
    first, second = (read.data.name for read in scope)
    if first == second:
        return f"links elements of '{first}' that are not always neighbours"
    return f"links '{first}' with '{second}'" if any(read.args for read in scope) else None


def _link_along_axis(name: str, axis: int, axes: dict[str, int | None]) -> str | None:
    """Records in `axes` the axis along which a variable's elements are linked, or says why they cannot be."""
    if axes[name] not in (None, axis):
        return f"links '{name}' along a second axis, which makes a grid"
    axes[name] = axis
    return None


def _join(term: Term, paths: list[list[str]]) -> str | None:
    """Puts two single variables side by side in `paths`, or says why they cannot be."""
    a, b = (read.data.name for read in term.scope)
    left, right = (next(path for path in paths if name in path) for name in (a, b))
    if left is right:
        return None if abs(left.index(a) - left.index(b)) == 1 else "closes a loop"
    if a not in (left[0], left[-1]) or b not in (right[0], right[-1]):
        return "gives a variable a third neighbour"
    left[:] = (left if left[-1] == a else left[::-1]) + (right if right[0] == b else right[::-1])
    paths.remove(right)
    return None
