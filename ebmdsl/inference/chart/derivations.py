"""From the derivations that a pass traces to outcomes: each variable's labels, and the states.

passes.py has the terms. A sample's derivations are *ranked*: rank 0 is its best one or first draw. An outcome lists the
states from the root down, in preorder; but from start to end where each arc has one source, as for any path.
"""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.inference.outcome import Listed, Outcome
from ebmdsl.inference.passes import Derivations


def outcomes(space: ChartSpace, found: Derivations, offsets: Array) -> list[Outcome]:
    """An outcome for each rank. `offsets` [samples] are energies that the pass did not see."""
    lattice, labels, results = space.lattice, _labels(space, found), []
    firsts, counts = (
        ops.firsts(found.lengths.reshape(-1)).reshape(found.lengths.shape),
        np.maximum(found.lengths - 1, 0),
    )
    # The arcs of all ranks in turn, without the ends.
    lengths, steps = counts.T.reshape(-1), ops.ordinals(counts.T.reshape(-1))
    steps = 1 + steps if space.most_sources > 1 else np.repeat(lengths, lengths) - steps
    states = found.targets[np.repeat(firsts.T.reshape(-1), lengths) + steps, len(lattice.variables) :]
    for rank, of_rank in enumerate(np.split(states, np.cumsum(counts.sum(0))[:-1])):
        results.append(Outcome.exactly(found.energies[:, rank] + offsets, labels[rank]))
        results[-1].lists[lattice.name] = Listed(of_rank, counts[:, rank], lattice.axes)
    return results


def _labels(space: ChartSpace, found: Derivations) -> Array:
    """[ranks, positions]. Raises a DataError if a derivation sets an element twice, or lacks one that it must set."""
    layout, ranks, lengths = space.layout, found.lengths.shape[1], found.lengths.reshape(-1)
    labels, (sample_of, rank_of) = np.zeros((ranks, layout.size), np.int32), np.divmod(ops.segment_ids(lengths), ranks)
    ends = ops.firsts(lengths)[lengths > 0]
    for number, name in enumerate(space.lattice.variables):
        labels[rank_of[ends], layout.positions[name][sample_of[ends]]] = found.targets[ends, number]
    for number, name in enumerate(space.chart.assigned):
        arcs, places = np.nonzero(space.setters[found.rules] == number)
        (elements, values), size = found.sets[arcs, places].T, space.shape(name)[0]
        rows = space.starts[name][sample_of[arcs]] + elements
        times = np.bincount(rank_of[arcs] * size + rows, minlength=ranks * size).reshape(ranks, size)
        space.require_set_once(name, times, found.lengths.T > 0)
        if name in space.defaults:
            labels[:, layout.positions[name]] = space.defaults[name][1]
        labels[rank_of[arcs], layout.positions[name][rows]] = values
    return labels


def no_outcome(space: ChartSpace) -> Outcome:
    """The outcome in which no sample has a derivation."""
    lattice, count = space.lattice, space.batch.count
    outcome = Outcome.exactly(np.full(count, np.inf), np.zeros(space.layout.size, np.int32))
    states = np.zeros((0, len(lattice.axes)), np.int64)
    outcome.lists[lattice.name] = Listed(states, np.zeros(count, np.int64), lattice.axes)
    return outcome


def picked(space: ChartSpace, candidates: Sequence[Outcome], winners: Sequence[int]) -> Outcome:
    """An outcome that takes each sample's answer from the candidate that `winners` names for it."""
    chosen, starts, name = [candidates[winner] for winner in winners], space.layout.starts, space.lattice.name
    values = np.array([each.values[n] for n, each in enumerate(chosen)])
    labels = np.concatenate([each.labels[starts[n] : starts[n + 1]] for n, each in enumerate(chosen)])
    lists = {winner: candidates[winner].lists[name].split() for winner in set(winners)}
    states, outcome = [lists[winner][n] for n, winner in enumerate(winners)], Outcome.exactly(values, labels)
    outcome.lists[name] = Listed(np.concatenate(states), np.array(list(map(len, states))), space.lattice.axes)
    return outcome
