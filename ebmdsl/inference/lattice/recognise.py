"""A model is a lattice if it has a `lattice` statement, which the compiler's front end has checked."""

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.recognition import Match


def recognise(graph: Graph) -> Match | None:
    """A match if the model declares a lattice. Its factors become one prior, so their tables are written out."""
    return Match(takes_weighted_tables=False) if graph.lattice else None
