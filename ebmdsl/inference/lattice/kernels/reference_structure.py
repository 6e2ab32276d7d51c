"""Composition with transducers, and trimming and topological sorting, in NumPy.

The automata are repeated for some steps, and an arc's `back` is how many steps earlier its source lies. *Closing*
states exist only at the last step, and *running* ones at all. In a composition, "left" is the automaton and "right" the
transducer, or *machine*. A machine's input is a label, EMPTY (epsilon), OTHER (any label that no other arc of the state
takes) or FINAL (the end of the labels).
"""

import collections
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.lattice.kernels.interface import EMPTY, FINAL, OTHER, Automata, Machines, Ordering, Product

# The automaton's state, the machine's, and whether the automaton was the last to move.
_State = tuple[int, int, bool]


def compose(automata: Automata, labels: Array, machines: Machines, lefts: Array, rights: Array) -> Product:
    """`LatticeKernels.compose`, by a breadth-first search over pairs of states."""
    degrees = np.diff(automata.arc_starts)
    targets = np.repeat(np.arange(len(degrees)), degrees)
    sources = np.repeat(automata.state_starts[:-1], np.diff(automata.state_starts))[targets] + automata.sources
    leaving = collections.defaultdict(list)
    for arc, (source, target, label) in enumerate(
        zip(sources.tolist(), targets.tolist(), labels.tolist(), strict=True)
    ):
        leaving[source].append((arc, target, label))

    def taking(right: int, label: int) -> list[tuple[int, int]]:
        """The number and target of each arc that leaves this state of the machine with this input."""
        arcs = range(*machines.arc_starts[right : right + 2])
        return [(arc, int(machines.targets[arc])) for arc in arcs if machines.inputs[arc] == label]

    def moves(left: int, right: int, is_entered: bool, end: _State) -> Iterator[tuple[int, int, _State]]:
        """The arcs out of a state of the product, as (left arc, right arc, target); -1 for a side that stays."""
        for arc, target, label in sorted(leaving[left], key=lambda leaver: leaver[2]):
            if label != EMPTY:
                yield from (
                    (arc, right_arc, (target, to, True))
                    for right_arc, to in taking(right, label) or taking(right, OTHER)
                )
            elif is_entered:
                yield arc, -1, (target, right, True)
        yield from ((-1, right_arc, (left, to, False)) for right_arc, to in taking(right, EMPTY))
        yield from ((-1, right_arc, end) for right_arc, _ in taking(right, FINAL) if left == end[0])

    states: list[_State] = []
    arcs: list[tuple[int, int, int, int]] = []
    starts = [0]
    for left, right in zip(lefts.tolist(), rights.tolist(), strict=True):
        end = (int(automata.state_starts[left + 1]) - 1, -1, False)
        queue = [(int(automata.state_starts[left]), int(machines.firsts[right]), True), end]
        numbers = {state: number for number, state in enumerate(queue, len(states))}
        for state in queue:
            check_cancelled()
            for left_arc, right_arc, reached in moves(*state, end) if state != end else ():
                if reached not in numbers:
                    numbers[reached] = len(states) + len(queue)
                    queue.append(reached)
                arcs.append((numbers[state], numbers[reached], left_arc, right_arc))
        states += queue
        starts.append(len(states))
    table, columns = np.array(states, np.int64).reshape(-1, 3), np.array(arcs, np.int64).reshape(-1, 4).T.copy()
    is_closing = table[:, 0] >= np.repeat(automata.state_starts[lefts] + automata.running[lefts], np.diff(starts))
    entered, backs = np.where(table[:, 2], table[:, 0], -1), np.append(automata.backs, [0])[columns[2]]
    return Product(np.array(starts), entered, is_closing, columns[0], columns[1], backs, columns[2], columns[3])


def _reached(count: int, seeds: Array, sources: Array, targets: Array) -> Array:
    """bool [count]: the states that these arcs lead to from the `seeds`, and the seeds themselves."""
    found = np.zeros(count, bool)
    found[seeds] = True
    while (news := found[sources] & ~found[targets]).any():
        check_cancelled()
        found[targets[news]] = True
    return found


def order(state_starts: Array, is_closing: Array, sources: Array, targets: Array, backs: Array) -> Ordering:
    """`LatticeKernels.order`: keeps the states that lie on a path, and gives each its topological level."""
    count, starts, ends = int(state_starts[-1]), state_starts[:-1], state_starts[:-1] + 1
    is_kept = _reached(count, starts, sources, targets) & _reached(count, ends, targets, sources)
    arcs = np.flatnonzero(is_kept[sources] & is_kept[targets])
    is_kept[starts] = is_kept[ends] = True
    within, levels, level = arcs[backs[arcs] == 0], np.full(count, -1), 1
    levels[starts] = 0
    for group in (is_kept & ~is_closing, is_kept & is_closing):
        while True:
            check_cancelled()
            is_ready = group & (levels < 0)
            is_ready[targets[within][levels[sources[within]] < 0]] = False
            if not is_ready.any():
                break
            levels[is_ready], level = level, level + 1
    states, segment_ids = np.flatnonzero(is_kept), np.repeat(np.arange(len(starts)), np.diff(state_starts))
    states = states[np.lexsort((levels[states], segment_ids[states]))]
    places = np.zeros(count, np.int64)
    places[states] = np.arange(len(states))
    arcs = arcs[np.lexsort((backs[arcs], places[targets[arcs]]))]
    kept_starts = np.searchsorted(segment_ids[states], np.arange(len(state_starts)))
    return Ordering(
        kept_starts,
        np.bincount(segment_ids[is_kept & ~is_closing], minlength=len(starts)).astype(np.int32),
        levels[states].astype(np.int32),
        np.searchsorted(places[targets[arcs]], np.arange(len(states) + 1)),
        (places - kept_starts[segment_ids])[sources[arcs]].astype(np.int32),
        backs[arcs].astype(np.int32),
        states,
        arcs,
    )
