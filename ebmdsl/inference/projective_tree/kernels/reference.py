"""Eisner's algorithm in NumPy, on all spans of one width and all samples of one length at a time.

Positions count from the root, at 0. `complete[h, e]` is the energy with which h heads everything from itself to e,
which may lie on either side. `incomplete[h, m]` is that of the arc from h to m with everything between the two.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import random_label, soft_argmin, soft_minimum, uniform
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.projective_tree.kernels.interface import EisnerKernels


class ReferenceEisnerKernels(EisnerKernels):
    """All its sums are in log space."""

    def best(self, matrices: Matrices, is_multiroot: bool) -> tuple[Array, Array]:
        values, heads = np.zeros(matrices.samples), np.zeros(len(matrices.energies), np.int64)
        for samples, rows, energies in matrices.stacks():
            charts = _Charts(energies, is_multiroot, math.inf)
            values[samples] = charts.values
            for number in np.flatnonzero(charts.values < np.inf).tolist():
                heads[rows[number]] = charts.trace_back(number, lambda energies: int(energies.argmin()))
        return values, heads

    def log_sums(self, matrices: Matrices, is_multiroot: bool, wants_marginals: bool) -> tuple[Array, Array | None]:
        values, marginals = np.zeros(matrices.samples), np.zeros_like(matrices.energies) if wants_marginals else None
        for samples, rows, energies in matrices.stacks():
            charts = _Charts(energies, is_multiroot, 1)
            values[samples] = charts.values
            if marginals is not None:
                marginals[rows, : energies.shape[2]] = charts.marginals()
        return values, marginals

    def draw(self, matrices: Matrices, is_multiroot: bool, seeds: Array) -> Array:
        heads = np.zeros((seeds.shape[1], len(matrices.energies)), np.int64)
        for samples, rows, energies in matrices.stacks():
            charts = _Charts(energies, is_multiroot, 1)
            for (number, sample), draw in itertools.product(enumerate(samples), range(len(heads))):
                heads[draw, rows[number]] = charts.trace_back(number, _at_random(int(seeds[sample, draw])))
        return heads


def _at_random(seed: int) -> Callable[[Array], int]:
    steps = itertools.count()
    return lambda energies: random_label(energies, 1, uniform(seed, next(steps)))


class _Charts:
    """The inside pass on energies [samples, words, words + 1]."""

    def __init__(self, energies: Array, is_multiroot: bool, beta: float) -> None:
        samples, self._words, size = energies.shape
        self._is_multiroot = is_multiroot
        self.complete, self.incomplete, arcs = np.full((3, samples, size, size), np.inf)
        self.complete[:, np.arange(size), np.arange(size)], arcs[:, :, 1:] = 0, energies.transpose(0, 2, 1)
        for width in range(1, size):
            i, j, k = self._spans(width)
            beneath = soft_minimum(self._beneath(i, j, k), beta, 2)[..., None]
            for head, end, dependents in ((i, j, k + 1), (j, i, k)):
                self.incomplete[:, head, end] = beneath + arcs[:, head, end]
                self.complete[:, head, end] = soft_minimum(self._parts(head, end, dependents), beta, 2)[..., None]
        self.values = self.complete[:, 0, -1]

    def _spans(self, width: int) -> tuple[Array, Array, Array]:
        """The two ends [spans, 1] of the spans of a width, and each one's positions but the last [spans, width]."""
        check_cancelled()
        i = np.arange(self._words + 1 - width)[:, None]
        return i, i + width, i + np.arange(width)

    def _beneath(self, i: Array | int, j: Array | int, k: Array, samples: slice | int = slice(None)) -> Array:
        """The energies of complete spans from i to k and from k + 1 to j. A single root has none of its own."""
        complete = self.complete[samples]
        is_allowed = self._is_multiroot | (i > 0) | (k == 0)
        return np.where(is_allowed, complete[..., i, k] + complete[..., j, k + 1], np.inf)

    def _parts(self, head: Array | int, end: Array | int, last: Array, samples: slice | int = slice(None)) -> Array:
        """The energies of a complete span, for each `last` dependent that its head may have."""
        return np.asarray(self.incomplete[samples][..., head, last] + self.complete[samples][..., last, end])

    def marginals(self) -> Array:
        """Those of the arcs, shaped like the energies. Each span shares its probability among its ways to split."""
        complete, incomplete = np.zeros((2, *self.complete.shape))
        complete[:, 0, -1] = 1
        for width in range(self._words, 0, -1):
            i, j, k = self._spans(width)
            for head, end, dependents in ((i, j, k + 1), (j, i, k)):
                shares = complete[:, head, end] * soft_argmin(self._parts(head, end, dependents), 1, 2)
                incomplete[:, head, dependents] += shares
                complete[:, dependents, end] += shares
            shares = (incomplete[:, i, j] + incomplete[:, j, i]) * soft_argmin(self._beneath(i, j, k), 1, 2)
            complete[:, i, k] += shares
            complete[:, j, k + 1] += shares
        return np.asarray(incomplete[:, :, 1:].transpose(0, 2, 1))

    def trace_back(self, sample: int, pick: Callable[[Array], int]) -> list[int]:
        """The heads of the tree in which `pick` chooses among the energies of each span's ways to split."""
        check_cancelled()
        heads, spans = [0] * self._words, [(0, self._words)]
        while spans:
            head, end = spans.pop()
            dependents = np.arange(head + 1, end + 1) if head < end else np.arange(end, head)
            dependent = int(dependents[pick(self._parts(head, end, dependents, sample))])
            heads[dependent - 1] = head
            i, j = sorted((head, dependent))
            k = i + pick(self._beneath(i, j, np.arange(i, j), sample))
            spans += [span for span in ((dependent, end), (i, k), (j, k + 1)) if span[0] != span[1]]
        return heads
