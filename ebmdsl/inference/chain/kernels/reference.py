"""The chain recursion in NumPy and float64, a step of all samples at a time.

A *position* is one variable of one sample, and step t is the t-th position of every sample that is long enough. A
*link* is a table of transition energies. `over` is the set of paths that count: "all", "truth" (those that agree with
the given labels) or "wrong" (the rest).
"""

import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_argmin, soft_minimum, unnormalised_probabilities
from ebmdsl.inference.chain.kernels.interface import NO_LINK, ChainKernels, ChainPass, Chains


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


class Trellis:
    """The forward messages of a batch, over states (layer, label).

    `wrong` has two layers: paths that agree with the labels so far, and paths that have differed. The other
    sets have one. The answer is in the last layer.
    """

    def __init__(self, chains: Chains, over: Over, beta: float) -> None:
        self._chains, self._beta = chains, beta
        self._first, self._lengths = chains.starts[:-1], np.diff(chains.starts)
        positions, self._labels = chains.unary.shape
        given = chains.given[:, None]
        differs = (given >= 0) & (given != np.arange(self._labels))
        self._unary = np.where(differs & (over == "truth"), np.inf, chains.unary.astype(np.float64))
        self._layers = 2 if over == "wrong" else 1
        # [position, layer before, layer after, label]: 0 where that move exists, else inf.
        self._moves = np.zeros((positions, 1, 1, 1))
        if over == "wrong":
            self._moves = np.zeros((positions, 2, 2, self._labels))
            self._moves[:, 0, 0][differs] = self._moves[:, 0, 1][~differs] = self._moves[:, 1, 0] = np.inf
        # [position, layer, label]: the message into a position, and the same with the position's unary energy.
        self._arriving = np.full((positions, self._layers, self._labels), np.inf)
        self._leaving = self._arriving.copy()
        self.values = self._forward()

    def _forward(self) -> Array:
        for t, _, at in self._steps():
            if t == 0:
                self._arriving[at, 0] = 0
            else:
                self._arriving[at] = soft_minimum(self._through_link(at), self._beta, 2)
            self._leaving[at] = soft_minimum(self._across_layers(at), self._beta, 1) + self._unary[at, None]
        values = np.full(len(self._lengths), np.inf if self._layers == 2 else 0.0)
        some = self._lengths > 0
        values[some] = soft_minimum(self._leaving[self._chains.starts[1:][some] - 1, -1], self._beta, 1)
        return values

    def add_marginals(self, weights: Array, unary: Array, links: Array | None) -> None:
        """The backward pass: adds the marginals, times each sample's weight, to the gradients `unary` and `links`."""
        mass = np.zeros_like(self._leaving)
        some = self._lengths > 0
        last = self._chains.starts[1:][some] - 1
        mass[last, -1] = weights[some, None] * soft_argmin(self._leaving[last, -1], self._beta, 1)
        for t, _, at in self._steps(backwards=True):
            if t == 0:
                break
            arriving = (soft_argmin(self._across_layers(at), self._beta, 1) * mass[at, None]).sum(2)
            if not self._any_link(at):
                arriving = arriving.sum(2, keepdims=True)
            pairs = soft_argmin(self._through_link(at), self._beta, 2) * arriving[:, :, None]
            mass[at - 1] = pairs.sum(3)
            if links is not None:
                tables = self._chains.link_at[at]
                for table in np.unique(tables[tables != NO_LINK]):
                    links[table] += pairs[tables == table].sum((0, 1))
        unary += mass.sum(1)

    def trace_back(self, uniforms: Array | None = None) -> Array:
        """The best path, with ties to the lowest state; or, given a uniform number a position, a random one."""
        states = np.zeros(len(self._unary) + 1, np.int32)
        for t, samples, at in self._steps(backwards=True):
            options = self._options(at, states[at + 1], self._lengths[samples] == t + 1)
            if uniforms is None:
                states[at] = options.argmin(1)
            else:
                totals = unnormalised_probabilities(options, self._beta, 1).cumsum(1)
                states[at] = (totals > uniforms[at, None] * totals[:, -1:]).argmax(1)
        return np.asarray(states[:-1] % self._labels)

    def path_energies(self, path: Array) -> Array:
        """Each sample's energy for the labels `path` [positions]."""
        energies = self._unary[np.arange(len(path)), path]
        at = np.flatnonzero(self._chains.link_at != NO_LINK)
        energies[at] += self._chains.links[self._chains.link_at[at], path[at - 1], path[at]]
        segment_ids = np.repeat(np.arange(len(self._lengths)), self._lengths)
        return np.bincount(segment_ids, energies, len(self._lengths)).astype(np.float64)

    def add_path(self, path: Array, weights: Array, unary: Array, links: Array | None) -> None:
        """The gradient of a minimum: adds each sample's weight to the entries of `unary` and `links` on its path."""
        weights = np.repeat(np.where(self.values < np.inf, weights, 0), self._lengths)
        unary[np.arange(len(path)), path] += weights
        if links is not None:
            at = np.flatnonzero(self._chains.link_at != NO_LINK)
            np.add.at(links, (self._chains.link_at[at], path[at - 1], path[at]), weights[at])

    def best_paths(self, count: int) -> tuple[Array, Array]:
        """The `count` best paths of each sample, and their energies, as `ChainKernels.best` gives them."""
        paths = np.zeros((count, len(self._unary)), np.int32)
        energies = np.full((count, len(self._lengths)), np.inf)
        for sample in np.flatnonzero(self.values < np.inf).tolist():
            for rank, (excess, path) in enumerate(itertools.islice(self._in_order(sample), count)):
                paths[rank, self._first[sample] :][: len(path)] = path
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

    def _any_link(self, at: Array) -> bool:
        return bool((self._chains.link_at[at] != NO_LINK).any())

    def _through_link(self, at: Array) -> Array:
        """[position, layer, label before, label after]; the last axis is 1 long where nothing is linked."""
        before = self._leaving[at - 1, :, :, None]
        if not self._any_link(at):
            return before
        tables = self._chains.link_at[at]
        links = self._chains.links[tables]
        links[tables == NO_LINK] = 0
        return np.asarray(before + links[:, None])

    def _across_layers(self, at: Array) -> Array:
        """[position, layer before, layer after, label]: the arriving messages; inf where there is no such move."""
        return np.asarray(self._arriving[at, :, None] + self._moves[at])

    def _options(self, at: Array, following: Array, is_last: Array) -> Array:
        """[position, state]: the energy of reaching a state and going on to the following one, or ending."""
        options = self._leaving[at]
        options[is_last, :-1] = np.inf
        inner = np.flatnonzero(~is_last)
        after, (layer, label) = at[inner] + 1, np.divmod(following[inner], self._labels)
        if self._layers == 2:
            options[inner] += self._moves[after, :, layer, label][:, :, None]
        tables = self._chains.link_at[after]
        linked = tables != NO_LINK
        options[inner[linked]] += self._chains.links[tables[linked], :, label[linked]][:, None]
        return options.reshape(len(at), -1)
