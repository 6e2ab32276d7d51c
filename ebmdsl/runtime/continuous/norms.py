"""An energy that is a multiple of the distance from each variable to a centre, as in l1norm(G(x) - y)."""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.continuous.space import by_element
from ebmdsl.runtime.continuous.surface import Surface
from ebmdsl.runtime.program import ClosedForm
from ebmdsl.runtime.tables import Evaluated, Seeds


class Cones:
    """A `Spread`. Each run of a few elements has a cone of its own; in an l1 norm, each element."""

    def __init__(
        self, surface: Surface, form: ClosedForm, centres: Evaluated, scale: float, chosen: Array, is_soft: bool
    ) -> None:
        self._surface, space, region = surface, surface.space, surface.region
        self._centres = region.origin.copy()
        self._slopes, self._dimensions = np.ones(len(space.owners)), np.ones(len(space.owners), np.int64)
        is_cut = np.zeros(len(space.owners), bool)  # its cone has both free and fixed elements
        for own, table, (slope, dimensions) in zip(centres.terms, centres.tables, form.cones, strict=True):
            self._centres[space.locate(own.term.variables[0], own.samples, own.elements[0]), 0] = to_host(table.values)
            at = space.positions[own.term.variables[0]]
            self._slopes[at], self._dimensions[at] = scale * slope, dimensions
            is_cut[at] = np.repeat(np.ptp(region.is_free[at].reshape(-1, dimensions) * 1, 1), dimensions)
        self.served = chosen & (scale > 0) & ~space.any(~np.isfinite(self._centres[:, 0]))
        if is_soft:
            self.served &= region.is_open & ~space.any(is_cut)
        self._is_covered = region.is_free & self.served[space.owners]

    def mean(self) -> Array:
        return self._surface.region.clipped(
            np.where(self._is_covered[:, None], self._centres, self._surface.region.origin)
        )

    def free_energy_gain(self) -> Array:
        beta, sizes = self._surface.beta, self._dimensions
        of_size = {
            d: math.log(2) + d / 2 * math.log(math.pi) + math.lgamma(d) - math.lgamma(d / 2)
            for d in set(sizes.tolist())
        }
        volumes = np.array([of_size[size] for size in sizes.tolist()]) / sizes - np.log(beta * self._slopes)
        return -self._surface.space.total(np.where(self._is_covered, volumes, 0)) / beta

    def variances(self) -> Array:
        return np.where(self._is_covered, (self._dimensions + 1) / (self._surface.beta * self._slopes) ** 2, 0)

    def covariance(self, sample: int) -> Array:
        return np.diag(self.variances()[slice(*self._surface.space.starts[sample : sample + 2])])

    def offsets(self, streams: Sequence[np.random.Generator], count: int) -> Array:
        """A direction that is even over the sphere, and a length that is a sum of exponential draws."""
        space = self._surface.space
        offsets, lengths = (
            by_element(space, streams, kind, count) for kind in ("standard_normal", "standard_exponential")
        )
        for at in space.positions.values():
            shape = (-1, int(self._dimensions[at].max(initial=1)), count)
            own = offsets[at].reshape(shape)
            own *= lengths[at].reshape(shape).sum(1, keepdims=True) / np.linalg.norm(own, axis=1, keepdims=True)
            offsets[at] = own.reshape(-1, count)
        return np.where(self._is_covered[:, None], offsets / (self._surface.beta * self._slopes[:, None]), 0)

    def seeds(self, weights: Array) -> Seeds:
        return []  # a cone's volume does not depend on its centre
