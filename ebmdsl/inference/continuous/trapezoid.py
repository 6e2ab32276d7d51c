"""Soft minima of a smooth convex energy in few dimensions, by the trapezoidal rule on a grid that follows the density.

Such a density has one peak and falling tails, so no search is needed, and the rule's error falls exponentially with the
number of nodes. Each round centres and scales the grid by the last one's mean and covariance, as in Naylor and Smith's
adaptive quadrature. `chosen` is a mask of samples that have no bounds, and equally many dimensions.
"""

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.estimate import Estimate, normalised
from ebmdsl.inference.continuous.grid import grid_points
from ebmdsl.inference.continuous.quadrature import estimate_from, tolerance
from ebmdsl.inference.continuous.surface import Surface

_ROUNDS = 6
# The nodes on each side of the centre: for float32's tolerance, and for a finer one.
_SIDE, _FINE_SIDE, _FINE_TOLERANCE = 16, 28, 1e-5
# They are evenly spaced in u up to `_REACH`, and lie at `_STRETCH` * sinh(u / `_STRETCH`) standard deviations.
_REACH, _STRETCH = 6.5, 4
_GROWTH = 8  # of a grid whose rim holds most of the mass


def integrate(surface: Surface, chosen: Array) -> Estimate:
    """An estimate that serves only the samples for which the rule has converged."""
    region, accuracy = surface.region, tolerance(surface)
    elements = region.free_elements(chosen)
    count, dimensions = elements.shape
    side = _SIDE if accuracy > _FINE_TOLERANCE else _FINE_SIDE
    places, spacing = grid_points(np.arange(-side, side + 1.0), dimensions), _REACH / side
    offsets = _STRETCH * np.sinh(places * spacing / _STRETCH)
    log_volumes = np.log(spacing * np.cosh(places * spacing / _STRETCH)).sum(1)
    is_rim = (np.abs(places) == side).any(1)
    # The error is the density's Fourier transform at the grid's frequency. That just below half of it is larger.
    waves = np.exp(0.9j * np.pi * places)
    centres, factors = region.origin[elements, 0], np.tile(np.eye(dimensions), (count, 1, 1))
    for _ in range(_ROUNDS):
        nodes = centres[:, None] + offsets @ factors.transpose(0, 2, 1)
        heights = -surface.beta * surface.values(region.with_coordinates(elements, nodes))[chosen]
        totals, weights = normalised(heights + log_volumes)
        rims, means = weights @ is_rim, weights @ offsets
        gaps = offsets - means[:, None]
        covariances = (weights[..., None] * gaps).transpose(0, 2, 1) @ gaps + np.eye(dimensions) * spacing**2 / 50
        is_resolved = np.linalg.eigvalsh(covariances)[:, 0] > spacing**2  # the waves miss a thin slanted ridge
        converged = np.isfinite(totals) & is_resolved & (np.abs(weights @ waves).max(1) + 10 * rims <= accuracy)
        if converged.all():
            break
        # A sample that is done keeps its grid, so that its batch does not matter.
        changes = np.where((rims > 0.3)[:, None, None], _GROWTH * np.eye(dimensions), np.linalg.cholesky(covariances))
        centres = np.where(converged[:, None], centres, centres + (factors @ means[..., None])[..., 0])
        factors = np.where(converged[:, None, None], factors, factors @ changes)
    totals += np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(1)
    served = chosen.copy()
    served[chosen] = converged
    found = elements[converged], nodes[converged], totals[converged], weights[converged]
    return estimate_from(surface, served, *found, converged[converged])
