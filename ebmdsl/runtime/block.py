"""A run of samples small enough to stay in cache, and the queries and losses on it."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.kernels.interface import Array, ChainPass, Over, padded_width
from ebmdsl.runtime import ops
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.chain import ChainAssembly, ChainLayout, Instances
from ebmdsl.runtime.parameters import Gradient, Point
from ebmdsl.runtime.program import Backward, Evaluate, Loss, Program, Stage, Tables
from ebmdsl.runtime.sparse import EntryCollector

# Large enough that Python's share of the time is small, and small enough for a core's cache.
_BLOCK_BYTES = 1 << 21
# With less work than this, a thread loses more in waiting for the GIL than it gains.
_THREAD_BYTES = 1 << 19


def split_into_blocks(program: Program, batch: Batch, threads: int) -> list["Block"]:
    if not batch.count:
        return []
    data = batch.data

    def extent(name: int | str) -> int:
        return int(data.sizes[str(name)].max()) if name in data.sizes else batch.vocabulary.extent(name)

    width = padded_width(max((math.prod(map(extent, shape)) for shape in program.widest), default=1), batch.dtype)
    rows = np.ones(batch.count, np.int64)
    for field in program.schema.fields:
        rows = np.maximum(rows, data.counts(field.shape if field.role in ("output", "latent") else field.outer))
    ends = np.cumsum(rows) * (width * batch.dtype.itemsize)
    shares = int(min(threads, max(1, ends[-1] // _THREAD_BYTES)))
    count = shares * math.ceil(ends[-1] / (_BLOCK_BYTES * shares))
    if count == 1:
        return [Block(program, batch)]
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], min(count, batch.count) + 1)[1:-1], "right")
    bounds = sorted({0, *cuts.tolist(), batch.count})
    return [Block(program, batch[slice(start, stop)]) for start, stop in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class _Evaluated:
    """The energy or a cost, at one point."""

    source: Tables
    terms: Sequence[Instances]
    tables: Sequence[Array]
    backward: Backward


class Problem:
    """A weighted sum of the energy and costs on a block, ready for the kernels."""

    def __init__(self, block: "Block", point: Point, parts: Sequence[tuple[_Evaluated, float]]) -> None:
        self._block, self._kernels, self.parts = block, point.kernels, parts
        self._terms = [instances for part, _ in parts for instances in part.terms]
        self._tables = [table if scale == 1 else scale * table for part, scale in parts for table in part.tables]
        self._require_energies()
        self._assembly = block.assembly(tuple(part.source for part, _ in parts), self._terms)
        self.chains, self.offsets = self._assembly.assemble(self._tables)

    def _require_energies(self) -> None:
        for instances, table in zip(self._terms, self._tables, strict=True):
            if len(instances.samples) and not table.min(initial=np.inf) > -np.inf:
                first = np.flatnonzero(~(table > -np.inf))[0]
                row = 0 if instances.term.shared else first // (table.size // len(table))
                problem = "NaN" if np.isnan(table.flat[first]) else "-inf"
                where = self._block.batch.data.where(instances.samples[row])
                raise NumericError(f"{where}: {instances.term.rule} gives {problem}; an energy is a number or inf")

    def forward(self, over: Over, beta: float, differentiable: bool = False) -> tuple[Array, ChainPass]:
        result = self._kernels.chain_forward(self.chains, over, beta, differentiable)
        return result.values + self.offsets, result

    @functools.cached_property
    def _gradients(self) -> tuple[Array, Array, Array]:
        return np.zeros_like(self.offsets), np.zeros_like(self.chains.unary), np.zeros_like(self.chains.links)

    def backward(self, result: ChainPass, weights: Array) -> None:
        offsets, unary, links = self._gradients
        offsets += weights
        result.backward(weights, unary, links)

    def table_gradients(self) -> list[tuple[_Evaluated, list[Array]]]:
        gradients = iter(self._assembly.table_gradients(self._tables, *self._gradients))
        return [
            (part, [g if scale == 1 else scale * g for g in itertools.islice(gradients, len(part.tables))])
            for part, scale in self.parts
        ]

    def require_possible(self, values: Array, over: Over) -> None:
        for sample in np.flatnonzero(values == np.inf)[:1]:
            problem = "its labels are forbidden" if over == "truth" else "every configuration is forbidden"
            raise ImpossibleError(f"{self._block.batch.data.where(sample)}: {problem}{self._blame(sample, over)}")

    def _blame(self, sample: int, over: Over) -> str:
        """The rule that alone forbids the sample, or else all that forbid anything in it."""
        layout = self._block.layout
        for name, counts in layout.value_counts.items():
            if counts[sample] == 0 and all(layout.batch.data.shape_of(layout.fields[name], sample)):
                return f", because {layout.fields[name]} has no value to take: {layout.fields[name].values} is 0"
        suspects: dict[str, None] = {}
        for instances, table in zip(self._terms, self._tables, strict=True):
            rows = np.flatnonzero(instances.samples == sample)
            own = Instances(instances.term, instances.samples[rows], [e[rows] for e in instances.elements])
            forbidden = table[None] == np.inf if instances.term.shared else table[rows] == np.inf
            allowed = layout.allowed_by_labels(own, forbidden.shape[1:]) | (over != "truth")
            for row in np.flatnonzero((forbidden | ~allowed).all(tuple(range(1, allowed.ndim))))[:1]:
                places = zip(own.term.variables, own.elements, strict=True)
                at = " and ".join(self._element(name, sample, elements[row]) for name, elements in places)
                return f" by {own.term.rule}" + (f", at {at}" if at else "")
            if (forbidden & allowed).any():
                suspects[own.term.rule] = None
        return f" by {' together with '.join(suspects)}" if suspects else ""

    def _element(self, name: str, sample: int, element: int) -> str:
        shape = self._block.batch.data.shape_of(self._block.layout.fields[name], sample)
        return f"{name}{[int(i) for i in np.unravel_index(element, shape)] or ''}"


class Block:
    """Keeps all that depends on the data alone, so that each evaluation does only the rest."""

    def __init__(self, program: Program, batch: Batch) -> None:
        self.program, self.batch = program, batch
        self._stages: dict[Stage, tuple[list[Array], Evaluate]] = {}
        self._assemblies: dict[tuple[Tables, ...], ChainAssembly] = {}
        self._layout: ChainLayout | None = None

    @property
    def layout(self) -> ChainLayout:
        if self._layout is None:  # made by the thread that first needs it
            self._layout = ChainLayout(self.batch, self.program.chain)
        return self._layout

    def assembly(self, sources: tuple[Tables, ...], terms: Sequence[Instances]) -> ChainAssembly:
        if sources not in self._assemblies:
            self._assemblies[sources] = ChainAssembly(self.layout, terms)
        return self._assemblies[sources]

    def energy(self, point: Point) -> Problem:
        return Problem(self, point, [(self._evaluate(self.program.energy, point), 1.0)])

    def losses(self, loss: Loss, point: Point, gradient: Gradient | None, scale: float, strict: bool) -> Array:
        """Each sample's loss; `scale` times their gradients is added to `gradient`.

        A sample whose labels are forbidden is an error if `strict`, and otherwise has the loss NaN.
        """
        evaluated = {name: self._evaluate(tables, point) for name, tables in loss.tables.items()}
        problems = {
            summands: Problem(self, point, [(evaluated[name], multiple) for name, multiple in summands])
            for summands in dict.fromkeys(query.summands for query in loss.queries)
        }
        results = [problems[q.summands].forward(q.over, q.beta, gradient is not None) for q in loss.queries]
        excused = np.zeros(self.batch.count, bool)
        for query, (values, _) in sorted(zip(loss.queries, results, strict=True), key=lambda pair: pair[0].over):
            if query.over == "truth" and not strict:
                excused |= values == np.inf
            elif query.over != "wrong":
                problems[query.summands].require_possible(values, query.over)
        (losses,), backward = self._stage(loss.stage)[1](point, *(values for values, _ in results))
        for sample in np.flatnonzero(~np.isfinite(losses) & ~excused)[:1]:
            value = "NaN" if np.isnan(losses[sample]) else losses[sample]
            raise NumericError(f"{self.batch.data.where(sample)}: the loss {loss.text} is {value}")
        if gradient is not None:
            weights = backward(gradient, np.full(self.batch.count, scale))
            for query, (values, result), weight in zip(loss.queries, results, weights, strict=True):
                problems[query.summands].backward(result, np.where(values < np.inf, weight, 0).astype(np.float64))
            _pass_back(problems, gradient)
        return np.where(excused, np.nan, losses)

    def note_sparse_reads(self, point: Point, collector: EntryCollector) -> None:
        assert self.program.sparse_reads is not None
        reads = self._evaluate(self.program.sparse_reads, point)
        seeds = []
        for instances, table in zip(reads.terms, reads.tables, strict=True):
            shared = instances.term.shared
            allowed = self.batch.real(self.layout.allowed_by_labels(instances, table.shape[not shared :]))
            seeds.append(ops.total(allowed, (0,)) if shared else allowed)
        reads.backward(collector, *seeds)
        del self._stages[self.program.sparse_reads.stage]

    def _stage(self, stage: Stage) -> tuple[list[Array], Evaluate]:
        if stage not in self._stages:
            self._stages[stage] = stage(self.batch)
        return self._stages[stage]

    def _evaluate(self, source: Tables, point: Point) -> _Evaluated:
        fixed, evaluate = self._stage(source.stage)
        arrays = iter(fixed)
        terms = [Instances(term, next(arrays), [next(arrays) for _ in term.variables]) for term in source.terms]
        tables, backward = evaluate(point)
        return _Evaluated(source, terms, [np.asarray(table) for table in tables], backward)


def _pass_back(problems: Mapping[Any, Problem], gradient: Gradient) -> None:
    """Carry the tables' gradients on to the parameters, once for the energy and once for each cost."""
    totals: dict[Tables, tuple[_Evaluated, list[Array]]] = {}
    for problem in problems.values():
        for part, seeds in problem.table_gradients():
            if part.source in totals:
                seeds = [a + b for a, b in zip(totals[part.source][1], seeds, strict=True)]
            totals[part.source] = part, seeds
    for part, seeds in totals.values():
        part.backward(gradient, *seeds)
