"""The plan for products of arrays of variables, which stay matrices.

A *plan* tells the runtime how to solve one kind of model; inference/plan.py documents the methods. A *block* is a run
of samples that are solved together. Terms are *listed* if they have a row for each place where they apply, as the plan
for any graph needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.inference.dense.problem import DenseProblem
from ebmdsl.inference.dense.routing import are_narrow
from ebmdsl.inference.dense.wiring import Wiring
from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.plan import BlockPolicy, DeviceWork

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.discrete import DiscreteSolver
    from ebmdsl.inference.layout import FactorTables, Layout, Widths
    from ebmdsl.inference.options import Inference
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.program import ArrayTerms, Tables

# Each block makes passes over the matrices and their gradients, so a thread needs many samples to gain.
_BLOCK_POLICY = BlockPolicy(thread_scale=2)
_MOST_LISTED_ENTRIES = 2048  # that a sample counts as having, since small blocks would repeat those passes


class DensePlan(DiscretePlan):
    """Takes a dense model under any method but importance sampling. routing.py picks a method for each query."""

    reads_array_terms = True

    @classmethod
    def accepts(cls, options: Inference) -> bool:
        return not options.candidates

    @property
    def array_terms(self) -> ArrayTerms:
        """Those of the energy."""
        assert self.program.energy.with_arrays and self.program.energy.with_arrays.arrays
        return self.program.energy.with_arrays.arrays

    def wiring(self, batch: Batch) -> Wiring:
        """The wiring for this batch's vocabulary, which is kept for as long as that is in use."""
        vocabulary, wiring = self.cache.get(Wiring, (None, None))
        if wiring is None or vocabulary is not batch.vocabulary:
            self.cache[Wiring] = _, wiring = batch.vocabulary, Wiring(self.program, batch)
        return wiring  # type: ignore[no-any-return]

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> DiscreteSolver:
        return self.general.solver(factors, sources, cache)

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        def tabulate() -> Problem:
            return self.general.problem(layout, cache, [(part.tabulated(), scale) for part, scale in parts])

        terms = [term for part, _ in parts for term in part.source.terms]
        if not any(part.source.arrays for part, _ in parts) or any(len(t.variables) > 1 or t.sums for t in terms):
            return tabulate()
        return DenseProblem(self, self.wiring(layout.batch), layout, cache, parts, tabulate)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return _BLOCK_POLICY

    def table_bytes(self, batch: Batch) -> Array | None:
        wiring = self.wiring(batch)
        entries = sum(variable.elements * variable.width for variable in wiring.variables)
        # With few pairs many queries list them, which is quickest if a whole block's fit in memory at once.
        entries = max(entries, min(wiring.listed_entries // 2, _MOST_LISTED_ENTRIES))
        return np.asarray(np.maximum(self._computed_entries(batch), entries) * batch.dtype.itemsize)

    def evaluated_bytes(self, batch: Batch) -> int | None:
        if not self.wiring(batch).is_large:  # its pairs may be listed
            return None
        # The solver's own arrays of beliefs do not count, since no generated loop makes them.
        shared = sum(math.prod(map(batch.vocabulary.extent, shape)) for shape in self.program.parameter_shapes)
        return max(int(self._computed_entries(batch).sum()), shared) * batch.dtype.itemsize

    def _computed_entries(self, batch: Batch) -> Array:
        """For each sample, the entries of the largest array that is computed for it alone."""
        data, found = batch.data, np.zeros(batch.count, np.int64)
        for shape in self.array_terms.shapes:
            lengths = [extent if extent in data.sizes else batch.vocabulary.extent(extent) for extent in shape]
            found = np.maximum(found, data.counts(lengths))
        return found

    @property
    def operands_may_overflow(self) -> Sequence[bool]:
        return [term.may_overflow for term in self.array_terms.terms]

    def device_work(self, widths: Widths) -> DeviceWork:
        on_gpu, on_cpu = self.general.device_work(widths)
        return DeviceWork(["the matrix products of closed forms and sweeps", *on_gpu], ["random numbers", *on_cpu])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.dense.describe import DenseReport

        return DenseReport(self.program, self.options, self.wiring(probes.no_samples), self.general, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        wiring = self.wiring(batch := probes.no_samples)
        if not are_narrow(wiring, batch.inference, np.ones((1, wiring.size), bool), batch.dtype.itemsize)[0]:
            return "summing them out ties too many variables together"
        return super().why_not_sum_latents(probes)


PLAN = DensePlan
