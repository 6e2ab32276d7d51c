"""The plan for chains and single variables: Viterbi and forward-backward, which are exact.

`widths` has each variable's number of values. After an `objection`, the plan for any graph takes over.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ebmdsl.inference.chain.kernels import kernel_sources
from ebmdsl.inference.chain.solver import PADDED_FREELY, PADDING_RATIO, ChainAssembly, ChainSolver
from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.plan import BlockPolicy, DeviceWork

if TYPE_CHECKING:
    import numpy as np

    from ebmdsl.inference.layout import FactorTables, Widths
    from ebmdsl.inference.options import Inference
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache
    from ebmdsl.inference.report import Report
    from ebmdsl.program.program import Tables


class ChainPlan(DiscretePlan):
    """Takes a chain unless the user names an approximate method, or its domains differ widely in size."""

    @classmethod
    def accepts(cls, options: Inference) -> bool:
        return options.tries_exact

    def objection(self, widths: Widths) -> str | None:
        most = max(widths.values(), default=0)
        if most < PADDED_FREELY or PADDING_RATIO * min(widths.values()) > most:
            return None
        return f"its kernels would pad a variable of {min(widths.values())} values to {most}"

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> ChainSolver:
        if sources not in cache:
            cache[sources] = ChainAssembly(factors.layout, factors.terms)
        return ChainSolver(cache[sources], factors.tables)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return self._block_policy

    @functools.cached_property
    def _block_policy(self) -> BlockPolicy:
        has_nets = self.program.schema.has_nets
        # `widest` has the shapes of the largest intermediate arrays of one factor instance. If none is a matrix, the
        # kernels do nearly all the work. They take a few samples at a time anyway, so blocks can be larger.
        scale = 2 if not has_nets and all(len(shape) <= 1 for shape in self.program.widest) else 1
        return BlockPolicy(block_scale=scale, thread_scale=scale, threads_share_a_minibatch=has_nets)

    def kernel_sources(self, backend: str, dtype: np.dtype[Any], widths: Widths) -> dict[str, str]:
        return kernel_sources(backend, dtype, max([1, *widths.values()]))

    def device_work(self, widths: Widths) -> DeviceWork:
        return DeviceWork(["the chain's passes"], ["nbest"])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.chain.describe import ChainReport

        return ChainReport(self, probes)


PLAN = ChainPlan
