"""Standardises one design matrix [rows, columns]: centres its columns, scales them, and removes near collinearity.

The result is a linear map of the columns, which a change in the weights can therefore undo. A column can be centred
only by subtracting a multiple of another that is nearly constant, usually the bias's. For the columns (x, 1), where x
has the mean 1000 and the deviation 10, the result is (x / 10 - 100 * 1, 1).

A column's *size* is the root mean square of its entries that are not 0, so a column of 0 and 1 has the size 1. Its
*offset* is the distance of its mean from 0, in deviations. A matrix whose sizes are near 1 and whose offsets are small
is left alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array

# A column is well scaled if its size is within this factor of 1, and its mean within this many deviations of 0.
_SIZE_FACTOR, MAX_OFFSET = 4.0, 2.0
# A column that is mostly 0 may be this much smaller than the others by chance, as a faint pixel at the border is.
_FAINTEST = 1 / 256
# Up to this share of a convolution's positions may be at the border, and be left for the net to cope with.
_MAX_PADDING = 0.2
# A column is replaced by its residual on the others if that is less than this fraction of it. This is tried only with
# at most this many columns, and at least this many rows for each.
_DEPENDENT, _MAX_COLUMNS_TO_COMPARE, _MIN_ROWS_PER_COLUMN = 0.03, 128, 4


def is_ill_scaled_size(sizes: Array) -> Array:
    """Whether each size is far from 1. A column of zeros is not."""
    return np.asarray((sizes > _SIZE_FACTOR) | ((sizes > 0) & (sizes < 1 / _SIZE_FACTOR)))


def floored_sizes(sizes: Array, nonzero_fractions: Array) -> Array:
    """The sizes, with those of small and mostly zero columns raised to the median size, or to 1 if that is less.

    Such a column is small by chance, and scaling it up would only amplify noise.
    """
    if not len(seen := sizes[sizes > 0]):
        return sizes
    usual = min(np.partition(seen, len(seen) // 2)[len(seen) // 2], 1)
    return np.where((nonzero_fractions < 0.5) & (sizes > _FAINTEST * usual), np.maximum(sizes, usual), sizes)


@dataclass(frozen=True)
class Moments:
    """The statistics of each column of a matrix."""

    mean: Array
    deviation: Array
    nonzero_fraction: Array  # the fraction of the rows in which it is not 0

    @staticmethod
    def of(columns: Array) -> "Moments":
        """Measures a matrix [rows, columns]."""
        offsets = columns - columns[0]  # so that an offset costs no digits, and a constant has no deviation at all
        mean = offsets.mean(0).astype(np.float64)
        variance = np.einsum("ij,ij->j", offsets, offsets).astype(np.float64) / len(columns) - mean**2
        return Moments(columns[0] + mean, np.sqrt(np.maximum(variance, 0)), (columns != 0).mean(0, np.float32))

    def size(self, spread: Array) -> Array:
        """The size of each column, given its root mean square `spread` over all rows, zeros included."""
        return floored_sizes(
            spread / np.sqrt(np.maximum(self.nonzero_fraction, 1e-9), dtype=np.float64), self.nonzero_fraction
        )

    @property
    def offset(self) -> Array:
        """The distance of each mean from 0, in deviations; huge for a constant column other than 0."""
        return np.asarray(np.abs(self.mean) / np.maximum(self.deviation, 1e-30 * np.abs(self.mean) + 1e-300))

    @property
    def is_ill_scaled(self) -> Array:
        """Whether each column's size or offset would slow training down."""
        is_far = (self.offset > MAX_OFFSET) & (self.deviation > 0)
        return np.asarray(is_far | is_ill_scaled_size(self.size(np.hypot(self.mean, self.deviation))))


def imputed(columns: Array) -> Array:
    """The matrix with its column's mean in place of each value that is missing or infinite."""
    if (is_finite := np.isfinite(columns)).all():
        return columns
    first = np.take_along_axis(np.where(is_finite, columns, 0), is_finite.argmax(0)[None], 0)
    means = first + np.where(is_finite, columns - first, 0).sum(0) / np.maximum(is_finite.sum(0), 1)
    return np.where(is_finite, columns, means)


def without_padding(columns: Array) -> Array:
    """The matrix with its column's mean in place of each zero, in the columns that have few.

    Those zeros are a convolution's padding. If the data lies far from 0, they would swamp its deviation.
    """
    is_zero = columns == 0
    return imputed(np.where(is_zero & (is_zero.mean(0) < _MAX_PADDING), np.nan, columns))


def within_range(columns: Array, dtype: np.dtype[Any]) -> Array:
    """The matrix with zeros in the columns too large or small to rescale in `dtype`, so that those are left alone."""
    largest, limit = np.abs(columns).max(0), float(np.finfo(dtype).max) ** 0.4
    return np.asarray(columns * ((largest > 1 / limit) & (largest < limit)))


@dataclass(frozen=True)
class Standardisation:
    """The standardised design is `design * units + design[:, targets] @ mixing.T`.

    `units` has a scale for each column, `targets` lists the columns that are subtracted from others, and `mixing` is
    [columns, targets].
    """

    units: Array
    targets: Array
    mixing: Array


def standardised(design: Array, ridge: Array, may_shear: Array, is_kept: Array, eps: float) -> Standardisation | None:
    """Centres and scales the columns of a design matrix. Returns None if none of them is ill scaled.

    Args:
        design: [rows, columns].
        ridge: The regularizer's curvature for each column's weight, which adds to the column's mean square.
        may_shear: Whether each column may be subtracted from others, which makes its weight move with theirs.
        is_kept: Whether each column must stay as it is.
        eps: The relative precision of the values.
    """
    moments = Moments.of(design)
    if not (moments.is_ill_scaled & ~is_kept).any():
        return None
    is_scaled = ~is_kept & (moments.is_ill_scaled | (moments.deviation > 0))
    design, count = design.astype(np.float64) / np.sqrt(len(design)), design.shape[1]
    lengths = np.linalg.norm(design, axis=0)
    # The most nearly constant column centres the others: the bias's, if there is one.
    offsets = np.where(may_shear, np.minimum(moments.offset, 1e20) * np.where(ridge > 0, 1, 2), 0)
    pivot = int(offsets.argmax())
    centres = design[:, pivot] @ design / max(lengths[pivot] ** 2 + ridge[pivot], 1e-300)
    centres *= is_scaled & (np.arange(count) != pivot) & (offsets[pivot] > MAX_OFFSET)
    centred = design - np.outer(design[:, pivot], centres)
    is_duplicate = np.linalg.norm(centred, axis=0) <= 30 * eps * lengths  # all that is left of it is rounding
    centres[is_duplicate], centred[:, is_duplicate] = 0, design[:, is_duplicate]
    sizes = np.sqrt(moments.size(np.linalg.norm(centred, axis=0)) ** 2 + ridge + centres**2 * ridge[pivot])
    units = 1 / np.where(is_scaled, sizes, 1)
    if count > min(_MAX_COLUMNS_TO_COMPARE, len(design) / _MIN_ROWS_PER_COLUMN):
        targets = np.array([pivot] if centres.any() else [], np.int64)
        return Standardisation(units, targets, -(centres * units)[:, None][:, : len(targets)])
    # With few columns, also remove near collinearity. The standardised design is `design @ transform`.
    transform = np.diag(units)
    transform[pivot] -= centres * units
    order = sorted(range(count), key=lambda n: (n != pivot or not centres.any(), is_scaled[n], moments.offset[n]))
    noise = np.abs(transform).T @ lengths * eps
    stacked = np.vstack([centred * units, np.sqrt(ridge)[:, None] * transform])
    _decorrelate(transform, stacked, len(design), order, is_scaled, may_shear, noise)
    units = np.diag(transform).copy()
    np.fill_diagonal(transform, 0)
    targets = np.flatnonzero(transform.any(1))
    return Standardisation(units, targets, transform[targets].T)


def _decorrelate(
    transform: Array, columns: Array, rows: int, order: list[int], is_scaled: Array, may_shear: Array, noise: Array
) -> None:
    """Updates `transform` by Gram-Schmidt on the columns that earlier ones nearly explain, as x does x ** 2 far from 0.

    The first `rows` rows of `columns` hold data, whose rounding error is `noise`; the rest hold the ridge.
    """
    basis, basis_coefficients = np.zeros_like(columns), np.zeros_like(transform)
    for n in order:
        residual, coefficients = columns[:, n], transform[:, n]
        for _ in range(2):  # the second pass removes the first one's rounding
            overlaps = residual @ basis
            residual, coefficients = residual - basis @ overlaps, coefficients - basis_coefficients @ overlaps
        length, full_length = np.linalg.norm(residual), np.linalg.norm(columns[:, n])
        if np.linalg.norm(residual[:rows]) <= 30 * noise.max():
            continue
        if is_scaled[n] and length < _DEPENDENT * full_length:
            transform[:, n] = coefficients / length
        if may_shear[n]:
            basis[:, n], basis_coefficients[:, n] = residual / length, coefficients / length


def nearest_constant(design: Array) -> tuple[Array, float]:
    """The least-squares weights for `design @ weights = 1`, and the root mean square of the error."""
    moments, weights = Moments.of(design), np.zeros(design.shape[1])
    pivot = moments.offset.argmax()
    is_exact = moments.deviation[pivot] == 0 or design.shape[1] > _MAX_COLUMNS_TO_COMPARE
    used = [pivot] if is_exact else np.arange(design.shape[1])
    sizes = np.maximum(np.hypot(moments.mean, moments.deviation)[used], 1e-300)
    weights[used] = np.linalg.lstsq(design[:, used] / sizes, np.ones(len(design)), rcond=1e-5)[0] / sizes
    return weights, float(np.sqrt(np.mean((design @ weights - 1) ** 2)))
