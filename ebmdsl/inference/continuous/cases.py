"""The energy of each case of each group, as a surface with no discrete variables; see groups.py."""

import copy
import math
from typing import Self

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference import diagnostics
from ebmdsl.inference.continuous.groups import Groups, Picks
from ebmdsl.inference.continuous.joint import JointSurface, jacobian_rows, joined, zero_cotangents
from ebmdsl.inference.continuous.space import Region
from ebmdsl.inference.continuous.surface import MOST_POINTS, Coefficients, Reading, Surface
from ebmdsl.inference.layout import Instances, Table
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import Tables


class Cases:
    """A space in which each case is a sample, with a copy of its group's elements. No parameter affects it.

    Groups share no free element, so one point of the joint surface can stand for one case of every group.
    """

    def __init__(self, surface: JointSurface, groups: Groups) -> None:
        self.groups, self.columns = groups, int(groups.counts.max(initial=1))
        sizes, firsts = groups.sizes[groups.of_case], ops.firsts(groups.sizes)
        self.originals = groups.members[np.repeat(firsts[groups.of_case], sizes) + ops.ordinals(sizes)]
        self.space = surface.space.copies(self.originals, sizes, groups.samples[groups.of_case])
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
        self._orders = [np.argsort(picks.cases, kind="stable") for picks in self.picks]
        self._counts = [np.bincount(picks.cases, minlength=len(sizes)) for picks in self.picks]

    def total(self, term: int, picked: Array) -> Array:
        """For each case, the sum of the rows that were picked for it from this term's table."""
        return ops.segment_sum(picked[self._orders[term]], self._counts[term])

    def copy_of(self, elements: Array, cases: Array) -> Array:
        """Where these elements of the joint surface are in these cases; -1 if they are not."""
        is_member = self.groups.of_element[elements] == self.groups.of_case[cases]
        return np.where(is_member, self.space.starts[cases] + self._ranks[elements], -1)


class CaseSurface(Surface):
    """The terms that read real variables, in each case."""

    def __init__(self, joint: JointSurface, cases: Cases) -> None:
        self._joint, self.cases, self.parts, self.beta = joint, cases, joint.parts, joint.beta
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

    def within(self, region: Region) -> Self:
        surface = copy.copy(self)
        surface.region = region
        return surface

    def read(self, points: Array, differentiable: bool = False) -> Reading:
        return _Picked(self, points)

    def slopes_of(self, cotangents: Cotangents, count: int) -> Array:
        cases = self.cases
        slopes = self._joint.slopes_of(cotangents, cases.columns * count).reshape(-1, cases.columns, count)
        return np.asarray(slopes[cases.originals, cases.element_columns])

    def coefficients(self, source: Tables) -> Coefficients:
        joint, cases = self._joint, self.cases
        part = joint.parts[0][0].related(source)
        tables, all_picks, places, elements = [to_host(table.values) for table in part.tables], [], [], []
        for instances, table in zip(part.terms, tables, strict=True):
            ends, widths = joint.located(instances), table.shape[instances.samples.ndim :]
            slots = range(len(ends), len(instances.term.variables))
            positions = [joint.layout.positions_of(instances, slot).ravel() for slot in slots]
            picks = cases.groups.picks(ops.gather(cases.groups.of_element, ends[0]), positions, widths)
            all_picks.append(picks)
            places.append(picks.rows * math.prod(widths) + picks.labels)
            elements.append([cases.copy_of(end[picks.rows], picks.cases) for end in ends])

        def cotangents(gradient: Array) -> Cotangents:
            pieces = zip(tables, places, np.split(gradient, np.cumsum([len(at) for at in places])), strict=False)
            return [
                (part, [joint.space.batch.real(np.bincount(at, g, t.size).reshape(t.shape)) for t, at, g in pieces])
            ]

        values = joined([table.ravel()[at] for table, at in zip(tables, places, strict=True)]).astype(np.float64)
        pairs = zip(jacobian_rows(part), all_picks, strict=False)
        rows = np.unique(joined([numbers[picks.rows] for numbers, picks in pairs]), return_inverse=True)[1]
        rows = rows * len(cases.space.sizes) + joined([picks.cases for picks in all_picks])[: len(rows)]
        return Coefficients(values, [joined(slot) for slot in zip(*elements, strict=True)], rows, cotangents)


class _Picked:
    """A `Reading`: the joint surface's tables at a point for each case, from which each case picks its entries."""

    def __init__(self, surface: CaseSurface, points: Array) -> None:
        joint, cases, count = surface.whole, surface.cases, points.shape[1]
        self._batch, self._cases, self._count = joint.space.batch, cases, count
        # A group with fewer cases than others repeats its first, where its factors are known to be defined.
        together = np.repeat(joint.region.origin[:, None], count, 2)
        together[cases.originals[cases.element_columns == 0], 0] = points[cases.element_columns == 0]
        together = np.repeat(together, cases.columns, 1)
        together[cases.originals, cases.element_columns] = points
        self._parts = joint.evaluated(together.reshape(len(together), cases.columns * count))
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
        if surface.region.side:
            self.values = np.where(surface.region.excludes(points), np.inf, self.values)

    def _by_column(self, table: Array) -> Array:
        """[instances, columns, points, labels]"""
        return table.reshape(len(table), self._cases.columns, self._count, math.prod(table.shape[2:]))

    def cotangents(self, weights: Array) -> Cotangents:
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
        cotangent = np.zeros(shape, self._batch.dtype)
        self._by_column(cotangent)[picks.rows, picks.columns, :, picks.labels] = weights[picks.cases]
        return self._batch.real(cotangent)
