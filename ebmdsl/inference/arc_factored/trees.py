"""What projective and non-projective trees share: soft minima that never underflow, and the checks of given heads.

Words count from 1, and the head 0 is the root. So row m of a sample's matrix is word m + 1, and its column m + 1, the
word's arc to itself, is never read. A tree has one word under the root, unless it is *multiroot*.
"""

import abc
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.arc_factored.algorithms import Algorithms, Sums
from ebmdsl.inference.arc_factored.matrices import Matrices, Normalised


class TreeKernels(Protocol):
    """One back end's kernels for one kind of tree. Marginals are shaped like the energies."""

    def best(self, matrices: Matrices, is_multiroot: bool) -> tuple[Array, Array]:
        """Each sample's least energy, and each word's head in a tree that has it."""

    def scaled_sums(
        self, matrices: Matrices, is_multiroot: bool, beta: float, wants_marginals: bool
    ) -> tuple[Array, Array | None]:
        """Soft minima and marginals by a quick method, which gives the value NaN to a sample that it cannot serve.

        By default it serves none.
        """
        return np.full(matrices.samples, np.nan), np.zeros_like(matrices.energies) if wants_marginals else None

    def log_sums(self, matrices: Matrices, is_multiroot: bool, wants_marginals: bool) -> tuple[Array, Array | None]:
        """The same in log space, at beta = 1, for normalised matrices that all have a tree."""


class TreeAlgorithms(Algorithms):
    """Sums on rescaled probabilities where those cannot have underflowed, and elsewhere in log space."""

    def __init__(self, kernels: TreeKernels, is_multiroot: bool) -> None:
        self.kernels, self.is_multiroot = kernels, is_multiroot

    def best(self, matrices: Matrices) -> tuple[Array, Array]:
        return self.kernels.best(matrices, self.is_multiroot)

    def sums(self, matrices: Matrices, beta: float, wants_marginals: bool) -> Sums:
        values, marginals = self.kernels.scaled_sums(matrices, self.is_multiroot, beta, wants_marginals)
        if (is_left := np.isnan(values)).any():
            values[is_left] = np.inf
            normalised, samples, rows, heads = self.normalised(matrices, is_left, beta)
            logarithms, found = self.log_sums(normalised.matrices, heads, wants_marginals)
            values[samples] = normalised.restored(logarithms)
            if marginals is not None:
                marginals[rows] = found
        return Sums.exactly(values, marginals)

    def normalised(self, matrices: Matrices, is_chosen: Array, beta: float) -> tuple[Normalised, Array, Array, Array]:
        """The chosen samples that have a tree: their matrices, their numbers and rows, and their best heads."""
        chosen, rows = matrices.select(is_chosen)
        minima, heads = self.best(chosen)
        possible, kept = chosen.select(minima < np.inf)
        possible.energies[np.arange(len(kept)), 1 + ops.ordinals(possible.items)] = np.inf
        normalised = Normalised.of(possible, beta, minima[minima < np.inf])
        return normalised, np.flatnonzero(is_chosen)[minima < np.inf], rows[kept], heads[kept]

    @abc.abstractmethod
    def log_sums(self, matrices: Matrices, heads: Array, wants_marginals: bool) -> tuple[Array, Array | None]:
        """Calls that kernel. `heads` are those of a tree of finite energy in each sample."""

    def why_invalid(self, given: Sequence[int], columns: int) -> str | None:
        problem = why_no_tree(given, self.is_multiroot)
        return problem and f"is no tree: {problem}"


def why_no_tree(heads: Sequence[int], is_multiroot: bool) -> str | None:
    """Why no tree has these heads, of which a negative one is missing; None if some tree has them."""
    reached_from = [0] * (len(heads) + 1)
    for start in range(1, len(heads) + 1):
        path, word = [], start
        while word > 0 and not reached_from[word]:
            reached_from[word] = start
            path.append(word)
            word = heads[word - 1]
        if word > 0 and reached_from[word] == start:
            cycle = path[path.index(word) :]
            problem = f"word {word} is its own head" if len(cycle) == 1 else f"words {_listed(cycle)} form a cycle"
            return f"{problem} (words count from 1, and 0 is the root)"
    under_root = [word for word, head in enumerate(heads, 1) if head == 0]
    if len(under_root) > 1 and not is_multiroot:
        return f"words {_listed(under_root)} have the head 0, and only a type with (multiroot = 1) allows several"
    return None


def _listed(words: Sequence[int]) -> str:
    *others, last = [*words[:8], f"{len(words) - 8} more"] if len(words) > 9 else words
    return f"{', '.join(map(str, others))} and {last}"
