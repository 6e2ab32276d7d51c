"""What the checked graph says about a general factor graph. Every model's discrete variables form one."""

from collections.abc import Sequence

from ebmdsl.compiler.semantics.affine import neighbour_step
from ebmdsl.compiler.semantics.graph import Graph, Rule, Term
from ebmdsl.inference.recognition import Match
from ebmdsl.program.schema import Field


def recognise(graph: Graph) -> Match:
    """Always a match."""
    return Match()


def rule_that_may_widen(graph: Graph) -> Rule | None:
    """A rule through which the data could make summing the latents out far dearer than on a synthetic sample."""
    outputs = graph.schema.with_role("output")
    return next((term.rule for term in graph.terms if not term.is_structural and _may_widen(term, outputs)), None)


def _may_widen(term: Term, outputs: Sequence[Field]) -> bool:
    """Single outputs are eliminated last, so it is harmless to link them to one more element, or to a chain."""
    if term.totals or not term.has_fixed_scope:
        return True
    others = [read for read in term.scope if read.args or read.data.role != "output"]
    if len(others) == 2 and len(others[0].args) == 1 and neighbour_step(*others):
        return others[0].data.role == "latent" and any(field.shape for field in outputs)
    return len(others) > 1
