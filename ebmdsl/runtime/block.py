"""A *block*: a run of samples small enough to stay in cache, and its tables at given values of the parameters.

A *table* holds a factor's energies. A `source` is the generated code for the tables of the energy, or of a *cost* that
a loss adds to it. Such code is a `Stage`: a function that does the work which depends on the data alone, and returns a
function of the parameters. `point` is the parameters' values. The *plan* picks the inference algorithms, and a
`Problem` answers queries on one block's tables.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.data.batch import Batch
from ebmdsl.errors import DataError
from ebmdsl.inference.layout import Instances, Layout
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import Cache, Candidates, Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Parts, Pointwise, QuickEnergy, fit_float32, instances_of
from ebmdsl.program.program import ENERGY, Evaluate, Loss, Stage, Tables
from ebmdsl.runtime import residency
from ebmdsl.runtime.parameters import ParameterValues

if TYPE_CHECKING:  # a short run never needs the native call
    from ebmdsl.runtime.native.block import NativeBlock
    from ebmdsl.runtime.native.model import NativeModel


class Block:
    """Keeps all that depends on the data alone, so that each evaluation does only the rest."""

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan, self.program, self.batch = plan, plan.program, batch
        self.cache: Cache = {}  # for the plan
        # For each stage that has run: where its factors apply, and its function of the parameters.
        self._stages: dict[Stage, tuple[list[Instances], Evaluate]] = {}
        self._layout: Layout | None = None
        self._native: dict[NativeModel | None, NativeBlock | None] = {}
        self.takes_turns = False  # whether it evicts all other blocks from the GPU before it runs

    def forget(self) -> None:
        """Drops all that is kept, to free a device's memory."""
        self._stages, self.cache = {}, {}
        vars(self).pop("in_float64", None)
        self.batch.shared.clear()

    def halves(self) -> list[Block]:
        """Two blocks with half of the samples each; one, if there is only one sample."""
        cuts = sorted({0, self.batch.count // 2, self.batch.count})
        return [Block(self.plan, self.batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]

    @property
    def layout(self) -> Layout:
        """The positions of the discrete variables."""
        if self._layout is None:  # made by the thread that first needs it
            self._layout = Layout(self.batch, self.program.order)
        return self._layout

    @functools.cached_property
    def random_state(self) -> RandomState:
        """For sampled losses. Its seed comes from the options and the samples' numbers."""
        return RandomState(self.batch.inference.seed, self.batch.count, *self.batch.data.numbers[:4].tolist())

    @functools.cached_property
    def in_float64(self) -> Block:
        """The same samples, for tables that float32 cannot hold."""
        twin = Block(self.plan, self.batch.in_float64())
        twin.takes_turns = self.takes_turns
        return twin

    @functools.cached_property
    def _needs_float64(self) -> bool:
        return self.program.needs_float64 or self.batch.needs_float64(self.program.numeric_fields)

    def tabulate(
        self, sources: Mapping[str, Tables], point: ParameterValues, betas: Iterable[float]
    ) -> tuple[Block, ParameterValues, dict[str, Pointwise]]:
        """Evaluates the energy or costs, in float64 if queries at these betas need its digits.

        Returns the block and the parameters in the dtype that was used, and the tables by name.
        """
        if self.batch.dtype == FLOAT64:
            point = point.in_float64()
        elif point.dtype == FLOAT64 or self._needs_float64:
            return self.in_float64.tabulate(sources, point, betas)
        tables = {
            name: self._operands(source, point) or self.pointwise(source, point) for name, source in sources.items()
        }
        if self.batch.dtype == FLOAT64:
            return self, point, tables
        has_operands = any(part.stands_for for part in tables.values())
        may_overflow = self.plan.operands_may_overflow if has_operands else self.plan.extra_tables_may_overflow
        run_length = functools.partial(self.plan.run_length, self.layout, self.cache)
        if fit_float32(tables.values(), may_overflow, betas, run_length):
            return self, point, tables
        return self.in_float64.tabulate(sources, point, betas)

    def _operands(self, source: Tables, point: ParameterValues) -> Pointwise | None:
        """The energy in its form with whole arrays, or in that for a generated recurrence, if the plan wants one."""
        if source.with_arrays is not None and self.plan.reads_array_terms:
            (found := self.pointwise(source.with_arrays, point)).stands_for = source
            return found
        if source.for_recurrence is None or not self.plan.runs_recurrence(self.batch):
            return None
        try:
            (found := self.pointwise(source.for_recurrence, point)).at()
        except DataError:  # an operand may have entries that no arc reads, so the tables decide
            return None
        found.stands_for = source
        return found

    def evaluate(self, source: Tables, point: ParameterValues) -> Evaluated:
        """The tables of the energy or a cost, with enough digits for minima."""
        _, _, tables = self.tabulate({"": source}, point, [math.inf])
        return tables[""].tabulated().at()

    def energy(self, point: ParameterValues, beta: float = math.inf) -> Problem:
        """The problem of the energy alone, with enough digits for queries at `beta`."""
        block, _, tables = self.tabulate({ENERGY: self.program.energy}, point, [beta])
        return block.problem([(tables[ENERGY], 1.0)])

    def quick_energy(self, point: ParameterValues, beta: float = math.inf) -> Problem:
        """As `energy`, for a caller that wants only answers. The tables may then never leave C."""
        block = self._wide_enough(beta)
        return block.native_problem(point, beta) or block.energy(point, beta)

    def _wide_enough(self, beta: float) -> Block:
        """This block, or its twin in float64 where the sizes alone call for that."""
        is_long = beta == math.inf and self.batch.dtype != FLOAT64 and self.plan.minimises_in_float64(self.batch)
        return self.in_float64 if is_long else self

    def native_problem(self, point: ParameterValues, beta: float) -> Problem | None:
        """The problem of the energy alone, if its queries can run in one call into C."""
        if (native := (block := self._wide_enough(beta)).native(None, point)) is None:
            return None
        from ebmdsl.runtime.native.problem import NativeProblem

        return NativeProblem(self.layout, native, point, lambda: block.energy(point, beta))

    def native(self, loss: Loss | None, point: ParameterValues) -> NativeBlock | None:
        """What runs this loss on the block in one call into C; for None, the queries. None if nothing does."""
        if not self.batch.is_fused or (point.dtype != self.batch.dtype and loss is not None):
            return None
        from ebmdsl.runtime.native.block import native_block
        from ebmdsl.runtime.native.model import native_model

        model = native_model(self.plan, self.batch, loss, point)
        if model is not None and model not in self._native and self.batch.count:
            # A loss is likely to be evaluated again, and a query is not.
            self._native[model] = native_block(self.plan, model, self.batch, loss, point, loss is not None)
        return self._native.get(model)

    def problem(self, parts: Parts, candidates: Candidates | None = None) -> Problem:
        """The plan's problem for a weighted sum of this block's tables."""
        return self.plan.problem(self.layout, self.cache, parts, candidates)

    def pointwise(self, source: Tables, point: ParameterValues) -> Pointwise:
        """The tables in this block's dtype, whether or not that has enough digits.

        The result's `at` evaluates them, at given values of the real variables if they read any.
        """
        terms, evaluate = self.stage(source.stage, source)
        if source.is_hamming and self.layout.has_sets:
            from ebmdsl.inference.set_mistakes import SetMistakes

            if (key := (SetMistakes, source)) not in self.cache:
                self.cache[key] = SetMistakes(self.layout, source, terms, evaluate)
            source, terms, evaluate = self.cache[key].source, self.cache[key].terms, self.cache[key].evaluate

        def related(other: Tables, samples: Array | None = None) -> Pointwise:
            return (self if samples is None else self._part(samples)).pointwise(other, point)

        found = Pointwise(source, terms, lambda: evaluate(point), related)
        if source is self.program.energy and source.points:
            found.make_quick = functools.partial(self._native_surface, point)
        return found

    def _native_surface(self, point: ParameterValues) -> QuickEnergy | None:
        native = self.native(None, point)
        if native is None or not native.model.chooses_points or native.batch.dtype != point.dtype:
            return None
        from ebmdsl.runtime.native.surface import NativeSurface

        return NativeSurface(native, point)

    def _part(self, samples: Array) -> Block:
        """The block of some of the samples, which is kept."""
        if (key := (Block, samples.tobytes())) not in self.cache:
            self.cache[key] = Block(self.plan, self.batch[samples])
        part: Block = self.cache[key]
        return part

    def stage(self, stage: Stage, source: Tables | None = None) -> tuple[list[Instances], Evaluate]:
        """Runs the step of a generated function that no parameter affects, once.

        Returns the instances of the terms of `source`, if it is given, and the function's next step.
        """
        if stage not in self._stages:
            if self.batch.is_on_device:
                residency.move_in(self)
            fixed, evaluate = stage(self.batch)
            self._stages[stage] = instances_of(source, fixed, self.batch.count) if source else [], evaluate
        return self._stages[stage]

    def forget_stage(self, stage: Stage) -> None:
        """Drops what was kept for a generated function that will not run again."""
        self._stages.pop(stage, None)
