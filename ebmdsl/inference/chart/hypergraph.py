"""The inside and outside algorithms on an acyclic hypergraph, in NumPy, a level of states at a time.

An arc leads from some source states to a target. A *derivation* of a state is one of its arcs, with a derivation of
each source. State UNIT has the energy 0 and no arc, and fills the places of the sources that an arc lacks. A state's
*level* is above those of all its arcs' sources, so the states of one level can be computed together.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled

UNIT = 0


def levels_of(states: int, targets: Array, sources: Array) -> Array:
    """Each state's level, by Kahn's algorithm; -1 for a state on a cycle or after one. `sources` is [arcs, places]."""
    arcs, places = np.nonzero(sources != UNIT)
    tails, heads = sources[arcs, places], targets[arcs]
    counts, waiting = np.bincount(tails, minlength=states), np.bincount(heads, minlength=states)
    firsts, heads = ops.firsts(counts), heads[np.argsort(tails, kind="stable")]
    levels, ready, level = np.full(states, -1), np.flatnonzero(waiting == 0), 0
    while len(ready):
        check_cancelled()
        levels[ready], level = level, level + 1
        leaving = np.repeat(firsts[ready], counts[ready]) + ops.ordinals(counts[ready])
        reached, times = np.unique(heads[leaving], return_counts=True)
        waiting[reached] -= times
        ready = reached[waiting[reached] == 0]
    return levels


class Level(NamedTuple):
    """The states of one level that have arcs."""

    arcs: slice
    states: Array
    firsts: Array  # each state's first arc, counted within the level
    counts: Array  # of each state's arcs


class Hypergraph:
    """Some arcs, sorted by the level of their target and then by target. `origins` has the caller's number for each."""

    def __init__(self, levels: Array, targets: Array, sources: Array, origins: Array) -> None:
        """`levels` is by state. Arcs with one target keep their order."""
        order = np.argsort(levels[targets] * len(levels) + targets, kind="stable")
        self.levels, self.targets, self.sources, self.origins = levels, targets[order], sources[order], origins[order]
        self._bounds = np.append(np.flatnonzero(np.diff(self.targets, prepend=-1)), len(order))  # of each state's arcs
        self._states = self.targets[self._bounds[:-1]]
        self._cuts = [*np.flatnonzero(np.diff(levels[self._states], prepend=-1)).tolist(), len(self._states)]

    def only(self, is_kept: Array) -> "Hypergraph":
        """The hypergraph of some of the arcs."""
        if is_kept.all():
            return self
        return Hypergraph(self.levels, self.targets[is_kept], self.sources[is_kept], self.origins[is_kept])

    def by_level(self, downwards: bool = False) -> Iterator[Level]:
        """The levels, with sources before their targets; or the other way round."""
        pairs = list(itertools.pairwise(self._cuts))
        for first, stop in reversed(pairs) if downwards else pairs:
            check_cancelled()
            bounds = self._bounds[first : stop + 1]
            arcs = slice(bounds[0], bounds[-1])
            yield Level(arcs, self._states[first:stop], bounds[:-1] - bounds[0], bounds[1:] - bounds[:-1])

    def inside(self, energies: Array, beta: float) -> tuple[Array, Array]:
        """Each state's soft minimum over its derivations, and each arc's probability given its target.

        For beta = inf, the first of a state's best arcs has the probability 1.
        """
        values, shares = np.full(len(self.levels), np.inf), np.zeros(len(energies))
        values[UNIT] = 0
        for arcs, states, firsts, counts in self.by_level():
            scores = sum((values.take(column) for column in self.sources[arcs].T), energies[arcs])
            least = np.minimum.reduceat(scores, firsts)
            gaps = np.repeat(np.where(least < np.inf, least, 0), counts) - scores
            if beta == math.inf:
                best = np.minimum.reduceat(np.where(gaps == 0, np.arange(len(gaps)), len(gaps)), firsts)
                values[states], shares[arcs][best[best < len(gaps)]] = least, 1
            else:
                weights = np.exp(beta * gaps)
                totals = np.maximum(np.add.reduceat(weights, firsts), 1)
                values[states], shares[arcs] = least - np.log(totals) / beta, weights / np.repeat(totals, counts)
        return values, shares

    def outside(self, shares: Array, roots: Array, weights: Array) -> Array:
        """How often a derivation of the `roots` takes each arc on average, times that root's weight."""
        visits, counts = np.zeros(len(self.levels)), np.empty(len(shares))
        visits[roots] = weights
        for level in self.by_level(downwards=True):
            counts[level.arcs] = taken = np.repeat(visits[level.states], level.counts) * shares[level.arcs]
            for column in self.sources[level.arcs].T:
                np.add.at(visits, column, taken)
        return counts

    def useful(self, roots: Array, energies: Array) -> Array:
        """Whether each arc is in some derivation of the roots whose energy is finite."""
        is_derived = self.inside(energies, math.inf)[0] < np.inf
        is_useful, is_needed = is_derived[self.sources].all(1) & (energies < np.inf), np.zeros(len(self.levels), bool)
        is_needed[roots] = True
        for level in self.by_level(downwards=True):
            is_useful[level.arcs] &= np.repeat(is_needed[level.states], level.counts)
            is_needed[self.sources[level.arcs][is_useful[level.arcs]]] = True
        return np.asarray(is_useful)

    def trace(self, shares: Array, roots: Array, uniform: Callable[[Array, int], Array]) -> tuple[Array, Array]:
        """A derivation for each root: their arcs in preorder, one after the other, and how many each has.

        Each arc is drawn by its share. `uniform(derivations, n)` gives a number in [0, 1) for the nth arc of each.
        A root that is UNIT has no arc.
        """
        totals, bounds = np.append(0, np.cumsum(shares)), np.zeros((2, len(self.levels)), np.int64)
        bounds[:, self._states] = self._bounds[:-1], self._bounds[1:]
        stacks = np.empty((len(roots), 1 + len(self._cuts) * (self.sources.shape[1] - 1)), np.int64)
        stacks[:, 0], heights = roots, (roots != UNIT).astype(np.int64)
        active, owners, taken = np.flatnonzero(heights), [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        while len(active):
            check_cancelled()
            heights[active] -= 1
            low, high = totals[bounds[:, stacks[active, heights[active]]]]
            drawn = np.minimum(low + uniform(active, len(taken) - 1) * (high - low), np.nextafter(high, 0))
            arcs = np.searchsorted(totals, drawn, "right") - 1
            owners.append(active)
            taken.append(arcs)
            for column in self.sources[arcs].T[::-1]:
                pushed = active[column != UNIT]
                stacks[pushed, heights[pushed]] = column[column != UNIT]
                heights[pushed] += 1
            active = active[heights[active] > 0]
        owner = np.concatenate(owners)
        return np.concatenate(taken)[np.argsort(owner, kind="stable")], np.bincount(owner, minlength=len(roots))

    def fewest(self, counts: Array) -> tuple[Array, Array]:
        """Each state's least sum of the arcs' whole `counts`, and whether each arc is *tight*: it can reach that."""
        least = self.inside(counts.astype(np.float64), math.inf)[0]
        return least, counts + least[self.sources].sum(1) == least[self.targets]

    def split(self, is_tight: Array) -> "Hypergraph":
        """A hypergraph with three copies of each state s, which have different sets of its derivations.

        3 s has all, 3 s + 1 those whose arcs are all tight, and 3 s + 2 the rest. A tight arc leads to the last once
        for each source that may be the first with a loose arc, so that no derivation counts twice.
        """
        places, everything = np.arange(self.sources.shape[1]), np.ones_like(is_tight)
        cases = [(everything, 0, 0 * places), (is_tight, 1, 0 * places + 1), (~is_tight, 2, 0 * places)]
        for first in places:
            copies = np.select([places < first, places == first], [1, 2])
            cases.append((is_tight & (self.sources[:, first] != UNIT), 2, copies))
        targets = [3 * self.targets[arcs] + copy for arcs, copy, _ in cases]
        sources = [(3 * self.sources[arcs] + copies) * (self.sources[arcs] != UNIT) for arcs, _, copies in cases]
        origins = [self.origins[arcs] for arcs, _, _ in cases]
        return Hypergraph(np.repeat(self.levels, 3), *map(np.concatenate, (targets, sources, origins)))
