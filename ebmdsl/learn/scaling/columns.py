"""The standardisation of one design matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array

# Columns within this factor of the size 1, whose means lie within so many deviations of 0, train well as they are.
_SIZE_FACTOR, MOST_OFFSET = 4.0, 2.0
# A column that is mostly 0 may be this much smaller than the others by chance, as a faint pixel at the border is.
_FAINTEST = 1 / 256
# Up to this share of a convolution's positions may be at the border, and be left for the net to cope with.
_MOST_PADDING = 0.2
# A column is replaced by its residual on the others if that leaves less than this share of its size.
_DEPENDENT, _MOST_COLUMNS_TO_COMPARE, _LEAST_ROWS_A_COLUMN = 0.03, 128, 4


def is_awkward_size(sizes: Array) -> Array:
    return np.asarray((sizes > _SIZE_FACTOR) | ((sizes > 0) & (sizes < 1 / _SIZE_FACTOR)))


def trusted_sizes(sizes: Array, shares: Array) -> Array:
    """The sizes, with the usual one for faint columns. `shares` says how often each column is other than 0."""
    if not len(seen := sizes[sizes > 0]):
        return sizes
    usual = min(np.partition(seen, len(seen) // 2)[len(seen) // 2], 1)
    return np.where((shares < 0.5) & (sizes > _FAINTEST * usual), np.maximum(sizes, usual), sizes)


@dataclass(frozen=True)
class Moments:
    """Of each column. Zeros do not count towards a size, so that a column of 0 and 1 has the size 1."""

    mean: Array
    deviation: Array
    share: Array  # of the rows that are not 0

    @staticmethod
    def of(columns: Array) -> "Moments":
        offsets = columns - columns[0]  # so that an offset costs no digits, and a constant has no deviation at all
        mean = offsets.mean(0).astype(np.float64)
        variance = np.einsum("ij,ij->j", offsets, offsets).astype(np.float64) / len(columns) - mean**2
        return Moments(columns[0] + mean, np.sqrt(np.maximum(variance, 0)), (columns != 0).mean(0, np.float32))

    def size(self, spread: Array) -> Array:
        """The size of columns whose root mean square is `spread`."""
        return trusted_sizes(spread / np.sqrt(np.maximum(self.share, 1e-9), dtype=np.float64), self.share)

    @property
    def offset(self) -> Array:
        """In deviations."""
        return np.asarray(np.abs(self.mean) / np.maximum(self.deviation, 1e-30 * np.abs(self.mean) + 1e-300))

    @property
    def is_awkward(self) -> Array:
        is_far = (self.offset > MOST_OFFSET) & (self.deviation > 0)
        return np.asarray(is_far | is_awkward_size(self.size(np.hypot(self.mean, self.deviation))))


def filled(columns: Array) -> Array:
    """With the mean of its column in place of each value that is missing or infinite."""
    if (is_finite := np.isfinite(columns)).all():
        return columns
    first = np.take_along_axis(np.where(is_finite, columns, 0), is_finite.argmax(0)[None], 0)
    means = first + np.where(is_finite, columns - first, 0).sum(0) / np.maximum(is_finite.sum(0), 1)
    return np.where(is_finite, columns, means)


def without_padding(columns: Array) -> Array:
    """With the mean in place of a column's zeros, if they are few. Far from 0 they would hide how the rest varies."""
    is_zero = columns == 0
    return filled(np.where(is_zero & (is_zero.mean(0) < _MOST_PADDING), np.nan, columns))


def within_range(columns: Array, dtype: np.dtype[Any]) -> Array:
    """With zeros for the columns whose units or their squares would not fit in `dtype`. Those are left as they are."""
    largest, limit = np.abs(columns).max(0), float(np.finfo(dtype).max) ** 0.4
    return np.asarray(columns * ((largest > 1 / limit) & (largest < limit)))


@dataclass(frozen=True)
class Standardisation:
    """The standardised design is `design * units + design[:, targets] @ mixing.T`."""

    units: Array
    targets: Array
    mixing: Array


def standardised(design: Array, ridge: Array, may_move: Array, is_kept: Array, eps: float) -> Standardisation | None:
    """Centres and scales the columns; None if none of them is awkward.

    `ridge` is the regularizer's curvature for each weight, which adds to its column's square. Only columns whose
    weights `may_move` with others are subtracted from others, and those that are `is_kept` stay as they are. Values
    have the relative precision `eps`.
    """
    moments = Moments.of(design)
    if not (moments.is_awkward & ~is_kept).any():
        return None
    is_scaled = ~is_kept & (moments.is_awkward | (moments.deviation > 0))
    design, count = design.astype(np.float64) / np.sqrt(len(design)), design.shape[1]
    lengths = np.linalg.norm(design, axis=0)
    # The most nearly constant column centres the others: the bias's, if there is one.
    offsets = np.where(may_move, np.minimum(moments.offset, 1e20) * np.where(ridge > 0, 1, 2), 0)
    pivot = int(offsets.argmax())
    centres = design[:, pivot] @ design / max(lengths[pivot] ** 2 + ridge[pivot], 1e-300)
    centres *= is_scaled & (np.arange(count) != pivot) & (offsets[pivot] > MOST_OFFSET)
    centred = design - np.outer(design[:, pivot], centres)
    is_repeat = np.linalg.norm(centred, axis=0) <= 30 * eps * lengths  # all that is left of it is rounding
    centres[is_repeat], centred[:, is_repeat] = 0, design[:, is_repeat]
    sizes = np.sqrt(moments.size(np.linalg.norm(centred, axis=0)) ** 2 + ridge + centres**2 * ridge[pivot])
    units = 1 / np.where(is_scaled, sizes, 1)
    if count > min(_MOST_COLUMNS_TO_COMPARE, len(design) / _LEAST_ROWS_A_COLUMN):
        targets = np.array([pivot] if centres.any() else [], np.int64)
        return Standardisation(units, targets, -(centres * units)[:, None][:, : len(targets)])
    transform = np.diag(units)
    transform[pivot] -= centres * units
    order = sorted(range(count), key=lambda n: (n != pivot or not centres.any(), is_scaled[n], moments.offset[n]))
    noise = np.abs(transform).T @ lengths * eps
    stacked = np.vstack([centred * units, np.sqrt(ridge)[:, None] * transform])
    _decorrelate(transform, stacked, len(design), order, is_scaled, may_move, noise)
    units = np.diag(transform).copy()
    np.fill_diagonal(transform, 0)
    targets = np.flatnonzero(transform.any(1))
    return Standardisation(units, targets, transform[targets].T)


def _decorrelate(
    transform: Array, columns: Array, rows: int, order: list[int], is_scaled: Array, may_move: Array, noise: Array
) -> None:
    """Gram-Schmidt on the columns that earlier ones nearly explain, as x does x ** 2 far from 0. It changes
    `transform`. The first `rows` of the columns hold data, with so much rounding `noise`; the rest hold the ridge."""
    basis, recipes = np.zeros_like(columns), np.zeros_like(transform)
    for n in order:
        residual, recipe = columns[:, n], transform[:, n]
        for _ in range(2):  # the second pass removes the first one's rounding
            overlaps = residual @ basis
            residual, recipe = residual - basis @ overlaps, recipe - recipes @ overlaps
        length, whole = np.linalg.norm(residual), np.linalg.norm(columns[:, n])
        if np.linalg.norm(residual[:rows]) <= 30 * noise.max():
            continue
        if is_scaled[n] and length < _DEPENDENT * whole:
            transform[:, n] = recipe / length
        if may_move[n]:
            basis[:, n], recipes[:, n] = residual / length, recipe / length


def nearest_constant(design: Array) -> tuple[Array, float]:
    """The weights whose sum of the columns is nearest to 1, and the root mean square of the difference."""
    moments, weights = Moments.of(design), np.zeros(design.shape[1])
    pivot = moments.offset.argmax()
    is_exact = moments.deviation[pivot] == 0 or design.shape[1] > _MOST_COLUMNS_TO_COMPARE
    used = [pivot] if is_exact else np.arange(design.shape[1])
    sizes = np.maximum(np.hypot(moments.mean, moments.deviation)[used], 1e-300)
    weights[used] = np.linalg.lstsq(design[:, used] / sizes, np.ones(len(design)), rcond=1e-5)[0] / sizes
    return weights, float(np.sqrt(np.mean((design @ weights - 1) ** 2)))
