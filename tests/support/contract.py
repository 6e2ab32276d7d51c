"""What the contract tests of all structures share: true answers from an enumeration, and the checks against those."""

import collections
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.enumeration import softmin

BETA = 0.7
over_all_and_truth = pytest.mark.parametrize("over", ["all", "truth"])
over_each_set = pytest.mark.parametrize("over", ["all", "truth", "wrong"])


def query_loss(over, beta):
    """The text of a loss that is one query."""
    return f"min(E over {over})" if beta == math.inf else f"softmin(E over {over}, beta = {beta})"


class Enumerated:
    """A subclass has a `model`, its `samples`, and `by_outputs(number, over, beta)`.

    That gives, for each setting of a sample's outputs in the set, the soft minimum over the latents.
    """

    tolerance = 1e-9

    def values(self, over, beta):
        return np.array([softmin([*self.by_outputs(n, over, beta).values()], beta) for n in range(len(self.samples))])

    def probabilities(self, number, over):
        energies = self.by_outputs(number, over, BETA)
        free_energy = softmin(list(energies.values()), BETA)
        return {outputs: math.exp(BETA * (free_energy - energy)) for outputs, energy in energies.items()}

    def assert_close(self, found, expected):
        assert_allclose(found, expected, rtol=self.tolerance, atol=self.tolerance)

    def assert_energy_and_probability(self):
        self.assert_close(self.model.energy(self.samples), self.values("truth", math.inf))
        expected = np.exp(BETA * (self.values("all", BETA) - self.values("truth", BETA)))
        self.assert_close(self.model.probability(self.samples, BETA), expected)

    def assert_free_energy_and_its_bounds(self, over):
        expected = self.values(over, BETA)
        self.assert_close(self.model.free_energy(self.samples, BETA, over == "truth"), expected)
        bounds = self.model.free_energy_bounds(self.samples, BETA, over == "truth")
        self.assert_close(bounds, np.column_stack([expected, expected]))

    def assert_frequencies(self, number, over, drawn, deviations):
        """That the `drawn` outputs of a sample are within so many standard deviations of their probabilities."""
        counts, expected = collections.Counter(drawn), self.probabilities(number, over)
        assert counts.keys() <= expected.keys()
        for outputs, p in expected.items():
            assert abs(counts[outputs] - len(drawn) * p) <= deviations * math.sqrt(len(drawn) * p * (1 - p)) + 1
