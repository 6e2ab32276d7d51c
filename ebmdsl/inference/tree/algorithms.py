"""Trees whose arcs may cross: soft minima by the matrix-tree theorem, and draws by Wilson's algorithm.

Row m of a sample's matrix is word m + 1, and column h its arc from the head h, where 0 is the root.
"""

from __future__ import annotations  # or they would import numpy.random

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import unnormalised_probabilities
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.trees import TreeAlgorithms

# A random walk gets this many steps for each word. Its length is independent of the tree that it ends in, so giving up
# on the long ones favours no tree.
_STEPS_FOR_EACH_WORD = 200


class SpanningTrees(TreeAlgorithms):
    """All trees over the words."""

    def log_sums(self, matrices: Matrices, heads: Array, wants_marginals: bool) -> tuple[Array, Array | None]:
        if self.is_multiroot:
            return self.kernels.log_sums(matrices, True, wants_marginals)
        # The kernel meets no pivot of 0 if word 1 can be the one under the root.
        firsts, roots = matrices.starts[:-1][matrices.items > 0], np.flatnonzero(heads == 0)
        rows, columns = np.arange(len(heads)), (1 + roots - firsts).repeat(matrices.items[matrices.items > 0])

        def swapped(entries: Array) -> Array:
            entries[firsts], entries[roots] = entries[roots], entries[firsts]
            if len(rows):
                entries[rows, 1], entries[rows, columns] = entries[rows, columns], entries[rows, 1]
            return entries

        reordered = matrices.with_energies(swapped(matrices.energies.copy()))
        values, marginals = self.kernels.log_sums(reordered, False, wants_marginals)
        return values, None if marginals is None else swapped(marginals)

    def draw(
        self, matrices: Matrices, beta: float, count: int, streams: Sequence[np.random.Generator]
    ) -> tuple[Array, Array]:
        heads = np.zeros((count, len(matrices.energies)), np.int64)
        normalised, samples, _, _ = self.normalised(matrices, matrices.items > 0, beta)
        possible = normalised.matrices
        marginals = None if self.is_multiroot else self.sums(possible, 1, True).marginals
        for number, sample in enumerate(samples.tolist()):
            under_root = None if marginals is None else marginals[possible.rows(number), 0]
            heads[:, matrices.rows(sample)] = self._trees(possible.matrix(number), under_root, count, streams[sample])
        return heads, np.ones(matrices.samples, bool)

    def _trees(self, energies: Array, under_root: Array | None, count: int, random: np.random.Generator) -> Array:
        """Heads [count, words] at beta = 1. For a single root, `under_root` has each word's chance to be its child."""
        words, walked, roots = len(energies), energies.copy(), np.zeros(count, np.int64)
        if under_root is not None:
            walked[:, 0] = np.inf
            roots = 1 + random.choice(words, count, p=under_root / under_root.sum())
        totals, uniforms = unnormalised_probabilities(walked, 1, 1).cumsum(1).tolist(), _uniforms(random)
        heads = np.array([_wilson(totals, root, uniforms) or [-1] * words for root in roots.tolist()])
        for draw in np.flatnonzero(heads[:, 0] < 0).tolist():
            left = walked.copy()
            if roots[draw]:
                left[roots[draw] - 1] = np.where(np.arange(words + 1), np.inf, 0)
            heads[draw] = self._word_by_word(left, random)
        return heads

    def _word_by_word(self, energies: Array, random: np.random.Generator) -> list[int]:
        """Draws each head from its marginals, given those before it. It overwrites the energies."""
        heads, multiroot = [], SpanningTrees(self.kernels, True)
        for word in range(len(energies)):
            marginals = multiroot.sums(Matrices.of_stack(energies[None]), 1, True).marginals
            assert marginals is not None
            chances = np.where(marginals[word] > 1e-12, marginals[word], 0)  # rounding must not close a cycle
            heads.append(int(random.choice(len(chances), p=chances / chances.sum())))
            energies[word], energies[word, heads[-1]] = np.inf, 0
        return heads


def _uniforms(random: np.random.Generator) -> Iterator[float]:
    while True:
        check_cancelled()
        yield from random.random(256).tolist()


def _wilson(totals: Sequence[Sequence[float]], root: int, uniforms: Iterator[float]) -> list[int] | None:
    """A random tree by loop-erased walks; None if those take too long, as they do in a cycle of very likely arcs.

    `totals` are the running sums of each word's unnormalised probabilities. `root` is the word under the root, or 0.
    """
    heads, steps = [0] * (len(totals) + 1), _STEPS_FOR_EACH_WORD * len(totals)
    is_attached = [word in (0, root) for word in range(len(heads))]
    for start in range(1, len(heads)):
        word = start
        while not is_attached[word]:
            if (steps := steps - 1) < 0:
                return None
            row = totals[word - 1]
            heads[word] = bisect.bisect_left(row, (1 - next(uniforms)) * row[-1])
            word = heads[word]
        word = start
        while not is_attached[word]:
            is_attached[word], word = True, heads[word]
    return heads[1:]
