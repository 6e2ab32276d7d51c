"""A model is continuous if any output or latent is real."""

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.recognition import Match


def recognise(graph: Graph) -> Match | None:
    """A match if the model has a real output or latent. The later structures then serve its discrete ones."""
    return Match() if graph.schema.continuous else None
