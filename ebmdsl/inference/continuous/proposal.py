"""The distribution from which annealed importance sampling starts.

An *element* is one number of a real variable, and points are [elements, points]. The *surface* is the model's energy,
which annealing blends in until it has taken the proposal's place.
"""

from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.space import Region, pick


@dataclass(frozen=True)
class Proposal:
    """For each sample, a mixture of Gaussians with diagonal covariances. It also sizes the steps of Markov chains."""

    region: Region
    centres: Array  # [elements, components]
    widths: Array  # [elements, components]: the standard deviations
    final_widths: Array  # of the steps near each component, once the surface has taken the mixture's place
    log_heights: Array  # [samples, components]: each one's part of the density at its centre

    @staticmethod
    def of_widths(region: Region, widths: Array) -> "Proposal":
        """For chains that need only the size of their steps."""
        return Proposal(region, region.origin, widths, widths, np.zeros((len(region.dimensions), 1)))

    def at(self, points: Array, share: float) -> tuple[Array, Array, Array]:
        """Minus the logarithm of the density, its gradient, and the widths for steps on a blend in which the surface
        has this share. Those are the widths of the likeliest component, so they depend on the point alone."""
        space, is_free = self.region.space, self.region.is_free[:, None]

        def standard(component: int) -> Array:
            return np.asarray((points - self.centres[:, [component]]) / self.widths[:, [component]] * is_free)

        components = range(self.centres.shape[1])
        logs = np.array([self.log_heights[:, [n]] - space.total(standard(n) ** 2) / 2 for n in components])
        total = np.logaddexp.reduce(logs, 0)
        slopes = sum(np.exp(logs[n] - total)[space.segment_ids] * standard(n) / self.widths[:, [n]] for n in components)
        widths = ((1 - share) / self.widths**2 + share / self.final_widths**2) ** -0.5
        return -total, np.asarray(slopes), pick(widths, logs.argmax(0), space.segment_ids) if len(logs) > 1 else widths
