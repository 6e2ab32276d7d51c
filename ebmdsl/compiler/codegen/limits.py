"""Refusing factors too large to tabulate, and choosing the variables whose values importance sampling draws.

A term's *scope* is the variables that it reads, and its table has an entry for each of their joint values. Its *totals*
are long sums of integers, whose summands have tables of their own.
"""

import math
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.errors import Diagnostic, PlanError

MOST_TABLE_ENTRIES = 1 << 26
_WHAT_WORKS = (
    "a factor may read a few variables, a sum of terms that each read a few, the square of such a sum, "
    "or any function of a sum of whole numbers, such as sum(y[t] == 1 for t in T). "
    "A real multiple, even 1.0, does not count as whole: write int(w[t]), or give the constant an integer type"
)


def require_tables(terms: Sequence[Term]) -> None:
    """Raise `PlanError` for each rule that has a term too large to tabulate."""
    by_rule = {term.rule: problem for term in terms if (problem := _problem(term))}
    if by_rule:
        raise PlanError([Diagnostic(f"{rule} {problem}", rule.span, _WHAT_WORKS) for rule, problem in by_rule.items()])


def _problem(term: Term) -> str | None:
    """Why the term has no table, as the end of a sentence about its rule; None if it has one."""
    for part in (term, *(summand for total in term.totals for summand in total.summands)):
        if not part.has_fixed_scope:
            return "ties together all of a long array of variables, which no table can hold"
        # A variable whose number of values the data decides counts as having 2.
        entries = math.prod(read.data.bound.data if read.data.bound.op == Op.CONST else 2 for read in part.scope)
        if len(part.scope) > 2 and (entries > MOST_TABLE_ENTRIES or len(part.scope) > 40):
            size = f"{entries:,} entries; the limits are 40 variables and {MOST_TABLE_ENTRIES:,} entries"
            return f"ties together {len(part.scope)} variables, in a table of {size}"
    return None


def drawn_variables(graph: Graph, candidates: int) -> tuple[str, ...]:
    """The variables that may have more than `candidates` values, of which importance sampling draws that many."""
    if not candidates:
        return ()
    if graph.schema.continuous or any(term.totals for term in (*graph.terms, *graph.cost_terms)):
        problem = "importance sampling serves neither real variables nor functions of long sums"
        raise PlanError([Diagnostic(problem, None, "let inference be 'auto'")])
    counts = {
        field.name: len(graph.schema.domain(field.values).values or ()) if field.kind == "label" else field.values
        for field in graph.schema.discrete
    }
    # A count of 0 is an `auto` domain, whose size is not yet known.
    return tuple(name for name, count in counts.items() if isinstance(count, int) and not 0 < count <= candidates)
