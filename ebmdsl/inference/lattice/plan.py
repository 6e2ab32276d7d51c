"""The plan for lattices: shortest distances and forward-backward over an acyclic automaton, exact without a beam.

A plan tells the runtime how to solve a model; `Plan` documents the methods. A lattice is an automaton repeated for some
steps, such as the frames of a recording. Its *machines* are the transducers that it is composed with, and a *block* is
some samples that are solved together.
"""

from __future__ import annotations

import math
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
    from ebmdsl.inference.lattice.assembly import Assembly
    from ebmdsl.inference.layout import Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Problem
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.schema import Field


class LatticePlan(RecurrencePlan):
    """Takes every model with a `lattice` statement. Its discrete variables become coordinates of the states."""

    may_lack_answers = True
    further_queries = frozenset({"arcs"})

    def check_options(self) -> None:
        if self.options.method not in EXACT_FIRST:
            raise UsageError(f"'{self.options.method}' does not serve a lattice; its one approximation is a beam")
        if self.options.beam and self.options.method == "exact":
            raise UsageError("a beam is an approximation for lattices, so it is not exact")

    def _assembly(self, layout: Layout, cache: Cache) -> Assembly:
        """The block's automata, which are built once and kept in its cache."""
        assembly: Assembly | None = cache.get(self.lattice)
        if assembly is None:
            from ebmdsl.inference.lattice.assembly import Assembly

            assembly = cache[self.lattice] = Assembly(self.lattice, layout)
        return assembly

    def listed_problem(self, layout: Layout, cache: Cache, parts: Parts) -> Problem:
        from ebmdsl.inference.lattice.problem import LatticeProblem

        return LatticeProblem(self._assembly(layout, cache), [(part.at(), scale) for part, scale in parts])

    def block_policy(self, widths: Widths) -> BlockPolicy:
        # The kernels do nearly all the work, and take a few samples at a time anyway, so blocks may be large.
        policy = self.fallback.block_policy(widths)._replace(block_scale=4)
        if self.program.schema.has_nets:
            return policy
        # Each block takes milliseconds of Python, which threads cannot run at once. So blocks are fewer and larger, and
        # threads divide the samples of one among them. A recurrence's loss takes little Python.
        loss_scale = 1 / 8 if self.has_recurrence else 1
        return policy._replace(thread_scale=8, loss_thread_scale=loss_scale, threads_share_a_block=True)

    def listed_bytes(self, batch: Batch) -> Array:
        from ebmdsl.inference.lattice.structure import transducers
        from ebmdsl.inference.measure import Measure

        states = (len(built.machines.arc_starts) - 1 for built in transducers(self.lattice, batch.vocabulary))
        with np.errstate(all="ignore"):
            return Measure(self.lattice, batch).bytes(math.prod(states))

    def device_work(self, widths: Widths) -> DeviceWork:
        listing = ["listing the lattice's arcs" + (" for `arcs`" if self.has_recurrence else ", and composition")]
        return DeviceWork(["the lattice's passes, best paths and samples"], [*listing, "nbest"])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.lattice.describe import LatticeReport

        return LatticeReport(self, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        spelled = self.lattice.output
        return spelled and f"the search for the likeliest '{spelled}', over all its paths, would be approximate"

    @property
    def paths(self) -> Mapping[str, int]:
        return {self.lattice.name: len(self.lattice.axes)}

    def word_separators(self, output: Field) -> list[str]:
        machines = self.lattice.machines
        return [machine.separator for machine in machines if machine.separator and machine.writes == output.values]

    @property
    def extra_tables_may_overflow(self) -> Sequence[bool]:
        return [table.may_overflow for table in self.lattice.tables]

    def listed_run_length(self, layout: Layout, cache: Cache) -> int:
        """The most energies that are added up in the model's dtype before the sum moves to float64.

        The kernels move it at each step, but a path may pass many states within one step.
        """
        if not self.lattice.has_arcs_within_steps:
            return 1
        return max((int(lengths.max()) for lengths in self._assembly(layout, cache).measure.axes[1:]), default=1)

    def extra_entries_read(self, layout: Layout, cache: Cache) -> list[Array]:
        from ebmdsl.inference.lattice.problem import spelled_entries

        return spelled_entries(self._assembly(layout, cache))


PLAN = LatticePlan
