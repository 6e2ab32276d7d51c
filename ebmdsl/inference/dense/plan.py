"""The plan for products of arrays of variables, which stay matrices.

A *plan* tells the runtime how to solve one kind of model; inference/plan.py documents the methods. A *block* is a run
of samples that are solved together. Terms are *listed* if they have a row for each place where they apply, as the plan
for any graph needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.inference.dense.problem import DenseProblem
from ebmdsl.inference.dense.routing import are_narrow
from ebmdsl.inference.dense.wiring import Wiring
from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.layout import widths_in
from ebmdsl.inference.plan import BlockPolicy, DeviceWork, NativeSolver, Plan

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array, Kernels
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.discrete import DiscreteSolver
    from ebmdsl.inference.layout import FactorTables, Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.options import Inference
    from ebmdsl.program.program import ArrayTerms, Program, Tables

# Each block makes passes over the matrices and their gradients, so a thread needs many samples to gain: this many
# entries of beliefs, or as many as the matrices have. Until then, the threads share a block's native call.
_THREAD_ENTRIES = 1 << 18
# The native call takes as many samples at once as have so many entries, or as many as the matrices; up to a limit.
_GROUP_ENTRIES, _MOST_GROUP_ENTRIES = 1 << 16, 1 << 23
# The work that a native call saves, in entries of tables: NumPy is less slow at beliefs than at those, but Python takes
# some calls for each group of a sweep.
_BELIEFS_IN_AN_ENTRY, _ENTRIES_OF_A_GROUP = 4, 1 << 13
_MOST_LISTED_ENTRIES = 2048  # that a sample counts as having, since small blocks would repeat those passes


class DensePlan(DiscretePlan):
    """Takes a dense model under any method but importance sampling. routing.py picks a method for each query."""

    reads_array_terms = True
    sizes: Mapping[str, int] = {}  # of all its samples, if any variable is shaped by a size

    @classmethod
    def for_program(cls, name: str, program: Program, options: Inference, make_fallback: Callable[[], Plan]) -> Plan:
        if all(isinstance(extent, int) for field in program.schema.discrete for extent in field.shape):
            return cls(name, program, options, make_fallback)
        from ebmdsl.inference.dense.by_sizes import PlansBySizes

        def at(sizes: Mapping[str, int]) -> Plan:
            (plan := cls(name, program, options, lambda: general)).sizes = sizes
            return plan

        general = make_fallback()
        general.by_sizes = PlansBySizes(general, at)
        return general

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
            self.cache[Wiring] = _, wiring = batch.vocabulary, Wiring(self.program, batch, self._elements)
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
        scale = 2 * max(self._matrix_entries(widths, varies_by_sample=False) / _THREAD_ENTRIES, 1)
        return BlockPolicy(thread_scale=scale, threads_share_a_block=True)

    def _elements(self, name: str) -> int:
        return math.prod(self.sizes[n] if isinstance(n, str) else n for n in self.program.schema.field(name).shape)

    def _matrix_entries(self, widths: Widths, varies_by_sample: bool) -> int:
        """Those of the matrices that the samples share, or of those that one sample has."""
        terms = [t for t in self.array_terms.terms if len(t.variables) > 1 and t.varies_by_sample == varies_by_sample]
        return sum(
            math.prod(self._elements(name) * (1 if term.is_weighted else widths[name]) for name in term.variables)
            for term in terms
        )

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        terms = [term for source in sources for term in (source.with_arrays or source).terms]
        if any(len(term.variables) > 1 or term.sums for term in terms):
            return None
        from ebmdsl.inference.dense import assembly

        elements = [self._elements(name) for name in widths]
        each = sum(elements) * max(widths.values()) + self._matrix_entries(widths, varies_by_sample=True)
        entries = min(max(self._matrix_entries(widths, varies_by_sample=False), _GROUP_ENTRIES), _MOST_GROUP_ENTRIES)
        return NativeSolver(
            assembly.HEADER,
            tuple,
            ("all", "truth", "samples", "flips"),
            group_rows=max(entries // each, 1) * max(elements),
            reads_arrays=True,
            route=lambda batch, *asked: assembly.route(self.wiring(batch), batch, *asked),
        )

    def table_bytes(self, batch: Batch) -> Array | None:
        wiring = self.wiring(batch)
        entries = sum(variable.elements * variable.width for variable in wiring.variables)
        # With few pairs many queries list them, which is quickest if a whole block's fit in memory at once.
        entries = max(entries, min(wiring.listed_entries // 2, _MOST_LISTED_ENTRIES))
        return np.asarray(np.maximum(self._computed_entries(batch), entries) * batch.dtype.itemsize)

    def evaluated_bytes(self, batch: Batch) -> int | None:
        if not (wiring := self.wiring(batch)).is_large:  # its pairs may be listed
            return None
        shared = sum(math.prod(map(batch.vocabulary.extent, shape)) for shape in self.program.parameter_shapes)
        beliefs = batch.count * sum(variable.elements * variable.width for variable in wiring.variables)
        in_python = beliefs // _BELIEFS_IN_AN_ENTRY + _ENTRIES_OF_A_GROUP * len(wiring.groups)
        return max(int(self._computed_entries(batch).sum()), shared, in_python) * batch.dtype.itemsize

    def _computed_entries(self, batch: Batch) -> Array:
        """For each sample, the entries of the largest array that is computed for it alone."""
        data, found = batch.data, np.full(batch.count, self._matrix_entries(widths_in(batch), varies_by_sample=True))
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
