"""The plan for any graph of discrete variables: elimination where it fits in memory, and approximations elsewhere.

A *plan* tells the runtime how to solve one kind of model; inference/plan.py documents the methods. A *block* is a run
of samples that are solved together, and `widths` holds each variable's largest number of values. Imports are local to
the methods, so that a command loads only what it runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.options import FOR_MINIMA, FOR_SOFT_MINIMA
from ebmdsl.inference.plan import BlockPolicy, DeviceWork

if TYPE_CHECKING:
    import numpy as np

    from ebmdsl.inference.discrete import GeneralSolver
    from ebmdsl.inference.layout import FactorTables, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache
    from ebmdsl.inference.report import Report
    from ebmdsl.program.program import Tables

# A graph takes far more work than a chain with tables of the same size, so fewer bytes are worth a thread.
_BLOCK_POLICY = BlockPolicy(thread_scale=1 / 8)
# The approximate methods that `auto` may come to use.
_AUTOMATIC = ("loopy", "trw", "trws", "anneal", "gibbs", "cuts", "mean_field")


class GraphPlan(DiscretePlan):
    """Takes every discrete model. Within it, queries.py picks a method for each sample from that sample's width."""

    @property
    def general(self) -> DiscretePlan:
        return self

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> GeneralSolver:
        from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver

        # The block keeps the graphs' structure. It depends on which weighted tables are finite, since only those keep
        # their weights apart from their values.
        key = (sources, tuple(table.is_finite for table in factors.tables if table.weights is not None))
        if key not in cache:
            cache[key] = GraphAssembly(*factors)
        return GraphSolver(cache[key], factors.tables)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return _BLOCK_POLICY

    def kernel_sources(self, backend: str, dtype: np.dtype[Any], widths: Widths) -> dict[str, str]:
        from ebmdsl.inference.graph.kernels import kernel_sources

        return kernel_sources(backend, dtype, max([1, *widths.values()]))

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
