"""The plan for real variables: closed forms where the energy has them, and searches or sampling elsewhere.

`widths` are the numbers of values of the discrete variables. The *fallback* is the plan that those would get alone.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ebmdsl.inference.discrete_plan import discrete_fallback
from ebmdsl.inference.plan import BlockPolicy, DeviceWork, NativeSolver, Plan

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Kernels
    from ebmdsl.inference.derived import Derived
    from ebmdsl.inference.layout import Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem, RandomState
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts, Pointwise
    from ebmdsl.program.program import Query, Tables

# A search among real values reads its tables at about this many points at once.
_USUAL_POINTS = 32
_QUADRATIC_BLOCK_SCALE = 4


class ContinuousPlan(Plan):
    """Takes every model with a real output or latent. Its fallback serves any discrete variables at each point."""

    searches_real_values = True
    further_queries = frozenset({"covariances"})

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        from ebmdsl.inference.continuous.problem import ContinuousProblem

        return ContinuousProblem(discrete_fallback(self), layout, cache, parts)

    def score_error(
        self, layout: Layout, cache: Cache, tables: Mapping[str, Pointwise], query: Query, random_state: RandomState
    ) -> Derived:
        from ebmdsl.inference.continuous.scores import score_error

        return score_error(self, layout, cache, tables, query, random_state)

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        from ebmdsl.inference.continuous import assembly

        if not self.program.schema.discrete:
            return assembly.native_solver(self.program, self.options, kernels.dtype, sources)
        discrete = self.fallback.refined(widths, sources).native_solver(kernels, widths, sources)
        return assembly.at_labels(self.program, discrete)

    @functools.cached_property
    def _points(self) -> int:
        """At how many settings of the real variables the tables are usually evaluated at once."""
        return _USUAL_POINTS if self.program.schema.discrete or not self.program.energy.closed_form else 1

    def block_policy(self, widths: Widths) -> BlockPolicy:
        policy = self.fallback.refined(widths).block_policy(widths)
        # Each block factorises anew, even where its samples share a Hessian with the others'.
        block_scale = _QUADRATIC_BLOCK_SCALE if self._is_quadratic and self._points == 1 else 1
        return policy._replace(block_scale=block_scale, thread_scale=min(policy.thread_scale, 1), points=self._points)

    @property
    def _is_quadratic(self) -> bool:
        return (form := self.program.energy.closed_form) is not None and not form.cones

    def device_work(self, widths: Widths) -> DeviceWork:
        work = self.fallback.refined(widths).device_work(widths) if self.program.schema.discrete else DeviceWork((), ())
        searches = "choosing the points at which to read real variables, and sparse solves"
        bands = ["banded systems, where there are many"] if self._is_quadratic else []
        return DeviceWork([*work.on_gpu, *bands], [searches, *work.on_cpu])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.continuous.describe import ContinuousReport

        return ContinuousReport(self, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        from ebmdsl.inference.continuous.latents import sums_exactly

        if sums_exactly(self.program):
            return None
        return "beside these real variables, summing them out would be approximate"


PLAN = ContinuousPlan
