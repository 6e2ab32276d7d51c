"""The array operations of dense models, in what NumPy and CuPy share.

Energies and *beliefs*, the probabilities of each element's values, are arrays [samples, chains, values, elements]. The
beliefs of a configuration are *one-hot*: 1 at each element's label. All arrays are on the back end's device.
"""

import math

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, to_host
from ebmdsl.backends.interface import Array, Kernels

VALUES = 2  # the axis of an element's values
# With more values than this, they lie side by side in memory; with fewer, the elements do.
FEW_VALUES = 4


def total(array: Array) -> Array:
    """The sum over all axes after the samples and the chains, as float64 on the host."""
    return to_host(array.sum(tuple(range(2, array.ndim)), dtype=np.float64))


class DenseKernels:
    """The operations on the arrays of one back end."""

    def __init__(self, backend: Kernels) -> None:
        self._backend, self.dtype = backend, backend.dtype

    def product(self, left: Array, right: Array) -> Array:
        """`left @ right` for two matrices, of which the first is often mostly zeros."""
        return self._backend.matrix_product(left, right)

    def add_transpose(self, tables: Array, out: Array) -> None:
        """For arrays [samples, elements, elements, values, values], sets `out[s, i, j]` to `tables[s, i, j]` plus the
        transpose of `tables[s, j, i]`, and to 0 where i is j. The last axis of each is contiguous."""
        np.add(tables, tables.transpose(0, 2, 1, 4, 3), out=out)
        elements = self._backend.arrays.arange(tables.shape[1])
        out[:, elements, elements] = 0

    def one_hot(self, labels: Array, width: int) -> Array:
        """The beliefs of labels [samples, chains, elements]. A negative label gives zeros."""
        values = self._backend.arrays.arange(width).astype(labels.dtype)
        if width <= FEW_VALUES:
            return as_array((labels[:, :, None] == values[:, None]).astype(self.dtype))
        return as_array((labels[..., None] == values).astype(self.dtype).transpose(0, 1, 3, 2))

    def means(self, energies: Array, beliefs: Array) -> Array:
        """The sum of the energies times the beliefs, as float64 [samples, chains] on the host. 0 times inf is 0."""
        sums = total(energies * beliefs)
        return total(ops.times(energies, beliefs)) if np.isnan(sums).any() else sums

    def soft_minima(self, energies: Array, beta: float) -> tuple[Array, Array]:
        """Each element's soft minimum [samples, chains, 1, elements], and the probabilities of its values.

        For beta = inf, the first of the best values has the probability 1.
        """
        if beta == math.inf:
            width, least = energies.shape[VALUES], energies.min(VALUES, keepdims=True)
            labels = np.where(energies == least, self._backend.arrays.arange(width)[:, None], width).min(VALUES)
            return least, self.one_hot(labels, width)
        least, weights = _boltzmann_weights(energies, beta)
        sums = np.maximum(weights.sum(VALUES, keepdims=True), 1)
        weights /= sums
        return least - np.log(sums) / beta, weights

    def draw(self, energies: Array, beta: float, bits: Array) -> Array:
        """One-hot beliefs drawn in proportion to exp(-beta energies), by random uint32 [samples, chains, elements]."""
        uniforms = (bits >> 8).astype(self.dtype) * 2.0**-24
        running = _boltzmann_weights(energies, beta)[1].cumsum(VALUES)
        labels = (running[:, :, :-1] <= uniforms[:, :, None] * running[:, :, -1:]).sum(VALUES)
        return self.one_hot(labels, energies.shape[VALUES])


def _boltzmann_weights(energies: Array, beta: float) -> tuple[Array, Array]:
    """Each element's least energy, and its unnormalised probabilities, of which the largest is 1 or all are 0."""
    least = energies.min(VALUES, keepdims=True)
    weights = np.minimum(least, np.finfo(least.dtype).max) - energies
    weights *= beta
    return least, np.exp(weights, out=weights)
