"""Measuring a model's graphs by running the planner: on the user's samples, or on made-up ones of several sizes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Over
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.encoding import encode
from ebmdsl.data.packing import Packer
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.inference.graph import exact
from ebmdsl.inference.graph.kernels.interface import Elimination
from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver
from ebmdsl.inference.graph.table_forms import form_of
from ebmdsl.inference.synthetic import synthetic_labels, synthetic_sample
from ebmdsl.program.program import Program, Tables
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import Parameters, ParameterValues

ASSUMED_LABELS = 10  # of an `auto` domain, before training
_SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_FIXED_SIZE = 8  # where no variable depends on a size
_MOST_ELEMENTS, _MOST_GROWING_ELEMENTS = 1 << 20, 5000


@dataclass(frozen=True)
class Survey:
    """Of exact inference on some samples. The figures are those of the sample that needs most memory."""

    samples: int
    fitting: int
    plan: Elimination
    entry_bytes: int
    evaluations: int  # entries of all factors' tables
    log10_configurations: float
    is_binary_pairs: bool

    @property
    def memory(self) -> str:
        return exact.describe_memory(self.plan.bits, self.entry_bytes)


@dataclass(frozen=True)
class ProbeBatch:
    """Samples, with parameters at which to evaluate their tables."""

    blocks: Sequence[Block]
    point: ParameterValues
    size: int | None = None  # of all sizes, if it is made up

    def survey(self, sources: Sequence[Tables], over: Over, sums_latents: bool = False) -> Survey:
        surveys = [survey for block in self.blocks for survey in self._surveys(block, sources, over, sums_latents)]
        worst = max(surveys, key=lambda survey: survey.plan.bits)
        return dataclasses.replace(worst, samples=len(surveys), fitting=sum(s.fitting for s in surveys))

    def _surveys(self, block: Block, sources: Sequence[Tables], over: Over, sums_latents: bool) -> Iterator[Survey]:
        layout, parts = block.layout, [block.evaluate(source, self.point) for source in sources]
        terms, tables = [t for part in parts for t in part.terms], [t for part in parts for t in part.tables]
        assembly = GraphAssembly(layout, terms, tables)
        solver, layers = GraphSolver(assembly, tables), 2 if over == "wrong" else 1
        task = solver.task.holding(solver.given) if over == "truth" else solver.task
        late = assembly.by_variable(layout.is_output, False) if sums_latents else None
        evaluations = np.zeros(block.batch.count, np.int64)
        for instances, table in zip(terms, tables, strict=True):
            np.add.at(evaluations, instances.samples, math.prod(table.values.shape[not instances.term.shared :]))
        structure = task.structure
        is_binary_pairs = bool(structure.counts.max(initial=0) <= 2 and (np.diff(structure.slot_starts) == 2).all())
        for n, plan in enumerate(exact.plans_for(task, task.everyone, layers, late)):
            assert plan is not None
            digits = float(np.log10(np.maximum(layout.counts[layout.starts[n] : layout.starts[n + 1]], 1)).sum())
            entry_bytes = layers * block.batch.dtype.itemsize
            yield Survey(1, plan.buckets is not None, plan, entry_bytes, int(evaluations[n]), digits, is_binary_pairs)

    def forms(self, source: Tables) -> list[str | None]:
        evaluated = self.blocks[0].evaluate(source, self.point)
        pairs = zip(source.terms, evaluated.tables, strict=True)
        return [form_of(table.values) if term.shared and not term.sums else None for term, table in pairs]


def synthetic_batches(
    program: Program, known: Vocabulary, as_batch: Callable[[Dataset, Vocabulary], Batch], sizes: Sequence[int] = _SIZES
) -> Iterator[ProbeBatch]:
    """One sample with every label given, at growing sizes. The parameters are random, so no table is flat."""
    schema = program.schema
    is_growing = any(isinstance(n, str) for f in schema.with_role("output", "latent") for n in f.shape)
    is_growing |= any(f.kind == "index" and isinstance(f.values, str) for f in schema.with_role("output", "latent"))
    for size in sizes if is_growing else [_FIXED_SIZE]:
        shapes = {f.name: [size if isinstance(n, str) else n for n in f.shape] for f in schema.fields}
        most = max(math.prod(shapes[f.name]) for f in schema.with_role("output", "latent"))
        if max(map(math.prod, shapes.values())) > _MOST_ELEMENTS or (
            size > 6 and is_growing and most > _MOST_GROWING_ELEMENTS
        ):
            return
        vocabulary = known
        if not known.is_learned:
            vocabulary = Vocabulary(schema, synthetic_labels(schema, ASSUMED_LABELS))
        sample = synthetic_sample(schema, size, vocabulary)
        batch = encode(program, as_batch(Packer(schema, np.dtype(float), Origin(), {}).pack([sample]), vocabulary))
        params, random = Parameters(vocabulary, batch.dtype), np.random.default_rng(0)
        for name in params:
            pattern, values = params.stored(name)
            params.store(name, pattern, random.uniform(0.5, 1.5, values.shape))
        yield ProbeBatch([Block(program, batch)], params.point(batch.kernels), size if is_growing else None)
