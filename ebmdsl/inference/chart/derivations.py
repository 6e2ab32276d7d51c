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


def progressions(firsts: Array, lengths: Array, step: int = 1) -> Array:
    """Runs of these lengths end to end, each counting from its first number by the step."""
    found = np.repeat(firsts - step * ops.firsts(lengths), lengths)
    found += np.arange(0, step * len(found), step)
    return found


def outcomes(space: ChartSpace, found: Derivations, offsets: Array) -> list[Outcome]:
    """An outcome for each rank. `offsets` [samples] are energies that the pass did not see."""
    lattice, labels, results = space.lattice, _labels(space, found), []
    firsts, counts = (
        ops.firsts(found.lengths.reshape(-1)).reshape(found.lengths.shape),
        np.maximum(found.lengths - 1, 0),
    )
    # The arcs of all ranks in turn, without the ends.
    ends, lengths = firsts.T.reshape(-1), counts.T.reshape(-1)
    arcs = progressions(ends + 1, lengths) if space.most_sources > 1 else progressions(ends + lengths, lengths, -1)
    states = np.empty((len(arcs), len(lattice.axes)), found.targets.dtype, order="F")
    for axis, column in enumerate(found.targets.T[len(lattice.variables) :]):  # quicker than taking short rows
        states[:, axis] = column[arcs]
    for rank, of_rank in enumerate(np.split(states, np.cumsum(counts.sum(0))[:-1])):
        results.append(Outcome.exactly(found.energies[:, rank] + offsets, labels[rank]))
        results[-1].lists[lattice.name] = Listed(of_rank, counts[:, rank], lattice.axes)
    return results


def _labels(space: ChartSpace, found: Derivations) -> Array:
    """[ranks, positions]. It relies on each element being set at most once, which the plan has made sure of."""
    layout, ranks, lengths = space.layout, found.lengths.shape[1], found.lengths.reshape(-1)
    labels = np.zeros((ranks, layout.size), np.int32)
    (exists,) = np.nonzero(lengths)
    for number, name in enumerate(space.lattice.variables):
        ends = ops.firsts(lengths)[exists]
        labels[exists % ranks, layout.positions[name][exists // ranks]] = found.targets[ends, number]
    for number, name in enumerate(space.chart.assigned):
        arcs, places = np.nonzero(space.setters.take(found.rules, 0) == number)
        samples, of_rank = np.divmod(ops.segment_ids(lengths).take(arcs), ranks)
        if name in space.default_values:
            labels[:, layout.positions[name]] = np.repeat(space.default_values[name], np.diff(space.starts[name]))
        labels[of_rank, layout.locate(name, samples, found.sets[arcs, places, 0])] = found.sets[arcs, places, 1]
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
    chosen, starts = [candidates[winner] for winner in winners], space.layout.starts
    values = np.array([each.values[n] for n, each in enumerate(chosen)])
    labels = np.concatenate([each.labels[starts[n] : starts[n + 1]] for n, each in enumerate(chosen)])
    outcome = Outcome.exactly(values, labels)
    for name, listed in chosen[0].lists.items():
        lists = {winner: candidates[winner].lists[name].split() for winner in set(winners)}
        items = [lists[winner][n] for n, winner in enumerate(winners)]
        outcome.lists[name] = Listed(np.concatenate(items), np.array(list(map(len, items))), listed.domains)
    return outcome
