"""What the kernels on a `CountGraph` take and give.

In belief propagation all samples of a call share the graph, and each has a row of energies. The other kernels take one
sample, in float64. A *belief* is a variable's unary energies plus the messages of its factors. A *code* is a graph of
binary variables whose factors are all functions of a parity. diagrams.py explains layers and nodes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.code_layout import code_layout
from ebmdsl.inference.graph.counts.count_graph import CountGraph
from ebmdsl.inference.graph.counts.diagrams import Diagrams, Layers
from ebmdsl.inference.graph.kernels.interface import Search

# Around cycles of hard constraints finite messages may grow without end, and must not overflow into "impossible".
LARGEST_MESSAGE = 1e290
SEARCH_EFFORT = 10**8  # the edges that one search may cut, which takes a second or so


@dataclass(frozen=True)
class Settings:
    """The options of a run. Mirrors the struct in messages.h, whose fields are all doubles."""

    beta: float  # inf for min-sum
    iterations: float
    tolerance: float = 0.0  # a sample stops once no message changes by more than this share of itself plus its unit
    # For a code of hard checks: a sample stops once every check holds, and every belief is this far from a tie. Min-sum
    # then has no other test. Negative for none.
    certainty: float = -1.0
    scale: float = 1.0  # of every message of a code
    damping: float = 0.0  # the share of the old message that stays
    undamped: float = 0.0  # iterations before the damping starts
    is_parallel: float = 0.0  # 1 if every message comes from the beliefs of the last iteration


@dataclass(frozen=True)
class Propagated:
    """The end of a run, on the host, with a row for each sample."""

    labels: Array  # int32: each variable's first label of least belief
    beliefs: Array  # each variable's up to a constant; inf only where a value is truly impossible
    messages: Array | None  # each with a least entry of 0; None unless they were asked for
    converged: Array

    @staticmethod
    def empty(graph: CountGraph, samples: int, dtype: Any, keeps_messages: bool, arrays: Any = np) -> "Propagated":
        """Arrays for a kernel to fill, made by the module `arrays`."""
        return Propagated(
            arrays.empty((samples, len(graph.counts)), np.int32),
            arrays.empty((samples, int(graph.value_starts[-1])), dtype),
            arrays.empty((samples, len(graph.increments)), dtype) if keeps_messages else None,
            arrays.empty(samples, bool),
        )


def graph_fields(graph: CountGraph, is_code: bool) -> dict[str, Any]:
    """The fields of the struct `CountGraph` of messages.h, in their order."""
    order, layer_starts = graph.schedule
    fields = {
        "variables": len(graph.counts),
        "factors": len(graph.table_at),
        "layers": len(graph.layers),
        "size": graph.size,
        "value_starts": graph.value_starts,
        "slot_starts": graph.slot_starts,
        "message_starts": graph.message_starts,
        "table_at": graph.table_at,
        "workspace_starts": graph.workspace_starts,
        "layer_starts": layer_starts,
        "parities": None,
        "slot_variables": graph.variables,
        "increments": graph.increments,
        "spans": graph.spans,
        "order": order,
        "variable_places": None,
        "slot_origins": None,
    }
    return fields | code_layout(graph)._asdict() if is_code else fields


class Propagate(Protocol):
    """A back end's kernel."""

    def __call__(
        self, graph: CountGraph, energies: Array, is_code: bool, settings: Settings, units: Array, keeps_messages: bool
    ) -> Propagated:
        """Updates the factors layer by layer, until each sample stops. `units` is float64 [samples]."""


class Dual(NamedTuple):
    """The state of dual ascent, which bounds.py explains. Mirrors the struct in bounds.h."""

    shares: Array  # for each label of each layer: its factor's share of the unary energy
    weights: Array  # for each layer: its share of the temperature
    entropies: Array  # for each layer: that of its variable in its factor, given the layers before
    before: Array  # for each node: minus the logarithm of its probability, or for a minimum its min-marginal
    after: Array  # for each node: the soft minimum of the paths from it
    beliefs: Array  # for each value of each variable that is in a factor: the sum of its marginals, as energies


class Chain(NamedTuple):
    """The state of a Markov chain. Mirrors the struct in metropolis.h."""

    beta: float
    longest: int  # the most proposals in one step
    penalty: Array  # float64 [1]
    labels: Array  # int32, of finite energy


class SequentialKernels(Protocol):
    """The methods that visit one variable at a time, and so run on the host. They change their arrays in place."""

    def ascend(
        self, layers: Layers, diagrams: Diagrams, dual: Dual, temperature: float, is_backward: bool, matches: bool
    ) -> None:
        """A sweep that renews `after` going backward, or else `before`. If it `matches` marginals, it moves shares."""

    def mean_field(
        self, layers: Layers, diagrams: Diagrams, energies: Array, beta: float, probabilities: Array, after: Array
    ) -> None:
        """Updates each value's probability, unless beta is 0; and then `after`, each node's expected energy."""

    def search(
        self, layers: Layers, diagrams: Diagrams, energies: Array, costs: Array, dual: Dual | None, labels: Array
    ) -> Search:
        """Backtracking for labels of finite energy. It first tries the values that `costs` and `dual` favour."""

    def metropolis(self, layers: Layers, energies: Array, chain: Chain, seed: int, steps: int, is_tuning: bool) -> None:
        """Steps of the Markov chain that sampling.py describes. While it `is_tuning`, they change the penalty."""
