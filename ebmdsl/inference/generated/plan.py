"""What the plans for lattices and for charts share: they run the generated recurrence, once the model is fused.

Otherwise they *list* the arcs, and run fixed kernels or NumPy on the list. `Plan` documents the methods.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.backends.precision import FLOAT64, LONGEST_IN_FLOAT32
from ebmdsl.errors import DataError
from ebmdsl.inference.plan import NativeSolver, Plan
from ebmdsl.program.lattice import Chart, ChartRule, Lattice

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ebmdsl.backends.interface import Array, Kernels
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.generated.operands import Sizes
    from ebmdsl.inference.layout import Layout, Widths
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.program import Tables

# The work of an arc, as runtime/tiering.py counts it: where each is listed, and where the steps share one list.
_WORK_OF_AN_ARC, _WORK_OF_A_REPEATED_ARC = 32, 2
_MANY_ARCS = 1 << 26  # beside which the Python around a pass does not count
# A block that runs the recurrence is this many times as large, and has some samples to fill the lanes with. It is no
# larger because a few queries still list its arcs.
_LARGER_BLOCKS, _MOST_BYTES_A_SAMPLE = 64, 1 << 15


class RecurrencePlan(Plan):
    """A plan for a model with a `lattice` statement."""

    @property
    def lattice(self) -> Lattice:
        """The record of the statement."""
        assert self.program.lattice is not None
        return self.program.lattice

    @abc.abstractmethod
    def listed_problem(self, layout: Layout, cache: Cache, parts: Parts) -> Problem:
        """The problem on the listed arcs."""

    @abc.abstractmethod
    def listed_bytes(self, batch: Batch) -> Array:
        """For each sample, the memory that this takes."""

    def listed_run_length(self, layout: Layout, cache: Cache) -> int:
        """The `run_length` of that problem."""
        return 1

    def describe_recurrence(self) -> list[str]:
        """Lines for `check` on what is generated."""
        if self.lattice.recurrence is None or self.options.beam:
            return [f"  It has no generated recurrence, because {self.lattice.why_no_recurrence or 'it has a beam'}."]
        return [f"  {line}" for line in self.lattice.recurrence.summary]

    @property
    def has_recurrence(self) -> bool:
        """Whether large work runs as generated code."""
        return self.lattice.recurrence is not None and not self.options.beam

    def runs_recurrence(self, batch: Batch) -> bool:
        return batch.is_fused and batch.count > 0 and self.has_recurrence

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        if not self.has_recurrence:
            return None
        from ebmdsl.inference.generated.assembly import native_solver

        return native_solver(self.program, kernels.dtype, sources, self._is_one_call)

    def _is_one_call(self, batch: Batch) -> bool:
        """False where threads would share the block, or a pass may leave float64. One call can do neither."""
        from ebmdsl.inference.generated.operands import useful_threads

        assert self.lattice.recurrence is not None
        if batch.dtype == FLOAT64 and self.lattice.recurrence.step_energies and self._arcs(batch) > _MANY_ARCS:
            return False
        return useful_threads(self.lattice.recurrence, batch, batch.count) == 1

    def _arcs(self, batch: Batch) -> int:
        """A bound on those of the recurrence; 0 if there is none."""
        if self.lattice.recurrence is None or not self.has_recurrence:
            return 0
        with np.errstate(all="ignore"):
            return int(min(float(self.lattice.recurrence.arcs(batch)[0][0].sum()), 2**50))

    def inference_work(self, batch: Batch) -> int:
        return self._arcs(batch) * (_WORK_OF_A_REPEATED_ARC if self.lattice.has_steps else _WORK_OF_AN_ARC)

    def workspace_bytes(self, batch: Batch) -> Array:
        with np.errstate(all="ignore"):
            listed = self.listed_bytes(batch)
        if not self.runs_recurrence(batch):
            return listed
        return np.minimum(listed / _LARGER_BLOCKS, _MOST_BYTES_A_SAMPLE * 4 * self.block_policy({}).block_scale)

    @property
    def operands_may_overflow(self) -> tuple[bool, ...]:
        return self.lattice.recurrence.may_overflow if self.lattice.recurrence else ()

    def minimises_in_float64(self, batch: Batch) -> bool:
        sizes = [batch.data.sizes[name] for name in self.lattice.sizes or ()]
        return any(n.item(n.argmax()) > LONGEST_IN_FLOAT32 for n in sizes if len(n)) and self.runs_recurrence(batch)

    def run_length(self, layout: Layout, cache: Cache, beta: float) -> int:
        """A recurrence's sums keep their exponents apart, so only its minima lose digits along a path."""
        sizes = self._sizes(layout, cache) if self.runs_recurrence(layout.batch) else None
        if sizes is None:
            return self.listed_run_length(layout, cache)
        return sizes.longest if beta == np.inf else 1

    @functools.cached_property
    def _as_chart(self) -> Lattice:
        """A path is a derivation whose arcs have one source each, and set nothing."""
        chart = self.lattice.chart or Chart((ChartRule("an arc", 1, (), ()),), (), lambda _: ([], None))
        return dataclasses.replace(self.lattice, has_steps=False, chart=chart)

    def _sizes(self, layout: Layout, cache: Cache) -> Sizes | None:
        """None if an operand fails a check. It may have entries that no arc reads, so the listed arcs decide."""
        from ebmdsl.inference.chart.space import ChartSpace
        from ebmdsl.inference.generated.operands import Sizes

        if Sizes not in cache:
            assert self.lattice.recurrence is not None
            cache[Sizes] = None
            with contextlib.suppress(DataError):
                cache[Sizes] = Sizes(self.lattice.recurrence, ChartSpace(self._as_chart, layout))
        sizes: Sizes | None = cache[Sizes]
        return sizes

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        def listed() -> Problem:
            return self.listed_problem(layout, cache, [(part.tabulated(), scale) for part, scale in parts])

        energy, scale = next(((part, scale) for part, scale in parts if part.stands_for), (None, 0))
        if energy is None or not scale > 0 or (sizes := self._sizes(layout, cache)) is None:
            return listed()
        from ebmdsl.inference.generated.problem import GeneratedProblem, problem_of

        generated = problem_of(sizes, [(part.at(), multiple) for part, multiple in parts], energy.at(), scale)
        return GeneratedProblem(generated, listed, self.lattice)
