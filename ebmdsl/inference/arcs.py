"""What `Model.arcs` returns, and the steps of a chart's derivation.

A *lattice* is a graph of states on a grid of axes, and an answer is a path along its *arcs*. It may be *composed* with
finite-state *machines*, which read the labels that the arcs emit.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ebmdsl.backends.interface import Array


@dataclass(frozen=True)
class Arcs:
    """The arcs of one sample's lattice that lie on some path, in the order that paths take them. Each has a row.

    With composition, an arc of the lattice has a row for each state of the machines in which it is taken. In a chart
    whose arcs have several sources, `sources` is [arcs, sources, axes], with -1 for those that an arc lacks.
    """

    sources: Array  # [arcs, axes]: places along the lattice's axes; all -1 for a start, or where only a machine moves
    targets: Array  # likewise, with all -1 for an end
    variables: dict[str, list[object]]  # the value of each output and latent on each arc
    labels: list[object]  # None where it emits nothing; with `sets`, such as {"mate[0]": 5}
    energies: Array  # its own, and that of the state that it enters
    probabilities: Array  # that a path takes the arc
    is_best: Array  # whether it lies on the best path


class Step(NamedTuple):
    """An arc of a derivation."""

    state: tuple[int, ...]  # its target's place along each axis
    sources: int  # how many it has
    sets: dict[str, object]  # such as {"mate[0]": 5}
