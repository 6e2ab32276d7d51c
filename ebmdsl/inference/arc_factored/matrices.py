"""The energies of the arcs of some samples, as the algorithms for trees and matchings take them.

Each *item* of a sample takes one *column*, and such a pair is an *arc*. In a tree the items are words, and the columns
their heads. A sample's matrix has a row for each item.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array

# Logarithms larger than this have too few digits after the point to give a probability.
_LARGEST_LOGARITHM = 2.0**42


@dataclass(frozen=True)
class Matrices:
    """A matrix for each sample, one below another. An energy is finite or inf."""

    energies: Array  # float64 [items of all samples, width]; a row holds anything after its sample's columns
    starts: Array  # [samples + 1]: each sample's first row
    columns: Array  # [samples]

    @staticmethod
    def of_stack(stack: Array) -> "Matrices":
        """From an array [samples, items, columns]."""
        samples, items, columns = stack.shape
        rows = stack.reshape(samples * items, columns)
        return Matrices(rows, items * np.arange(samples + 1), np.full(samples, columns))

    @property
    def samples(self) -> int:
        """How many matrices there are."""
        return len(self.columns)

    @functools.cached_property
    def items(self) -> Array:
        """Each sample's number of rows."""
        return self.starts[1:] - self.starts[:-1]

    def rows(self, sample: int) -> slice:
        """Where a sample's rows lie."""
        return slice(self.starts[sample], self.starts[sample + 1])

    def matrix(self, sample: int) -> Array:
        """A view of one sample's [items, columns]."""
        return self.energies[self.rows(sample), : self.columns[sample]]

    def with_energies(self, energies: Array) -> "Matrices":
        """Other matrices of the same shapes."""
        return Matrices(energies, self.starts, self.columns)

    def select(self, is_chosen: Array) -> tuple["Matrices", Array]:
        """A copy of some samples' matrices, with inf after their columns; and which rows those were."""
        rows = np.flatnonzero(is_chosen.repeat(self.items))
        items, columns = self.items[is_chosen], self.columns[is_chosen]
        is_inside = np.arange(self.energies.shape[1]) < columns.repeat(items)[:, None]
        return Matrices(np.where(is_inside, self.energies[rows], np.inf), ops.starts(items), columns), rows

    def stacks(self, most_entries: int = 1 << 18) -> Iterator[tuple[Array, Array, Array]]:
        """Groups of samples of one shape: their numbers, their rows [samples, items], and a copy of their matrices.

        Samples without items are left out.
        """
        for items, columns in sorted(set(zip(self.items.tolist(), self.columns.tolist(), strict=True))):
            alike = np.flatnonzero((self.items == items) & (self.columns == columns))
            step = max(most_entries // max(items * columns, 1), 1)
            for first in range(0, len(alike) if items else 0, step):
                samples = alike[first : first + step]
                rows = self.starts[samples, None] + np.arange(items)
                yield samples, rows, self.energies[rows, :columns]


class Normalised(NamedTuple):
    """Matrices for algorithms that work at beta = 1: each row less its minimum, times its sample's beta."""

    matrices: Matrices
    offsets: Array  # [samples]: the sum of the rows' minima
    betas: Array  # [samples]

    @staticmethod
    def of(matrices: Matrices, beta: float, minima: Array) -> "Normalised":
        """The matrices must have inf for every arc that does not exist. `minima` are the samples', and are finite.

        Where beta is so large that rounding would swamp the probabilities, a smaller one takes its place.
        """
        lowest = matrices.energies.min(1, initial=np.inf)
        offsets = ops.segment_sum(lowest, matrices.items)
        betas = np.minimum(beta, _LARGEST_LOGARITHM / np.maximum(minima - offsets, 1e-200))
        energies = (matrices.energies - lowest[:, None]) * betas.repeat(matrices.items)[:, None]
        return Normalised(matrices.with_energies(energies), offsets, betas)

    def restored(self, values: Array) -> Array:
        """Soft minima of the normalised matrices, as those of the original ones."""
        return np.asarray(self.offsets + values / self.betas)
