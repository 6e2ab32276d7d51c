"""`Hessian`: the factorised Hessian of a quadratic energy, which is block diagonal over the samples of a batch.

It has a row for each free *element*, a single number of a real variable. A *product* is a part of the energy that is a
multiple of two elements. *Cotangents* are gradients for the tables of those multiples.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.tables import Cotangents


class Hessian(Protocol):
    """Arrays cover all elements or samples. Results are valid for the samples that it has `served`, and are 0 for an
    element that is not free."""

    served: Array  # bool [samples]: those whose Hessian is positive definite, and factorised accurately enough
    error: float  # the largest relative error among those

    def solve(self, vectors: Array) -> Array:
        """The inverse times these, [elements, columns]."""

    def correlated(self, noise: Array) -> Array:
        """Turns columns of standard normal numbers into ones whose covariance is the inverse."""

    def log_determinants(self) -> Array:
        """One for each sample."""

    def inverse_diagonal(self) -> Array:
        """An entry for each element."""

    def cotangents(self, weights: Array) -> Cotangents:
        """For the gradient of half the log determinants, each times its sample's weight.

        The gradient for a product's multiple is the entry of the inverse for its two elements.
        """


def first_iterate(sizes: Array) -> Array:
    """A start for `condition_numbers` on blocks of these sizes. It is irregular, and the same in any batch."""
    return np.asarray((1 + 2 * np.cos(np.arange(ops.longest(sizes)) ** 2.0))[ops.ordinals(sizes)])


def condition_numbers(solve: Callable[[Array], Array], diagonal: Array, sizes: Array, vector: Array) -> Array:
    """For each block of a block diagonal matrix, about how much its factorisation magnifies rounding errors.

    It is the condition number of the block scaled to a unit diagonal, from two steps of inverse iteration that start at
    `vector`. `solve` multiplies a vector by the inverse, and `sizes` has each block's number of rows.
    """
    roots, lengths = np.sqrt(diagonal), np.sqrt(ops.segment_sum(vector**2, sizes))
    for _ in range(2):
        vector = roots * solve(roots * vector / lengths.repeat(sizes))
        lengths = np.sqrt(ops.segment_sum(vector**2, sizes))
    return np.where((lengths > 0) | (sizes == 0), lengths, np.inf)  # after an overflow, a length is 0 or NaN
