"""What follows from the messages on a `CountGraph`: energies, free energies, marginals and consistent labels.

All back ends share this NumPy. Arguments and results have a row for each sample. *Masses* are the gradient of a value
for a row of energies: each entry's probability. A *cavity* is a variable's message to a factor.
"""

import collections
import functools
from collections.abc import Callable, Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.semiring import soft_argmin, soft_minimum
from ebmdsl.inference.graph.counts.count_graph import Alike, CountGraph
from ebmdsl.inference.graph.counts.reference import by_variable, forward, summed_beliefs, without

_ENTRIES_AT_ONCE = 1 << 21
# Chooses along the middle axis of some energies, for each of so many columns, which may all share the last axis.
_Pick = Callable[[Array, int], Array]


def _entries_read(graph: CountGraph, labels: Array) -> Array:
    """The entries of each row of energies that add up to the energy of its labels."""
    parts = [graph.value_starts[:-1] + labels, np.broadcast_to(graph.constants, (len(labels), len(graph.constants)))]
    return np.hstack([*parts, *(_entries_of_factors(graph, alike, labels) for alike in graph.all_alike)])


def _entries_of_factors(graph: CountGraph, alike: Alike, labels: Array) -> Array:
    totals = np.zeros((len(labels), len(alike.factors)), np.int64)
    for slot in alike.slots:
        totals += graph.increments[slot.messages[:, 0] + labels[:, slot.variables]]
        totals[totals >= slot.span] -= slot.span
    return np.asarray(totals + alike.entries[:, 0])


def completed(graph: CountGraph, labels: Array) -> Array:
    """The labels of the declared variables, and then those that they give the auxiliary ones."""
    if not graph.definitions:
        return labels
    labels = np.pad(labels[:, : graph.declared], ((0, 0), (0, len(graph.counts) - graph.declared)))
    for each, alike in graph.alike_definitions:
        variables = each.variables[alike.factors - each.factors[0]]
        labels[:, variables] = each.labels[_entries_of_factors(graph, alike, labels) - each.start]
    return labels


def energies_of(graph: CountGraph, energies: Array, labels: Array) -> Array:
    """The energy of each sample's labels. One row of energies may serve many rows of labels."""
    return np.asarray(np.take_along_axis(energies, _entries_read(graph, labels), 1).sum(1, np.float64))


def masses_of(graph: CountGraph, labels: Array) -> Array:
    """How often the labels read each entry."""
    entries = _entries_read(graph, labels) + graph.size * np.arange(len(labels))[:, None]
    return np.bincount(entries.reshape(-1), minlength=len(labels) * graph.size).reshape(len(labels), graph.size)


class Beliefs:
    """The end of a run of belief propagation. Inside, the samples are the last axis."""

    def __init__(self, graph: CountGraph, energies: Array, beliefs: Array, messages: Array, beta: float) -> None:
        self._graph, self._energies, self._messages, self._beta = graph, energies.T, messages.T.copy(), beta
        # The kernel's own beliefs may lack a constant. They show what is impossible, which a code's messages do not.
        self._beliefs = np.where(np.inf > beliefs.T, summed_beliefs(graph, self._energies, self._messages), np.inf)

    def _runs(self, samples: int) -> Iterator[slice]:
        """Runs of samples whose factors' totals take little memory."""
        step = max(1, _ENTRIES_AT_ONCE // max(1, int(self._graph.workspace_starts[-1])))
        return (slice(first, first + step) for first in range(0, samples, step))

    def _cavities(self, alike: Alike, run: slice) -> list[Array]:
        return [without(self._beliefs[slot.values, run], self._messages[slot.messages, run]) for slot in alike.slots]

    def _factor_beliefs(self) -> Iterator[tuple[Alike, slice, Array]]:
        """For some factors and samples at a time, the energy of each total: [factors, totals, samples]."""
        for run in self._runs(self._beliefs.shape[1]):
            for alike in self._graph.all_alike:
                (totals,) = collections.deque(forward(alike, self._cavities(alike, run), self._beta), 1)
                yield alike, run, totals + self._energies[alike.entries, run]

    def free_energies(self) -> Array:
        """Bethe's free energies, in the form whose error is of second order in that of the messages."""
        graph = self._graph
        of_variables = soft_minimum(by_variable(graph, self._beliefs), self._beta, 1)
        degrees, is_possible = np.bincount(graph.variables, minlength=len(graph.counts)), (of_variables < np.inf).all(0)
        sums = (1 - degrees) @ np.where(is_possible, of_variables, 0)
        sums += self._energies[graph.constants].sum(0, np.float64)
        for _, run, beliefs in self._factor_beliefs():
            sums[run] += soft_minimum(beliefs, self._beta, 1).sum(0)
        return np.where(is_possible, sums, np.inf)

    def masses(self, has_tables: bool) -> Array:
        """The marginals of the variables; and with `has_tables`, those of the factors' totals."""
        graph, probabilities = self._graph, soft_argmin(by_variable(self._graph, self._beliefs), self._beta, 1)
        masses = np.zeros((graph.size if has_tables else len(self._beliefs), self._beliefs.shape[1]))
        masses[: len(self._beliefs)] = probabilities[np.arange(probabilities.shape[1]) < graph.counts[:, None]]
        if has_tables:
            np.add.at(masses, graph.constants, 1)
            for alike, run, beliefs in self._factor_beliefs():
                np.add.at(masses[:, run], alike.entries, soft_argmin(beliefs, self._beta, 1))
        return masses.T

    def decoded(self) -> Array:
        """Labels after min-sum, chosen a factor at a time given those before. A forest's are best despite ties."""
        labels = np.full((len(self._graph.counts), self._beliefs.shape[1]), -1, np.int32)
        for run in self._runs(labels.shape[1]):
            self._choose_all(run, labels[:, run], lambda energies, samples: energies.argmin(1, keepdims=True))
        return completed(self._graph, labels.T)

    def drawn(self, count: int, random: np.random.Generator) -> Array:
        """Random labels of the only sample, [count, variables], after sum-product. A forest's are exact draws."""

        def pick(energies: Array, draws: int) -> Array:
            noise = random.gumbel(0, 1 / self._beta, (*energies.shape[:2], draws))
            return np.asarray((energies - noise).argmin(1, keepdims=True))

        labels = np.full((len(self._graph.counts), count), -1, np.int32)
        for run in self._runs(count):
            self._choose_all(slice(None), labels[:, run], pick)
        return completed(self._graph, labels.T)

    @functools.cached_property
    def _outward(self) -> list[Alike]:
        return [alike for factors in self._graph.outward_layers for alike in self._graph.alike(factors)]

    def _choose_all(self, run: slice, labels: Array, pick: _Pick) -> None:
        for alike in self._outward:
            self._choose(alike, run, labels, pick)
        alone = pick(by_variable(self._graph, self._beliefs[:, run]), labels.shape[1])[:, 0]
        np.copyto(labels, alone, where=labels < 0)

    def _choose(self, alike: Alike, run: slice, labels: Array, pick: _Pick) -> None:
        cavities, count = self._cavities(alike, run), labels.shape[1]
        if any((labels[slot.variables] >= 0).any() for slot in alike.slots):  # otherwise all draws share one pass
            for place, (slot, cavity) in enumerate(zip(alike.slots, cavities, strict=True)):
                known = labels[slot.variables][:, None]
                held = np.where(np.arange(cavity.shape[1])[:, None] == known, 0, np.inf)
                cavities[place] = np.where(known >= 0, held, cavity)
        *rows, last = forward(alike, cavities, self._beta)
        totals = pick(last + self._energies[alike.entries, run], count)
        for slot, cavity, row in list(zip(alike.slots, cavities, rows, strict=True))[::-1]:
            before = (totals - slot.increments[..., None]) % slot.span  # [factors, labels, samples]
            through = np.take_along_axis(row, np.minimum(before, row.shape[1] - 1), 1) + cavity
            best = pick(np.where(before < row.shape[1], through, np.inf), count)
            totals = np.take_along_axis(before, best, 1)
            labels[slot.variables] = np.where(labels[slot.variables] < 0, best[:, 0], labels[slot.variables])
