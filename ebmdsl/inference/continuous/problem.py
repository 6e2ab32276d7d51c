"""Queries on a block (a batch of samples) whose model has real variables, and perhaps discrete ones too.

Each query makes a *surface*: the energy as a function of the real elements, with the discrete variables minimised or
summed out. `solved` then returns *solutions*, each for the samples that one method served, and these are merged into an
`Outcome`. Points are [elements, points], and `chosen` is a mask of samples. `over` names the configurations that count:
"all", "truth" (those that agree with the labels) or "wrong". `beta` is the inverse temperature, inf for a minimum.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.semiring import soft_argmin, soft_minimum
from ebmdsl.errors import Diagnostic, PlanError, UsageError
from ebmdsl.inference import diagnostics
from ebmdsl.inference.continuous import langevin, latents, methods, ranks
from ebmdsl.inference.continuous.banded import banded
from ebmdsl.inference.continuous.conditioned import Conditioned, Elimination, solved
from ebmdsl.inference.continuous.groups import Groups
from ebmdsl.inference.continuous.joint import Eliminated, JointSurface
from ebmdsl.inference.continuous.solution import Solution, by_solution, combined
from ebmdsl.inference.continuous.space import BatchSpace, Region, Streams, by_element
from ebmdsl.inference.discrete import SolverChoice
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache, Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Parts
from ebmdsl.program.options import NEAR_ZERO_BETA
from ebmdsl.program.program import Query

_MOST_MINIMA = 100  # that nbest may ask for


@dataclass
class _Found(Outcome):
    """An outcome with the solutions behind it, from which marginals and covariances come."""

    solutions: Sequence[Solution] = field(default_factory=list)


class ContinuousProblem(Problem):
    """A `Problem` that is its own `Solver`.

    `discrete_plan` serves the discrete variables, once the real ones have values. `kept` is the block's cache of what
    no parameter affects, and `parts` are the energy and any costs, each with its multiple.
    """

    has_density = True

    def __init__(self, discrete_plan: SolverChoice, layout: Layout, kept: Cache, parts: Parts) -> None:
        self.layout, self._kept, self._parts, self._cotangents = layout, kept, parts, list[Any]()
        self._discrete_plan = discrete_plan
        self._space = BatchSpace.of(layout.batch, kept)
        self._all_samples = np.ones(layout.batch.count, bool)

    @property
    def solver(self) -> "ContinuousProblem":
        return self

    def _surface(self, over: Over, beta: float) -> JointSurface:
        region = Region.of(self._space, over == "truth")
        return JointSurface(region, self._space, self._parts, self.layout, self._discrete_plan, self._kept, over, beta)

    def groups(self) -> Groups:
        """The sets of real elements that are independent given the discrete variables, for measuring their sizes."""
        return Groups(self._surface("all", math.inf), most_cases=0)

    def bandwidth(self) -> int | None:
        """The width of the band that a quadratic energy's Hessian is solved in; None if it is solved another way."""
        surface = self._surface("all", math.inf)
        form = surface.choice(is_soft=False).form
        band = banded(surface, form) if form and not form.cones else None
        return band[0].width if band else None

    def _streams(self) -> list[np.random.Generator]:
        """A generator for each sample. They restart at every query, so that a sampled value does not jump about as the
        parameters move."""
        batch = self.layout.batch
        return [np.random.default_rng([batch.inference.seed, number]) for number in batch.data.numbers.tolist()]

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        if query.over == "samples":
            return self._walk(query, random_state)
        if query.over == "wrong":
            return self._wrong(query.beta, query.epsilon or 0.0)
        return self._solve(
            dataclasses.replace(self._surface(query.configurations, query.beta), bound=query.side), self._all_samples
        )

    def has_ceiling(self, query: Query) -> bool:
        # The energy at one point does not bound an integral.
        return query.beta == math.inf or bool(np.isnan(self._space.given).all() and super().has_ceiling(query))

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy over a set; the minimum for beta = inf."""
        return self._wrong(beta, 0.0) if over == "wrong" else self._solve(self._surface(over, beta), self._all_samples)

    def _solve(self, surface: JointSurface, chosen: Array) -> _Found:
        solve = (
            methods.minimise
            if surface.beta == math.inf
            else functools.partial(methods.soft_minimise, streams=self._streams)
        )
        return self._outcome(surface, solved(surface, chosen, solve), chosen)

    def _wrong(self, beta: float, epsilon: float) -> Outcome:
        """The query over "wrong", as the soft minimum of two parts: either the real outputs are at least `epsilon` from
        their labels, or they are nearer and a discrete output differs."""
        space, layout, anywhere = self._space, self.layout, self._surface("all", beta)
        far = dataclasses.replace(anywhere, region=anywhere.region.on_side("far", epsilon))
        near = dataclasses.replace(anywhere, over="wrong")
        if beta < math.inf and not np.isnan(space.given).all():  # a minimum may count some configurations twice
            near = dataclasses.replace(near, region=anywhere.region.on_side("near", epsilon))
        is_labelled = ops.segment_sum(layout.is_labelled * 1, np.diff(layout.starts)) > 0
        first, second = self._solve(far, space.any(~np.isnan(space.given))), self._solve(near, is_labelled)
        both = np.stack([first.values, second.values])
        exact, shares = first.exact & second.exact, soft_argmin(both, beta, 0)
        values = soft_minimum(both, beta, 0)
        outcome = Outcome(
            values, first.labels, np.where(exact, values, -np.inf), exact, first.converged & second.converged
        )
        outcome.approximations = first.approximations | second.approximations
        for side, share in zip((first, second), shares, strict=True):
            outcome.pullbacks.append(functools.partial(_share_of, side, share))
        return outcome

    def _outcome(self, surface: JointSurface, solutions: Sequence[Solution], chosen: Array) -> _Found:
        """Samples that are not chosen have the value inf."""
        found = _Found(**vars(combined(surface, solutions, chosen)), solutions=solutions)
        found.pullbacks += [solution.pull_back for solution in solutions]
        points = [solution.best_point() for solution in solutions]
        found.reals = self._space.by_name(
            by_solution(solutions, self._space.segment_ids, points, surface.region.origin)[:, 0]
        )
        return found

    def backward(self, outcome: Outcome, weights: Array) -> None:
        outcome.add_gradient(weights, self._cotangents)

    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]:
        """The tables with their gradients. Each pair is made on demand, so that the one before can be freed."""
        return itertools.chain.from_iterable(self._cotangents)

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """A real element's row is its mean and its variance."""
        assert isinstance(outcome, _Found)
        space, layout, solutions = self._space, self.layout, outcome.solutions
        moments, zeros = [solution.moments() for solution in solutions], np.zeros((len(space.segment_ids), 2))
        rows_by_name = space.by_name(by_solution(solutions, space.segment_ids, moments, zeros))
        marginals = [solution.label_marginals() for solution in solutions if layout.fields]
        for name, variable in layout.fields.items():
            segment_ids, width = ops.segment_ids(layout.batch.data.counts(variable.shape)), layout.widths[name]
            rows = [to_host(by_name[name])[:, :width] for by_name in marginals]
            rows_by_name[name] = by_solution(solutions, segment_ids, rows, np.zeros((len(segment_ids), width))).astype(
                layout.batch.dtype
            )
        return rows_by_name

    def covariances(self, over: Over, beta: float) -> tuple[Outcome, list[Array]]:
        outcome = self.require_possible(self.reduce(over, beta), over)
        assert isinstance(outcome, _Found)
        found = {
            n: solution.covariance(n)
            for solution in outcome.solutions
            for n in np.flatnonzero(solution.chosen).tolist()
        }
        return outcome, [found[sample] for sample in range(len(found))]

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        if latent_beta == math.inf:
            found: Outcome = self._solve(self._surface(over, math.inf), self._all_samples)
        elif conditioned := self._without_real_latents(over, latent_beta):
            found = conditioned.answer(conditioned.problem().predict(over, self._discrete_beta(latent_beta)))
        else:
            found = self._with_likeliest_latents(self._modes(over, latent_beta, 1)[0], over)
        return self.require_possible(found, over, only_if_proven=True)

    def _discrete_beta(self, latent_beta: float) -> float:
        """The beta at which to sum out the discrete latents; inf if there are none."""
        return math.inf if self.layout.is_output.all() else latent_beta

    def _without_real_latents(self, over: Over, beta: float) -> Conditioned | None:
        """The discrete problem that is left once the real latents are summed out and the real outputs minimised.

        It is None where all outputs are real and all latents discrete, which needs a search instead.
        """
        schema, surface = self.layout.batch.vocabulary.schema, self._surface(over, beta)
        if all(f.role == "output" for f in schema.continuous) and all(f.role == "latent" for f in schema.discrete):
            return None
        problem = (
            "beside real outputs, latents are summed out only if all are discrete and no output is, "
            "or if all are real and the energy has a closed form without bounds"
        )
        if latents.reals_go_first(schema, self._parts[0][0].source.closed_form is not None):
            if (elimination := Elimination.of(surface, is_soft=True)).served.all():
                solve = functools.partial(latents.best_outputs, streams=self._streams)
                return Conditioned(surface, elimination, self._all_samples, solve, beta)
            problem = "the real latents share factors with too many discrete variables to be summed out first"
        raise PlanError([Diagnostic(problem, None, "minimise the latents, or compare candidates with rank")])

    def _modes(self, over: Over, beta: float, count: int) -> list[_Found]:
        """Distinct local minima over the real variables, with the discrete ones summed out at `beta`."""
        surface, all_samples = self._surface(over, beta), self._all_samples
        guess = self._space.joined(self._solve(self._surface(over, math.inf), all_samples).reals)
        return [
            self._outcome(surface, solutions, all_samples)
            for solutions in methods.distinct_minima(surface, all_samples, count, guess)
        ]

    def _with_likeliest_latents(self, outcome: Outcome, over: Over) -> Outcome:
        """Sets the outcome's discrete labels to the best ones at its real values."""
        point = self._space.joined(outcome.reals)
        outcome.labels = Eliminated(self._surface(over, math.inf), point, False).outcome.labels
        return outcome

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        """Distinct local minima; of those with the same outputs, only the lowest."""
        if count > _MOST_MINIMA:
            raise UsageError(f"nbest looks for at most {_MOST_MINIMA} local minima of real variables")
        surface = self._surface(over, math.inf)
        if latent_beta == math.inf:
            found = self._candidates(surface, count)
        elif conditioned := self._without_real_latents(over, latent_beta):
            return list(
                map(conditioned.answer, conditioned.problem().best(over, count, self._discrete_beta(latent_beta)))
            )
        else:
            found = [self._with_likeliest_latents(mode, over) for mode in self._modes(over, latent_beta, count)]
        return ranks.distinct_ranks(surface, found, count)

    def _candidates(self, surface: JointSurface, count: int) -> list[Outcome]:
        """The minimum, and then other local minima in no order. Some may be the same."""
        first = self._solve(surface, self._all_samples)
        found, listed = list[Outcome]([first]), ~self._all_samples
        if count == 1:
            return found
        for solution in first.solutions:
            if isinstance(solution, Conditioned) and surface.is_coupled:
                found += ranks.by_configuration(solution, count)
                listed = listed | solution.chosen
        if (searched := ~first.exact).any():  # with a closed form, a configuration has only one minimum
            minima = methods.distinct_minima(surface, searched, count, self._space.joined(first.reals))
            found += [self._outcome(surface, solutions, searched) for solutions in minima]
        if self.layout.is_output.any() and not listed.all():
            found += self._with_other_labels(surface, first, ~listed, count)
        return found

    def _with_other_labels(self, surface: JointSurface, best: Outcome, chosen: Array, count: int) -> Iterator[_Found]:
        """The discrete outputs that come next at the best point, each with the real values that suit it."""
        for rank in Eliminated(surface, self._space.joined(best.reals), False).problem.best(surface.over, count)[1:]:
            layout = copy.copy(self.layout)
            layout.given = np.where(layout.is_output, rank.labels, -1).astype(np.int32)
            held = dataclasses.replace(surface, layout=layout, kept={}, over="truth")
            yield self._solve(held, chosen & (rank.values < np.inf))

    def draw(self, over: Over, beta: float, count: int, streams: Streams) -> list[Outcome]:
        """`count` random configurations of each sample, with a stream of random numbers for each sample."""
        return self._drawn(over, beta, count, streams, checks=True)

    def _drawn(self, over: Over, beta: float, count: int, streams: Streams, checks: bool) -> list[Outcome]:
        """As `draw`. If `checks` is set, Markov chains run for longer, to show whether they agree."""
        surface, space = self._surface(over, beta), self._space
        solutions = solved(
            surface, self._all_samples, functools.partial(methods.soft_minimise, streams=lambda: streams, draws=count)
        )
        found = self.require_possible(combined(surface, solutions, self._all_samples), over)
        points, flags = zip(*(solution.draws(streams, count, checks) for solution in solutions), strict=True)
        converged = by_solution(solutions, space.samples, [agreed[:, None] for agreed in flags], found.exact[:, None])[
            :, 0
        ]
        outcomes = self._completed(
            surface, by_solution(solutions, space.segment_ids, points, surface.region.origin), streams
        )
        for outcome in outcomes:
            outcome.exact, outcome.converged = outcome.exact & found.exact, outcome.converged & converged
            outcome.approximations |= found.approximations
        return outcomes

    def _completed(self, surface: JointSurface, points: Array, streams: Streams) -> list[Outcome]:
        """An outcome for each point, with discrete labels that are drawn given it."""
        count, unbounded = points.shape[1], np.full(self.layout.batch.count, -np.inf)
        if self.layout.fields:
            problem = Eliminated(surface, points, False).problem
            (draws,) = problem.solver.draw(surface.over, surface.beta, 1, [*streams] * count)
        else:
            draws = Outcome.exactly(surface.values(points).T.reshape(-1), np.zeros(0, np.int32))
        columns = (array.reshape(count, -1) for array in (draws.values, draws.labels, draws.exact, draws.converged))
        outcomes = []
        for point, values, labels, exact, converged in zip(points.T, *columns, strict=True):
            outcomes.append(
                Outcome(values + surface.offsets, labels, unbounded, exact, converged, {*draws.approximations})
            )
            outcomes[-1].reals = self._space.by_name(point)
        return outcomes

    def scatter(self, count: int, streams: Streams) -> list[Outcome]:
        points = self._space.scattered(by_element(self._space, streams, "random", count))
        # At so small a beta, all labels that are not forbidden are equally likely.
        return self._completed(self._surface("all", NEAR_ZERO_BETA), points, streams)

    def _is_walk(self, carried: Any) -> bool:
        """Whether `carried`, which may come from a checkpoint, is the (points, labels, step sizes) of this block."""
        shapes = [getattr(array, "shape", None) for array in carried] if isinstance(carried, list | tuple) else []
        return shapes[::2] == [(self._space.sizes.sum(), 1), (self.layout.batch.count,)]

    def _walk(self, query: Query, random_state: RandomState) -> Outcome:
        """Langevin steps with the discrete variables summed out, which are then drawn at the end."""
        surface, streams = self._surface("all", 1.0), [random_state.random] * self.layout.batch.count

        def walked(start: tuple[Array, Array, Array] | None) -> tuple[Array, Array, Array]:
            """Advances the (points, labels, step size of each sample) that the query carries between evaluations."""
            if start is not None and not self._is_walk(start):
                start = None
            if start is None or not query.persistent:
                points = self._space.joined(self._drawn("truth", 1.0, 1, streams, checks=False)[0].reals)
            else:
                points = start[0]
            walkers = langevin.LangevinChains(
                surface, points, streams, np.ones(len(streams)) if start is None else start[2]
            )
            if start is None:
                stride = np.median(walkers.run(langevin.TUNING_STEPS, tunes=True).stride)
                walkers = langevin.LangevinChains(surface, points, streams, np.full(len(streams), stride))
            for _ in range(query.steps):  # all share one stride, so that no chain's own past steers it much
                walkers.tune(float(walkers.step().mean()))
            return walkers.points, self._completed(surface, walkers.points, streams)[0].labels, walkers.stride

        points, labels, _ = random_state.draw(query, walked)
        if self.layout.fields:
            reading = Eliminated(surface, points, False)
            scored = reading.problem.solver.score(labels)
            values, cotangents = scored.values, functools.partial(reading.cotangents, outcome=scored)
        else:
            plain = surface.read(points)
            values, cotangents = plain.values[:, 0], functools.partial(plain.cotangents)
        outcome = Outcome.exactly(values + surface.offsets, labels)
        outcome.pullbacks.append(lambda weights, found: found.append(cotangents(weights[:, None])))
        return outcome

    def why_forbidden(self, sample: int, over: Over) -> str:
        surface = self._surface(over, math.inf)
        if surface.region.dimensions[sample]:
            return ""
        parts = [part for part, _ in surface.evaluated(surface.region.origin)]
        pairs = [pair for part in parts for pair in zip(part.terms, part.tables, strict=True)]
        tables = [
            dataclasses.replace(t, values=t.values[:, 0]) if instances.term.varies else t for instances, t in pairs
        ]
        return diagnostics.why_forbidden(self.layout, [instances for instances, _ in pairs], tables, sample, over)


def _share_of(outcome: Outcome, share: Array, weights: Array, found: list[Any]) -> bool:
    """The pullback of one part of a soft minimum, which has this share of each sample's probability."""
    return outcome.add_gradient(weights * share, found)
