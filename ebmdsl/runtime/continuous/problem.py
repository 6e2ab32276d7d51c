"""Queries on a block whose model has real variables."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.errors import Diagnostic, PlanError, UsageError
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.kernels.semiring import shares, soft_minimum
from ebmdsl.runtime import blame, ops
from ebmdsl.runtime.continuous import langevin, methods
from ebmdsl.runtime.continuous.estimate import Estimate
from ebmdsl.runtime.continuous.ranks import distinct_ranks
from ebmdsl.runtime.continuous.space import Region, Space, by_element, pick
from ebmdsl.runtime.continuous.surface import Eliminated, Surface, at_minimum, runs_of
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.layout import Layout
from ebmdsl.runtime.problem import Chance, Problem
from ebmdsl.runtime.program import Query
from ebmdsl.runtime.tables import Evaluated, Pointwise

_MOST_MINIMA = 100
_MIXING_STEPS = 30  # which make draws that share a point differ


@dataclass
class _Found(Outcome):
    """With the weighted points behind it."""

    clouds: list[tuple[Surface, Estimate]] = field(default_factory=list)


class ContinuousProblem(Problem):
    """It is its own `Solver`."""

    def __init__(self, layout: Layout, kept: dict[Any, Any], parts: Sequence[tuple[Pointwise, float]]) -> None:
        if "space" not in kept:
            kept["space"] = Space(layout.batch)
        self.layout, self._kept, self._parts, self._seeds = layout, kept, parts, list[Any]()
        self._space: Space = kept["space"]
        self._everyone = np.ones(layout.batch.count, bool)

    @property
    def solver(self) -> "ContinuousProblem":
        return self

    def _surface(self, over: Over, beta: float) -> Surface:
        return Surface(Region.of(self._space, over == "truth"), self._parts, self.layout, self._kept, over, beta)

    def _streams(self) -> list[np.random.Generator]:
        """The same for every query, so that a sampled value does not jump about as the parameters move."""
        batch = self.layout.batch
        return [np.random.default_rng([batch.inference.seed, number]) for number in batch.data.numbers.tolist()]

    def ask(self, query: Query, differentiable: bool, chance: Chance) -> Outcome:
        if query.over == "samples":
            return self._walk(query, chance)
        return (
            self._wrong(query.beta, query.epsilon or 0.0)
            if query.over == "wrong"
            else self.reduce(query.over, query.beta)
        )

    def has_ceiling(self, query: Query) -> bool:
        return query.beta == math.inf  # the energy at one point does not bound an integral

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        return self._wrong(beta, 0.0) if over == "wrong" else self._solve(self._surface(over, beta), self._everyone)

    def _solve(self, surface: Surface, chosen: Array) -> _Found:
        if surface.beta == math.inf:
            return self._outcome(surface, methods.least(surface, chosen), chosen)
        return self._outcome(surface, methods.softly(surface, chosen, self._streams), chosen)

    def _wrong(self, beta: float, epsilon: float) -> Outcome:
        """Either the real outputs are far from their labels, or they are near and a discrete one differs."""
        space, layout, anywhere = self._space, self.layout, self._surface("all", beta)
        far = dataclasses.replace(anywhere, region=anywhere.region.on_side("far", epsilon))
        near = dataclasses.replace(anywhere, over="wrong")
        if beta < math.inf:  # a minimum may count some configurations twice
            near = dataclasses.replace(near, region=anywhere.region.on_side("near", epsilon))
        is_labelled = ops.segment_sum((layout.given >= 0) * 1, np.diff(layout.starts)) > 0
        first, second = self._solve(far, space.any(~np.isnan(space.given))), self._solve(near, is_labelled)
        both = np.stack([first.values, second.values])
        exact, parts = first.exact & second.exact, shares(both, beta, 0)
        values = soft_minimum(both, beta, 0)
        outcome = Outcome(
            values, first.labels, np.where(exact, values, -np.inf), exact, first.converged & second.converged
        )
        outcome.approximations = first.approximations | second.approximations
        for own, share in zip((first, second), parts, strict=True):
            outcome.pullbacks.append(functools.partial(_share_of, own, share))
        return outcome

    def _outcome(self, surface: Surface, estimates: Sequence[Estimate], chosen: Array) -> _Found:
        """Samples that are not chosen have the value inf."""
        values, exact, converged = np.full(len(chosen), np.inf), ~chosen, ~chosen
        found = _Found(values, np.zeros(self.layout.size, np.int32), values, exact, converged)
        best = surface.region.origin.copy()
        for estimate in estimates:
            own, owners = estimate.chosen, self._space.owners
            values[own], exact[own], converged[own] = estimate.values[own], not estimate.method, estimate.converged[own]
            best[own[owners]] = pick(estimate.points, estimate.weights.argmax(1)[:, None], owners)[own[owners]]
            found.clouds.append((surface, estimate))
            found.pullbacks.append(functools.partial(_pull_back, surface, estimate))
            if estimate.method:
                found.credit(own, estimate.method)
        if self.layout.fields and estimates and (surface.beta == math.inf or surface.approximations):
            discrete = Eliminated(surface, best, False).outcome
            found.labels, found.exact, found.converged = (
                discrete.labels,
                exact & discrete.exact,
                converged & discrete.converged,
            )
            found.approximations |= surface.approximations
        found.reals, found.bounds = self._by_name(best[:, 0]), np.where(found.exact, values, -np.inf)
        return found

    def _by_name(self, by_element: Array) -> dict[str, Array]:
        return {name: by_element[at].astype(self.layout.batch.dtype) for name, at in self._space.positions.items()}

    def backward(self, outcome: Outcome, weights: Array) -> None:
        outcome.add_gradient(weights, self._seeds)

    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]:
        """Each is made only when it is asked for, so that the last one's arrays can go."""
        return itertools.chain.from_iterable(self._seeds)

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """A real element's row is its mean and its variance."""
        assert isinstance(outcome, _Found)
        space, layout = self._space, self.layout
        moments = np.zeros((len(space.owners), 2))
        rows = {name: np.zeros((len(at), layout.widths[name])) for name, at in layout.positions.items()}
        for surface, estimate in outcome.clouds:
            weights = estimate.weights * estimate.chosen[:, None]
            mean = (weights[space.owners] * estimate.points).sum(1)
            variance = (weights[space.owners] * (estimate.points - mean[:, None]) ** 2).sum(1)
            moments += np.column_stack([mean, variance + (estimate.spread.variances() if estimate.spread else 0)])
            if layout.fields:
                reading = Eliminated(surface, estimate.points, True)
                for name, own in reading.problem.solver.marginals(reading.outcome).items():
                    owners = ops.owners(layout.batch.data.counts(layout.fields[name].shape))
                    by_point = to_host(own).reshape(weights.shape[1], *rows[name].shape)
                    rows[name] += np.einsum("pev,ep->ev", by_point, weights[owners])
        return {name: own.astype(layout.batch.dtype) for name, own in rows.items()} | self._by_name(moments)

    def covariances(self, outcome: Outcome) -> list[Array]:
        assert isinstance(outcome, _Found)
        found: dict[int, Array] = {}
        for _, estimate in outcome.clouds:
            for sample in np.flatnonzero(estimate.chosen).tolist():
                points, weights = (
                    estimate.points[slice(*self._space.starts[sample : sample + 2])],
                    estimate.weights[sample],
                )
                offsets = points - (points @ weights)[:, None]
                found[sample] = (offsets * weights) @ offsets.T + (
                    estimate.spread.covariance(sample) if estimate.spread else 0
                )
        return [found[sample] for sample in range(len(found))]

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        schema, surface = self.layout.batch.vocabulary.schema, self._surface(over, latent_beta)
        if latent_beta == math.inf:
            return self.require_possible(self._solve(surface, self._everyone), over, only_if_proven=True)
        if any(f.role == "latent" for f in schema.continuous) or any(f.role == "output" for f in schema.discrete):
            problem = "beside real variables, predict sums latents out only if they are discrete and all outputs real"
            raise PlanError([Diagnostic(problem, None, "minimise the latents, or compare candidates with rank")])
        found = self._outcome(surface, methods.least(surface, self._everyone), self._everyone)
        found.labels = Eliminated(at_minimum(surface), self._space.joined(found.reals), False).outcome.labels
        return self.require_possible(found, over, only_if_proven=True)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        """Distinct local minima; of those with the same outputs, only the lowest."""
        if latent_beta < math.inf:
            if count > 1:
                raise UsageError("beside real variables, only the best answer has its latents summed out")
            return [self.predict(over, latent_beta)]
        if count > _MOST_MINIMA:
            raise UsageError(f"nbest looks for at most {_MOST_MINIMA} local minima of real variables")
        surface, everyone = self._surface(over, math.inf), self._everyone
        found = [self._outcome(surface, own, everyone) for own in methods.distinct_minima(surface, everyone, count)]
        if self.layout.is_output.any() and count > 1:
            found += self._with_other_labels(surface, found[0], count)
        return distinct_ranks(self.layout, self._space, found, count)

    def _with_other_labels(self, surface: Surface, best: Outcome, count: int) -> Iterator[_Found]:
        """The discrete outputs that come next at the best point, each with the real values that suit it."""
        for rank in Eliminated(surface, self._space.joined(best.reals), False).problem.best(surface.over, count)[1:]:
            layout = copy.copy(self.layout)
            layout.given = np.where(layout.is_output, rank.labels, -1).astype(np.int32)
            found = self._solve(
                dataclasses.replace(surface, layout=layout, kept={}, over="truth"), rank.values < np.inf
            )
            found.exact = found.exact & best.exact
            yield found

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        surface, owners = self._surface(over, beta), self._space.owners
        estimates = methods.softly(surface, self._everyone, lambda: streams, draws=count)
        found, points = self._outcome(surface, estimates, self._everyone), np.repeat(surface.region.origin, count, 1)
        for estimate in estimates:
            own = self._draws_from(surface, estimate, count, streams)
            points = np.where(estimate.chosen[owners, None], own, points)
        outcomes = self._completed(surface, points, streams)
        for outcome in outcomes:
            outcome.exact = outcome.converged = outcome.exact & found.exact
            outcome.approximations |= found.approximations
        return outcomes

    def _draws_from(
        self, surface: Surface, estimate: Estimate, count: int, streams: Sequence[np.random.Generator]
    ) -> Array:
        space = self._space
        if not estimate.method:
            return np.asarray(
                estimate.points + (estimate.spread.offsets(streams, count) if estimate.spread else np.zeros(count))
            )
        totals = estimate.weights.cumsum(1)
        columns = np.array(
            [np.searchsorted(row, own.random(count) * row[-1]) for row, own in zip(totals, streams, strict=True)]
        )
        walkers = langevin.Walkers(surface, pick(estimate.points, columns, space.owners), streams, np.ones(len(totals)))
        mean = (estimate.weights[space.owners] * estimate.points).sum(1, keepdims=True)
        walkers.widths = np.sqrt(((estimate.points - mean) ** 2).mean(1, keepdims=True)) + 1e-12
        return walkers.run(_MIXING_STEPS, tunes=True).run(_MIXING_STEPS).points

    def _completed(self, surface: Surface, points: Array, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """An outcome for each point, with discrete labels that are drawn given it."""
        count, samples = points.shape[1], self.layout.batch.count
        if self.layout.fields:
            problem = Eliminated(surface, points, False).problem
            (all_draws,) = problem.solver.draw(surface.over, surface.beta, 1, [*streams] * count)
        else:
            all_draws = Outcome.exactly(surface.values(points).T.reshape(-1), np.zeros(0, np.int32))
        values, labels, exact = (
            own.reshape(count, -1) for own in (all_draws.values, all_draws.labels, all_draws.exact)
        )
        return [
            Outcome(
                values[n],
                labels[n],
                np.full(samples, -np.inf),
                exact[n],
                exact[n],
                {*all_draws.approximations},
                reals=self._by_name(points[:, n]),
            )
            for n in range(count)
        ]

    def scatter(self, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        points = self._space.scattered(by_element(self._space, streams, "random", count))
        return self._completed(self._surface("all", 1e-20), points, streams)

    def _is_walk(self, carried: Any) -> bool:
        shapes = [getattr(own, "shape", None) for own in carried] if isinstance(carried, list | tuple) else []
        return shapes[::2] == [(self._space.sizes.sum(), 1), (self.layout.batch.count,)]

    def _walk(self, query: Query, chance: Chance) -> Outcome:
        """Langevin steps with the discrete variables summed out, which are then drawn at the end."""
        surface, streams = self._surface("all", 1.0), [chance.random] * self.layout.batch.count

        def walked(start: tuple[Array, Array, Array] | None) -> tuple[Array, Array, Array]:
            if start is not None and not self._is_walk(start):
                start = None
            if start is None or not query.persistent:
                points = self._space.joined(
                    self.require_possible(self.draw("truth", 1.0, 1, streams)[0], "truth").reals
                )
            else:
                points = start[0]
            walkers = langevin.Walkers(surface, points, streams, np.ones(len(streams)) if start is None else start[2])
            if start is None:
                stride = np.median(walkers.run(langevin.TUNING_STEPS, tunes=True).stride)
                walkers = langevin.Walkers(surface, points, streams, np.full(len(streams), stride))
            for _ in range(query.steps):  # all share one stride, so that no chain's own past steers it much
                walkers.stride = walkers.stride * math.exp(walkers.step().mean() - langevin.ACCEPTED)
            return walkers.points, self._completed(surface, walkers.points, streams)[0].labels, walkers.stride

        points, labels, _ = chance.draw(query, walked)
        if self.layout.fields:
            reading = Eliminated(surface, points, False)
            scored = reading.problem.solver.score(labels)
            values, seeds = scored.values, functools.partial(reading.seeds, outcome=scored)
        else:
            plain = surface.read(points)
            values, seeds = plain.values[:, 0], functools.partial(plain.seeds)
        outcome = Outcome.exactly(values, labels)
        outcome.pullbacks.append(lambda weights, found: found.append(seeds(weights[:, None])))
        return outcome

    def why_forbidden(self, sample: int, over: Over) -> str:
        surface = self._surface(over, math.inf)
        if surface.region.dimensions[sample]:
            return ""
        parts = [part for part, _ in surface.evaluated(surface.region.origin)]
        pairs = [pair for part in parts for pair in zip(part.terms, part.tables, strict=True)]
        tables = [dataclasses.replace(t, values=t.values[:, 0]) if own.term.varies else t for own, t in pairs]
        return blame.why_forbidden(self.layout, [own for own, _ in pairs], tables, sample, over)


def _pull_back(surface: Surface, estimate: Estimate, weights: Array, found: list[Any]) -> None:
    if (weights := weights * estimate.chosen).any():
        found.append(
            pair
            for some in runs_of(estimate.points)
            for pair in surface.read(estimate.points[:, some], True).seeds(weights[:, None] * estimate.weights[:, some])
        )
        form = surface.parts[0][0].source.closed_form if estimate.spread else None
        found.append(estimate.spread.seeds(weights) if estimate.spread and form and form.has_gradient else [])


def _share_of(outcome: Outcome, share: Array, weights: Array, found: list[Any]) -> bool:
    return outcome.add_gradient(weights * share, found)
