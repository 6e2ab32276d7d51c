"""An energy that is a multiple of the distance from each variable to a centre, as in l1norm(G(x) - y).

Each norm is a *cone*: its *slope* is the multiple, and its *dimensions* are the real elements that it joins. The
*surface* is the energy as a function of those elements. It may have only copies of some of the batch's, which the
*joint* surface has all of; `originals` says which.
"""

import math

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.estimate import Spread
from ebmdsl.inference.continuous.joint import joint_of
from ebmdsl.inference.continuous.space import Streams, by_element
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import ClosedForm


def log_volume(size: int) -> float:
    """The logarithm of the integral of exp(-|y|) over so many dimensions."""
    return math.log(2) + size / 2 * math.log(math.pi) + math.lgamma(size) - math.lgamma(size / 2)


class Cones(Spread):
    """The Laplace distribution of a sum of norms. In an l1 norm each element is a cone of its own.

    `served` marks the `chosen` samples that it solves. For a soft minimum (`is_soft`), those have no bounds on their
    free elements, and no cone that is partly fixed.
    """

    def __init__(self, surface: Surface, form: ClosedForm, chosen: Array, is_soft: bool) -> None:
        self._surface, space, region, joint = surface, surface.space, surface.region, joint_of(surface)
        centres, scale, size = surface.coefficients(form.tables), joint.parts[0][1], len(joint.space.segment_ids)
        self._centres = region.origin.copy()
        self._centres[centres.elements[0], 0] = centres.values
        slopes, dimensions, cones = np.ones(size), np.ones(size, np.int64), np.arange(size)
        is_cut = np.zeros(size, bool)  # its cone has both free and fixed elements
        for term, (slope, count) in zip(form.tables.terms, form.cones, strict=True):
            at = joint.variables.positions[term.variables[0]]
            slopes[at], dimensions[at], cones[at] = scale * slope, count, np.repeat(at[::count], count)
            is_cut[at] = np.repeat(np.ptp(joint.region.is_free[at].reshape(-1, count) * 1, 1), count)
        self._slopes, self._dimensions = slopes[surface.originals], dimensions[surface.originals]
        self._cones = space.segment_ids * size + cones[surface.originals]  # sorted, and equal within a cone
        self.served = chosen & (scale > 0) & ~space.any(~np.isfinite(self._centres[:, 0]))
        if is_soft:
            self.served &= region.is_open & ~space.any(is_cut[surface.originals])
        self._is_covered = region.is_free & self.served[space.segment_ids]

    def mean(self) -> Array:
        """The centres, as one point within the bounds."""
        return self._surface.region.clipped(
            np.where(self._is_covered[:, None], self._centres, self._surface.region.origin)
        )

    def free_energy_gain(self) -> Array:
        """For each sample, the free energy less the minimum energy."""
        beta, sizes = self._surface.beta, self._dimensions
        distinct, of_element = np.unique(sizes, return_inverse=True)
        volumes = np.array(list(map(log_volume, distinct.tolist())))[of_element] / sizes - np.log(beta * self._slopes)
        return -self._surface.space.total(np.where(self._is_covered, volumes, 0)) / beta

    def variances(self) -> Array:
        return np.where(self._is_covered, (self._dimensions + 1) / (self._surface.beta * self._slopes) ** 2, 0)

    def covariance(self, sample: int) -> Array:
        return np.diag(self.variances()[slice(*self._surface.space.starts[sample : sample + 2])])

    def offsets(self, streams: Streams, count: int) -> Array:
        """A direction that is even over the sphere, and a length that is a sum of exponential draws."""
        space = self._surface.space
        offsets, lengths = (
            by_element(space, streams, kind, count) for kind in ("standard_normal", "standard_exponential")
        )
        sizes = np.unique(self._cones, return_counts=True)[1]
        offsets *= np.repeat(ops.segment_sum(lengths, sizes) / np.sqrt(ops.segment_sum(offsets**2, sizes)), sizes, 0)
        return np.where(self._is_covered[:, None], offsets / (self._surface.beta * self._slopes[:, None]), 0)

    def cotangents(self, weights: Array) -> Cotangents:
        return []  # a cone's volume does not depend on its centre
