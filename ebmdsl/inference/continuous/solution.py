"""The solution of a query on real variables for some samples: its values, gradient, moments and random draws.

A *surface* is the energy as a function of the real *elements*, the single numbers of the real variables. The joint
surface has all of a sample's, and minimises or sums out the discrete variables at each point. Points are [elements,
points], and `segment_ids` has each element's sample. *Cotangents* are gradients for the energy's tables.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.estimate import Estimate
from ebmdsl.inference.continuous.joint import Eliminated, JointSurface, joint_of
from ebmdsl.inference.continuous.langevin import LangevinChains
from ebmdsl.inference.continuous.proposal import Proposal
from ebmdsl.inference.continuous.space import Streams, pick, random_rows
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.tables import Cotangents

_MIXING_STEPS = 30  # Langevin steps that separate the draws that were resampled from one point
# The check of convergence: its chains, and its runs, each tried only while they disagree.
_WATCHED_CHAINS, _WATCHED_STEPS = 16, (100, 300, 1000)


class Solution(abc.ABC):
    """One method's solution. Its arrays cover all samples of the surface, but are valid only for the `chosen` ones."""

    chosen: Array  # bool [samples]

    @abc.abstractmethod
    def outcome(self) -> Outcome:
        """The values, the discrete labels and how exact they are; without pullbacks or real values."""

    @abc.abstractmethod
    def best_point(self) -> Array:
        """The point of the minimum, [elements, 1]."""

    @abc.abstractmethod
    def pull_back(self, weights: Array, found: list[Any]) -> None:
        """Appends the `Cotangents` for the gradient of the values, each times its weight."""

    @abc.abstractmethod
    def moments(self) -> Array:
        """Each element's mean and variance, [elements, 2]."""

    @abc.abstractmethod
    def label_marginals(self) -> dict[str, Array]:
        """For each discrete variable, a row for each element; it may be padded."""

    @abc.abstractmethod
    def covariance(self, sample: int) -> Array:
        """The matrix over one sample's elements."""

    @abc.abstractmethod
    def draws(self, streams: Streams, count: int, checks: bool) -> tuple[Array, Array]:
        """Random points [elements, count], and whether each sample's have converged. Markov chains can show that only
        if `checks` is set."""


class WeightedPoints(Solution):
    """A solution from an `Estimate`: weighted points, or a mean with a distribution in closed form (its `spread`)."""

    def __init__(self, surface: Surface, estimate: Estimate) -> None:
        self._surface, self._estimate, self.chosen = surface, estimate, estimate.chosen

    def outcome(self) -> Outcome:
        surface, estimate = self._surface, self._estimate
        values, exact = estimate.values + surface.offsets, np.full(len(self.chosen), not estimate.method)
        labels, converged = np.zeros(joint_of(surface).layout.size, np.int32), estimate.converged
        methods = {estimate.method} if estimate.method else set()
        is_discrete = isinstance(surface, JointSurface) and surface.layout.fields
        if is_discrete and (surface.beta == math.inf or joint_of(surface).approximations):
            discrete = Eliminated(joint_of(surface), self.best_point(), False).outcome
            labels, exact, converged = discrete.labels, exact & discrete.exact, converged & discrete.converged
            methods |= joint_of(surface).approximations | discrete.approximations
        return Outcome(values, labels, np.where(exact, values, -np.inf), exact, converged, methods)

    def best_point(self) -> Array:
        return pick(self._estimate.points, self._estimate.weights.argmax(1)[:, None], self._surface.space.segment_ids)

    def pull_back(self, weights: Array, found: list[Any]) -> None:
        surface, estimate = self._surface, self._estimate
        if not (weights := np.where(self.chosen & (estimate.values < np.inf), weights, 0)).any():
            return
        if estimate.is_root:
            found.append(_of_constant_terms(surface.read(surface.region.origin, True).cotangents(weights[:, None])))
        else:
            found.append(
                pair
                for run in surface.runs_of(estimate.points)
                for pair in surface.read(estimate.points[:, run], True).cotangents(
                    weights[:, None] * estimate.weights[:, run]
                )
            )
        if estimate.spread and (form := surface.choice(is_soft=True).form) and form.has_gradient:
            found.append(estimate.spread.cotangents(weights))

    def moments(self) -> Array:
        estimate = self._estimate
        if estimate.spread:  # which has a single point
            return np.column_stack([estimate.points, estimate.spread.variances()])
        weights, first = estimate.weights[self._surface.space.segment_ids], estimate.points[:, :1]
        mean = first + (weights * (estimate.points - first)).sum(1, keepdims=True)
        variance = (weights * (estimate.points - mean) ** 2).sum(1)
        return np.column_stack([mean, variance])

    def label_marginals(self) -> dict[str, Array]:
        joint, estimate, found = joint_of(self._surface), self._estimate, dict[str, Array]()
        for run in joint.runs_of(estimate.points):
            reading, weights = Eliminated(joint, estimate.points[:, run], True), estimate.weights[:, run]
            for name, rows in reading.problem.solver.marginals(reading.outcome).items():
                segment_ids = ops.segment_ids(joint.layout.batch.data.counts(joint.layout.fields[name].shape))
                by_point = to_host(rows).reshape(weights.shape[1], len(segment_ids), rows.shape[1])
                found[name] = found.get(name, 0) + np.einsum("pev,ep->ev", by_point, weights[segment_ids])
        return found

    def covariance(self, sample: int) -> Array:
        estimate = self._estimate
        points, weights = (
            estimate.points[slice(*self._surface.space.starts[sample : sample + 2])],
            estimate.weights[sample],
        )
        offsets = points - points[:, :1]
        offsets -= (offsets @ weights)[:, None]
        return np.asarray(
            (offsets * weights) @ offsets.T + (estimate.spread.covariance(sample) if estimate.spread else 0)
        )

    def draws(self, streams: Streams, count: int, checks: bool) -> tuple[Array, Array]:
        surface, estimate, space = self._surface, self._estimate, self._surface.space
        if estimate.spread or not (self.chosen & (surface.region.dimensions > 0)).any():
            offsets = estimate.spread.offsets(streams, count) if estimate.spread else np.zeros(count)
            return estimate.points + offsets, estimate.converged
        totals = estimate.weights.cumsum(1)
        uniforms = random_rows(space.samples, streams, "random", count) * totals[:, -1:]
        columns = np.array([np.searchsorted(*pair) for pair in zip(totals, uniforms, strict=True)])
        proposal = estimate.proposal or Proposal.of_widths(surface.region, np.sqrt(self.moments()[:, 1:]) + 1e-150)
        walkers = LangevinChains(
            surface, pick(estimate.points, columns, space.segment_ids), streams, np.ones(len(totals)), proposal
        )
        walkers.run(_MIXING_STEPS, tunes=True).run(_MIXING_STEPS)
        if not (checks and estimate.proposal):
            return walkers.points, estimate.converged
        # The check needs scattered starts. Resampling by weight could give all chains the same one.
        watched = np.unique(np.linspace(0, estimate.points.shape[1] - 1, _WATCHED_CHAINS).astype(np.int64))
        if len(watched) < 2:
            return walkers.points, estimate.converged
        spawned = [stream.spawn(1)[0] for stream in streams]  # so that the length of the runs changes no later draw
        others = LangevinChains(surface, estimate.points[:, watched], spawned, walkers.stride, proposal)
        agreed = ~self.chosen
        for steps in _WATCHED_STEPS:
            if not agreed.all():
                agreed = agreed | others.agree(steps)
        return walkers.points, agreed


def _of_constant_terms(cotangents: Cotangents) -> Cotangents:
    """Those of a surface with no discrete variable, with 0 for each term that reads a real one."""
    return [
        (part, [0 * array if term.varies else array for term, array in zip(part.source.terms, arrays, strict=True)])
        for part, arrays in cotangents
    ]


def combined(surface: Surface, solutions: Sequence[Solution], chosen: Array) -> Outcome:
    """The outcome of solutions that share the chosen samples between them. The others have the value inf."""
    layout, count = joint_of(surface).layout, len(chosen)
    found = Outcome(np.full(count, np.inf), np.zeros(layout.size, np.int32), np.full(count, np.inf), ~chosen, ~chosen)
    for solution in solutions:
        outcome = solution.outcome()
        for name in ("values", "bounds", "exact", "converged"):
            getattr(found, name)[solution.chosen] = getattr(outcome, name)[solution.chosen]
        if not outcome.exact[solution.chosen].all():
            found.approximations |= outcome.approximations
        if isinstance(surface, JointSurface):
            found.labels = np.where(np.repeat(solution.chosen, np.diff(layout.starts)), outcome.labels, found.labels)
    return found


def by_solution(solutions: Sequence[Solution], segment_ids: Array, arrays: Sequence[Array], otherwise: Array) -> Array:
    """Each row from the array of the solution that serves its sample, or else from `otherwise`."""
    for solution, rows in zip(solutions, arrays, strict=True):
        otherwise = rows if solution.chosen.all() else np.where(solution.chosen[segment_ids, None], rows, otherwise)
    return otherwise
