"""The passes over a block's derivations, on which the queries of a lattice or a chart are built.

An arc leads from some source states to a target, and a *derivation* is a tree of arcs whose root is an end and whose
leaves are starts; with one source to an arc it is a path. A *rule* is a `start`, `arc` or `end` line, and rules are
numbered as they are written. A *setting* gives a value to each single discrete variable, which keeps it all through a
derivation. A state's coordinates are its setting's values, and then its place along each axis.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ebmdsl.backends.interface import Array, Over

# Finding the likeliest outputs is NP-hard, so they are sought among those of this many best derivations.
RESCORED = 9


@dataclass(frozen=True)
class Extras:
    """What a query adds to the model's own energies, and which derivations it keeps.

    A table of `choices` or `mistakes` belongs to an output that arcs set, and is [its elements in all samples, values].
    An arc reads the entry of each element that it sets. An output with no table reads zeros.
    """

    prior: Array | None = None  # [settings of all samples, row-major]: paid once, by the end
    choices: Mapping[str, Array] = field(default_factory=dict)  # energies, which may be inf
    over: Over = "all"  # "truth" keeps the derivations whose mistakes add up to `agreed`, and "wrong" the others
    mistakes: Mapping[str, Array] = field(default_factory=dict)  # small whole numbers, of either sign
    agreed: Array | None = None  # [samples]; no derivation has fewer mistakes
    # Only with "wrong": a second count, like `mistakes`. A derivation is kept only if it adds up to `met`, its least.
    required: Mapping[str, Array] = field(default_factory=dict)
    met: Array | None = None


class Gradients(NamedTuple):
    """The gradient of a weighted sum of soft minima. Each entry is a weight times an expected count."""

    tables: Sequence[Array]  # shaped like the energy's `extra_tables`
    prior: Array  # [settings of all samples]
    choices: Mapping[str, Array]  # for the outputs that `Extras.choices` has; with `states`, for all that arcs set
    states: Array | None  # if asked for: [states of all samples], row-major over the variables and the axes


class Inside(NamedTuple):
    """The soft minima of a pass."""

    values: Array  # float64 [samples]; inf where there is no derivation
    backward: Callable[[Array, bool], Gradients]  # takes a weight for each sample, and whether `states` is wanted


class Derivations(NamedTuple):
    """Some derivations of each sample. Their arcs follow each other by sample and rank, each one's in preorder.

    So the end comes first, each arc is followed by the derivations of its sources in turn, and a path runs backwards.
    """

    energies: Array  # float64 [samples, ranks]; inf where there is none
    lengths: Array  # [samples, ranks]: the number of arcs
    rules: Array  # [arcs]
    targets: Array  # [arcs, variables + axes]; an end has its source's coordinates
    sets: Array  # [arcs, the most that a rule sets, 2]: an element's row-major place in its sample, and its value
    # In a lattice that spells a sequence, each arc's label stands in `sets` as its one value, and is negative for none.
    # In one that spells spans, an arc sets a segment; see generated/spans.py.


class Passes(Protocol):
    """The passes over one block, at one set of parameters. Arrays of energies are placed, and the rest on the host."""

    def inside(self, extras: Extras, beta: float, differentiable: bool) -> Inside:
        """The soft minimum over each sample's derivations; the minimum for beta = inf."""

    def best(self, extras: Extras) -> Derivations:
        """Each sample's best derivation."""

    def draw(self, extras: Extras, beta: float, seeds: Array) -> Derivations:
        """A random derivation for each of the uint64 `seeds` [samples, ranks]."""
