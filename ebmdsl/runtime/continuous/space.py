"""The real variables of a batch in one row, and the part of their space that a query covers.

Points are float64 arrays [elements, points] on the host, and what each sample has at each is [samples, points].
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops
from ebmdsl.runtime.batch import Batch


class Space:
    """A sample's elements are its variables' in the order declared, each row-major."""

    def __init__(self, batch: Batch) -> None:
        self.batch, data = batch, batch.data
        self.fields = {field.name: field for field in batch.vocabulary.schema.continuous}
        self.sizes: Array = sum((data.counts(f.shape) for f in self.fields.values()), np.zeros(batch.count, np.int64))
        self.starts, self.owners = ops.starts(self.sizes), ops.owners(self.sizes)
        self.low, self.high, self.given = (np.full(len(self.owners), np.nan) for _ in range(3))
        self.is_output = np.zeros(len(self.owners), bool)
        self.positions: dict[str, Array] = {}
        firsts = self.starts[:-1]
        for name, field in self.fields.items():
            counts = data.counts(field.shape)
            at = self.positions[name] = np.repeat(firsts, counts) + ops.ordinals(counts)
            self.low[at], self.high[at] = field.bounds
            if field.role == "output":
                self.given[at], self.is_output[at] = to_host(batch.column(name)).reshape(-1), True
            firsts = firsts + counts
        self.is_bounded = np.isfinite(self.low) & np.isfinite(self.high)
        self._is_scalar = bool((self.sizes == 1).all())

    def total(self, by_element: Array) -> Array:
        return by_element if self._is_scalar else ops.segment_sum(by_element, self.sizes)

    def any(self, marked: Array) -> Array:
        return np.asarray(self.total(marked.astype(np.int64)) > 0)

    def dot(self, a: Array, b: Array) -> Array:
        return self.total(a * b)

    def locate(self, name: str, samples: Array, elements: Array) -> Array:
        """An element out of range, which only a guard lets through, is taken as some other of its sample."""
        starts = self.batch.data.starts(self.fields[name].shape)
        places = np.clip(starts[samples] + elements, starts[samples], starts[samples + 1] - 1)
        return ops.gather(self.positions[name], places)

    def arrays(self, points: Array) -> dict[str, Array]:
        """Each variable as generated code reads it: (placed) [rows, points, the shape of a row]."""
        arrays = {}
        for name, field in self.fields.items():
            own = points if len(self.fields) == 1 else points[self.positions[name]]
            rows = own.reshape(int(self.batch.data.starts(field.outer)[-1]), *field.inner, points.shape[1])
            arrays[name] = self.batch.place(np.ascontiguousarray(np.moveaxis(rows, -1, 1), self.batch.dtype))
        return arrays

    def add_arrays(self, points: Array, arrays: Mapping[str, Array]) -> None:
        for name, rows in arrays.items():
            points[self.positions[name]] += np.moveaxis(to_host(rows), 1, -1).reshape(-1, points.shape[1])

    def joined(self, by_name: Mapping[str, Array]) -> Array:
        """One point, from each variable's elements."""
        point = np.zeros((len(self.owners), 1))
        for name, at in self.positions.items():
            point[at, 0] = by_name[name]
        return point

    def scattered(self, chances: Array) -> Array:
        """Points from numbers between 0 and 1: even within bounds, and otherwise on a logistic curve's scale."""
        low, high, free = self.low[:, None], self.high[:, None], np.log(chances / (1 - chances))
        one_sided = np.where(
            np.isfinite(low), low + np.abs(free), np.where(np.isfinite(high), high - np.abs(free), free)
        )
        return np.asarray(np.where(self.is_bounded[:, None], low + chances * (high - low), one_sided))


@dataclass(frozen=True, eq=False)
class Region:
    """`side` keeps only the points that are further than `epsilon` from the given outputs, or only the others."""

    space: Space
    fixed: Array  # NaN for an element that is free
    side: Literal["far", "near"] | None = None
    epsilon: float = 0.0

    @staticmethod
    def of(space: Space, clamps: bool) -> "Region":
        return Region(space, space.given if clamps else np.full_like(space.given, np.nan))

    def on_side(self, side: Literal["far", "near"], epsilon: float) -> "Region":
        return dataclasses.replace(self, side=side, epsilon=epsilon)

    @functools.cached_property
    def is_free(self) -> Array:
        return np.asarray(np.isnan(self.fixed))

    @functools.cached_property
    def dimensions(self) -> Array:
        return self.space.total(self.is_free.astype(np.int64))

    @functools.cached_property
    def is_boxed(self) -> Array:
        """For each sample, whether all that is free has two bounds."""
        return ~self.space.any(self.is_free & ~self.space.is_bounded)

    @functools.cached_property
    def is_open(self) -> Array:
        """For each sample, whether nothing that is free has a bound."""
        return ~self.space.any(self.is_free & (np.isfinite(self.space.low) | np.isfinite(self.space.high)))

    @functools.cached_property
    def origin(self) -> Array:
        """One point: the middle of the bounds, or as near to 0 as they allow."""
        space = self.space
        return self.clipped(np.where(space.is_bounded, space.low / 2 + space.high / 2, 0)[:, None])

    def free_elements(self, chosen: Array) -> Array:
        """[chosen samples, dimensions], for samples that all have as many."""
        return np.flatnonzero(self.is_free & chosen[self.space.owners]).reshape(int(chosen.sum()), -1)

    def with_coordinates(self, elements: Array, coordinates: Array) -> Array:
        """Points from the `coordinates` [chosen samples, points, dimensions] of their `free_elements`."""
        points = np.repeat(self.origin, coordinates.shape[1], 1)
        points[elements] = coordinates.transpose(0, 2, 1)
        return points

    def clipped(self, points: Array) -> Array:
        inside = np.clip(points, self.space.low[:, None], self.space.high[:, None])
        return np.where(self.is_free[:, None], inside, self.fixed[:, None])

    def offsets(self, points: Array) -> tuple[Array, Array]:
        """From the given outputs, with their lengths."""
        offsets = np.nan_to_num(points - self.space.given[:, None])
        return offsets, np.sqrt(self.space.dot(offsets, offsets))

    def nearest(self, points: Array) -> Array:
        """Points of the region near these. A bound may hold one back within epsilon; see `excludes`."""
        points = self.clipped(points)
        if self.side != "far" or not self.epsilon:
            return points
        space = self.space
        offsets, lengths = self.offsets(points)
        # A point at the labels themselves leaves along the diagonal.
        away = np.where((lengths == 0)[space.owners], ~np.isnan(space.given[:, None]), offsets)
        stretch = np.maximum(self.epsilon - lengths, 0) / np.maximum(np.sqrt(space.dot(away, away)), 1e-300)
        return self.clipped(points + away * stretch[space.owners])

    def excludes(self, points: Array) -> Array | bool:
        """The rim counts as far, since a least energy beyond it is often on it."""
        if self.side is None:
            return False
        is_far = self.offsets(points)[1] >= self.epsilon * (1 - 1e-9)
        is_far &= self.space.any(~np.isnan(self.space.given))[:, None]
        return np.asarray(is_far != (self.side == "far"))


def pick(points: Array, columns: Array, owners: Array) -> Array:
    """For each sample, its points in the `columns` [samples, some]."""
    return np.take_along_axis(points, columns[owners], 1)


def by_element(space: Space, streams: Sequence[np.random.Generator], method: str, count: int) -> Array:
    """Random numbers [elements, count]; each sample's are from its own stream."""
    if all(stream is streams[0] for stream in streams):
        return np.asarray(getattr(streams[0], method)((len(space.owners), count)))
    return np.concatenate([getattr(own, method)((size, count)) for own, size in zip(streams, space.sizes, strict=True)])


def precision(space: Space) -> float:
    """The relative accuracy that searches aim for."""
    return math.sqrt(np.finfo(space.batch.dtype).eps) / 100
