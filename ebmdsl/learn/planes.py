"""The dual variables of block-coordinate Frank-Wolfe, and the steps on them, in NumPy. `kernels/planes.h` has the same.

A *block* is a minibatch. Its hinge loss is the maximum of some *planes*, each `offset + slope @ point`. The planes that
inference has found are cached, and the dual variables are their *weights*, which sum to 1 in each block. The first
plane is a constant, the *floor*: 0 if the loss is never negative, and otherwise `NO_FLOOR`, so low that it loses all
its weight to the first plane found. A block's *gap* is how far the weighted mean of its planes lies below the highest.

The point is in coordinates where the regularizer is half its squared length. So moving the weight `a` from plane p to
plane q subtracts `a * (slope of q - slope of p)` from it.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.learn.state import require

MAX_PLANES = 32  # in a block; as in planes.h
NO_FLOOR = -1e200


@dataclass(frozen=True)
class StoredPlanes:
    """All planes, block by block and oldest first, for a checkpoint. Their slopes are the rows of a CSR matrix."""

    counts: Array  # [blocks]: the number of planes in each
    starts: Array  # [planes + 1]: where each plane's slope starts in `entries` and `slopes`
    idle: Array  # [planes]: how many calls of `prune` in a row have found it without weight
    offsets: Array
    weights: Array
    entries: Array
    slopes: Array

    @staticmethod
    def initial(blocks: int, dtype: np.dtype[Any], floor: float = 0.0) -> "StoredPlanes":
        """Only the floor in each block."""
        zeros, ones = np.zeros(blocks + 1, np.int64), np.ones(blocks, np.int64)
        return StoredPlanes(ones, zeros, zeros[1:], floor * ones, 1.0 * ones, zeros[:0], np.zeros(0, dtype))

    def check(self, blocks: int, length: int, dtype: np.dtype[Any]) -> None:
        """Raises a ValueError unless these could be the planes of so many blocks, for a point of this length."""
        planes, entries, integer, real = int(self.counts.sum()), len(self.entries), np.int64, np.float64
        shapes = [(blocks,), (planes + 1,), (planes,), (planes,), (planes,), (entries,), (entries,)]
        dtypes = [integer, integer, integer, real, real, integer, dtype]
        require([(array.shape, array.dtype) for array in vars(self).values()] == list(zip(shapes, dtypes, strict=True)))
        require(((self.counts > 0) & (self.counts <= MAX_PLANES)).all() and (self.weights >= 0).all())
        require(self.starts[0] == 0 and self.starts[-1] == entries and (self.starts[1:] >= self.starts[:-1]).all())
        require(
            ((self.entries >= 0) & (self.entries < length)).all() and ((self.idle >= 0) & (self.idle < 2**30)).all()
        )


class Planes(Protocol):
    """The planes of all blocks. Every step updates `point`, in place."""

    point: Array

    def offer(self, block: int, entries: Array, slope: Array, value: float, slack: float) -> Array:
        """Caches the plane that has `value` at the point, if it is above all others by `slack`; and improves the block.

        Its slope is 0 except at `entries`. Returns the entries of the point that may have moved.
        """

    def improve(self, blocks: Array) -> Array:
        """Takes pairwise steps in each of these blocks in turn.

        Returns each one's gap before that; or -1 if only its highest plane has weight, so that it may well stay put.
        """

    def prune(self, patience: int) -> Array:
        """Drops the planes with no weight in over `patience` calls. Returns each block's weighted mean value."""

    def store(self) -> StoredPlanes:
        """A copy of the planes."""

    def load(self, stored: StoredPlanes) -> None:
        """Replaces the planes by these, which must be checked. The point stays."""


@dataclass
class _Plane:
    entries: Array
    slope: Array
    offset: float
    weight: float = 0.0
    idle: int = 0


class ReferencePlanes(Planes):
    """`Planes` in NumPy, for a point of `length` entries, with slopes of `dtype` and at most `capacity` in a block."""

    def __init__(self, blocks: int, length: int, capacity: int, dtype: np.dtype[Any]) -> None:
        self.point, self._scratch, self._capacity, self._dtype = np.zeros(length), np.zeros(length), capacity, dtype
        self.load(StoredPlanes.initial(blocks, dtype))

    def _values(self, block: int) -> Array:
        return np.array([plane.offset + plane.slope @ self.point[plane.entries] for plane in self._planes[block]])

    def _weights(self, block: int) -> Array:
        return np.array([plane.weight for plane in self._planes[block]])

    def offer(self, block: int, entries: Array, slope: Array, value: float, slack: float) -> Array:
        if value > self._values(block).max() + slack:
            self._make_space(block)
            self._append(block, _Plane(entries, slope, value - float(slope @ self.point[entries])))
        if not self._improve(block, self._values(block)):
            return np.zeros(0, np.int64)
        return np.unique(np.concatenate([plane.entries for plane in self._planes[block]]))

    def _append(self, block: int, plane: _Plane) -> None:
        """Adds a plane, and extends the block's Gram matrix: the dot products of its slopes."""
        planes, slope = self._planes[block], plane.slope.astype(self._dtype)
        plane.entries, plane.slope = plane.entries[slope != 0], slope[slope != 0]
        planes.append(plane)
        self._scratch[plane.entries] = plane.slope
        gram = np.empty((len(planes), len(planes)))
        gram[:-1, :-1] = self._grams[block]
        gram[-1] = gram[:, -1] = [other.slope @ self._scratch[other.entries] for other in planes]
        self._scratch[plane.entries], self._grams[block] = 0, gram

    def _remove(self, block: int, places: list[int]) -> None:
        kept = [place for place in range(len(self._planes[block])) if place not in places]
        self._planes[block] = [self._planes[block][place] for place in kept]
        self._grams[block] = self._grams[block][np.ix_(kept, kept)]

    def _make_space(self, block: int) -> None:
        """If the block is full, drops a plane without weight, or merges the two lightest into their weighted mean."""
        if len(self._planes[block]) < self._capacity:
            return
        places = (1 + np.argsort(self._weights(block)[1:], kind="stable")[:2]).tolist()
        a, b = (self._planes[block][place] for place in places)
        self._remove(block, places if a.weight else places[:1])
        if a.weight:
            weight = a.weight + b.weight
            entries, inverse = np.unique(np.concatenate([a.entries, b.entries]), return_inverse=True)
            slopes = np.concatenate([plane.weight / weight * plane.slope.astype(np.float64) for plane in (a, b)])
            offset = (a.weight * a.offset + b.weight * b.offset) / weight
            self._append(block, _Plane(entries, np.bincount(inverse, slopes), offset, weight))

    def _improve(self, block: int, values: Array) -> bool:
        """Moves weight from the lowest plane in use to the highest, a few times. Returns whether the point moved."""
        planes, gram, weights = self._planes[block], self._grams[block], self._weights(block)
        # A step leaves its two planes equal, and rounding should not choose between them.
        changes, steps = np.zeros(len(planes)), 0
        enough = tie = 1e-12 * max((abs(plane.offset) for plane in planes[1:]), default=0)
        while steps < 2 * len(planes):
            in_use = np.where(weights > 0, values, np.inf)
            best, worst = (values >= values.max() - tie).argmax(), (in_use <= in_use.min() + tie).argmax()
            if not (spread := values[best] - values[worst]) > enough:
                break
            enough, steps = enough if steps else enough + 0.05 * spread, steps + 1
            curvature = gram[best, best] + gram[worst, worst] - 2 * gram[best, worst]
            amount = min(spread / max(curvature, 1e-300), weights[worst])
            for array in (weights, changes):
                array[best] += amount
                array[worst] -= amount
            values = values - amount * (gram[best] - gram[worst])
        for plane, weight, change in zip(planes, weights.tolist(), changes, strict=True):
            if change:
                plane.weight = weight
                self.point[plane.entries] -= change * plane.slope.astype(np.float64)
        return steps > 0

    def improve(self, blocks: Array) -> Array:
        gaps = np.empty(len(blocks))
        for place, block in enumerate(blocks.tolist()):
            check_cancelled()
            values, weights = self._values(block), self._weights(block)
            is_open = self._improve(block, values) or np.count_nonzero(weights) > 1
            gaps[place] = max(values.max() - weights @ values, 0) if is_open else -1
        return gaps

    def prune(self, patience: int) -> Array:
        means = np.array([self._weights(block) @ self._values(block) for block in range(len(self._planes))])
        for block, planes in enumerate(self._planes):
            for plane in planes[1:]:
                plane.idle = 0 if plane.weight else plane.idle + 1
            if places := [place for place, plane in enumerate(planes) if place and plane.idle > patience]:
                self._remove(block, places)
        return means

    def store(self) -> StoredPlanes:
        planes = list(itertools.chain.from_iterable(self._planes))
        return StoredPlanes(
            np.array([len(block) for block in self._planes], np.int64),
            np.cumsum([0, *(len(plane.entries) for plane in planes)], dtype=np.int64),
            np.array([plane.idle for plane in planes], np.int64),
            np.array([plane.offset for plane in planes]),
            np.array([plane.weight for plane in planes]),
            np.concatenate([plane.entries for plane in planes]),
            np.concatenate([plane.slope for plane in planes]),
        )

    def load(self, stored: StoredPlanes) -> None:
        self._planes: list[list[_Plane]] = [[] for _ in stored.counts]
        self._grams = [np.zeros((0, 0))] * len(stored.counts)
        for n, block in enumerate(np.repeat(np.arange(len(stored.counts)), stored.counts).tolist()):
            span = slice(stored.starts[n], stored.starts[n + 1])
            scalars = float(stored.offsets[n]), float(stored.weights[n]), int(stored.idle[n])
            self._append(block, _Plane(stored.entries[span], stored.slopes[span], *scalars))
