"""The energy of the real variables once the discrete ones are fixed, for all such settings at once.

- An *element* is one number of a real variable, and a *point* gives a value to each: points are [elements, points].
- A *surface* is an energy as a function of real elements alone. The *joint* surface has all those of each sample.
- A *group* is a set of real elements that factors connect. Given the discrete variables, groups are independent.
- A *case* of a group is one configuration of the discrete variables that share a factor with it. A mixture is one
  group, with a case for each component.
- A case's *column* is its number within its group.
- A term's table has a row for each instance of the term. Its `Picks` list, for each row and each case of that row's
  group, the entry that the case's labels select.

`CaseSurface` presents each case as a sample of its own, so any method can minimise or integrate all cases together.
"""

import copy
import dataclasses
import math
from typing import Self

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference import diagnostics
from ebmdsl.inference.continuous.choice import Choice
from ebmdsl.inference.continuous.groups import Groups, Picks
from ebmdsl.inference.continuous.joint import JointSurface, jacobian_rows, joined, zero_cotangents
from ebmdsl.inference.continuous.space import Region
from ebmdsl.inference.continuous.surface import MOST_POINTS, Coefficients, Reading, Surface
from ebmdsl.inference.layout import Instances, Table
from ebmdsl.inference.problem import Cache
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import Tables


class Cases:
    """The indices that map between the joint surface and the cases. No parameter affects them.

    Groups share no free element, so one point of the joint surface can stand for one case of every group. Evaluating
    all cases thus takes one such point for each column.

    Attributes:
    - `space`: has a sample for each case, whose elements are copies of its group's.
    - `columns`: the most cases that any group has.
    - `originals` [copies]: the element of the joint surface that each is a copy of.
    - `element_columns` [copies]: the column of each copy's case.
    - `picks`: those of each term that reads real variables.
    - `kept`: the cache of the surface of the cases.
    """

    def __init__(self, surface: JointSurface, groups: Groups) -> None:
        self.groups, self.columns = groups, int(groups.counts.max(initial=1))
        self.kept: Cache = {}
        case_sizes, group_firsts = groups.sizes[groups.of_case], ops.firsts(groups.sizes)
        self.originals = groups.members[np.repeat(group_firsts[groups.of_case], case_sizes) + ops.ordinals(case_sizes)]
        self.space = surface.space.copies(self.originals, case_sizes, groups.samples[groups.of_case])
        self.element_columns = ops.ordinals(groups.counts)[self.space.segment_ids]
        self._ranks = np.zeros(len(groups.of_element), np.int64)  # of each element within its group
        self._ranks[groups.members] = ops.ordinals(groups.sizes)
        layout, terms = surface.layout, [instances for part in groups.terms for instances in part]
        self.picks = [
            groups.picks(
                of_instance,
                [layout.positions_of(instances, slot) for slot in range(len(instances.elements))],
                [layout.widths[name] for name in instances.term.variables],
            )
            for instances, of_instance in zip(terms, groups.of_instance, strict=True)
        ]
        # For each term: the order that sorts its picks by case, and how many picks each case has.
        self._orders = [np.argsort(picks.cases, kind="stable") for picks in self.picks]
        self._counts = [np.bincount(picks.cases, minlength=len(case_sizes)) for picks in self.picks]

    def total(self, term: int, picked: Array) -> Array:
        """Sums the values `picked` [picks, points] of term number `term` by case, to [cases, points]."""
        return ops.segment_sum(picked[self._orders[term]], self._counts[term])

    def copy_of(self, elements: Array, cases: Array) -> Array:
        """For each joint element and case, the index of its copy in `space`; -1 if it is not in that case's group."""
        is_member = self.groups.of_element[elements] == self.groups.of_case[cases]
        return np.where(is_member, self.space.starts[cases] + self._ranks[elements], -1)


class CaseSurface(Surface):
    """A surface with a sample for each case: the sum of the terms that read real variables, at the case's labels.

    `parts` are the energy and any costs, each with its multiple. `beta` is the inverse temperature.
    """

    def __init__(self, joint: JointSurface, cases: Cases) -> None:
        self._joint, self.cases, self.parts, self.beta = joint, cases, joint.parts, joint.beta
        self.kept = cases.kept
        # NaN marks an element as free. `side` may keep only points at least `epsilon` from the labels, or the rest.
        free = np.full(len(cases.originals), np.nan)
        self.region = Region(cases.space, free, joint.region.side, joint.region.epsilon)

    @property
    def whole(self) -> JointSurface:
        return self._joint

    @property
    def originals(self) -> Array:
        return np.asarray(self.cases.originals)

    @property
    def offsets(self) -> Array:
        return np.zeros(len(self.space.sizes))

    @property
    def most_points(self) -> int:
        return max(1, MOST_POINTS // self.cases.columns)

    def choice(self, is_soft: bool) -> Choice:
        return dataclasses.replace(super().choice(is_soft), is_whole=False)

    def within(self, region: Region) -> Self:
        surface = copy.copy(self)
        surface.region = region
        return surface

    def read(self, points: Array, differentiable: bool = False) -> Reading:
        return _Picked(self, points)

    def slopes_of(self, cotangents: Cotangents, count: int) -> Array:
        """The gradient [copies, count]: each copy takes that of its original, in its case's column."""
        cases = self.cases
        slopes = self._joint.slopes_of(cotangents, cases.columns * count).reshape(-1, cases.columns, count)
        return np.asarray(slopes[cases.originals, cases.element_columns])

    def coefficients(self, source: Tables, samples: Array | None = None) -> Coefficients:
        """The numbers of a closed form, such as the multiple of each product of two elements, in every case.

        Each table of `source` has a row for each coefficient, and an axis for each discrete variable that it reads.
        """
        assert samples is None
        joint, cases = self._joint, self.cases
        part = joint.parts[0][0].related(source)  # evaluates `source` with the energy's data and parameters
        tables, all_picks, places, elements = [to_host(table.values) for table in part.tables], [], [], []
        for instances, table in zip(part.terms, tables, strict=True):
            # For each real variable of the term, the element that each row reads. The discrete variables follow those.
            real_elements, widths = joint.located(instances), table.shape[instances.samples.ndim :]
            discrete_slots = range(len(real_elements), len(instances.term.variables))
            positions = [joint.layout.positions_of(instances, slot).ravel() for slot in discrete_slots]
            picks = cases.groups.picks(ops.gather(cases.groups.of_element, real_elements[0]), positions, widths)
            all_picks.append(picks)
            places.append(picks.rows * math.prod(widths) + picks.labels)  # indices into the flattened table
            elements.append([cases.copy_of(of_slot[picks.rows], picks.cases) for of_slot in real_elements])

        def cotangents(gradient: Array) -> Cotangents:
            pieces = zip(tables, places, np.split(gradient, np.cumsum([len(at) for at in places])), strict=False)
            return [
                (part, [joint.space.batch.real(np.bincount(at, g, t.size).reshape(t.shape)) for t, at, g in pieces])
            ]

        values = joined([table.ravel()[at] for table, at in zip(tables, places, strict=True)]).astype(np.float64)
        # Only a Jacobian has rows. Each case needs its own, so renumber them from 0 and pair them with the case.
        pairs = zip(jacobian_rows(part), all_picks, strict=False)
        rows = np.unique(joined([numbers[picks.rows] for numbers, picks in pairs]), return_inverse=True)[1]
        rows = rows * len(cases.space.sizes) + joined([picks.cases for picks in all_picks])[: len(rows)]
        return Coefficients(values, lambda: [joined(slot) for slot in zip(*elements, strict=True)], rows, cotangents)


class _Picked:
    """The values [cases, points] of a `CaseSurface`, picked from the joint surface's tables."""

    def __init__(self, surface: CaseSurface, points: Array) -> None:
        joint, cases, count = surface.whole, surface.cases, points.shape[1]
        self._batch, self._cases, self._count = joint.space.batch, cases, count
        # Gather the cases' points into joint ones, [joint elements, columns, points].
        joint_points = np.repeat(joint.region.origin[:, None], count, 2)
        # A group with fewer cases than columns repeats its first, where its factors are known to be defined.
        joint_points[cases.originals[cases.element_columns == 0], 0] = points[cases.element_columns == 0]
        joint_points = np.repeat(joint_points, cases.columns, 1)
        joint_points[cases.originals, cases.element_columns] = points
        self._parts = joint.evaluated(joint_points.reshape(len(joint_points), cases.columns * count))
        self.values = np.zeros((len(cases.space.sizes), count))
        varying = [
            (instances, table, scale)
            for part, scale in self._parts
            for instances, table in zip(part.terms, part.tables, strict=True)
            if instances.term.varies
        ]
        for number, ((instances, table, scale), picks) in enumerate(zip(varying, cases.picks, strict=True)):
            entries = self._by_column(to_host(table.values))[picks.rows, picks.columns, :, picks.labels]
            entries = scale * entries.astype(np.float64)
            picked = Instances(instances.term, instances.samples[picks.rows], [])
            diagnostics.require_energies(joint.layout, [picked], [Table(entries)])
            self.values += cases.total(number, entries)
        if surface.region.side:  # only points far from the labels count, or only those near
            self.values = np.where(surface.region.excludes(points), np.inf, self.values)

    def _by_column(self, table: Array) -> Array:
        """Reshapes a table that was evaluated at the joint points to [instances, columns, points, flat labels]."""
        return table.reshape(len(table), self._cases.columns, self._count, math.prod(table.shape[2:]))

    def cotangents(self, weights: Array) -> Cotangents:
        """Each table's gradient, for the sum of the values times `weights` [cases, points]."""
        weights, all_picks, found = np.where(self.values < np.inf, weights, 0), iter(self._cases.picks), []
        for part, scale in self._parts:
            arrays = []
            for instances, table in zip(part.terms, part.tables, strict=True):
                if instances.term.varies:
                    arrays.append(self._scattered(next(all_picks), scale * weights, table.values.shape))
                else:
                    arrays += zero_cotangents(table)
            found.append((part, arrays))
        return found

    def _scattered(self, picks: Picks, weights: Array, shape: tuple[int, ...]) -> Array:
        """A table of this shape, with each case's weights at the entries that it picked and 0 elsewhere."""
        cotangent = np.zeros(shape, self._batch.dtype)
        self._by_column(cotangent)[picks.rows, picks.columns, :, picks.labels] = weights[picks.cases]
        return self._batch.real(cotangent)
