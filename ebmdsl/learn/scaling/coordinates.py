"""The map from an optimiser's coordinates to the parameters."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, sent_to, to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.runtime.moving import Places


@dataclass(frozen=True)
class Shear:
    """In each row, `gains * (u[sources] @ matrix)` is added at the `targets`: a weight's step also moves its bias."""

    sources: Array  # [rows, m]
    targets: Array  # [rows, n, copies]; no place is there twice
    matrix: Array  # [m, n]
    gains: Array  # [rows, 1]

    @functools.cached_property
    def flat_sources(self) -> Places:
        """A slice where they lie in order, as a layer's weights do, since that is several times as quick."""
        flat = self.sources.reshape(-1)
        return slice(int(flat[0]), int(flat[-1]) + 1) if (np.diff(flat) == 1).all() else flat


@dataclass(frozen=True)
class Coordinates:
    """A linear map M. A step u of the optimiser moves the parameters by M u: `units * u`, plus the shears.

    Its arrays are on the host. The vectors that it maps may be on a device, and follow `ParameterValues.vector`.
    """

    units: Array | None = None  # None for the identity
    shears: Sequence[Shear] = ()

    def __bool__(self) -> bool:
        return self.units is not None

    def step(self, u: Array) -> Array:
        """M u."""
        if self.units is None:
            return u
        result = as_array(u * to_device(u, self.units))
        for shear in self.shears:
            sources = u[to_device(u, shear.flat_sources)].reshape(shear.sources.shape)
            moves = (sources @ to_device(u, shear.matrix)) * to_device(u, shear.gains)
            result[to_device(u, shear.targets)] += moves[:, :, None]
        return result

    def slope(self, gradient: Array) -> Array:
        """The transpose of M times a gradient for the parameters, which is the gradient for u."""
        if self.units is None:
            return gradient
        result = as_array(gradient * to_device(gradient, self.units))
        for shear in self.shears:
            pulls = gradient[to_device(gradient, shear.targets)].sum(axis=2) * to_device(gradient, shear.gains)
            matrix = to_device(gradient, shear.matrix).T
            shares = pulls * matrix if len(matrix) == 1 else pulls @ matrix  # BLAS is slow at an outer product
            result[to_device(gradient, shear.flat_sources)] += shares.reshape(-1)
        return result

    def shear_targets(self) -> Array:
        """The places that move with other coordinates than their own."""
        return np.concatenate([np.zeros(0, np.int64), *(shear.targets.reshape(-1) for shear in self.shears)])

    def at(self, places: Places) -> "Coordinates":
        """The map for vectors that hold only these places. They rise, and include all that are in shears."""
        if self.units is None or isinstance(places, slice):
            return self
        places = to_host(places)
        shears = [
            Shear(np.searchsorted(places, own.sources), np.searchsorted(places, own.targets), own.matrix, own.gains)
            for own in self.shears
        ]
        return Coordinates(self.units[places], shears)


IDENTITY = Coordinates()


class SparseCoordinates:
    """The same map for gradients that list only some places, at a cost that grows with those alone."""

    def __init__(self, coordinates: Coordinates, vector: Array) -> None:
        is_sheared = np.zeros(len(vector), bool)
        for shear in coordinates.shears:
            is_sheared[shear.sources] = is_sheared[shear.targets] = True
        self._shears = coordinates.at(np.flatnonzero(is_sheared)).shears
        self._units, self._is_sheared = sent_to(vector, coordinates.units), sent_to(vector, is_sheared)
        self.sheared = np.flatnonzero(self._is_sheared)

    def completed(self, places: Array, gradient: Array) -> tuple[Array, Array, Coordinates]:
        """The places and the gradient with all of `sheared` in front, and the map for such vectors."""
        if len(self.sheared):
            is_sheared, first = self._is_sheared[places], ops.zeros(gradient, len(self.sheared))
            first[np.searchsorted(self.sheared, places[is_sheared])] = gradient[is_sheared]
            places = np.concatenate([self.sheared, places[~is_sheared]])
            gradient = np.concatenate([first, gradient[~is_sheared]])
        return places, gradient, Coordinates(self._units[places], self._shears)
