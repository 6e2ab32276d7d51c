"""What every back end's lattice kernels take and give.

A lattice is an automaton that is repeated for some *steps*, such as the frames of a recording, so its arcs are stored
once however long the sample is. A graph with no such pattern is an automaton with one step.
- A *cell* is a state at a step. Paths run from the first state at the first step to the last state at the last step.
- An arc leads into each step, from `back` steps before, where there is such a step.
- *Running* states exist at every step. *Closing* states come after them, and exist only at the last.
- A *read* names a table and an index, or *place*, in it. The energy of an arc or a state is the sum of its reads.

An array marked (placed) is on the back end's device, if it has one. All others are on the host, and never change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ebmdsl.backends.interface import Array

# A read is `table << TABLE_SHIFT | place`, or NO_READ.
TABLE_SHIFT, PLACE_MASK, NO_READ = 32, (1 << 32) - 1, -1
# In place of a label: none; any that no other arc of the state takes; the end of the labels.
EMPTY, OTHER, FINAL = -1, -2, -3


@dataclass(frozen=True, eq=False)
class Automata:
    """A batch of automata, joined end to end. Each has two states or more; no arc enters its first or leaves its last.

    States are sorted by topological level: an arc whose `back` is 0 comes from a lower level.
    """

    state_starts: Array  # int64 [automata + 1]
    running: Array  # int32 [automata]: how many of its states are running
    levels: Array  # int32 [states]: the topological level of each
    arc_starts: Array  # int64 [states + 1]: the arcs into each state, sorted by `backs`
    sources: Array  # int32 [arcs]: counted from the automaton's first state
    backs: Array  # int32 [arcs]: how many steps earlier the source lies
    arc_reads: Array  # int64 [arcs, terms]: the entries of tables whose sum is the arc's energy
    state_reads: Array  # int64 [states, terms]: and the energy of passing through a state


@dataclass(frozen=True, eq=False)
class Lattices:
    """A lattice for each sample: an automaton, its number of steps, and the tables that its arcs read.

    A read made on entering step t of a sample finds `energies[firsts[table] + t * widths[table] + place]`.
    """

    automata: Automata
    automaton_of: Array  # int64 [samples]
    steps: Array  # int64 [samples]; with 0 there is no path
    energies: Array  # (placed) [entries]: finite or +inf
    firsts: Array  # int64 [samples, tables]: where the sample's entries of each table start
    widths: Array  # int64 [samples, tables]: the entries for one step; 0 for a table that is the same at every step
    # The beam drops a cell whose forward value is more than this above the least of its step's running states: no arc
    # to a later step leaves it. The first state, whose arcs all have `back` 0, does not count. A sample with no path
    # left is done again without the beam.
    beam: float = float("inf")


@dataclass(frozen=True)
class LatticePass:
    """The result of a forward pass."""

    values: Array  # float64 [samples]
    is_pruned: Array  # bool [samples]: the beam dropped a cell, so the value is only an upper bound
    # Given a float64 weight a sample, adds to the (placed) gradient of `energies`. Where paths tie for the minimum, it
    # follows one of them.
    backward: Callable[[Array, Array], None]


@dataclass(frozen=True)
class Paths:
    """Some paths for each sample, joined end to end in the order [sample, rank]."""

    energies: Array  # float64 [samples, ranks]: inf where there are no more
    is_pruned: Array  # bool [samples]
    lengths: Array  # int64 [samples, ranks]: in arcs
    arcs: Array  # int64 [sum of lengths]: from first to last, as indices into the automata's arrays
    steps: Array  # int64: the step that each leads into


@dataclass(frozen=True, eq=False)
class Machines:
    """Transducers, as far as composition needs them. States are numbered across all of them."""

    firsts: Array  # int64 [machines]: where each starts
    arc_starts: Array  # int64 [states + 1]: the arcs out of each state, sorted by input
    inputs: Array  # int32 [arcs]: a label, EMPTY, OTHER or FINAL
    targets: Array  # int64 [arcs]


@dataclass(frozen=True)
class Product:
    """The composition of each pair of an automaton and a machine: the states that can be reached from the start.

    As an epsilon filter, the automaton's empty arcs between two labels all come before the machine's, so each pair of
    paths gives one path.
    """

    state_starts: Array  # [pairs + 1]. Each one's first state is its start, and its second its end.
    entered: Array  # [states]: the automaton's state, if it has just moved there and so pays its energy; else -1
    is_closing: Array  # bool [states]
    sources: Array  # [arcs]: numbered across the pairs
    targets: Array
    backs: Array
    left_arcs: Array  # [arcs]: -1 where the automaton stays
    right_arcs: Array  # and where the machine does


@dataclass(frozen=True)
class Ordering:
    """The states and arcs that lie on a path, laid out as `Automata` are. Starts and ends are always kept."""

    state_starts: Array
    running: Array
    levels: Array  # -1 for a state on or after a cycle of arcs with no `back`
    arc_starts: Array
    sources: Array
    backs: Array
    states: Array  # int64 [kept states]: the number that each had in the given graphs
    arcs: Array  # int64 [kept arcs]: likewise


class LatticeKernels(Protocol):
    """Shortest paths, sums over paths, sampling and composition, for one back end and dtype."""

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        """The soft minimum of the energies of each sample's paths; the minimum for beta = inf."""

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        """The best path of each of a sample's `count` best distinct answers.

        Two paths are the same answer if their arcs have the same sequence of `marks`, such as labels, and the same one
        of the `groups`, such as the values of output variables. Both are int32 [arcs], negative for none; at most one
        arc of a path has a group. With `marks_have_steps`, equal marks at different steps differ.
        """

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        """`count` random paths for each sample, by backward sampling. `seeds` is uint64 [samples, count].

        A path's arcs are drawn with the numbers `uniform(seed, 0)`, `uniform(seed, 1)` and so on.
        """

    # The last two only look at structure, so a device leaves them to its host.

    def compose(self, automata: Automata, labels: Array, machines: Machines, lefts: Array, rights: Array) -> Product:
        """Composes automata with transducers. `labels` (int32 [arcs]) holds the automata's output labels.

        `lefts` and `rights` (int64) name the automaton and the machine of each pair.
        """

    def order(self, state_starts: Array, is_closing: Array, sources: Array, targets: Array, backs: Array) -> Ordering:
        """Trims graphs, laid out as in `Product`, to the states on a path, and sorts those topologically.

        A closing state has only the last step, and leads only to others. Arcs into a state that go equally far back
        keep their order. `is_closing` is bool, and the rest are int64.
        """
