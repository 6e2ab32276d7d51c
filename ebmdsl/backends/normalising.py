"""The plain statement of normalising rows, which serves a device's arrays too."""

import numpy as np

from ebmdsl.backends.arrays import as_array
from ebmdsl.backends.interface import Array


def normalised(scores: Array) -> Array:
    if not scores.size:
        return scores
    tops = scores.max(1)
    gaps = np.where(np.isfinite(tops), tops, 0)[:, None] - scores
    return as_array(gaps + np.log(np.exp(-gaps).sum(1))[:, None])


def normalised_backward(seed: Array, energies: Array) -> Array:
    totals, odds = seed.sum(1)[:, None], np.exp(-energies)
    return as_array(np.where((totals == 0) | (odds == 0), 0, totals * odds) - seed)
