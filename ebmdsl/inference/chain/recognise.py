"""Whether single variables and chains, which have the quickest kernels, cover a graph.

A term's *scope* is the elements that it reads, each an expression with its variable in `data` and its indices in
`args`. A *link* is a term that reads two: neighbours along one axis of an array, or two single (scalar) variables.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics.affine import neighbour_step
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.inference.recognition import Match


@dataclass(frozen=True)
class ChainMatch(Match):
    """An order of all variables in which every factor reads one element, or two neighbours."""

    @property
    def axes(self) -> dict[str, int | None]:
        """For each variable in order, the axis that its links run along."""
        return dict(self.order or ())

    def fit(self, terms: Sequence[Term]) -> list[Term] | None:
        """The terms, each with its scope in the order of the chain; None if any does not lie on it."""
        if any(_scope_problem(term) or not self._fits(term) for term in terms):
            return None
        return [dataclasses.replace(term, scope=self._in_order(term.scope)) for term in terms]

    def _fits(self, term: Term) -> bool:
        if len(term.scope) < 2:
            return True
        first, second = term.scope
        if first.data is second.data:
            step = neighbour_step(first, second)
            return step is not None and step[0] == self.axes[first.data.name]
        return not first.args and not second.args and abs(self._place(first) - self._place(second)) == 1

    def _place(self, read: Expr) -> int:
        return list(self.axes).index(read.data.name)

    def _in_order(self, scope: tuple[Expr, ...]) -> tuple[Expr, ...]:
        if len(scope) < 2:
            return scope
        step = neighbour_step(*scope)
        return scope if (step[1] > 0 if step else self._place(scope[0]) < self._place(scope[1])) else scope[::-1]


def recognise(graph: Graph) -> ChainMatch | str:
    """The order of the chain, or why the energy is no chain.

    Costs get their links too where they fit, since any loss may add them to the energy.
    """
    axes: dict[str, int | None] = {field.name: None for field in graph.schema.discrete}
    paths = [[name] for name in axes]  # the variables, in runs that links have joined so far
    for number, term in enumerate([*graph.terms, *graph.cost_terms]):
        problem = _scope_problem(term)
        if not problem and len(term.scope) == 2:
            first, second = term.scope
            problem = _link_along_axis(first, second, axes) if first.args or second.args else _join(term, paths)
        if problem and number < len(graph.terms):
            return f"{term.rule} {problem}"
    order = tuple((name, axes[name]) for path in paths for name in path)
    return ChainMatch(order, takes_weighted_tables=False, stores_instances=False)


def _scope_problem(term: Term) -> str | None:
    """Why the term cannot lie on any chain; None if it may."""
    if term.totals or not term.has_fixed_scope:
        return "reads a sum over many variables"
    return f"ties together {len(term.scope)} variables" if len(term.scope) > 2 else None


def _link_along_axis(first: Expr, second: Expr, axes: dict[str, int | None]) -> str | None:
    """Records in `axes` the axis along which these two elements are neighbours, or says why they cannot be linked."""
    name, step = first.data.name, neighbour_step(first, second)
    if first.data is not second.data:
        return f"links '{name}' with '{second.data.name}'"
    if step is None:
        return f"links elements of '{name}' that are not always neighbours"
    if axes[name] not in (None, step[0]):
        return f"links '{name}' along a second axis, which makes a grid"
    axes[name] = step[0]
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
