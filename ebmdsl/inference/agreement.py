"""Whether Markov chains from scattered starts agree, by Gelman and Rubin's potential scale reduction (R-hat)."""

import numpy as np

from ebmdsl.backends.interface import Array

MOST_R_HAT = 1.1


def chains_agree(between: Array, within: Array, chains: int, segment_ids: Array, samples: int) -> Array:
    """For each sample, whether its chains agree on all its quantities.

    For each quantity, `between` is the variance of the chains' means, `within` the mean of the chains' variances, and
    `segment_ids` its sample. R-hat squared is about 1 + between / within. Its mean over the quantities must be at most
    `MOST_R_HAT` squared. A single quantity may exceed that by as much as the largest of so many would by chance.
    One chain cannot agree with others, and a quantity that is the same in all draws does not count.
    """
    if chains < 2:
        return np.zeros(samples, bool)
    varies = ~((between == 0) & (within == 0))
    segment_ids, limit = segment_ids[varies], MOST_R_HAT**2 - 1
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = between[varies] / within[varies]
    counts = np.maximum(np.bincount(segment_ids, minlength=samples), 1)
    # A chi-squared variable over its k degrees of freedom exceeds 1 + 2 sqrt(x/k) + 2 x/k with a chance below exp(-x).
    tail = np.log(counts) / (chains - 1)
    is_outlier = ~(ratios <= (limit * (1 + 2 * np.sqrt(tail) + 2 * tail))[segment_ids])
    has_outlier = np.bincount(segment_ids[is_outlier], minlength=samples) > 0
    return np.asarray(~has_outlier & (np.bincount(segment_ids, ratios, samples) <= limit * counts))
