"""Summing the labels out of a table [items, columns, labels]. An item's label depends only on its arc."""

import math

import numpy as np

from ebmdsl.backends.interface import Array


class LabelSums:
    """The soft minimum over each arc's labels, as `energies` [items, columns]; the minimum for beta = inf."""

    def __init__(self, table: Array, beta: float) -> None:
        self._table, self._shares = table, None
        if table.shape[2] == 1:
            self.energies = table[:, :, 0]
            return
        least = self.energies = table.min(2)
        if beta < math.inf:
            shares = np.where(least < np.inf, least, 0)[:, :, None] - table
            if beta != 1:
                shares *= beta
            self._shares = np.exp(shares, out=shares)
            self._totals = np.maximum(np.einsum("ijk->ij", shares), 1)
            self.energies = least - np.log(self._totals, dtype=np.float64) / beta

    def spread(self, masses: Array) -> Array:
        """Divides a number for each arc among its labels, by their probabilities. It needs a finite beta."""
        if self._shares is None:
            return masses.astype(self._table.dtype, copy=False)[:, :, None]
        return np.asarray(self._shares * (masses / self._totals).astype(self._shares.dtype)[:, :, None])


def best_labels(table: Array, columns: Array) -> Array:
    """The label with the least energy for each item, given its column."""
    if table.shape[2] == 1:
        return np.zeros_like(columns)
    return np.asarray(table[np.arange(len(table)), columns].argmin(1))
