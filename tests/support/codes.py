"""Random parity-check codes, and what a noisy channel makes of their words."""

import numpy as np


def gallager_checks(length, seed=0):
    """A check matrix of rate about 1/2, with 6 bits in each check and 3 checks on each bit."""
    random, band = np.random.default_rng(seed), np.repeat(np.eye(length // 6, dtype=int), 6, 0)
    return np.vstack([random.permutation(band).T for _ in range(3)])


def evidence_for(words, deviation, seed=0):
    """The log likelihood ratios of words that were sent as +1 and -1 through Gaussian noise."""
    return 2 * (1 - 2 * words + np.random.default_rng(seed).normal(0, deviation, words.shape)) / deviation**2
