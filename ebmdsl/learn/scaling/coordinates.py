"""The linear map M from an optimiser's coordinates to the parameters.

M is a diagonal plus a few small dense blocks. If x has the mean 1000 and the deviation 10, then `w * x + b` is best
trained in coordinates (u, c) with `w = u / 10` and `b = c - 100 * u`. The diagonal entries 1/10 and 1 are the *units*
of w and b. The term `-100 * u`, by which a step of the weight also moves the bias, is a *shear*.

An optimiser maps each gradient by the transpose of M, chooses a step, and maps that back by M.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, sent_to, to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.runtime.sparse_updates import Indices


@dataclass(frozen=True)
class Shear:
    """A block of M off its diagonal: for each row, `row_scales * (u[sources] @ matrix)` is added at the `targets`."""

    sources: Array  # [rows, m]: indices into the vector, such as each label's weights
    targets: Array  # [rows, n, copies]: distinct indices, such as each label's bias; all copies move alike
    matrix: Array  # [m, n]
    row_scales: Array  # [rows, 1]

    @functools.cached_property
    def flat_sources(self) -> Indices:
        """The sources in one dimension; a slice if they are consecutive, which is several times as quick to index."""
        flat = self.sources.reshape(-1)
        return slice(int(flat[0]), int(flat[-1]) + 1) if (np.diff(flat) == 1).all() else flat


@dataclass(frozen=True)
class Coordinates:
    """The map M: a step u of the optimiser moves the parameters by `units * u`, plus the shears.

    It is false if it is the identity. Its arrays are on the host. The vectors that it maps may be on a device, and are
    laid out as `ParameterValues.vector()` is.
    """

    units: Array | None = None  # the diagonal of M; None for the identity
    shears: Sequence[Shear] = ()

    def __bool__(self) -> bool:
        return self.units is not None

    def apply(self, u: Array) -> Array:
        """M u: the change in the parameters for the optimiser's step u."""
        if self.units is None:
            return u
        result = as_array(u * to_device(u, self.units))
        for shear in self.shears:
            sources = u[to_device(u, shear.flat_sources)].reshape(shear.sources.shape)
            moves = (sources @ to_device(u, shear.matrix)) * to_device(u, shear.row_scales)
            result[to_device(u, shear.targets)] += moves[:, :, None]
        return result

    def apply_transpose(self, gradient: Array) -> Array:
        """The transpose of M times a gradient for the parameters, which is the gradient for u."""
        if self.units is None:
            return gradient
        result = as_array(gradient * to_device(gradient, self.units))
        for shear in self.shears:
            at_targets = gradient[to_device(gradient, shear.targets)].sum(axis=2) * to_device(
                gradient, shear.row_scales
            )
            matrix = to_device(gradient, shear.matrix).T
            at_sources = (
                at_targets * matrix if len(matrix) == 1 else at_targets @ matrix
            )  # BLAS is slow at an outer product
            result[to_device(gradient, shear.flat_sources)] += at_sources.reshape(-1)
        return result

    def shear_targets(self) -> Array:
        """The indices of the parameter entries that depend on other coordinates besides their own."""
        return np.concatenate([np.zeros(0, np.int64), *(shear.targets.reshape(-1) for shear in self.shears)])

    def is_sheared(self, length: int) -> Array:
        """Whether each of `length` entries is a source or a target of some shear."""
        found = np.zeros(length, bool)
        for shear in self.shears:
            found[shear.sources] = found[shear.targets] = True
        return found

    def restricted_to(self, indices: Indices) -> "Coordinates":
        """The map for vectors that hold only these indices, which must ascend and include all that are in shears."""
        if self.units is None or isinstance(indices, slice):
            return self
        indices = to_host(indices)
        shears = [
            Shear(
                np.searchsorted(indices, shear.sources),
                np.searchsorted(indices, shear.targets),
                shear.matrix,
                shear.row_scales,
            )
            for shear in self.shears
        ]
        return Coordinates(self.units[indices], shears)


IDENTITY = Coordinates()


class SparseCoordinates:
    """Applies `coordinates` to sparse gradients, in time that grows with their entries and the sheared entries alone.

    `sheared` lists the indices that take part in any shear, on the device of `vector`.
    """

    def __init__(self, coordinates: Coordinates, vector: Array) -> None:
        is_sheared = coordinates.is_sheared(len(vector))
        self._shears = coordinates.restricted_to(np.flatnonzero(is_sheared)).shears
        self._units, self._is_sheared = sent_to(vector, coordinates.units), sent_to(vector, is_sheared)
        self.sheared = np.flatnonzero(self._is_sheared)

    def with_sheared_entries(self, indices: Array, gradient: Array) -> tuple[Array, Array, Coordinates]:
        """Extends a sparse gradient so that it starts with all of `sheared`.

        Returns the new indices and values, and the map for vectors in that order.
        """
        if len(self.sheared):
            is_sheared, first = self._is_sheared[indices], ops.zeros(gradient, len(self.sheared))
            first[np.searchsorted(self.sheared, indices[is_sheared])] = gradient[is_sheared]
            indices = np.concatenate([self.sheared, indices[~is_sheared]])
            gradient = np.concatenate([first, gradient[~is_sheared]])
        return indices, gradient, Coordinates(self._units[indices], self._shears)
