"""What a structure gives to a standalone library. `chain.py` and `lattice.py` each have one such class."""

from typing import NamedTuple, Protocol

from ebmdsl.runtime.entities import Tagging
from ebmdsl.standalone.program import Program


class Headers(NamedTuple):
    """Files of `library/`. The first defines `open_graph`, `path_place` and `path_shape`; the other `weigh_spans`."""

    graph: str
    spans: str


class Solver(Protocol):
    """One model's structure, as the hypergraph of `library/hypergraph.h`."""

    @property
    def path(self) -> str | None:
        """The name under which an answer lists its states, if it does."""

    @property
    def searched_outputs(self) -> list[str]:
        """Those whose best values, with all that is hidden summed out, only a search could find."""

    def weighs_spans(self, tagging: Tagging) -> bool:
        """Whether it can give the probabilities of the spans in this output."""

    def describe(self, program: Program) -> Headers:
        """Adds what its headers need. Raises NotServedError if they cannot take the model."""
