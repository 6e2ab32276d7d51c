"""Belief propagation on graphs with parity checks and counts, which stay whole factors with messages of their own."""

from collections.abc import Iterable

from ebmdsl.program.program import Term


def may_have_counts(terms: Iterable[Term]) -> bool:
    """Whether some term is a function of a long sum, or may be one of a short sum. Only then is the rest imported."""
    return any(term.sums or len(term.variables) > 2 for term in terms)
