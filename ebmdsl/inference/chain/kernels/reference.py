"""The chain recursion in NumPy and float64, a step of all samples at a time.

A *position* is one variable of one sample, and step t is the t-th position of every sample that is long enough. A
*link* is a table of transition energies, and a *window* a table over a label and the k before it, in a chain of order
k. `over` is the set of paths that count: "all", "truth" (those that agree with the given labels) or "wrong" (the rest).
"""

import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_argmin, soft_minimum, unnormalised_probabilities
from ebmdsl.inference.chain.kernels.interface import NO_LINK, ChainKernels, ChainPass, Chains, Windows


class ReferenceChainKernels(ChainKernels):
    """`ChainKernels` in NumPy."""

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        trellis = Trellis(chains, over, beta)
        if beta < math.inf:
            return ChainPass(trellis.values, np.zeros_like(chains.given), trellis.add_marginals)
        path = trellis.trace_back()
        return ChainPass(trellis.values, path, lambda *gradient: trellis.add_path(path, *gradient))

    def best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        return Trellis(chains, over, math.inf).best_paths(count)

    def sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        trellis = Trellis(chains, over, beta)
        paths = np.array([trellis.trace_back(row) for row in uniforms])
        energies = np.array([trellis.path_energies(path) for path in paths])
        return paths, np.where(trellis.values < np.inf, energies, np.inf)


def _extended(chains: Chains) -> tuple[Chains, Array]:
    """The chains with order - 1 more positions at the end of each, which have the label 0; and where the others are."""
    lengths = np.diff(chains.starts)
    starts = chains.starts + (chains.order - 1) * np.arange(len(chains.starts))
    places = np.arange(len(chains.unary)) + np.repeat((starts - chains.starts)[:-1], lengths)

    def spread(array: Array, filler: Array | int) -> Array:
        result = np.full((starts[-1], *array.shape[1:]), filler, array.dtype)
        result[places] = array
        return result

    unary = spread(chains.unary, np.where(np.arange(chains.unary.shape[1]), np.inf, 0))
    windows = chains.windows and Windows(chains.windows.tables, spread(chains.windows.at, NO_LINK))
    link_at, given = spread(chains.link_at, NO_LINK), spread(chains.given, -1)
    agreeing = None if chains.agreeing is None else spread(chains.agreeing, True)
    return Chains(starts, unary, chains.links, link_at, given, windows, agreeing), places


class Trellis:
    """The forward messages of a batch, over states (layer, tuple).

    A tuple is the last `order` labels, numbered with the oldest as the first digit. Labels outside a sample are 0, and
    each sample is extended until a tuple starts with its last label. So a step back always chooses one label.

    `wrong` has two layers: paths that agree with the labels so far, and paths that have differed. The other
    sets have one. The answer is in the last layer.
    """

    def __init__(self, chains: Chains, over: Over, beta: float) -> None:
        self._starts, self._order, self._beta = chains.starts, chains.order, beta
        chains, self._places = _extended(chains)
        self._chains, self._first, self._lengths = chains, chains.starts[:-1], np.diff(chains.starts)
        positions, self._labels = chains.unary.shape
        self._middles = self._labels ** (self._order - 1)  # the settings of a tuple's labels but one
        self._tuples = self._middles * self._labels
        given = chains.given[:, None]
        differs = (given >= 0) & (given != np.arange(self._labels)) if chains.agreeing is None else ~chains.agreeing
        differs = np.tile(differs, self._middles)
        self._unary = np.where(differs & (over == "truth"), np.inf, np.tile(chains.unary, self._middles).astype(float))
        self._layers = 2 if over == "wrong" else 1
        # [position, layer before, layer after, tuple]: 0 where that move exists, else inf.
        self._moves = np.zeros((positions, 1, 1, 1))
        if over == "wrong":
            self._moves = np.zeros((positions, 2, 2, self._tuples))
            self._moves[:, 0, 0][differs] = self._moves[:, 0, 1][~differs] = self._moves[:, 1, 0] = np.inf
        # [position, layer, tuple]: the message into a position, and the same with the position's unary energy.
        self._arriving = np.full((positions, self._layers, self._tuples), np.inf)
        self._leaving = self._arriving.copy()
        self.values = self._forward()

    def _forward(self) -> Array:
        for t, _, at in self._steps():
            if t == 0:
                self._arriving[at, 0, : self._labels] = 0
            else:
                self._arriving[at] = soft_minimum(self._through_tables(at), self._beta, 2)
            self._leaving[at] = soft_minimum(self._across_layers(at), self._beta, 1) + self._unary[at, None]
        values = np.full(len(self._lengths), np.inf if self._layers == 2 else 0.0)
        some = self._lengths > 0
        values[some] = soft_minimum(self._leaving[self._chains.starts[1:][some] - 1, -1], self._beta, 1)
        return values

    def add_marginals(self, weights: Array, unary: Array, *gradients: Array | None) -> None:
        """The backward pass: adds the marginals, times each sample's weight, to the gradients of `ChainPass`."""
        mass = np.zeros_like(self._leaving)
        some = self._lengths > 0
        last = self._chains.starts[1:][some] - 1
        mass[last, -1] = weights[some, None] * soft_argmin(self._leaving[last, -1], self._beta, 1)
        for t, _, at in self._steps(backwards=True):
            if t == 0:
                break
            arriving = (soft_argmin(self._across_layers(at), self._beta, 1) * mass[at, None]).sum(2)
            if self._are_apart(at):
                mass[at - 1] = soft_argmin(self._leaving[at - 1], self._beta, 2) * arriving.sum(2, keepdims=True)
                continue
            pairs = soft_argmin(self._through_tables(at), self._beta, 2) * arriving[:, :, None]
            mass[at - 1] = pairs.reshape(len(at), self._layers, self._tuples, self._labels).sum(3)
            for gradient, (_, table_at) in zip(gradients, self._stacks, strict=True):
                for table in np.unique(table_at[at]):
                    if gradient is not None and table != NO_LINK:
                        gradient[table] += pairs[table_at[at] == table].reshape(-1, *gradient.shape[1:]).sum(0)
        unary += mass[self._places].reshape(len(unary), self._layers * self._middles, self._labels).sum(1)

    def trace_back(self, uniforms: Array | None = None) -> Array:
        """The best path, with ties to the lowest state; or, given a uniform number a position, a random one."""
        states, numbers = np.zeros(len(self._unary) + 1, np.int32), np.zeros(len(self._unary))
        if uniforms is not None:  # a label is drawn where it is the oldest of its tuple
            numbers[self._places + self._order - 1] = uniforms
        for t, samples, at in self._steps(backwards=True):
            options = self._options(at, states[at + 1], self._lengths[samples] == t + 1)
            if uniforms is None:
                states[at] = options.argmin(1)
            else:
                totals = unnormalised_probabilities(options, self._beta, 1).cumsum(1)
                states[at] = (totals > numbers[at, None] * totals[:, -1:]).argmax(1)
        return np.asarray(states[self._places] % self._labels)

    def path_energies(self, path: Array) -> Array:
        """Each sample's energy for the labels `path` [positions]."""
        energies = self._unary[self._places, path]
        for tables, table_at in self._stacks:
            at, entries = self._entries_on(path, tables, table_at)
            energies[at] += tables[entries]
        segment_ids = np.repeat(np.arange(len(self._lengths)), np.diff(self._starts))
        return np.bincount(segment_ids, energies, len(self._lengths)).astype(np.float64)

    def add_path(self, path: Array, weights: Array, unary: Array, *gradients: Array | None) -> None:
        """The gradient of a minimum: adds each sample's weight to the entries on its path."""
        weights = np.repeat(np.where(self.values < np.inf, weights, 0), np.diff(self._starts))
        unary[np.arange(len(path)), path] += weights
        for gradient, stack in zip(gradients, self._stacks, strict=True):
            if gradient is not None:
                at, entries = self._entries_on(path, *stack)
                np.add.at(gradient, entries, weights[at])

    def best_paths(self, count: int) -> tuple[Array, Array]:
        """The `count` best paths of each sample, and their energies, as `ChainKernels.best` gives them."""
        paths = np.zeros((count, len(self._places)), np.int32)
        energies = np.full((count, len(self._lengths)), np.inf)
        for sample in np.flatnonzero(self.values < np.inf).tolist():
            start, stop = self._starts[sample : sample + 2]
            for rank, (excess, path) in enumerate(itertools.islice(self._in_order(sample), count)):
                paths[rank, start:stop] = path[: stop - start]
                energies[rank, sample] = self.values[sample] + excess
        return paths, energies

    def _in_order(self, sample: int) -> Iterator[tuple[float, Array]]:
        """The sample's paths, best first, each with its energy above the best.

        Each path deviates from a better one at one step, and is the best before that. Once found, it queues its own
        deviations at earlier steps.
        """
        first, length = int(self._first[sample]), int(self._lengths[sample])
        age = itertools.count()  # breaks ties in the queue
        queue = [(0.0, next(age), length, 0, np.zeros(length + 1, np.int32))]
        while queue:
            excess, _, start, state, parent = heapq.heappop(queue)
            states = parent.copy()
            states[start] = state
            for t in reversed(range(start)):
                check_cancelled()
                options = self._options(np.array([first + t]), states[[t + 1]], np.array([t + 1 == length]))[0]
                states[t] = options.argmin()
                for other in np.flatnonzero(options < np.inf).tolist():
                    if other != states[t]:
                        extra = options[other] - options[states[t]]
                        heapq.heappush(queue, (excess + extra, next(age), t, other, states))
            yield excess, states[:-1] % self._labels

    def _steps(self, backwards: bool = False) -> Iterator[tuple[int, Array, Array]]:
        """Each step, with the samples that are that long and their positions."""
        steps = range(self._lengths.max(initial=0))
        for t in reversed(steps) if backwards else steps:
            check_cancelled()
            samples = np.flatnonzero(self._lengths > t)
            yield t, samples, self._first[samples] + t

    @property
    def _stacks(self) -> list[tuple[Array, Array]]:
        """The links and any windows, each with the table that leads into each position."""
        chains, windows = self._chains, self._chains.windows
        return [(chains.links, chains.link_at), *([(windows.tables, windows.at)] if windows else [])]

    def _entries_on(self, path: Array, tables: Array, table_at: Array) -> tuple[Array, tuple[Array, ...]]:
        """The positions of a path that have one of these tables, and the index of the entry that each reads."""
        labels, at = np.zeros(len(table_at), np.int32), np.flatnonzero(table_at[self._places] != NO_LINK)
        labels[self._places] = path  # the zeros at the end of one sample also precede the next, or the first
        places = self._places[at]
        return at, (table_at[places], *(labels[places - lag] for lag in reversed(range(tables.ndim - 1))))

    def _are_apart(self, at: Array) -> bool:
        """Whether the positions' states are independent of those before."""
        return self._order == 1 and not (self._chains.link_at[at] != NO_LINK).any()

    def _through_tables(self, at: Array) -> Array:
        """[position, layer, oldest label before, tuple after]; the last axis is 1 long where they are apart."""
        if self._are_apart(at):
            return self._leaving[at - 1, :, :, None]
        energies = self._leaving[at - 1].reshape(len(at), self._layers, self._labels, self._middles)
        energies = np.repeat(energies, self._labels, 3)
        for tables, table_at in self._stacks:
            if len(tables):
                chosen = tables[table_at[at]].reshape(len(at), 1, 1, -1)
                chosen[table_at[at] == NO_LINK] = 0
                energies.reshape(len(at), self._layers, -1, chosen.shape[-1])[...] += chosen
        return np.asarray(energies)

    def _across_layers(self, at: Array) -> Array:
        """[position, layer before, layer after, tuple]: the arriving messages; inf where there is no such move."""
        return np.asarray(self._arriving[at, :, None] + self._moves[at])

    def _options(self, at: Array, following: Array, is_last: Array) -> Array:
        """[position, state]: the energy of reaching a state and going on to the following one, or ending."""
        options = self._leaving[at]
        options[is_last, :-1] = np.inf
        inner = np.flatnonzero(~is_last)
        after, (layer, next_tuple) = at[inner] + 1, np.divmod(following[inner], self._tuples)
        if self._layers == 2:
            options[inner] += self._moves[after, :, layer, next_tuple][:, :, None]
        overlaps = np.arange(self._tuples) % self._middles == next_tuple[:, None] // self._labels
        options[inner] += np.where(overlaps, 0, np.inf)[:, None]
        for tables, table_at in self._stacks:
            linked, rows = table_at[after] != NO_LINK, math.prod(tables.shape[1:-1])
            by_label = tables.reshape(len(tables), rows, self._labels)
            columns = by_label[table_at[after[linked]], :, next_tuple[linked] % self._labels]
            options[inner[linked]] += np.tile(columns, self._tuples // rows)[:, None]
        return options.reshape(len(at), -1)
