"""A model is a chart if an arc of its `lattice` statement has several sources or uses `sets`.

A *term* is the part of a factor or cost that reads one tuple of variables, its *scope*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.recognition import Match

_WHAT_WORKS = "it may read one element that arcs set, and no other variable; put anything more on the arcs"


@dataclass(frozen=True)
class ChartMatch(Match):
    """A chart, whose arcs set the variables that `assigned` names."""

    assigned: frozenset[str] = frozenset()

    def fit(self, terms: Sequence[Term]) -> Sequence[Term]:
        """Raises a PlanError for each rule that cannot be split over the arcs, since no other plan could take it."""
        by_rule = {term.rule: name for term in terms if (name := self._tied(term))}
        if by_rule:
            problem = "{} ties an element of '{}', which the lattice sets, to other variables or elements"
            raise PlanError([Diagnostic(problem.format(*pair), pair[0].span, _WHAT_WORKS) for pair in by_rule.items()])
        return terms

    def _tied(self, term: Term) -> str | None:
        """A variable that arcs set, if the term reads it together with anything else."""
        parts = [term, *(summand for total in term.totals for summand in total.summands)]
        names: list[str] = [read.data.name for part in parts for read in part.scope]
        is_alone = len(names) == 1 and not term.totals and term.has_fixed_scope
        return None if is_alone else next((name for name in names if name in self.assigned), None)


def recognise(graph: Graph) -> Match | None:
    """A match if the model's lattice is a chart, and otherwise None."""
    if graph.lattice is None or not graph.lattice.is_chart:
        return None
    assigned = frozenset(each.variable.name for each in graph.lattice.assigned)
    return ChartMatch(takes_weighted_tables=False, assigned=assigned)
