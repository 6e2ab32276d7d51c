"""Variable elimination with the real variables first. Each case of each group is solved on its own, its value becomes
an entry of a table over the group's discrete variables, and the plans for discrete variables do the rest.

- A *group* is a set of real elements that factors connect. Given the discrete variables, groups are independent.
- Its *scope* is the discrete variables that share a factor with it, and a *case* is one configuration of those.
- A *surface* is an energy as a function of real elements alone. The joint one has all those of each sample.
- The surface of the cases has a sample for each case, with *copies* of its group's elements. `originals` maps each copy
  to its element of the joint surface.

Points are [elements, points], and `chosen` is a mask of samples.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.cases import Cases, CaseSurface
from ebmdsl.inference.continuous.estimate import Divergence
from ebmdsl.inference.continuous.groups import Groups, Picks
from ebmdsl.inference.continuous.joint import JointSurface, discrete_terms
from ebmdsl.inference.continuous.solution import Solution, WeightedPoints, by_solution, combined
from ebmdsl.inference.continuous.space import Streams
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.inference.discrete import DiscreteProblem
from ebmdsl.inference.layout import Instances, Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.structures import SPECIALISED
from ebmdsl.inference.tables import Evaluated, no_stage
from ebmdsl.program.options import NEAR_ZERO_BETA
from ebmdsl.program.program import Tables, Term

Solve = Callable[[Surface, Array], list[WeightedPoints]]  # for the chosen samples of a surface


@dataclass(frozen=True)
class _Factor:
    """The groups whose scopes have the same variables, as the instances of one term."""

    instances: Instances
    shape: tuple[int, ...]  # of its table
    picks: Picks  # each case's entry


class Elimination:
    """All that no parameter affects: the cases, and the factors that will stand for the groups.

    It has `served` the samples in which no group has more than `most_cases` cases. `source` describes the factors to
    the discrete plans, and `assemblies` is those plans' cache.
    """

    def __init__(self, surface: JointSurface, most_cases: int) -> None:
        self.groups = Groups(surface, most_cases)
        self.served = self.groups.served
        if self.served.any():
            self.cases, self.factors = Cases(surface, self.groups), _factors(self.groups)
            terms = tuple(factor.instances.term for factor in self.factors)
            is_unary = bool(surface.layout.fields) and all(len(term.variables) < 2 for term in terms)
            self.source = Tables(terms, no_stage, unfit_for=() if is_unary else tuple(SPECIALISED))
        self.assemblies: dict[Any, Any] = {}

    @staticmethod
    def of(surface: JointSurface, is_soft: bool) -> "Elimination":
        """The surface's elimination, from its cache if possible. A closed form allows more cases than a search."""
        sources, region = tuple(part.source for part, _ in surface.parts), surface.region
        most_cases = dataclasses.replace(surface.choice(is_soft), has_fixed_labels=True).most_cases
        key = "elimination", sources, surface.over == "truth", bool(region.side), most_cases
        if key not in surface.kept:
            surface.kept[key] = Elimination(surface, most_cases)
        elimination: Elimination = surface.kept[key]
        return elimination


def solved(surface: JointSurface, chosen: Array, solve: Solve) -> list[Solution]:
    """Solutions for the chosen samples: case by case where that helps, and otherwise on the joint surface."""
    region, is_soft, found = surface.region, surface.beta < math.inf, list[Solution]()
    helps = chosen & (region.dimensions > 0 if surface.is_coupled else surface.choice(is_soft).gains_from_groups)
    if helps.any():
        elimination = Elimination.of(surface, is_soft)
        if (helps := helps & elimination.served & (elimination.groups.is_split | surface.is_coupled)).any():
            found.append(Conditioned(surface, elimination, helps, solve, surface.beta))
    return [*found, *(solve(surface, chosen & ~helps) if (chosen & ~helps).any() else ())]


def _factors(groups: Groups) -> list[_Factor]:
    """A factor for each sequence of variable names that is the scope of some groups."""
    layout, names = groups.layout, list(groups.layout.fields)
    fields, elements = np.zeros(layout.size, np.int64), np.zeros(layout.size, np.int64)
    for number, name in enumerate(names):
        at = layout.positions[name]
        fields[at], elements[at] = number, ops.ordinals(layout.batch.data.counts(layout.fields[name].shape))
    arities = np.bincount(groups.scope_groups, minlength=len(groups.samples))
    firsts, factors = ops.firsts(arities), []
    for arity in np.unique(arities[groups.counts > 0]).tolist():
        numbers = np.flatnonzero((arities == arity) & (groups.counts > 0))
        scopes = groups.scope_positions[firsts[numbers, None] + np.arange(arity)]
        for signature in np.unique(fields[scopes], axis=0) if arity else [scopes[0]]:
            is_alike = (fields[scopes] == signature).all(1)
            variables, positions = tuple(names[number] for number in signature), list(scopes[is_alike].T)
            term = Term("the factors that read real variables", variables, shared=False)
            instances = Instances(term, groups.samples[numbers[is_alike]], [elements[at] for at in positions])
            widths = [layout.widths[name] for name in variables]
            picks = groups.picks(numbers[is_alike], positions, widths)
            factors.append(_Factor(instances, (len(instances.samples), *widths), picks))
    return factors


class Conditioned(Solution):
    """The solution for the chosen samples that the elimination serves.

    `solve` gives each case its value, and the discrete variables are then summed out at `beta`. `_energies` [cases] are
    those values less the minimum of each group, and `_offsets` [samples] the sums of the minima.
    """

    def __init__(
        self, surface: JointSurface, elimination: Elimination, chosen: Array, solve: Solve, beta: float
    ) -> None:
        self.surface, self.chosen, self._beta = surface, chosen & elimination.served, beta
        self._elimination, self._groups, self._cases = elimination, elimination.groups, elimination.cases
        self._discrete, cases = discrete_terms(surface), CaseSurface(surface, elimination.cases)
        wanted = self.chosen[cases.space.samples]
        try:
            self._solutions = solve(cases, wanted)
        except Divergence:  # which does not matter in a case that other factors forbid
            # At so small a beta, only a forbidden case has the probability 0.
            wanted &= self._probabilities(np.zeros(len(wanted)), NEAR_ZERO_BETA) > 0
            self._solutions = solve(cases, wanted)
        self._inner = inner = combined(cases, self._solutions, wanted)
        self._is_exact, self._has_converged = (
            np.bincount(cases.space.samples, ~flags, len(chosen)) == 0 for flags in (inner.exact, inner.converged)
        )
        # The tables hold only differences, which keeps their digits in float32.
        least = ops.segment_min(inner.values, self._groups.counts)
        least = np.where(np.isfinite(least) & self.chosen[self._groups.samples], least, 0)
        self._energies = np.where(self.chosen[cases.space.samples], inner.values - least[self._groups.of_case], 0)
        self._offsets = np.bincount(self._groups.samples, least, len(chosen))

    def problem(self, energies: Array | None = None, layout: Layout | None = None) -> DiscreteProblem:
        """Over the discrete variables alone; by default, with the energies that the cases have."""
        elimination, tables = self._elimination, []
        for factor in elimination.factors:
            table = np.zeros((factor.shape[0], math.prod(factor.shape[1:])))
            picks = factor.picks
            table[picks.rows, picks.labels] = (self._energies if energies is None else energies)[picks.cases]
            tables.append(Table(self.surface.space.batch.real(table.reshape(factor.shape))))
        terms = [factor.instances for factor in elimination.factors]
        parts = [*self._discrete, (Evaluated(elimination.source, terms, tables, no_stage), 1.0)]
        return self.surface.discrete_problem(
            layout or self.surface.layout, {} if layout else elimination.assemblies, parts
        )

    def _by_case(self, cotangents: Sequence[Array]) -> Array:
        """Each case's entry in the gradients of the factors' tables."""
        found = np.zeros(len(self._groups.of_case))
        for factor, cotangent in zip(self._elimination.factors, cotangents, strict=True):
            picks = factor.picks
            found[picks.cases] = to_host(cotangent).reshape(factor.shape[0], -1)[picks.rows, picks.labels]
        return found

    def _probabilities(self, energies: Array, beta: float) -> Array:
        """Of each case, if the cases have these energies."""
        problem = self.problem(energies)
        problem.backward(self.surface.reduced(problem, beta, True), self.chosen * 1.0)
        return self._by_case(problem.table_gradients()[-1][1])

    @functools.cached_property
    def _solved(self) -> Outcome:
        return self.surface.reduced(self.problem(), self._beta, False)

    def _completed(self, outcome: Outcome) -> Outcome:
        """An outcome of the discrete problem, with the offsets added and the cases' approximations recorded."""
        exact, converged = outcome.exact & self._is_exact, outcome.converged & self._has_converged
        values = np.where(self.chosen, outcome.values + self._offsets, np.inf)
        bounds = np.where(self._is_exact, outcome.bounds + self._offsets, -np.inf)
        methods = outcome.approximations | self._inner.approximations
        return Outcome(values, outcome.labels, bounds, exact, converged, methods)

    def outcome(self) -> Outcome:
        return self._completed(self._solved)

    def answer(self, outcome: Outcome) -> Outcome:
        """A configuration that `problem` gave, with its whole energy and its best real values."""
        answer = self._completed(outcome)
        answer.reals = self.surface.variables.by_name(self._point_at(outcome.labels, self._case_points)[:, 0])
        return answer

    def _point_at(self, labels: Array, points: Array) -> Array:
        """The joint point that takes each group's elements from its case in this configuration."""
        is_taken = np.zeros(len(self._groups.of_case), bool)
        is_taken[self._groups.cases_at(labels)[self._groups.counts > 0]] = True
        point, is_taken = self.surface.region.origin.copy(), is_taken[self._cases.space.segment_ids]
        point[self._cases.originals[is_taken]] = points[is_taken]
        return point

    @functools.cached_property
    def _case_points(self) -> Array:
        return self._from_cases([solution.best_point() for solution in self._solutions], 1)

    def _from_cases(self, arrays: Sequence[Array], columns: int) -> Array:
        """Merges an array [copies, columns] from each of the cases' solutions."""
        origin = np.repeat(self.surface.region.origin[self._cases.originals], columns, 1)
        return by_solution(self._solutions, self._cases.space.segment_ids, arrays, origin)

    def best_point(self) -> Array:
        return (
            self._point_at(self._solved.labels, self._case_points)
            if self._beta == math.inf
            else self.surface.region.origin
        )

    def pull_back(self, weights: Array, found: list[Any]) -> None:
        if not (weights := weights * self.chosen).any():
            return
        if self._beta == math.inf:  # one point, in place of one for each case
            found.append(self.surface.read(self.best_point(), True).cotangents(weights[:, None]))
            return
        problem = self.problem()
        problem.backward(self.surface.reduced(problem, self._beta, True), weights)
        *discrete, (_, cotangents) = problem.table_gradients()
        found.append([(part, arrays) for part, arrays in discrete if arrays])
        for solution in self._solutions:
            solution.pull_back(self._by_case(cotangents), found)

    def label_marginals(self) -> dict[str, Array]:
        problem = self.problem()
        return problem.solver.marginals(self.surface.reduced(problem, self._beta, True))

    @functools.cached_property
    def _case_moments(self) -> Array:
        return self._from_cases([solution.moments() for solution in self._solutions], 2)

    def _expected(self, probabilities: Array, by_copy: Array) -> Array:
        """For each free element, the mean over its copies in the cases."""
        groups, segment_ids = self._groups, self._cases.space.segment_ids
        totals = np.bincount(groups.of_case, probabilities, len(groups.samples))  # 1, but for rounding
        shares = probabilities / np.maximum(totals, 1e-300)[groups.of_case]
        return np.bincount(self._cases.originals, shares[segment_ids] * by_copy, len(groups.of_element))

    def moments(self) -> Array:
        probabilities, (means, variances) = self._probabilities(self._energies, self._beta), self._case_moments.T
        region, mean = self.surface.region, self._expected(probabilities, means)
        variance = self._expected(probabilities, variances + (means - mean[self._cases.originals]) ** 2)
        return np.column_stack([np.where(region.is_free, mean, region.fixed), variance])

    def covariance(self, sample: int) -> Array:
        return self._dense_rows[
            slice(*self.surface.space.starts[sample : sample + 2]), : self.surface.space.sizes[sample]
        ]

    @functools.cached_property
    def _dense_rows(self) -> Array:
        """Each element's covariances with those of its sample, by the law of total covariance. The mean of every
        element given a case takes one more pass over the discrete variables, shared by all samples."""
        space, cases, groups = self.surface.space, self._cases, self._groups
        probabilities, ranks = self._probabilities(self._energies, self._beta), ops.ordinals(space.sizes)
        gaps = self._case_moments[:, 0] - self._expected(probabilities, self._case_moments[:, 0])[cases.originals]
        rows = np.zeros((len(space.segment_ids), space.sizes.max(initial=0)))
        # Each turn conditions on one case of every sample.
        turns = ops.ordinals(np.bincount(cases.space.samples))
        for turn in range(turns.max(initial=-1) + 1):
            is_given = (turns == turn) & (probabilities > 0)
            is_excluded = np.isin(groups.of_case, groups.of_case[is_given]) & ~is_given
            given = self._probabilities(np.where(is_excluded, np.inf, self._energies), self._beta)
            shifts = self._expected(given, gaps)
            for solution in self._solutions:
                for case in np.flatnonzero(is_given & solution.chosen).tolist():
                    copies, sample = slice(*cases.space.starts[case : case + 2]), cases.space.samples[case]
                    at, others = cases.originals[copies], shifts[slice(*space.starts[sample : sample + 2])]
                    rows[at, : len(others)] += probabilities[case] * np.outer(gaps[copies], others)
                    rows[np.ix_(at, ranks[at])] += probabilities[case] * solution.covariance(case)
        return rows

    def draws(self, streams: Streams, count: int, checks: bool) -> tuple[Array, Array]:
        configurations = self.problem().solver.draw(self.surface.over, self._beta, count, streams)
        drawn = [solution.draws(streams, count, checks) for solution in self._solutions]
        points = self._from_cases([points for points, _ in drawn], count)
        converged = configurations[0].converged.copy()
        for solution, (_, flags) in zip(self._solutions, drawn, strict=True):
            converged[self._cases.space.samples[solution.chosen & ~flags]] = False
        columns = [self._point_at(draw.labels, points[:, n : n + 1]) for n, draw in enumerate(configurations)]
        return np.hstack(columns), converged
