"""The energy as a function of all real variables, with any discrete ones minimised or summed out at each point.

- An *element* is one number of a real variable, and a *point* gives a value to each: points are [elements, points].
- A *surface* is an energy as a function of real elements alone.
- The `parts` of a query are the energy and any costs, each with its multiple. A part is a sum of terms, and a term has
  a table with a row for each *instance*, a place where it applies. *Cotangents* are gradients for those tables.
- A term `varies` if it reads real variables; its table is then [instances, points, labels...]. A `shared` term has one
  table for all instances.
- A *position* is the index of a discrete element in the `Layout`.
- A *closed form* is an energy that is quadratic or a sum of norms.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import module_of, to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference import diagnostics
from ebmdsl.inference.continuous.choice import Choice
from ebmdsl.inference.continuous.space import BatchSpace, Region
from ebmdsl.inference.continuous.surface import Coefficients, Reading, Surface
from ebmdsl.inference.discrete import DiscreteProblem, SolverChoice
from ebmdsl.inference.layout import Instances, Layout, Summands, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache
from ebmdsl.inference.tables import Cotangents, Evaluated, Parts, no_stage
from ebmdsl.program.options import Side
from ebmdsl.program.program import ClosedForm, Tables

_MOST_SUMMANDS = 1 << 20  # more squares or kinks than a model can spell out


@dataclass
class JointSurface(Surface):
    """Over all real variables of each sample, with the discrete ones minimised or summed out at each point."""

    region: Region  # the points that the query ranges over
    variables: BatchSpace  # the region's space
    parts: Parts
    layout: Layout  # of the discrete variables
    discrete_plan: SolverChoice
    kept: Cache  # a cache of what the layout and the terms alone decide
    over: Over  # the discrete configurations that count: "all", "truth" or "wrong"
    beta: float  # the inverse temperature; inf for a minimum
    approximations: set[str] = dataclasses.field(default_factory=set)  # that the discrete variables have needed
    bound: Side | None = None  # that a loss asks for, where a sum over the discrete variables is approximate
    held: Array | None = None  # labels [positions, points] to hold at each point; -1 leaves one to be minimised
    only_real_terms: bool = False  # the terms that read no real variable count as 0
    _offsets: Array | None = dataclasses.field(default=None, init=False)

    @property
    def whole(self) -> "JointSurface":
        return self

    @property
    def originals(self) -> Array:
        return np.arange(len(self.space.segment_ids))

    @property
    def offsets(self) -> Array:
        """The sum, over the instances that read no real variable, of the least entry of each one's table."""
        if all(term.varies for part, _ in self.parts for term in part.source.terms):
            return np.zeros(self.space.batch.count)
        if self._offsets is None:
            self.relative(self.region.origin)
        assert self._offsets is not None
        return self._offsets

    @property
    def is_coupled(self) -> bool:
        """Whether any term reads both a real and a discrete variable."""
        return any(t.varies and (t.variables or t.sums) for part, _ in self.parts for t in part.source.terms)

    @functools.cached_property
    def coupled_positions(self) -> Array:
        """For each position of the layout, whether such a term reads it."""
        marks = np.zeros(self.layout.size, bool)
        for instances in (i for part, _ in self.evaluated(self.region.origin) for i in part.terms if i.term.varies):
            for slot in range(len(instances.elements)):
                marks[self.layout.positions_of(instances, slot)] = True
            for name in (name for kinds in instances.sums for summands in kinds for name in summands.variables):
                marks[self.layout.positions[name]] = True
        return marks

    def choice(self, is_soft: bool) -> Choice:
        return dataclasses.replace(super().choice(is_soft), has_fixed_labels=not self.is_coupled)

    def within(self, region: Region) -> Self:
        return dataclasses.replace(self, region=region)

    def discrete_problem(
        self, layout: Layout, cache: Cache, parts: Sequence[tuple[Evaluated, float]]
    ) -> DiscreteProblem:
        """A problem over the discrete variables alone, which the plan for those solves."""
        return DiscreteProblem(self.discrete_plan, layout, cache, parts)

    def reduced(self, problem: DiscreteProblem, beta: float, differentiable: bool) -> Outcome:
        """This query's soft minimum over the discrete variables of a problem."""
        return problem.solver.reduce(self.over, beta, differentiable, self.bound)

    def evaluated(self, points: Array) -> list[tuple[Evaluated, float]]:
        """The tables of the energy and of each cost at these points, each with its multiple."""
        check_cancelled()  # every search and integral over real variables comes through here
        arrays = self.variables.arrays(points)
        return [(self._defined(part.at(points.shape[1], arrays), points), scale) for part, scale in self.parts]

    def relative(self, points: Array) -> list[tuple[Evaluated, float]]:
        """The tables at these points, less the offsets."""
        batch, found = self.space.batch, []
        offsets = np.zeros(batch.count)
        for part, scale in self.evaluated(points):
            tables = list(part.tables)
            for number, (instances, table) in enumerate(zip(part.terms, part.tables, strict=True)):
                if instances.term.varies or not table.values.size:
                    continue
                if self.only_real_terms:
                    tables[number] = Table(ops.zeros(table.values, table.values.shape), table.weights)
                elif table.weights is None:
                    rows = table.values.reshape(1 if instances.term.shared else len(table.values), -1)
                    least = to_host(rows.min(1))
                    least = np.where(np.isfinite(least), least, 0)
                    tables[number] = Table((rows - batch.real(least[:, None])).reshape(table.values.shape))
                    each = np.broadcast_to(least, instances.samples.shape)
                    offsets += scale * np.bincount(instances.samples, each, batch.count)
            found.append((dataclasses.replace(part, tables=tables), scale))
        self._offsets = offsets
        return found

    def _defined(self, part: Evaluated, points: Array) -> Evaluated:
        """Replaces NaN by inf at points on a bound, where a factor such as y log(y) may have no value."""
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

    def evaluate(self, points: Array, has_slopes: bool) -> tuple[Array, Array | None]:
        quick = self.parts[0][0].quick if [scale for _, scale in self.parts] == [1] else None
        slopes = np.empty(points.shape) if has_slopes else None
        if quick is None or (values := quick(points, slopes)) is None:
            return super().evaluate(points, has_slopes)
        if self.region.side:
            values = np.where(self.region.excludes(points), np.inf, values)
        if slopes is not None and (is_forbidden := values == np.inf).any():
            slopes[is_forbidden[self.space.segment_ids]] = 0
        return values, slopes

    def runs_of(self, points: Array) -> list[slice]:
        return super().runs_of(points) if self.held is None else [slice(None)]

    def slopes_of(self, cotangents: Cotangents, count: int) -> Array:
        slopes = np.zeros((len(self.space.segment_ids), count))
        for part, arrays in cotangents:
            if part.source.points:
                gradients = part.backward(None, *arrays)
                self.variables.add_arrays(slopes, dict(zip(part.source.points, gradients, strict=True)))
        return slopes

    def located(self, instances: Instances, samples: Array | None = None) -> list[Array]:
        """For each real variable of a term, the element that each instance reads, as an index into a point.

        If the term was evaluated for only some `samples`, its instances count among those.
        """
        pairs, names = zip(instances.term.variables, instances.elements, strict=False), self.variables.fields
        of_instance = instances.samples if samples is None else samples[instances.samples]
        return [self.variables.locate(name, of_instance, at).ravel() for name, at in pairs if name in names]

    def distinct_hessians(self, form: ClosedForm) -> tuple[Array, Array]:
        if form.inputs is None:
            return super().distinct_hessians(form)
        batch = self.space.batch
        fields = map(batch.vocabulary.schema.field, form.inputs)
        arrays = [(to_host(batch.column(field.name)), batch.data.starts(field.outer)) for field in fields]
        arrays += [] if self.region.is_free.all() else [(self.region.is_free, self.space.starts)]
        return _equal_samples(batch.count, list(batch.data.sizes.values()), arrays)

    def coefficients(self, source: Tables, samples: Array | None = None) -> Coefficients:
        if not source.terms:
            return Coefficients(np.zeros(0), list, np.zeros(0, np.int64), lambda _: [])
        part = self.parts[0][0].related(source, samples)
        values = [to_host(table.values) for table in part.tables]

        def cotangents(gradient: Array) -> Cotangents:
            pieces = np.split(gradient, np.cumsum([table.size for table in values]))
            return [(part, [self.space.batch.real(g.reshape(t.shape)) for g, t in zip(pieces, values, strict=False)])]

        def locate() -> list[Array]:
            return [joined(slot) for slot in zip(*(self.located(term, samples) for term in part.terms), strict=True)]

        return Coefficients(
            joined(values).astype(np.float64, copy=False), locate, joined(jacobian_rows(part)), cotangents
        )


def _equal_samples(count: int, numbers: Sequence[Array], arrays: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The first sample of each class of equal ones, in rising order, and each sample's class.

    The `numbers` are [samples]. Each of the `arrays` has the rows of all samples, and where each sample's start.
    """
    keys = [values.tolist() for values in numbers if (values != values[0]).any()]
    for rows, starts in arrays:
        whole, bounds = rows.tobytes(), starts * (rows.nbytes // max(len(rows), 1))
        keys.append([whole[start:stop] for start, stop in itertools.pairwise(bounds.tolist())])
    if not keys:
        return np.zeros(1, np.int64), np.zeros(count, np.int64)
    seen: dict[Any, int] = {}
    firsts = [seen.setdefault(key, sample) for sample, key in enumerate(zip(*keys, strict=True))]
    return np.unique(firsts, return_inverse=True)


def zero_cotangents(table: Table) -> list[Array]:
    """A cotangent of zeros for the table's values, and for its weights if it has any."""
    return [ops.zeros(array, array.shape) for array in (table.values, table.weights) if array is not None]


def discrete_terms(surface: JointSurface) -> list[tuple[Evaluated, float]]:
    """The terms that read no real variable."""

    def without_reals(part: Evaluated) -> Evaluated:
        kept = [number for number, term in enumerate(part.source.terms) if not term.varies]
        if (key := ("without reals", part.source)) not in surface.kept:
            terms = tuple(part.source.terms[number] for number in kept)
            surface.kept[key] = Tables(terms, no_stage, part.source.unfit_for)

        def backward(gradient: Any, *cotangents: Array) -> list[Array]:
            given, padded = iter(cotangents), []
            for term, table in zip(part.source.terms, part.tables, strict=True):
                padded += [zeros if term.varies else next(given) for zeros in zero_cotangents(table)]
            return part.backward(gradient, *padded)

        return Evaluated(surface.kept[key], [part.terms[n] for n in kept], [part.tables[n] for n in kept], backward)

    return [(without_reals(part), scale) for part, scale in surface.evaluated(surface.region.origin)]


def jacobian_rows(part: Evaluated) -> list[Array]:
    """For each table of a Jacobian, a key for each entry's row: an instance of a square, kink or constraint."""
    return [i.elements[-1].ravel() * _MOST_SUMMANDS + i.term.part_of for i in part.terms if i.term.part_of is not None]


def joined(arrays: Sequence[Array]) -> Array:
    """The arrays, flattened and concatenated. There may be none."""
    return np.concatenate([np.zeros(0, np.int64), *(np.ravel(array) for array in arrays)])


class _Summed:
    """The `Reading` of a surface with no discrete variables: the sum of each sample's instances at each point."""

    def __init__(self, surface: JointSurface, points: Array) -> None:
        self._batch, self._parts = surface.space.batch, surface.relative(points)
        self.values = np.zeros((self._batch.count, points.shape[1]))
        for part, scale in self._parts:
            for instances, table in zip(part.terms, part.tables, strict=True):
                if (key := (id(instances.samples), "counts")) not in surface.kept:
                    surface.kept[key] = np.bincount(instances.samples, minlength=self._batch.count), instances.samples
                counts, energies = surface.kept[key][0], to_host(table.values).astype(np.float64, copy=False)
                energies = energies if scale == 1 else scale * energies
                if instances.term.shared:
                    energies = ops.times(counts, energies)
                elif len(energies) != len(counts) or not counts.all():
                    energies = ops.segment_sum(energies, counts)
                self.values += energies if energies.ndim == 2 else energies[:, None]
        if not self.values.min(initial=0) > -np.inf:
            for part, scale in self._parts:
                diagnostics.require_energies(surface.layout, part.terms, [table.scaled(scale) for table in part.tables])

    def cotangents(self, weights: Array) -> Cotangents:
        cotangents = []
        for part, scale in self._parts:
            scaled = scale * np.where(self.values < np.inf, weights, 0)
            by_sample = scaled.sum(1)
            rows = [(scaled if i.term.varies else by_sample).take(i.samples, 0) for i in part.terms]
            rows = [
                row.sum() if instances.term.shared else row for instances, row in zip(part.terms, rows, strict=True)
            ]
            cotangents.append((part, list(map(self._batch.real, rows))))
        return cotangents


def joint_of(surface: Surface) -> JointSurface:
    """The joint surface that this one is a part of, or itself."""
    assert isinstance(surface.whole, JointSurface)
    return surface.whole


class Eliminated:
    """The `Reading` of a surface with discrete variables, which it minimises or sums out at each point.

    Each point gets a copy of each sample's discrete graph, and one discrete `problem` solves them all together.
    `outcome` is for all samples at the first point, then all at the second, and so on. `values` is the same as
    [samples, points]. Both lack the surface's offsets.
    """

    def __init__(self, surface: JointSurface, points: Array, differentiable: bool) -> None:
        self._parts, self._count, samples = surface.relative(points), points.shape[1], surface.space.batch.count
        if (key := ("copies", self._count)) not in surface.kept:
            surface.kept[key] = surface.layout.repeated(self._count), {}
            surface.kept[key][0].given = np.tile(surface.layout.given, self._count)
        layout, assemblies = surface.kept[key]
        copies = [(self._copied(part, samples, assemblies), scale) for part, scale in self._parts]
        self.problem = surface.discrete_problem(layout, assemblies, copies)
        if surface.held is None:
            self.outcome = surface.reduced(self.problem, surface.beta, differentiable)
        else:
            self.outcome = self.problem.solver.score(surface.held.T.reshape(layout.size))
        self.values = self.outcome.values.reshape(self._count, samples).T

    def _copied(self, part: Evaluated, samples: int, kept: dict[Any, Any]) -> Evaluated:
        """The part's tables for the copies: the axis of points is folded into that of the instances."""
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

    def cotangents(self, weights: Array, outcome: Outcome | None = None) -> Cotangents:
        """The tables' cotangents for the values [samples, points], each times its weight."""
        self.problem.solver.backward(outcome or self.outcome, weights.T.reshape(-1))
        found = []
        for (part, _), (_, cotangents) in zip(self._parts, self.problem.table_gradients(), strict=True):
            arrays, folded = iter(cotangents), list[Array]()
            for term in part.source.terms:
                cotangent = next(arrays)
                if not term.shared:
                    cotangent = self._by_point(cotangent)
                    cotangent = np.moveaxis(cotangent, 0, 1) if term.varies else cotangent.sum(0)
                folded += [cotangent, self._by_point(next(arrays)).sum(0)] if term.weighted else [cotangent]
            found.append((part, folded))
        return found

    def _by_point(self, rows: Array) -> Array:
        return rows.reshape(self._count, len(rows) // self._count, *rows.shape[1:])


def _tiled(rows: Array, count: int) -> Array:
    copies: Array = module_of(rows).broadcast_to(rows, (count, *rows.shape))
    return copies.reshape(count * len(rows), *rows.shape[1:])


def _repeated(instances: Instances, count: int, samples: int) -> Instances:
    """The instances in `count` copies of a batch that has this many samples."""

    def shifted(numbers: Array, step: int) -> Array:
        return np.add.outer(np.arange(count) * step, numbers).reshape(-1)

    def tiled(arrays: Sequence[Array]) -> list[Array]:
        return [_tiled(array, count) for array in arrays]

    sums = [
        [
            Summands(
                s.variables, shifted(s.instances, len(instances.samples)), tiled(s.elements), _tiled(s.table, count)
            )
            for s in kinds
        ]
        for kinds in instances.sums
    ]
    return Instances(instances.term, shifted(instances.samples, samples), tiled(instances.elements), sums)
