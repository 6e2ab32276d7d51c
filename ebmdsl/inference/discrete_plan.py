"""The base of the plans whose variables are all discrete, and whose energy is a sum of tables.

A *plan* chooses a model's algorithms, and its *fallback* is the next more general one. `widths` are the variables'
numbers of values, and `sources` describe the tables of the energy and of any costs.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ebmdsl.inference.discrete import DiscreteProblem, DiscreteSolver
from ebmdsl.inference.plan import Plan

if TYPE_CHECKING:
    from ebmdsl.inference.layout import FactorTables, Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.program import Tables


class DiscretePlan(Plan):
    """A subclass gives a solver. What that cannot do, such as Gibbs sweeps, the plan for any graph does."""

    has_factor_tables = True

    def refined(self, widths: Widths, sources: Sequence[Tables] = ()) -> DiscretePlan:
        if any(self.name in source.unfit_for for source in sources) or self.objection(widths):
            return discrete_fallback(self).refined(widths, sources)
        return self

    @property
    def general(self) -> DiscretePlan:
        """The plan for any graph, which is the last fallback."""
        return discrete_fallback(self).general

    @abc.abstractmethod
    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> DiscreteSolver:
        """A solver for the tables that `sources` gave. `cache` keeps what depends on the data and `sources` alone."""

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        if candidates and parts:
            from ebmdsl.inference.importance import SampledProblem

            return SampledProblem(self, layout, cache, parts, candidates)
        return DiscreteProblem(self, layout, cache, [(part.at(), scale) for part, scale in parts])

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        return self.general.why_not_sum_latents(probes)


def discrete_fallback(plan: Plan) -> DiscretePlan:
    """The plan's fallback, for a caller that knows it to be a `DiscretePlan`."""
    return cast(DiscretePlan, plan.fallback)
