"""Queries on a block, which is some samples that are solved together, where each sample is a chart.

`over` names a set of derivations: "all", "truth" (those that agree with the given labels) or "wrong" (the rest). `beta`
is an inverse temperature, and `latent_beta` is that at which derivations and latents are summed out.
"""

import bisect
import itertools
import math

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference import diagnostics
from ebmdsl.inference.arcs import Arcs, Step
from ebmdsl.inference.chart import nbest
from ebmdsl.inference.chart.arcs import arcs_of, assignments
from ebmdsl.inference.chart.reference import ReferencePasses
from ebmdsl.inference.chart.solver import ChartSolver
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import Query


class ChartProblem(Problem):
    """Every query, from the `passes`. For `arcs` those must be the reference, which lists them."""

    def __init__(self, solver: ChartSolver) -> None:
        self.space, self.layout, self._solver = solver.space, solver.space.layout, solver

    @property
    def solver(self) -> ChartSolver:
        return self._solver

    @property
    def further_shapes(self) -> dict[str, Array]:
        return {self.space.lattice.name: np.column_stack(self.space.measure.axes)}

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        return self.solver.soft_minimum(self.solver.selections(query.configurations), query.beta, differentiable)

    def table_gradients(self) -> Cotangents:
        return self.solver.table_gradients()

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        allowed = self.space.given if over == "truth" else {}
        if latent_beta < math.inf:
            return nbest.summed(self.solver, allowed, count, latent_beta)
        if count == 1:
            return [self.solver.least(allowed)]
        return list(itertools.islice(nbest.minimised(self.solver, allowed), min(count, 2**62)))

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        return self.require_possible(self.best(over, 1, latent_beta)[0], over)

    def traced_minimum(self, over: Over) -> Outcome:
        """The best derivation. It lists its states, so no gradient is needed to find them."""
        return self.predict(over, math.inf)

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        (extras,) = self.solver.selections(over)
        outcome = self.require_possible(self.solver.soft_minimum([extras], beta), over)
        assert isinstance(self.solver.passes, ReferencePasses)
        return outcome, arcs_of(self.space, self.solver.passes, extras, beta)

    def steps(self, over: Over) -> list[Step]:
        space, (extras,) = self.space, self.solver.selections(over)
        found = self.solver.passes.best(extras)
        self.require_possible(Outcome.exactly(found.energies[:, 0], np.zeros(0)), over)
        columns = (column[: found.lengths[0, 0]].tolist() for column in (found.rules, found.targets, found.sets))
        cut, rules = len(space.lattice.variables), space.chart.rules
        end, root, *rest = (
            Step(tuple(state[cut:]), rules[rule].sources, assignments(space, 0, rule, sets))
            for rule, state, sets in zip(*columns, strict=True)
        )
        return [root._replace(sets=end.sets | root.sets), *rest]

    def why_forbidden(self, sample: int, over: Over) -> str:
        space, factors = self.space, self.solver.factors
        if self._factors_forbid(sample, over):
            return diagnostics.why_forbidden(self.layout, factors.terms, factors.tables, sample, over)
        start, stop = self.layout.starts[sample : sample + 2]
        labelled = start + np.flatnonzero(self.layout.is_labelled[start:stop]) if over == "truth" else np.zeros(0, int)

        def is_impossible(count: int) -> bool:
            """Whether no derivation has the first `count` of the sample's labels."""
            labels = np.full(self.layout.size, -1)
            labels[labelled[:count]] = self.layout.given[labelled[:count]]
            selections = self.solver.selector.selections(space.masks_of(labels))
            return bool(self.solver.soft_minimum(selections, math.inf).values[sample] == np.inf)

        count = bisect.bisect_left(range(len(labelled) + 1), True, key=is_impossible)
        if not 0 < count <= len(labelled):
            return f", because {space.name} has no derivation" + (" for them" if count else "")
        position = labelled[count - 1]
        name, rows = next((name, at == position) for name, at in self.layout.positions.items() if position in at)
        element = diagnostics.element_name(self.layout, name, sample, rows.argmax() - space.starts[name][sample])
        values = np.flatnonzero(self.layout.agreeing(np.array([position]), self.layout.widths[name])).tolist()
        label = f"{element} = {' or '.join(str(space.label(name, value)) for value in values)}"
        return f", because no derivation of {space.name} has {label}" + (
            " and the labels before it" if count > 1 else ""
        )

    def _factors_forbid(self, sample: int, over: Over) -> bool:
        """Whether the factors and labels alone leave the sample no setting, or some element no value."""
        space, (extras,) = self.space, self.solver.selections(over)
        tables = [to_host(table)[space.samples[name] == sample] for name, table in extras.choices.items()]
        tables += [] if extras.prior is None else [to_host(extras.prior)[None, space.settings[0] == sample]]
        return self.solver.factors.offsets[sample] == np.inf or any((table == np.inf).all(1).any() for table in tables)
