"""The queries on a block's charts that take one pass for each part of a set: minima, sums, marginals and draws.

passes.py has the terms. A *block* is some samples that are solved together. `over` names a set of derivations: "all",
"truth" (those that agree with the given labels) or "wrong" (the rest). *Masks* have, for some variables, bool
[rows, values]: the values that each element may take.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops, semiring
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chart import derivations
from ebmdsl.inference.chart.factors import Factors, with_defaults
from ebmdsl.inference.chart.selection import Selector
from ebmdsl.inference.chart.space import ChartSpace, Masks
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.passes import Derivations, Extras, Gradients, Inside, Passes
from ebmdsl.inference.tables import Cotangents, Evaluated


@dataclass
class _Reduced(Outcome):
    """An outcome that keeps its passes, from which the marginals come."""

    passes: Sequence[Inside] = ()


class ChartSolver:
    """A `Solver` for a weighted sum of the energy and costs. `parts` has each one's tables, with its multiple."""

    def __init__(self, space: ChartSpace, parts: Sequence[tuple[Evaluated, float]], passes: Passes) -> None:
        self.space, self.passes, self.factors, self._parts = space, passes, Factors(space, parts), parts
        self.selector = Selector(space, self.factors.prior, self.factors.choices)
        self._arc_gradients: Sequence[Array] | None = None  # for the energy's `extra_tables`

    def selections(self, over: Over) -> list[Extras]:
        """A set of derivations, in disjoint parts. Only for "wrong" may several have a derivation of one sample."""
        given = {} if over == "all" else self.space.given
        return self.selector.selections({}, given) if over == "wrong" else self.selector.selections(given)

    def passes_for(self, extras: Extras) -> Passes:
        """The passes that serve a part of a set."""
        return self.passes

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy over a set. A differentiable one also serves `marginals`."""
        return self.soft_minimum(self.selections(over), beta, differentiable)

    def soft_minimum(self, selections: Sequence[Extras], beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum over the derivations of all the selections; the minimum for beta = inf."""
        passes = [self.passes_for(extras).inside(extras, beta, differentiable) for extras in selections]
        values = np.array([each.values for each in passes] or [np.full(self.space.batch.count, np.inf)])
        least = values[0] if len(values) == 1 else semiring.soft_minimum(values, beta, 0)
        exactly = Outcome.exactly(least + self.factors.offsets, np.zeros(self.space.layout.size, np.int32))
        outcome = _Reduced(**vars(exactly), passes=passes)

        def pull_back(weights: Array, _: None) -> None:
            for each, share in zip(passes, semiring.soft_argmin(values, beta, 0), strict=False):
                found, known = each.backward(weights * share, False), self._arc_gradients
                self.factors.add_gradient(weights * share, found.prior, found.choices)
                self._arc_gradients = found.tables if known is None else list(map(np.add, known, found.tables))

        if differentiable:
            outcome.pullbacks.append(pull_back)
        return outcome

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """Adds the gradient of the outcome's values, times `weights`, to the `table_gradients`."""
        if weights.any():
            outcome.add_gradient(weights, None)

    def table_gradients(self) -> Cotangents:
        """The energy and each cost, with the cotangents that `backward` has added up for its tables."""
        results = []
        for part, scale in self._parts:
            of_arcs = self._arc_gradients if part.extra_tables else None
            of_arcs = of_arcs or [np.zeros_like(table) for table in part.extra_tables]
            results.append((part, [*self.factors.cotangents(part, scale), *of_arcs]))
        return results

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """Each variable's rows of probabilities; and under the lattice's name, each state's expected count."""
        assert isinstance(outcome, _Reduced)
        space, exists = self.space, outcome.values < np.inf
        found, *others = (each.backward(exists.astype(np.float64), True) for each in outcome.passes)
        assert found.states is not None
        for other in others:  # which serve other samples
            found.prior[...] += other.prior
            found.states[...] += other.states
        states, measure = to_host(found.states), space.measure
        if space.lattice.variables:
            by_sample = np.split(states, np.cumsum(measure.settings * measure.places)[:-1])
            shapes = zip(by_sample, measure.settings, measure.places, strict=True)
            states = np.concatenate([each.reshape(settings, places).sum(0) for each, settings, places in shapes])
        return self.rows_of(found, exists) | {space.lattice.name: states}

    def rows_of(self, found: Gradients, exists: Array) -> dict[str, Array]:
        """Each variable's marginals, from the gradient of the samples that have a derivation."""
        space, (samples, values) = self.space, self.space.settings
        rows = {
            name: ops.scatter_add(to_host(found.prior), space.shape(name), samples, value)
            for name, value in values.items()
        }
        for name in space.chart.assigned:
            counts = to_host(found.choices[name])
            rows[name] = with_defaults(space, name, counts, exists).clip(0, 1, out=counts)
        return rows

    def outcomes(self, found: Derivations) -> list[Outcome]:
        """An outcome for each rank."""
        return derivations.outcomes(self.space, found, self.factors.offsets)

    def joined(self, parts: Sequence[Derivations]) -> list[Outcome]:
        """For each rank, an outcome with each sample's best derivation in any of the parts of a set."""
        if len(parts) < 2:
            return self.outcomes(parts[0]) if parts else [derivations.no_outcome(self.space)]
        ranks = zip(*map(self.outcomes, parts), strict=True)
        return [derivations.picked(self.space, own, np.argmin([x.values for x in own], 0).tolist()) for own in ranks]

    def least(self, allowed: Masks, excluded: Masks | None = None) -> Outcome:
        """Each sample's best derivation among those within `allowed` and not within `excluded`."""
        return self.joined([self.passes.best(each) for each in self.selector.selections(allowed, excluded)])[0]

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """`count` random derivations of each sample, with a stream of random numbers for each sample."""
        assert over != "wrong"
        seeds = np.array([stream.integers(2**63, size=count) for stream in streams], np.uint64)
        return self.joined([self.passes_for(each).draw(each, beta, seeds) for each in self.selections(over)])
