"""What all structures share of annealed importance sampling (Neal 2001), which estimates a free energy.

Each *chain* starts as an exact draw from a simple distribution, and makes a Gibbs sweep at each of many distributions
on the way to the model's. Its *weight* is then an unbiased estimate of the ratio of the two partition functions.
"""

import math
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

NAME = "annealed importance sampling"
_SWEEPS, _CHAINS = 1000, 32  # the defaults of the options `iterations` and `draws`
# With a smaller effective sample size, a few chains decide the estimate and its standard error is itself unreliable.
_LEAST_EFFECTIVE_CHAINS = 4


class Effort(NamedTuple):
    """How many chains run for each sample, and how many sweeps each makes."""

    chains: int
    sweeps: int

    @staticmethod
    def of(options: Inference) -> "Effort":
        """As the options ask. An error takes at least two chains."""
        return Effort(max(options.draws or _CHAINS, 2), options.iterations or _SWEEPS)

    def __str__(self) -> str:
        return f"{NAME} ({self.chains} chains of {self.sweeps:,} sweeps); approximate, with its standard error"


def adopt_estimate(outcome: Outcome, chosen: Array, log_weights: Array, beta: float) -> Array:
    """Gives the chosen samples the free energy that their chains estimate, and its standard error.

    `log_weights` is [samples, chains], and includes the logarithm of the first distribution's partition function.
    Returns the weights, scaled to add up to 1 in each chosen sample, and 0 in the others.
    """
    chains, largest = log_weights.shape[1], log_weights.max(1)
    is_possible = largest > -np.inf
    weights = np.exp(log_weights - np.where(is_possible, largest, 0)[:, None])
    totals = np.maximum(weights.sum(1), 1)
    weights /= totals[:, None]
    np.copyto(outcome.values, -(largest + np.log(totals / chains)) / beta, where=chosen)
    # By the delta method, the error of the logarithm is the relative error of the mean.
    errors = math.sqrt(chains) * weights.std(1, ddof=1) / beta
    outcome.errors = np.where(chosen, errors, 0 if outcome.errors is None else outcome.errors)
    is_even = np.square(weights).sum(1) * min(_LEAST_EFFECTIVE_CHAINS, chains / 2) <= 1
    outcome.converged |= chosen & is_possible & is_even
    outcome.credit(chosen, NAME)
    return np.asarray(np.where(chosen[:, None], weights, 0))
