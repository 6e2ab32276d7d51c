"""A model has this structure if it declares an output that is a `matching`."""

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.arc_factored.recognise import recognise_arcs
from ebmdsl.inference.recognition import Match


def recognise(graph: Graph) -> Match | None:
    """A match if it does, and otherwise None. Raises `PlanError` if anything else in the model does not fit that."""
    return recognise_arcs(graph, "matching")
