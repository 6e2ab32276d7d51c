"""Measuring what exact inference would cost on some samples, by running the real search for an elimination order.

`sources` are compiled sets of tables, such as the energy and a loss's costs. `over` says which configurations count:
"all"; "truth", which clamps the given labels; or "wrong", which excludes them and doubles each message.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Over
from ebmdsl.inference.graph import exact
from ebmdsl.inference.graph.kernels.interface import Elimination
from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver
from ebmdsl.inference.layout import FactorTables, Layout
from ebmdsl.inference.probes import ProbeBatch
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.program import Tables


@dataclass(frozen=True)
class Survey:
    """The cost of elimination on some samples. The figures are those of the sample that needs most memory."""

    samples: int
    fitting: int  # how many of them fit in the memory that the options allow
    plan: Elimination  # the best elimination order that was found
    entry_bytes: int  # of one entry of a message
    evaluations: int  # entries of all factors' tables
    log10_configurations: float
    is_binary_pairs: bool  # every variable is binary and every factor a pair, so a graph cut may serve

    @property
    def memory(self) -> str:
        """The size of the messages, such as "4.25 MB"."""
        return exact.describe_memory(self.plan.bits, self.entry_bytes)


def survey(batch: ProbeBatch, sources: Sequence[Tables], over: Over, sums_latents: bool = False) -> Survey:
    """Measures a query on the sum of the tables of `sources`. With `sums_latents`, the outputs are eliminated last."""
    surveys: list[Survey] = []
    for block in batch.blocks:
        parts = [block.evaluate(source, batch.point) for source in sources]
        surveys += _of_each_sample(block.layout, parts, over, sums_latents)
    worst = max(surveys, key=lambda found: found.plan.bits)
    return dataclasses.replace(worst, samples=len(surveys), fitting=sum(found.fitting for found in surveys))


def _of_each_sample(layout: Layout, parts: Sequence[Evaluated], over: Over, sums_latents: bool) -> Iterator[Survey]:
    terms, tables = [t for part in parts for t in part.terms], [t for part in parts for t in part.tables]
    assembly = GraphAssembly(layout, terms, tables)
    solver, layers = GraphSolver(FactorTables(layout, terms, tables), lambda: assembly), 2 if over == "wrong" else 1
    task = solver.task.holding(solver.given) if over == "truth" else solver.task
    late = assembly.by_variable(layout.is_output, False) if sums_latents else None
    evaluations = np.zeros(layout.batch.count, np.int64)
    for instances, table in zip(terms, tables, strict=True):
        np.add.at(evaluations, instances.samples, math.prod(table.values.shape[not instances.term.shared :]))
    structure = task.structure
    is_binary_pairs = bool(structure.counts.max(initial=0) <= 2 and structure.has_only_pairs.all())
    for n, plan in enumerate(exact.plans_for(task, task.everyone, layers, late)):
        assert plan is not None
        digits = float(np.log10(np.maximum(layout.counts[layout.starts[n] : layout.starts[n + 1]], 1)).sum())
        entry_bytes = layers * layout.batch.dtype.itemsize
        yield Survey(1, plan.buckets is not None, plan, entry_bytes, int(evaluations[n]), digits, is_binary_pairs)
