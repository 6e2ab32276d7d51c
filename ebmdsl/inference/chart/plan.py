"""The plan for charts: exact dynamic programming over an acyclic hypergraph.

A *chart* is a lattice in which an arc may have several sources, and may set elements of outputs and latents. A
*derivation* is a tree of arcs. A *block* is some samples that are solved together. `Plan` documents the methods.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.errors import UsageError
from ebmdsl.inference.generated.plan import RecurrencePlan
from ebmdsl.inference.plan import BlockPolicy, DeviceWork
from ebmdsl.program.options import EXACT_FIRST

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.chart.space import ChartSpace
    from ebmdsl.inference.layout import Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts

# About what listing takes for each turn of a rule's loops, of which conditions drop most.
_BYTES_PER_TURN = 32


class ChartPlan(RecurrencePlan):
    """Takes every model whose `lattice` statement is a chart."""

    may_lack_answers = True
    further_queries = frozenset({"arcs"})

    def check_options(self) -> None:
        chart = "a lattice whose arcs have several sources or use 'sets'"
        if self.options.method not in EXACT_FIRST:
            raise UsageError(f"'{self.options.method}' does not serve {chart}; inference on it is exact")
        if self.options.beam:
            raise UsageError(f"a beam does not serve {chart}; narrow its states with 'where' instead")

    def _space(self, layout: Layout, cache: Cache) -> ChartSpace:
        from ebmdsl.inference.chart.space import ChartSpace

        if ChartSpace not in cache:
            cache[ChartSpace] = ChartSpace(self.lattice, layout)
        space: ChartSpace = cache[ChartSpace]
        return space

    def describe_recurrence(self) -> list[str]:
        lines = super().describe_recurrence()
        if self.lattice.recurrence and not self.lattice.recurrence.is_set_once:
            which = "each sample" if self.lattice.sizes is None else "one sample of each size"
            lines.append(f"  It is not proved that each element is set once, so a check lists the arcs of {which}.")
        return lines

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        if self._check_sets not in cache and self.runs_recurrence(layout.batch):
            self._check_sets(layout.batch)
            cache[self._check_sets] = True
        return super().problem(layout, cache, parts, candidates)

    def _is_one_call(self, batch: Batch) -> bool:
        self._check_sets(batch)
        return super()._is_one_call(batch)

    def _check_sets(self, batch: Batch) -> None:
        """Raises a DataError if a derivation sets an element twice, or lacks one. Generated code would not notice."""
        if self.lattice.recurrence and not self.lattice.recurrence.is_set_once:
            from ebmdsl.inference.chart.sets_check import SetsCheck

            self.cache.setdefault(SetsCheck, SetsCheck(self.program)).run(batch)

    def listed_problem(self, layout: Layout, cache: Cache, parts: Parts) -> Problem:
        from ebmdsl.inference.chart.problem import ChartProblem
        from ebmdsl.inference.chart.reference import ReferencePasses
        from ebmdsl.inference.chart.solver import ChartSolver

        space, evaluated = self._space(layout, cache), [(part.at(), scale) for part, scale in parts]
        energy, scale = next((pair for pair in evaluated if pair[0].extra_tables), (None, 1.0))
        passes = ReferencePasses(space, energy.extra_tables if energy else None, scale)
        return ChartProblem(ChartSolver(space, evaluated, passes))

    def block_policy(self, widths: Widths) -> BlockPolicy:
        # A pass makes some calls for each level of the chart, whatever the number of samples, so blocks are large.
        return BlockPolicy(block_scale=16, thread_scale=16, threads_share_a_block=self.has_recurrence, lanes=8)

    def listed_bytes(self, batch: Batch) -> Array:
        from ebmdsl.inference.chart.space import loop_turns
        from ebmdsl.inference.measure import Measure

        with np.errstate(all="ignore"):
            return np.asarray(Measure(self.lattice, batch).bytes() + _BYTES_PER_TURN * loop_turns(self.lattice, batch))

    def device_work(self, widths: Widths) -> DeviceWork:
        listed = "the passes over listed arcs, for `arcs`" if self.lattice.recurrence else "all passes"
        return DeviceWork(["the chart's recurrence"] if self.lattice.recurrence else [], [listed])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.chart.describe import ChartReport

        return ChartReport(self, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        chart, schema = self.lattice.chart, self.program.schema
        names = [name for name in (chart.assigned if chart else ()) if schema.field(name).role == "output"]
        problem = "the search for the likeliest '{}', over all its derivations, would be approximate"
        return problem.format(names[0]) if names else None

    @property
    def paths(self) -> Mapping[str, int]:
        return {self.lattice.name: len(self.lattice.axes)}

    def defaults(self, layout: Layout, cache: Cache) -> Mapping[str, Array]:
        return {name: values for name, (_, values) in self._space(layout, cache).defaults.items()}

    @property
    def extra_tables_may_overflow(self) -> Sequence[bool]:
        return [table.may_overflow for table in self.lattice.tables]

    def extra_entries_read(self, layout: Layout, cache: Cache) -> list[Array]:
        from ebmdsl.inference.chart.reference import ReferencePasses
        from ebmdsl.inference.chart.selection import Selector

        space = self._space(layout, cache)
        (extras,) = Selector(space).selections(space.given)
        return [layout.batch.real(is_read) for is_read in ReferencePasses(space, None, 1).entries_read(extras)]


PLAN = ChartPlan
