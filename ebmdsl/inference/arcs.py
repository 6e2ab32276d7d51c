"""What `Model.arcs` returns."""

from dataclasses import dataclass

from ebmdsl.backends.interface import Array


@dataclass(frozen=True)
class Arcs:
    """One sample's lattice, written out: a row for each arc that some path takes, in the order of their steps.

    With composition, an arc of the lattice has a row for each state of the machines in which it is taken.
    """

    sources: Array  # [arcs, axes]: places along the lattice's axes; all -1 for a start, or where only a machine moves
    targets: Array  # and all -1 for an end
    variables: dict[str, list[object]]  # the value of each output and latent on each arc
    labels: list[object]  # None where it emits nothing
    energies: Array  # its own, and that of the state that it enters
    probabilities: Array
    is_best: Array  # whether it lies on the best path
