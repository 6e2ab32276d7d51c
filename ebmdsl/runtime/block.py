"""A run of samples small enough to stay in cache, and the queries and losses on it.

A plan is imported when a model first takes it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, padded_width
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.data.batch import Batch
from ebmdsl.errors import NumericError
from ebmdsl.inference.discrete import DiscreteProblem
from ebmdsl.inference.layout import Instances, Layout
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Pointwise, fit_float32, instances_of
from ebmdsl.program.program import ENERGY, Evaluate, Loss, Program, Query, Stage, Tables
from ebmdsl.runtime import device_memory
from ebmdsl.runtime.parameters import Gradient, ParameterValues
from ebmdsl.runtime.sparse import EntryCollector

if TYPE_CHECKING:
    from ebmdsl.inference.lattice.assembly import Assembly

# Large enough that Python's share of the time is small, and small enough for a core's cache.
_BLOCK_BYTES = 1 << 21
# The kernels of lattices and plain chains do nearly all the work, and go through a few samples at a time anyway.
_LATTICE_BLOCK_FACTOR, _PLAIN_BLOCK_FACTOR = 4, 2
# With less work than this, a thread loses more in waiting for the GIL than it gains.
_THREAD_BYTES = 1 << 19
# Other graphs take far more work for their size.
_GRAPH_THREAD_BYTES = 1 << 16
# A block of lattices takes milliseconds of Python, which threads cannot share.
_LATTICE_THREAD_BYTES = 1 << 22
# A search among real values reads its tables at about this many points at once.
_USUAL_POINTS = 32


def split_into_blocks(program: Program, batch: Batch, threads: int, only_for_losses: bool = False) -> list[Block]:
    if not batch.count:
        return []
    data = batch.data

    def extent(name: int | str) -> int:
        return int(data.sizes[str(name)].max()) if name in data.sizes else batch.vocabulary.extent(name)

    most = batch.inference.candidates + 1 if only_for_losses and batch.inference.candidates else math.inf
    widths = (math.prod(int(min(extent(name), most)) for name in shape) for shape in program.widest)
    width = padded_width(max(widths, default=1), batch.dtype)
    takes_points = program.schema.discrete or not program.energy.closed_form
    width *= _USUAL_POINTS if program.schema.continuous and takes_points else 1
    rows = np.ones(batch.count, np.int64)
    for field in program.schema.fields:
        rows = np.maximum(rows, data.counts(field.shape if field.role in ("output", "latent") else field.outer))
    for loops in program.loops:
        rows = np.maximum(rows, data.counts([name if name in data.sizes else extent(name) for name in loops]))
    ends = np.cumsum(rows) * (width * batch.dtype.itemsize)
    if program.lattice:
        from ebmdsl.inference.lattice.measure import Measure

        with np.errstate(all="ignore"):
            ends = ends + np.cumsum(Measure(program.lattice, batch).bytes)
    is_light = program.energy.on_chain and batch.inference.tries_exact
    is_plain = is_light and all(len(shape) <= 1 for shape in program.widest)
    is_plain = is_plain and not (program.schema.has_nets or program.schema.continuous or program.lattice)
    thread_bytes = _THREAD_BYTES * (2 if is_plain else 1) if is_light else _GRAPH_THREAD_BYTES
    shares_passes = bool(program.lattice) and not program.schema.has_nets  # see lattice/shared_pass.py
    thread_bytes = _LATTICE_THREAD_BYTES if shares_passes else thread_bytes
    shares = int(min(threads, max(1, ends[-1] // thread_bytes)))
    block_bytes = _BLOCK_BYTES * (_LATTICE_BLOCK_FACTOR if program.lattice else _PLAIN_BLOCK_FACTOR if is_plain else 1)
    block_bytes = device_memory.device_block_bytes() if batch.is_on_device else block_bytes
    count = shares * math.ceil(ends[-1] / (block_bytes * shares))
    if count == 1:
        return [Block(program, dataclasses.replace(batch, threads=threads) if shares_passes else batch)]
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], min(count, batch.count) + 1)[1:-1], "right")
    bounds = sorted({0, *cuts.tolist(), batch.count})
    batch = dataclasses.replace(batch, threads=max(1, threads // (len(bounds) - 1)))
    return [Block(program, batch[slice(start, stop)]) for start, stop in itertools.pairwise(bounds)]


class Block:
    """Keeps all that depends on the data alone, so that each evaluation does only the rest."""

    def __init__(self, program: Program, batch: Batch) -> None:
        self.program, self.batch = program, batch
        self._stages: dict[Stage, tuple[list[Instances], Evaluate]] = {}
        self._assemblies: dict[Any, Any] = {}
        self._layout: Layout | None = None
        self.takes_turns = False  # on a device; see device_memory.py

    def forget(self) -> None:
        self._stages, self._assemblies = {}, {}
        vars(self).pop("_in_float64", None)
        self.batch.shared.clear()

    def halves(self) -> list[Block]:
        cuts = sorted({0, self.batch.count // 2, self.batch.count})
        return [Block(self.program, self.batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]

    @property
    def layout(self) -> Layout:
        if self._layout is None:  # made by the thread that first needs it
            self._layout = Layout(self.batch, self.program.order)
        return self._layout

    @functools.cached_property
    def random_state(self) -> RandomState:
        return RandomState(self.batch.inference.seed, self.batch.count, *self.batch.data.numbers[:4].tolist())

    @functools.cached_property
    def _in_float64(self) -> Block:
        twin = Block(self.program, self.batch.in_float64())
        twin.takes_turns = self.takes_turns
        return twin

    @functools.cached_property
    def _needs_float64(self) -> bool:
        return self.program.needs_float64 or self.batch.needs_float64(self.program.numeric_fields)

    @functools.cached_property
    def _run_length(self) -> int:
        """Kernels move a path's energy to float64 at each step, but a path may stay in a step for many states."""
        lattice = self.program.lattice
        if lattice is None or not lattice.has_arcs_within_steps:
            return 1
        return max((int(lengths.max()) for lengths in self._lattices().measure.axes[1:]), default=1)

    def _tabulate(
        self, sources: Mapping[str, Tables], point: ParameterValues, betas: Iterable[float]
    ) -> tuple[Block, ParameterValues, dict[str, Pointwise]]:
        """The tables, with enough digits for queries at these betas; and the block and point that have their dtype."""
        if self.batch.dtype == FLOAT64:
            point = point.in_float64()
        elif point.dtype == FLOAT64 or self._needs_float64:
            return self._in_float64._tabulate(sources, point, betas)
        tables = {name: self._pointwise(source, point) for name, source in sources.items()}
        if self.batch.dtype == FLOAT64 or fit_float32(tables.values(), self.program.lattice, betas, self._run_length):
            return self, point, tables
        return self._in_float64._tabulate(sources, point, betas)

    def energy(self, point: ParameterValues, beta: float = math.inf) -> Problem:
        """The problem of the energy alone, with enough digits for queries at `beta`."""
        block, _, tables = self._tabulate({ENERGY: self.program.energy}, point, [beta])
        return block._problem([(tables[ENERGY], 1.0)])

    def _problem(self, parts: Sequence[tuple[Pointwise, float]], candidates: Any = None) -> Problem:
        if self.program.lattice:
            from ebmdsl.inference.lattice.problem import LatticeProblem

            return LatticeProblem(self._lattices(), [(part.at(), scale) for part, scale in parts])
        if self.program.schema.continuous:
            from ebmdsl.inference.continuous.problem import ContinuousProblem

            return ContinuousProblem(self.layout, self._assemblies, parts)
        if candidates and parts:
            from ebmdsl.inference.importance import SampledProblem

            return SampledProblem(self.layout, self._assemblies, parts, candidates)
        return DiscreteProblem(self.layout, self._assemblies, [(part.at(), scale) for part, scale in parts])

    def _lattices(self) -> Assembly:
        assert self.program.lattice is not None
        assembly: Assembly | None = self._assemblies.get(self.program.lattice)
        if assembly is None:
            from ebmdsl.inference.lattice.assembly import Assembly

            assembly = self._assemblies[self.program.lattice] = Assembly(self.program.lattice, self.layout)
        return assembly

    def losses(
        self, loss: Loss, point: ParameterValues, gradient: Gradient | None, seeds: Array | None, strict: bool
    ) -> tuple[Array, Exactness]:
        """Each sample's loss; their gradients, times `seeds`, are added to `gradient`.

        A sample whose labels are forbidden, or whose lattice has no path, is an error if `strict`, and otherwise has
        the loss NaN.
        """
        block, point, tables = self._tabulate(loss.tables, point, loss.betas)
        return block._losses(loss, point, tables, self.random_state, gradient, seeds, strict)

    def _losses(
        self,
        loss: Loss,
        point: ParameterValues,
        tables: Mapping[str, Pointwise],
        random_state: RandomState,
        gradient: Gradient | None,
        seeds: Array | None,
        strict: bool,
    ) -> tuple[Array, Exactness]:
        candidates = None
        if loss.drawn:
            from ebmdsl.inference.importance import draw_candidates

            candidates = random_state.draw(
                loss.drawn, lambda _: draw_candidates(self.layout, loss.drawn, random_state.random)
            )
        problems = {
            summands: self._problem([(tables[name], times) for name, times in summands], candidates)
            for summands in dict.fromkeys(query.summands for query in loss.queries)
        }
        outcomes = [problems[q.summands].ask(q, gradient is not None, random_state) for q in loss.queries]
        for query, outcome in zip(loss.queries, outcomes, strict=True):
            if not strict and gradient is None and query.over != "samples":  # the figure that `evaluate` reports
                problems[query.summands].clip(outcome, query.over, query.beta)
        ceilings = [
            _ceiling(problems[q.summands], q, own, gradient is not None)
            for q, own in zip(loss.queries, outcomes, strict=True)
        ]
        values = [
            own.values if c is None else np.minimum(own.values, c.values)
            for own, c in zip(outcomes, ceilings, strict=True)
        ]
        excused = np.zeros(self.batch.count, bool)
        for query, outcome in sorted(zip(loss.queries, outcomes, strict=True), key=lambda pair: pair[0].over):
            if not strict and (query.over == "truth" or (query.over == "all" and self.program.lattice)):
                excused |= outcome.values == np.inf
            elif query.over == "all" or query.over == "truth":
                problems[query.summands].require_possible(outcome, query.over)
        (losses,), backward = self._stage(loss.stage)[1](point, *map(self.batch.place, values))
        losses = to_host(losses)
        for sample in np.flatnonzero(~np.isfinite(losses) & ~excused)[:1]:
            value = "NaN" if np.isnan(losses[sample]) else losses[sample]
            raise NumericError(f"{self.batch.data.where(sample)}: the loss {loss.text} is {value}")
        if gradient is not None:
            weights = map(to_host, backward(gradient, self.batch.place(seeds)))
            for query, outcome, ceiling, weight in zip(loss.queries, outcomes, ceilings, weights, strict=True):
                if ceiling is not None:
                    is_beaten = ceiling.values < outcome.values
                    problems[query.summands].backward(ceiling, weight * is_beaten)
                    weight = weight * ~is_beaten
                problems[query.summands].backward(outcome, weight)
            _pass_back(problems.values(), gradient)
        beaten = sum(int((own.values > value + 1e-3).sum()) for own, value in zip(outcomes, values, strict=True))
        return np.where(excused, np.nan, losses), dataclasses.replace(Exactness.of(*outcomes), beaten=beaten)

    def note_sparse_reads(self, point: ParameterValues, collector: EntryCollector) -> None:
        assert self.program.sparse_reads is not None
        if point.dtype != self.batch.dtype:
            twin = self if self.batch.dtype == FLOAT64 else self._in_float64
            return twin.note_sparse_reads(point.in_float64(), collector)
        reads = self._pointwise(self.program.sparse_reads, point).at()
        seeds = []
        for instances, table in zip(reads.terms, reads.tables, strict=True):
            if instances.term.shared:
                seeds.append(self.batch.real(self.layout.allowed_anywhere(instances, table.values.shape)))
            else:
                seeds.append(self.batch.real(self.layout.allowed_by_labels(instances, table.values.shape[1:])))
        if self.program.lattice:
            from ebmdsl.inference.lattice.problem import spelled_entries

            pairs = zip(spelled_entries(self._lattices()), reads.lattice, strict=True)
            seeds += [seed.reshape(table.shape) for seed, table in pairs]
        reads.backward(collector, *seeds)
        self._stages.pop(self.program.sparse_reads.stage, None)

    def _stage(self, stage: Stage, source: Tables | None = None) -> tuple[list[Instances], Evaluate]:
        if stage not in self._stages:
            if self.batch.is_on_device:
                device_memory.move_in(self)
            fixed, evaluate = stage(self.batch)
            self._stages[stage] = instances_of(source, fixed) if source else [], evaluate
        return self._stages[stage]

    def evaluate(self, source: Tables, point: ParameterValues) -> Evaluated:
        return self._tabulate({"": source}, point, [math.inf])[2][""].at()

    def _pointwise(self, source: Tables, point: ParameterValues) -> Pointwise:
        terms, evaluate = self._stage(source.stage, source)
        return Pointwise(source, terms, lambda: evaluate(point), lambda other: self._pointwise(other, point))


def _ceiling(problem: Problem, query: Query, outcome: Outcome, differentiable: bool) -> Outcome | None:
    """A value over all answers is at most that over the given labels. Training would exploit an approximation that
    is not, and drive the loss below its true least."""
    if query.over != "all" or not outcome.approximations or not problem.has_ceiling(query):
        return None
    ceiling = problem.solver.reduce("truth", query.beta, differentiable)
    ceiling.values = np.where(ceiling.exact & ~outcome.exact, ceiling.values, np.inf)
    return ceiling


def _pass_back(problems: Iterable[Problem], gradient: Gradient) -> None:
    """Carry the tables' gradients on to the parameters, once for the energy and once for each cost."""
    totals: dict[Evaluated, list[Array]] = {}
    for problem in problems:
        for part, seeds in problem.table_gradients():
            if part.source.points:  # never shared, and large
                part.backward(gradient, *seeds)
            else:
                totals[part] = [a + b for a, b in zip(totals[part], seeds, strict=True)] if part in totals else seeds
    for part, seeds in totals.items():
        part.backward(gradient, *seeds)
