"""The compile-time test for a general factor graph, which every model passes; and whether data can widen the graph.

`Graph` is the type-checked model. A *rule* is a statement of its energy, and is split into *terms* that each have one
scope. A term *is structural* if sizes and constants alone, and no data, decide which variables it joins. Its `totals`
are the long sums of variables that it reads.
"""

from collections.abc import Sequence

from ebmdsl.compiler.semantics.affine import neighbour_step
from ebmdsl.compiler.semantics.graph import Graph, Rule, Term
from ebmdsl.inference.recognition import Match
from ebmdsl.program.schema import Field


def recognise(graph: Graph) -> Match:
    """Always a match."""
    return Match(takes_stencils=True)


def rule_that_may_widen(graph: Graph) -> Rule | None:
    """A rule through which the data could make summing the latents out far dearer than on a synthetic sample."""
    outputs = graph.schema.with_role("output")
    return next((term.rule for term in graph.terms if not term.is_structural and _may_widen(term, outputs)), None)


def _may_widen(term: Term, outputs: Sequence[Field]) -> bool:
    """Whether a term that depends on the data could raise the width of an elimination with the outputs last.

    Scalar outputs are harmless. So is one further variable, and so are two neighbours in a chain, unless they are
    latent and some output is an array.
    """
    if term.totals or not term.has_fixed_scope:
        return True
    others = [read for read in term.scope if read.args or read.data.role != "output"]
    if len(others) == 2 and len(others[0].args) == 1 and neighbour_step(*others):
        return others[0].data.role == "latent" and any(field.shape for field in outputs)
    return len(others) > 1
