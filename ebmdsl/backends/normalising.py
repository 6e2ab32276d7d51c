"""The negative log-softmax of rows, in array operations that NumPy and CuPy share."""

import numpy as np

from ebmdsl.backends.arrays import as_array
from ebmdsl.backends.interface import Array


def normalised(scores: Array) -> Array:
    """logsumexp(row) - row, for each row of a matrix."""
    if not scores.size:
        return scores
    tops = scores.max(1)
    gaps = np.where(np.isfinite(tops), tops, 0)[:, None] - scores
    return as_array(gaps + np.log(np.exp(-gaps).sum(1))[:, None])


def normalised_backward(cotangent: Array, energies: Array) -> Array:
    """The gradient for the scores, given the result `energies`. A factor of 0 wins over inf and NaN."""
    totals, probabilities = cotangent.sum(1)[:, None], np.exp(-energies)
    return as_array(np.where((totals == 0) | (probabilities == 0), 0, totals * probabilities) - cotangent)
