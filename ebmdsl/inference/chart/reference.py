"""The passes over a chart in NumPy and float64, on a listing of all its arcs. Generated code is tested against them.

passes.py has the protocol and its terms. A sample's *root* is the state whose derivations a pass is over.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops, semiring
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError, UsageError
from ebmdsl.inference.chart.hypergraph import UNIT, Hypergraph
from ebmdsl.inference.chart.listing import Listing, listing_of
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.inference.passes import Derivations, Extras, Gradients, Inside

_MOST_TRACED_ARCS = 1 << 26  # in all the derivations that one call may give


class _Selected(NamedTuple):
    """The derivations that some `Extras` keep."""

    graph: Hypergraph
    energies: Array  # of its arcs
    roots: Array  # [samples]


class ReferencePasses:
    """`Passes` for `scale` times the energy whose `tables` these are; None stands for an energy of 0.

    It lists the arcs at the first pass.
    """

    def __init__(self, space: ChartSpace, tables: Sequence[Array] | None, scale: float) -> None:
        self._space, self._tables, self._scale = space, tables or (), scale

    @functools.cached_property
    def listing(self) -> Listing:
        """The block's arcs."""
        return listing_of(self._space)

    @functools.cached_property
    def energies(self) -> Array:
        """Each listed arc's own energy, with that of its target. Raises a NumericError for NaN or -inf."""
        listing, space = self.listing, self._space
        if not self._tables:
            return np.zeros(len(listing.rules))
        entries = np.concatenate([*(to_host(table).reshape(-1) for table in self._tables), [0.0]], dtype=np.float64)
        entries = entries if self._scale == 1 else ops.times(self._scale, entries)
        if (is_faulty := ~(entries > -np.inf)).any():
            used = np.sort(listing.graph.origins)
            if len(faults := np.argwhere(is_faulty[listing.reads[used]])):
                arc, place = faults[listing.samples[used[faults[:, 0]]].argmin()]
                entry, where = listing.reads[used[arc], place], space.batch.data.where(listing.samples[used[arc]])
                rule = space.lattice.tables[int(np.searchsorted(listing.table_starts, entry, "right")) - 1].rule
                problem = f"{rule} gives {'NaN' if np.isnan(entries[entry]) else '-inf'}"
                raise NumericError(f"{where}: {problem}; an energy is a number or inf")
        return sum((entries.take(column) for column in listing.reads.T), np.zeros(len(listing.rules)))

    def _by_arc(self, tables: Mapping[str, Array]) -> Array:
        """For each listed arc, the sum of the entries for the elements that it sets."""
        totals = np.zeros(len(self.listing.rules))
        for name, table in tables.items():
            arcs, entries = self.listing.choices[name]
            totals += np.bincount(arcs, to_host(table).take(entries), len(totals))
        return totals

    def _selected(self, extras: Extras) -> _Selected:
        listing, energies = self.listing, self.energies + self._by_arc(extras.choices)
        graph, goals = listing.graph, listing.goals
        if extras.prior is not None:
            ends, settings = listing.ends
            energies[ends] += to_host(extras.prior)[settings]
        counts, fewest = (extras.mistakes, extras.agreed) if extras.over == "truth" else (extras.required, extras.met)
        if fewest is not None:
            least, is_tight = graph.fewest(self._by_arc(counts)[graph.origins])
            is_tight &= (least[goals] == fewest)[listing.samples[graph.origins]]
            energies[graph.origins[~is_tight]] = np.inf
        if extras.over == "wrong":
            least, is_tight = graph.fewest(self._by_arc(extras.mistakes)[graph.origins])
            graph, goals = graph.split(is_tight), 3 * goals + 2 * (least[goals] == extras.agreed)
        return _Selected(graph, energies[graph.origins], goals)

    def arc_counts(self, extras: Extras, beta: float) -> tuple[Array, Callable[[Array], Array]]:
        """The soft minima, and a function from the samples' weights to each listed arc's weighted expected count."""
        graph, energies, roots = self._selected(extras)
        values, shares = graph.inside(energies, beta)

        def counts(weights: Array) -> Array:
            return _totals(graph.origins, graph.outside(shares, roots, weights), len(self.listing.rules))

        return values[roots], counts

    def inside(self, extras: Extras, beta: float, differentiable: bool) -> Inside:
        """The soft minimum over each sample's derivations; the minimum for beta = inf."""
        values, counts = self.arc_counts(extras, beta)
        return Inside(values, lambda weights, wants_states: self._gradients(extras, counts(weights), wants_states))

    def _by_table(self, counts: Array) -> list[Array]:
        """For each entry of each table, the sum of the counts of the arcs that read it."""
        starts = self.listing.table_starts.tolist()
        entries = sum((_totals(column, counts, starts[-1] + 1) for column in self.listing.reads.T), np.zeros(1))
        return [entries[first:stop] for first, stop in itertools.pairwise(starts)]

    def _gradients(self, extras: Extras, counts: Array, wants_states: bool) -> Gradients:
        listing, space, real = self.listing, self._space, self._space.batch.real
        flat = self._by_table(self._scale * counts) if self._tables else []
        tables = [real(entries).reshape(table.shape) for entries, table in zip(flat, self._tables, strict=True)]
        ends, settings = listing.ends
        prior = real(_totals(settings, counts[ends], int(space.measure.settings.sum())))
        choices, states = {}, None
        for name in space.chart.assigned if wants_states else extras.choices:
            (arcs, entries), shape = listing.choices[name], space.shape(name)
            choices[name] = real(_totals(entries, counts[arcs], math.prod(shape)).reshape(shape))
        if wants_states:
            states = real(_totals(listing.targets, counts, int(listing.state_starts[-1]))[listing.state_starts[0] :])
        return Gradients(tables, prior, choices, states)

    def usable(self, extras: Extras) -> Array:
        """The listed arcs that are in some derivation of finite energy, with sources before their targets."""
        graph, energies, roots = self._selected(extras)
        return np.asarray(graph.origins[graph.useful(roots, energies)])

    def entries_read(self, extras: Extras) -> list[Array]:
        """For each entry of each table, whether some derivation of finite energy reads it."""
        counts = np.bincount(self.usable(extras), minlength=len(self.listing.rules))
        return [entries > 0 for entries in self._by_table(counts)]

    def best(self, extras: Extras) -> Derivations:
        """Each sample's best derivation."""
        return self._traced(extras, math.inf, np.zeros((self._space.batch.count, 1), np.uint64))

    def draw(self, extras: Extras, beta: float, seeds: Array) -> Derivations:
        """A random derivation for each of the uint64 `seeds` [samples, ranks]."""
        return self._traced(extras, beta, seeds)

    def _traced(self, extras: Extras, beta: float, seeds: Array) -> Derivations:
        listing, ranks = self.listing, seeds.shape[1]
        if ranks * listing.longest.sum() > _MOST_TRACED_ARCS:
            problem = f"a derivation of {self._space.name} has up to {listing.longest.max():,.0f} arcs"
            raise UsageError(f"{problem}, so {ranks:,} for each sample do not fit in memory")
        graph, energies, roots = self._selected(extras)
        values, shares = graph.inside(energies, beta)
        roots, flat_seeds = np.repeat(np.where(values[roots] < np.inf, roots, UNIT), ranks), seeds.reshape(-1)
        taken, lengths = graph.trace(shares, roots, lambda which, n: semiring.uniforms(flat_seeds[which], n))
        totals = np.where(roots == UNIT, np.inf, ops.segment_sum(energies[taken], lengths))
        arcs = graph.origins[taken]
        is_end = listing.targets[arcs] < listing.state_starts[0]
        states = np.where(is_end, listing.sources[arcs, 0], listing.targets[arcs])
        targets = listing.coordinates(listing.samples[arcs], states)
        shape = seeds.shape
        return Derivations(
            totals.reshape(shape), lengths.reshape(shape), listing.rules[arcs], targets, listing.sets[arcs]
        )


def _totals(places: Array, values: Array, size: int) -> Array:
    """The sum of the values at each place, in float64."""
    return np.bincount(places, values, size).astype(np.float64, copy=False)
