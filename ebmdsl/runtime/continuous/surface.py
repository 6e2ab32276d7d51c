"""The energy as a function of the real variables alone, with any discrete ones minimised or summed out."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ebmdsl.kernels.arrays import module_of, to_host
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.runtime import blame, ops
from ebmdsl.runtime.continuous.space import Region, Space
from ebmdsl.runtime.discrete.problem import DiscreteProblem
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.layout import Instances, Layout, Summands, Table
from ebmdsl.runtime.tables import Evaluated, Pointwise, Seeds

_MOST_POINTS = 1200  # in one evaluation, which bounds its memory


def runs_of(points: Array) -> list[slice]:
    return [slice(first, first + _MOST_POINTS) for first in range(0, points.shape[1], _MOST_POINTS)]


class Reading(Protocol):
    """A surface at some points."""

    values: Array  # float64 [samples, points]

    def seeds(self, weights: Array) -> Seeds:
        """For the gradient of the values, each times its weight. It may be called once."""


@dataclass(frozen=True)
class Surface:
    region: Region
    parts: Sequence[tuple[Pointwise, float]]
    layout: Layout  # of the discrete variables
    kept: dict[Any, Any]  # what the layout and the terms alone decide
    over: Over
    beta: float
    approximations: set[str] = dataclasses.field(default_factory=set)  # that the discrete variables have needed

    @property
    def space(self) -> Space:
        return self.region.space

    def evaluated(self, points: Array) -> list[tuple[Evaluated, float]]:
        arrays = self.space.arrays(points)
        return [(self._defined(part.at(points.shape[1], arrays), points), scale) for part, scale in self.parts]

    def _defined(self, part: Evaluated, points: Array) -> Evaluated:
        """On a bound, a factor such as y log(y) may have no value. Such a point is passed over."""
        tables = list(part.tables)
        for number, (instances, table) in enumerate(zip(part.terms, tables, strict=True)):
            if instances.term.varies and (is_nan := np.isnan(table.values)).any():
                space, dtype = self.space, self.space.batch.dtype
                rounded = points.astype(dtype)
                is_on = (rounded == space.low.astype(dtype)[:, None]) | (rounded == space.high.astype(dtype)[:, None])
                excused = space.any(is_on & self.region.is_free[:, None])[instances.samples]
                excused = space.batch.place(excused.reshape(*excused.shape, *[1] * (is_nan.ndim - 2)))
                tables[number] = Table(np.where(is_nan & excused, np.inf, table.values))
        return dataclasses.replace(part, tables=tables)

    def read(self, points: Array, differentiable: bool = False) -> Reading:
        reading: Eliminated | _Summed
        if self.layout.fields:
            reading = Eliminated(self, points, differentiable)
            self.approximations.update(reading.outcome.approximations)
        else:
            reading = _Summed(self, points)
        if self.region.side:
            reading.values = np.where(self.region.excludes(points), np.inf, reading.values)
        return reading

    def values(self, points: Array) -> Array:
        return np.hstack([self.read(points[:, some]).values for some in runs_of(points)])

    def values_and_slopes(self, points: Array) -> tuple[Array, Array]:
        reading, slopes = self.read(points, differentiable=True), np.zeros(points.shape)
        for part, seeds in reading.seeds(np.isfinite(reading.values) * 1.0):
            if part.source.points:
                self.space.add_arrays(slopes, dict(zip(part.source.points, part.backward(None, *seeds), strict=True)))
        return reading.values, np.where(self.region.is_free[:, None] & np.isfinite(slopes), slopes, 0)


class _Summed:
    """Without discrete variables, each instance of a term is one number at each point."""

    def __init__(self, surface: Surface, points: Array) -> None:
        self._batch, self._parts = surface.space.batch, surface.evaluated(points)
        self.values = np.zeros((self._batch.count, points.shape[1]))
        for part, scale in self._parts:
            for instances, table in zip(part.terms, part.tables, strict=True):
                if (key := (id(instances.samples), "counts")) not in surface.kept:
                    surface.kept[key] = np.bincount(instances.samples, minlength=self._batch.count), instances.samples
                counts, own = surface.kept[key][0], scale * to_host(table.values).astype(np.float64)
                if instances.term.shared:
                    own = ops.times(counts, own)
                elif len(own) != len(counts) or not counts.all():
                    own = ops.segment_sum(own, counts)
                self.values += own if own.ndim == 2 else own[:, None]
        if not self.values.min(initial=0) > -np.inf:
            for part, scale in self._parts:
                blame.require_energies(surface.layout, part.terms, [table.scaled(scale) for table in part.tables])

    def seeds(self, weights: Array) -> Seeds:
        weights = np.where(self.values < np.inf, weights, 0)
        by_sample, seeds = weights.sum(1), []
        for part, scale in self._parts:
            rows = [(weights if own.term.varies else by_sample)[own.samples] for own in part.terms]
            rows = [row.sum() if own.term.shared else row for own, row in zip(part.terms, rows, strict=True)]
            seeds.append((part, [self._batch.real(scale * row) for row in rows]))
        return seeds


class Eliminated:
    """Each point gets a copy of each sample's discrete graph, and the usual plans solve them all together.

    `outcome` is for all samples at the first point, then all at the second, and so on.
    """

    def __init__(self, surface: Surface, points: Array, differentiable: bool) -> None:
        self._parts, self._count, samples = surface.evaluated(points), points.shape[1], surface.space.batch.count
        if (key := ("copies", self._count)) not in surface.kept:
            surface.kept[key] = surface.layout.repeated(self._count), {}
            surface.kept[key][0].given = np.tile(surface.layout.given, self._count)
        layout, assemblies = surface.kept[key]
        copies = [(self._copied(part, samples, assemblies), scale) for part, scale in self._parts]
        self.problem = DiscreteProblem(layout, assemblies, copies)
        self.outcome = self.problem.solver.reduce(surface.over, surface.beta, differentiable)
        self.values = self.outcome.values.reshape(self._count, samples).T

    def _copied(self, part: Evaluated, samples: int, kept: dict[Any, Any]) -> Evaluated:
        if part.source not in kept:
            kept[part.source] = [_repeated(instances, self._count, samples) for instances in part.terms]
        tables = []
        for instances, table in zip(part.terms, part.tables, strict=True):
            values, term = table.values, instances.term
            if term.varies:
                values = np.moveaxis(values, 1, 0).reshape(self._count * len(values), *values.shape[2:])
            elif not term.shared:
                values = _tiled(values, self._count)
            tables.append(Table(values, None if table.weights is None else _tiled(table.weights, self._count)))
        return dataclasses.replace(part, terms=kept[part.source], tables=tables)

    def seeds(self, weights: Array, outcome: Outcome | None = None) -> Seeds:
        self.problem.solver.backward(outcome or self.outcome, weights.T.reshape(-1))
        found = []
        for (part, _), (_, seeds) in zip(self._parts, self.problem.table_gradients(), strict=True):
            arrays, folded = iter(seeds), list[Array]()
            for term in part.source.terms:
                seed = next(arrays)
                if not term.shared:
                    seed = self._by_point(seed)
                    seed = np.moveaxis(seed, 0, 1) if term.varies else seed.sum(0)
                folded += [seed, self._by_point(next(arrays)).sum(0)] if term.weighted else [seed]
            found.append((part, folded))
        return found

    def _by_point(self, rows: Array) -> Array:
        return rows.reshape(self._count, len(rows) // self._count, *rows.shape[1:])

    def labels(self, columns: Array, labels: Array | None = None) -> Array:
        """Each sample's, at one of its points."""
        by_point = (self.outcome.labels if labels is None else labels).reshape(self._count, -1)
        owners = ops.owners(np.diff(self.problem.layout.starts[: len(columns) + 1]))
        return np.asarray(by_point[columns[owners], np.arange(len(owners))])


def _tiled(rows: Array, count: int) -> Array:
    copies: Array = module_of(rows).broadcast_to(rows, (count, *rows.shape))
    return copies.reshape(count * len(rows), *rows.shape[1:])


def _repeated(instances: Instances, count: int, samples: int) -> Instances:
    def shifted(numbers: Array, step: int) -> Array:
        return np.add.outer(np.arange(count) * step, numbers).reshape(-1)

    def tiled(arrays: Sequence[Array]) -> list[Array]:
        return [_tiled(array, count) for array in arrays]

    sums = [
        [
            Summands(
                s.variables, shifted(s.instances, len(instances.samples)), tiled(s.elements), _tiled(s.table, count)
            )
            for s in own
        ]
        for own in instances.sums
    ]
    return Instances(instances.term, shifted(instances.samples, samples), tiled(instances.elements), sums)


def at_minimum(surface: Surface) -> Surface:
    return dataclasses.replace(surface, beta=math.inf)
