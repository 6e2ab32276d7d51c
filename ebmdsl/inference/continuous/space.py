"""The real variables of a batch in one row, and the part of their space that a query covers.

Points are float64 arrays [elements, points] on the host, and what each sample has at each is [samples, points].

An *element* is one number of a real variable. The *given* outputs are the labels in the data.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.problem import Cache

Streams = Sequence[np.random.Generator]  # one for each sample of the batch


class Space:
    """Real elements in one row, cut into runs that are solved independently. The methods call each run a sample, though
    it may be only a part of one of the batch's samples; `samples` says of which.

    `sizes` and `starts` have each run's length and first element. For each element, `segment_ids` has its run, `low`
    and `high` its bounds, and `given` its label or NaN.
    """

    def __init__(self, batch: Batch, sizes: Array, samples: Array) -> None:
        self.batch, self.sizes, self.samples = batch, sizes, samples
        self.starts, self.segment_ids = ops.starts(sizes), ops.segment_ids(sizes)
        self.low, self.high, self.given = (np.full(len(self.segment_ids), np.nan) for _ in range(3))
        self.is_output = np.zeros(len(self.segment_ids), bool)
        self.has_bounds = any(np.isfinite(field.bounds).any() for field in batch.vocabulary.schema.continuous)

    @functools.cached_property
    def is_bounded(self) -> Array:
        """For each element, whether it has both bounds."""
        return np.asarray(np.isfinite(self.low) & np.isfinite(self.high))

    def where(self, sample: int) -> str:
        """Names a sample for a message."""
        return self.batch.data.where(self.samples[sample])

    def copies(self, elements: Array, sizes: Array, samples: Array) -> "Space":
        """A space of copies of these elements, in runs of these sizes."""
        space = Space(self.batch, sizes, samples)
        space.low, space.high = self.low[elements], self.high[elements]
        space.given, space.is_output = self.given[elements], self.is_output[elements]
        return space

    def elimination_orders(self, samples: Array) -> list[Array | None]:
        """Orders of these samples' elements that may make a chain's Hessian a narrow band, the likeliest first. Each
        is a permutation that keeps every sample's elements together; None leaves them as they are."""
        return [None]

    def total(self, by_element: Array) -> Array:
        """For each sample, the sum of its elements' rows."""
        return ops.segment_sum(by_element, self.sizes)

    def any(self, marked: Array) -> Array:
        """For each sample, whether any of its elements is marked."""
        if not marked.any():
            return np.zeros((len(self.sizes), *marked.shape[1:]), bool)
        return np.asarray(self.total(marked.astype(np.int64)) > 0)

    def dot(self, a: Array, b: Array) -> Array:
        """For each sample, the dot product over its elements."""
        return self.total(a * b)

    def scattered(self, uniforms: Array) -> Array:
        """Points from numbers between 0 and 1: uniform between two bounds, or else logistic, folded at any bound."""
        low, high, free = self.low[:, None], self.high[:, None], np.log(uniforms / (1 - uniforms))
        one_sided = np.where(
            np.isfinite(low), low + np.abs(free), np.where(np.isfinite(high), high - np.abs(free), free)
        )
        return np.asarray(np.where(self.is_bounded[:, None], low + uniforms * (high - low), one_sided))


class BatchSpace(Space):
    """A run for each sample of the batch. Its elements are its variables' in the order declared, each row-major."""

    def __init__(self, batch: Batch) -> None:
        data = batch.data
        self.fields = {field.name: field for field in batch.vocabulary.schema.continuous}
        sizes = sum((data.counts(f.shape) for f in self.fields.values()), np.zeros(batch.count, np.int64))
        super().__init__(batch, sizes, np.arange(batch.count))
        self._positions: dict[str, Array | slice] = {}  # `positions`, but a slice where that will do
        firsts = self.starts[:-1]
        for name, field in self.fields.items():
            counts = data.counts(field.shape)
            at = slice(None) if len(self.fields) == 1 else np.repeat(firsts, counts) + ops.ordinals(counts)
            self._positions[name] = at
            self.low[at], self.high[at] = field.bounds
            if field.role == "output":
                self.given[at], self.is_output[at] = to_host(batch.column(name)).reshape(-1), True
            firsts = firsts + counts

    @staticmethod
    def of(batch: Batch, cache: Cache) -> "BatchSpace":
        """The batch's space, which the block's `cache` keeps."""
        if BatchSpace not in cache:
            cache[BatchSpace] = BatchSpace(batch)
        space: BatchSpace = cache[BatchSpace]
        return space

    @functools.cached_property
    def positions(self) -> dict[str, Array]:
        """Of each variable's elements in the row."""
        return {name: np.arange(len(self.segment_ids))[at] for name, at in self._positions.items()}

    def elimination_orders(self, samples: Array) -> list[Array | None]:
        """Step by step, which takes all variables at one index before any at the next; or else as declared."""
        first, *others = self.fields.values()
        if not others and all(isinstance(extent, int) for extent in first.shape[1:]):
            return [None]
        data, sizes = self.batch.data, self.sizes[samples]
        keys, firsts = np.zeros(sizes.sum(), np.int64), ops.firsts(sizes)
        for field in self.fields.values():
            counts = data.counts(field.shape)[samples]
            ordinals = ops.ordinals(counts)
            at = firsts.repeat(counts) + ordinals
            keys[at] = field.role == "output"  # within a step, latents usually come first in a model's own recursion
            if field.shape:
                # The first axis that a size decides is taken to count the steps; or else the longest.
                axis = int(np.argmax([math.inf if isinstance(extent, str) else extent for extent in field.shape]))
                stride, span = (data.counts(field.shape[n:])[samples].repeat(counts) for n in (axis + 1, axis))
                keys[at] += 2 * (ordinals % span // stride)
            firsts = firsts + counts
        return [np.argsort(2 * ops.firsts(sizes).repeat(sizes) + keys, kind="stable"), None]

    def locate(self, name: str, samples: Array, elements: Array) -> Array:
        """The indices in the row of these elements of a variable, each counted row-major within its sample.

        An element out of range, which only a guarded read has, is clipped to its sample.
        """
        starts = self.batch.data.starts(self.fields[name].shape)
        places, at = starts.take(samples) + elements, self._positions[name]
        if elements.size and not 0 <= elements.min() <= elements.max() < np.diff(starts).min():
            places = np.clip(places, starts.take(samples), starts[1:].take(samples) - 1).clip(0)
        return places if isinstance(at, slice) else ops.gather(at, places)

    def arrays(self, points: Array) -> dict[str, Array]:
        """Each variable as generated code reads it: [rows, points, the shape of a row], on the device."""
        arrays = {}
        for name, field in self.fields.items():
            of_field = _rows_at(points, self._positions[name])
            rows = of_field.reshape(int(self.batch.data.starts(field.outer)[-1]), *field.inner, points.shape[1])
            arrays[name] = self.batch.place(np.ascontiguousarray(np.moveaxis(rows, -1, 1), self.batch.dtype))
        return arrays

    def add_arrays(self, points: Array, arrays: Mapping[str, Array]) -> None:
        """Adds to `points` some arrays that are laid out as `arrays` gives them."""
        for name, rows in arrays.items():
            points[self._positions[name]] += np.moveaxis(to_host(rows), 1, -1).reshape(-1, points.shape[1])

    def by_name(self, by_element: Array) -> dict[str, Array]:
        """The rows of each variable's elements, in the model's dtype."""
        return {name: _rows_at(by_element, at).astype(self.batch.dtype) for name, at in self._positions.items()}

    def joined(self, by_name: Mapping[str, Array]) -> Array:
        """One point, from each variable's elements."""
        point = np.zeros((len(self.segment_ids), 1))
        for name, at in self._positions.items():
            point[at, 0] = by_name[name]
        return point


def _rows_at(rows: Array, at: Array | slice) -> Array:
    return rows[at] if isinstance(at, slice) else rows.take(at, 0)


@dataclass(frozen=True, eq=False)
class Region:
    """The points of a space that a query ranges over: within the bounds, and with some elements fixed.

    The `side` "far" keeps only the points at least `epsilon` from the given outputs, and "near" only the others.
    """

    space: Space
    fixed: Array  # [elements]: the value of each fixed one, and NaN for a free one
    side: Literal["far", "near"] | None = None
    epsilon: float = 0.0

    @staticmethod
    def of(space: Space, clamps: bool) -> "Region":
        """The whole space, with the given outputs fixed if it `clamps`."""
        return Region(space, space.given if clamps else np.full_like(space.given, np.nan))

    def holding(self, is_held: Array, point: Array) -> "Region":
        """With more elements fixed, as they are in this point."""
        return dataclasses.replace(self, fixed=np.where(is_held, point[:, 0], self.fixed))

    def on_side(self, side: Literal["far", "near"], epsilon: float) -> "Region":
        """The part that is further than `epsilon` from the given outputs, or the rest."""
        return dataclasses.replace(self, side=side, epsilon=epsilon)

    @functools.cached_property
    def is_free(self) -> Array:
        """For each element, whether it may vary."""
        return np.asarray(np.isnan(self.fixed))

    @functools.cached_property
    def dimensions(self) -> Array:
        """For each sample, its number of free elements."""
        return self.space.sizes if self.is_free.all() else self.space.total(self.is_free.astype(np.int64))

    @functools.cached_property
    def is_boxed(self) -> Array:
        """For each sample, whether all that is free has two bounds."""
        return ~self.space.any(self.is_free & ~self.space.is_bounded)

    @functools.cached_property
    def is_open(self) -> Array:
        """For each sample, whether nothing that is free has a bound."""
        if not self.space.has_bounds:
            return np.ones(len(self.space.sizes), bool)
        return ~self.space.any(self.is_free & (np.isfinite(self.space.low) | np.isfinite(self.space.high)))

    @functools.cached_property
    def origin(self) -> Array:
        """One point: the middle of the bounds, or as near to 0 as they allow."""
        space = self.space
        if not space.has_bounds:
            return self.clipped(np.zeros((len(self.fixed), 1)))
        return self.clipped(np.where(space.is_bounded, space.low / 2 + space.high / 2, 0)[:, None])

    def free_elements(self, chosen: Array) -> Array:
        """The indices [chosen samples, dimensions] of the free elements. The chosen samples must have equally many."""
        return np.flatnonzero(self.is_free & chosen[self.space.segment_ids]).reshape(int(chosen.sum()), -1)

    def with_coordinates(self, elements: Array, coordinates: Array) -> Array:
        """Points from the `coordinates` [chosen samples, points, dimensions] of their `free_elements`."""
        points = np.repeat(self.origin, coordinates.shape[1], 1)
        points[elements] = coordinates.transpose(0, 2, 1)
        return points

    def clipped(self, points: Array) -> Array:
        """The points moved within the bounds, and with the fixed elements at their values."""
        space = self.space
        inside = np.clip(points, space.low[:, None], space.high[:, None]) if space.has_bounds else points
        return np.where(self.is_free[:, None], inside, self.fixed[:, None])

    def offsets(self, points: Array) -> tuple[Array, Array]:
        """The points less the given outputs, [elements, points]; and their Euclidean lengths, [samples, points]."""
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
        away = np.where((lengths == 0)[space.segment_ids], ~np.isnan(space.given[:, None]), offsets)
        stretch = np.maximum(self.epsilon - lengths, 0) / np.maximum(np.sqrt(space.dot(away, away)), 1e-300)
        return self.clipped(points + away * stretch[space.segment_ids])

    def excludes(self, points: Array) -> Array | bool:
        """[samples, points]: whether a point is on the wrong `side`. One at exactly `epsilon` counts as far, since the
        minimum over the far side is often there."""
        if self.side is None:
            return False
        is_far = self.offsets(points)[1] >= self.epsilon * (1 - 1e-9)
        is_far &= self.space.any(~np.isnan(self.space.given))[:, None]
        return np.asarray(is_far != (self.side == "far"))


def pick(points: Array, columns: Array, segment_ids: Array) -> Array:
    """For each sample, its points in the `columns` [samples, some]."""
    return np.take_along_axis(points, columns[segment_ids], 1)


def random_rows(segment_ids: Array, streams: Streams, method: str, count: int) -> Array:
    """Random numbers [rows, count], each row from the stream of its sample in the sorted `segment_ids`."""
    if all(stream is streams[0] for stream in streams):
        return np.asarray(getattr(streams[0], method)((len(segment_ids), count)))
    sizes = np.bincount(segment_ids, minlength=len(streams))
    return np.concatenate([getattr(stream, method)((size, count)) for stream, size in zip(streams, sizes, strict=True)])


def by_element(space: Space, streams: Streams, method: str, count: int) -> Array:
    """Random numbers [elements, count], from the `method` of that name of each sample's generator."""
    return random_rows(space.samples[space.segment_ids], streams, method, count)


def wants_float64(space: Space) -> bool:
    """Whether the user asked for float64's digits, which the default tolerances then aim for."""
    return bool(space.batch.dtype == np.float64) and not space.batch.is_widened


def precision(space: Space) -> float:
    """The relative accuracy that searches aim for."""
    return math.sqrt(np.finfo(np.float64 if wants_float64(space) else np.float32).eps) / 100


def rounding(space: Space) -> float:
    """The relative rounding error of points and energies."""
    return float(np.finfo(space.batch.dtype).eps)


def farthest(space: Space) -> float:
    """A distance from 0 at which a search is taken to go on for ever."""
    return 1e20 if space.batch.dtype == np.float64 else 1e15
