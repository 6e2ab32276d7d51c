"""Every model's discrete variables form a factor graph."""

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.recognition import Match


def recognise(graph: Graph) -> Match:
    """Always a match."""
    return Match()
