"""The plan for any graph of discrete variables: elimination where it fits in memory, and approximations elsewhere.

A *plan* tells the runtime how to solve one kind of model; inference/plan.py documents the methods. A *block* is a run
of samples that are solved together, and `widths` holds each variable's largest number of values. Imports are local to
the methods, so that a command loads only what it runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.graph.counts import may_have_counts
from ebmdsl.inference.plan import BlockPolicy, DeviceWork, NativeSolver
from ebmdsl.program.options import FOR_MINIMA, FOR_SOFT_MINIMA

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ebmdsl.backends.interface import Kernels
    from ebmdsl.inference.discrete import GeneralSolver
    from ebmdsl.inference.layout import FactorTables, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache
    from ebmdsl.inference.report import Report
    from ebmdsl.program.program import Tables

# A graph takes far more work than a chain with tables of the same size, so fewer bytes are worth a thread.
_BLOCK_POLICY = BlockPolicy(thread_scale=1 / 8)
# Messages from parities and counts take a sample in each SIMD lane, and a block should fill those many times.
_POLICY_FOR_LANES = _BLOCK_POLICY._replace(block_scale=16)
# The approximate methods that `auto` may come to use.
_AUTOMATIC = ("loopy", "trw", "trws", "anneal", "gibbs", "cuts", "mean_field")


class GraphPlan(DiscretePlan):
    """Takes every discrete model. Within it, queries.py picks a method for each sample from that sample's width."""

    @property
    def general(self) -> DiscretePlan:
        return self

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> GeneralSolver:
        from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver

        def assemble() -> GraphAssembly:
            # The block keeps the graphs' structure. It depends on which weighted tables are finite, since only those
            # keep their weights apart from their values.
            key = (sources, tuple(table.is_finite for table in factors.tables if table.weights is not None))
            return cache.get(key) or cache.setdefault(key, GraphAssembly(*factors))  # type: ignore[no-any-return]

        if may_have_counts(instances.term for instances in factors.terms):
            from ebmdsl.inference.graph.counts.assembly import CountAssembly
            from ebmdsl.inference.graph.counts.solver import CountSolver, suits

            if suits(factors):
                if (key := (CountAssembly, sources)) not in cache:
                    cache[key] = CountAssembly(factors, sources, self.cache.setdefault(CountAssembly, {}))
                return CountSolver(factors, assemble, cache[key])
        return GraphSolver(factors, assemble)

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        from ebmdsl.inference.graph.assembly import native_solver

        return native_solver(self.program, self.options, kernels, widths, sources)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        terms, method = self.program.energy.terms, self.options.method
        # Other sums would first be tried as running totals, which take far more memory than their tables.
        are_light = all(total.modulus for term in terms for total in term.sums)
        in_lanes = any(term.repeated for term in terms) and (method == "loopy" or (method == "auto" and are_light))
        return _POLICY_FOR_LANES if in_lanes else _BLOCK_POLICY

    def device_work(self, widths: Widths) -> DeviceWork:
        from ebmdsl.inference.graph.cuda.sweeper import ON_HOST

        names = FOR_MINIMA | FOR_SOFT_MINIMA | {"loopy": "loopy messages"}
        on_gpu = ["elimination, a level of the junction tree at a time"]
        on_cpu = ["the search for an order of elimination"]
        for method in dict.fromkeys([*(_AUTOMATIC if self.options.tries_exact else [self.options.method]), "local"]):
            (on_cpu if method in ON_HOST else on_gpu).append(names[method])
        return DeviceWork(on_gpu, [*on_cpu, "backtracking"])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.graph.describe import GraphReport

        return GraphReport(self, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        from ebmdsl.inference.graph.latents import why_not_sum_latents

        return why_not_sum_latents(self.program, probes)


PLAN = GraphPlan
