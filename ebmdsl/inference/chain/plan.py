"""The plan for chains and single variables: Viterbi and forward-backward, which are exact.

`widths` has each variable's number of values. After an `objection`, the plan for any graph takes over. A chain's
*order* is how far back its terms read, and its kernels keep a number for each *tuple* of that many labels. A *window*
is a term that reads further back than one element.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.inference.chain.assembly import ChainAssembly
from ebmdsl.inference.chain.kernels import native_solver
from ebmdsl.inference.chain.limits import (
    objection_to_padding,
    objection_to_tuples,
    order_of,
    padded_tuples,
    window_entries,
)
from ebmdsl.inference.chain.solver import ChainSolver
from ebmdsl.inference.discrete_plan import DiscretePlan, discrete_fallback
from ebmdsl.inference.layout import widths_in
from ebmdsl.inference.plan import BlockPolicy, DeviceWork, NativeSolver

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array, Kernels
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.discrete import DiscreteSolver
    from ebmdsl.inference.layout import FactorTables, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache
    from ebmdsl.inference.report import Report
    from ebmdsl.program.options import Inference
    from ebmdsl.program.program import Tables

_WINDOWS_SCALE = 8


class ChainPlan(DiscretePlan):
    """Takes a chain, unless an approximate method is named, its domains differ widely, or its tuples are too many."""

    @classmethod
    def accepts(cls, options: Inference) -> bool:
        return options.tries_exact

    def objection(self, widths: Widths) -> str | None:
        return objection_to_padding(widths) or objection_to_tuples([self.program.energy], widths)

    def refined(self, widths: Widths, sources: Sequence[Tables] = ()) -> DiscretePlan:
        if objection_to_tuples(sources, widths):
            return discrete_fallback(self).refined(widths, sources)
        return super().refined(widths, sources)

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> DiscreteSolver:
        if sources not in cache:
            cache[sources] = ChainAssembly(factors.layout, factors.terms) if self._takes(factors, sources) else None
        if cache[sources] is None:
            return self.general.solver(factors, sources, cache)
        return ChainSolver(cache[sources], factors.tables)

    def _takes(self, factors: FactorTables, sources: tuple[Tables, ...]) -> bool:
        """Whether the chain's kernels serve this block. Those over tuples need the CPU, and may need much memory."""
        layout, order = factors.layout, order_of(sources)
        if order == 1:
            return True
        labels, longest = max(layout.widths.values()), int(np.diff(layout.starts).max(initial=0))
        entries = longest * padded_tuples(labels, order) + layout.size * window_entries(sources, labels)
        return not layout.batch.is_on_device and entries * layout.batch.dtype.itemsize <= self.options.megabytes * 1e6

    @functools.cached_property
    def _order(self) -> int:
        return order_of([self.program.energy])

    @functools.cached_property
    def _usual_sources(self) -> list[Tables]:
        """The energy, and those costs of the declared loss that lie on the chain."""
        loss = self.program.loss
        sources = dict.fromkeys([self.program.energy, *(loss.tables.values() if loss else ())])
        return [source for source in sources if self.name not in source.unfit_for]

    def workspace_bytes(self, batch: Batch) -> Array | None:
        if order_of(self._usual_sources) == 1 or batch.is_on_device:
            return None
        widths = widths_in(batch)
        if self.refined(widths, self._usual_sources) is not self:
            return None
        positions = sum(batch.data.counts(field.shape) for field in self.program.schema.discrete)
        return np.asarray(positions * window_entries(self._usual_sources, max(widths.values())) * batch.dtype.itemsize)

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        if len(widths) < len(self.program.order):
            return None
        labels, order = max(widths.values()), order_of(sources)
        most_entries = int(min(self.options.megabytes * 1e6 / kernels.dtype.itemsize, 2**62))
        orders = range(self._order, order + 1)
        solver = native_solver(kernels, labels, orders, padded_tuples(labels, order), most_entries)
        return solver._replace(is_bound_by_tables=window_entries(sources, labels) > 0)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return self._block_policy

    @functools.cached_property
    def _block_policy(self) -> BlockPolicy:
        has_nets = self.program.schema.has_nets
        # `widest` has the shapes of the largest intermediate arrays of one factor instance. If none is a matrix, the
        # kernels do nearly all the work. They take a few samples at a time anyway, so blocks can be larger.
        scale = 2 if not has_nets and all(len(shape) <= 1 for shape in self.program.widest) else 1
        if self._order > 1:  # there is far more work for each byte of the tables
            # Windows for each position fill a block with few samples, and a block's Python grows with the order.
            scale = _WINDOWS_SCALE if window_entries([self.program.energy], 1) else scale
            return BlockPolicy(block_scale=scale, thread_scale=1 / 4)
        return BlockPolicy(block_scale=scale, thread_scale=scale, loss_thread_scale=1 / scale)

    def device_work(self, widths: Widths) -> DeviceWork:
        if order_of(self._usual_sources) == 1:
            return DeviceWork(["the chain's passes"], ["nbest"])
        (first, *others), on_cpu = self.general.device_work(widths)
        on_gpu = [f"in place of the passes over tuples, {first}", *others]
        return DeviceWork(on_gpu if self._order > 1 else ["the chain's passes", *on_gpu], on_cpu)

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.chain.describe import ChainReport

        return ChainReport(self, probes)


PLAN = ChainPlan
