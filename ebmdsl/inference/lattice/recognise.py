"""A model is a lattice if it has a `lattice` statement, which the compiler's front end has checked."""

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.recognition import Match


def recognise(graph: Graph) -> Match | None:
    """A match if the model declares a lattice that is no chart, and otherwise None."""
    # The solver adds all factors into one table over the variables' values, so it needs their plain entries. It cannot
    # take a "weighted table": one shared table, with a separate multiplier for each instance of a factor.
    return Match(takes_weighted_tables=False) if graph.lattice and not graph.lattice.is_chart else None
