"""Projective trees: those in which no two arcs cross, when they are drawn above the words with the root on the left.

Words count from 1, and the head 0 is the root.
"""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.trees import TreeAlgorithms
from ebmdsl.inference.projective_tree.kernels.interface import EisnerKernels


class ProjectiveTrees(TreeAlgorithms):
    """Every query is a pass of Eisner's algorithm."""

    kernels: EisnerKernels

    def log_sums(self, matrices: Matrices, heads: Array, wants_marginals: bool) -> tuple[Array, Array | None]:
        return self.kernels.log_sums(matrices, self.is_multiroot, wants_marginals)

    def draw(
        self, matrices: Matrices, beta: float, count: int, streams: Sequence[np.random.Generator]
    ) -> tuple[Array, Array]:
        heads = np.zeros((count, len(matrices.energies)), np.int64)
        normalised, samples, rows, _ = self.normalised(matrices, matrices.items > 0, beta)
        seeds = np.array([streams[sample].integers(2**63, size=count) for sample in samples.tolist()], np.uint64)
        heads[:, rows] = self.kernels.draw(normalised.matrices, self.is_multiroot, seeds.reshape(-1, count))
        return heads, np.ones(matrices.samples, bool)

    def why_invalid(self, given: Sequence[int], columns: int) -> str | None:
        if problem := super().why_invalid(given, columns):
            return problem
        if (words := crossing_arcs(given)) is None:
            return None
        first, second = (f"from {given[word - 1]} to {word}" for word in words)
        return f"is not projective: the arc {first} crosses the arc {second}. The type 'tree' allows that"


def crossing_arcs(heads: Sequence[int]) -> tuple[int, int] | None:
    """Two words whose arcs cross; None if no two do. A negative head is missing."""
    arcs = sorted((min(word, head), -max(word, head), word) for word, head in enumerate(heads, 1) if head >= 0)
    around: list[tuple[int, int]] = []  # the right end and the word of each arc over this place, the innermost last
    for left, negated_right, word in arcs:
        while around and around[-1][0] <= left:
            around.pop()
        if around and around[-1][0] < -negated_right:
            return around[-1][1], word
        around.append((-negated_right, word))
    return None
