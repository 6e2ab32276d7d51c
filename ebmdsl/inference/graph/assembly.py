"""Which graphs run in one native call, by kernels/assembly.h, and what that solver is told.

It serves small graphs that elimination solves quickly, and graphs that are too wide to eliminate. The call plans each
elimination anew, so any other graph stays with Python, which costs little around it and keeps the plans.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.c_calls import Packed
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.batch import Batch
from ebmdsl.inference.graph import choice, elimination_plans
from ebmdsl.inference.graph.exact import QUICK_STEPS
from ebmdsl.inference.graph.kernels import graph_kernels, native
from ebmdsl.inference.graph.kernels.interface import Shape
from ebmdsl.inference.graph.kernels.native import KernelAddresses, NativeGraphKernels
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES
from ebmdsl.inference.graph.wiring import distinct_rows
from ebmdsl.inference.layout import Layout, Widths
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.plan import LOSS_PURPOSES, NativeSolver, Purpose
from ebmdsl.inference.problem import RandomState
from ebmdsl.inference.tables import instances_of
from ebmdsl.program.options import EXACT_FIRST, FOR_MINIMA, FOR_SOFT_MINIMA, Inference, Side
from ebmdsl.program.program import Program, Query, Tables

# The variables of one sample, if elimination serves it and if not.
_MOST_NARROW_VARIABLES, _MOST_WIDE_VARIABLES = 512, 1 << 16
# The call runs on one thread. Wide graphs with more variables in all are left to Python if it has more threads.
_MOST_UNSHARED_VARIABLES = 1 << 12
_MOST_VARIABLES_OF_A_STEP = 1 << 14  # of wide graphs, in a run of steps that stays in C
_REMEMBERED_SHAPES = 4096  # as in assembly_plans.h
# The names of the approximations, in the order of assembly_methods.h.
_METHODS = [
    *(FOR_MINIMA[method] for method in ("trws", "loopy", "cuts", "anneal")),
    *(FOR_SOFT_MINIMA[method] for method in ("loopy", "trw", "mean_field")),
]
_CHOICE, _VERDICT = native.CHOICE.dtype(), native.VERDICT.dtype()


def native_solver(
    program: Program, options: Inference, backend: Kernels, widths: Widths, sources: Sequence[Tables]
) -> NativeSolver | None:
    """None for long sums and repeated checks, which have better ways than a list of their factors; and for methods
    that the call lacks."""
    is_served = FOR_MINIMA.get(options.method) in _METHODS or FOR_SOFT_MINIMA.get(options.method) in _METHODS
    if not (is_served or options.method in EXACT_FIRST) or len(widths) < len(program.order):
        return None
    if any(term.sums or term.repeated for source in sources for term in source.terms):
        return None
    solver = _Solver(program, options, backend, max(widths.values(), default=1))
    header = "inference/graph/kernels/assembly.h"
    return NativeSolver(
        header, solver.settings, ("all", "truth"), solver.takes, route=solver.route, is_long_step=solver.is_long_step
    )


class _Solver:
    """The Python side of the solver for one model, whose variables have at most `labels` values."""

    def __init__(self, program: Program, options: Inference, backend: Kernels, labels: int) -> None:
        kernels = graph_kernels(backend)
        assert isinstance(kernels, NativeGraphKernels)
        self._program, self._options, self._kernels, self._labels = program, options, kernels, labels
        self._most_entries = max(int(options.megabytes * 2**20 / backend.dtype.itemsize), 1)
        self._search_steps = int(min(elimination_plans.EFFORT, self._most_entries))
        # C reads and writes both.
        self._addresses, self._wide_shapes = KernelAddresses(kernels, labels), np.zeros(_REMEMBERED_SHAPES, np.uint64)
        self._most_variables: int | None = None  # from the first sample ever met, which stands for the model

    def settings(self) -> Sequence[int]:
        """The struct `Settings`, as words."""
        if self._most_variables == _MOST_NARROW_VARIABLES:
            self._addresses.build_elimination()
        return self._kernels.pack(
            native.SETTINGS,
            builder=id(self._addresses),
            addresses=self._addresses.table,
            wide_shapes=self._wide_shapes,
            most_entries=self._most_entries,
            search_steps=self._search_steps,
            effort=self._kernels.pack_effort(self._options),
        ).words()

    def takes(self, batch: Batch) -> bool:
        """Whether the call is the quicker way for these samples."""
        if (largest := np.max(counts := self._variable_counts(batch))) > _MOST_WIDE_VARIABLES:
            return False
        if self._most_variables is None:
            self._most_variables = self._limit_from(batch[:1])
        is_wide = self._most_variables == _MOST_WIDE_VARIABLES
        is_worth_threads = is_wide and batch.threads > 1 and np.sum(counts) > _MOST_UNSHARED_VARIABLES
        return bool(largest <= self._most_variables and not is_worth_threads)

    def is_long_step(self, batch: Batch, size: int) -> bool:
        """Whether so many of these samples, which it `takes`, are worth several threads."""
        is_wide = self._most_variables == _MOST_WIDE_VARIABLES
        return is_wide and bool(size * np.mean(self._variable_counts(batch)) > _MOST_VARIABLES_OF_A_STEP)

    def _variable_counts(self, batch: Batch) -> Array:
        return np.asarray(sum(batch.data.counts(field.shape) for field in self._program.schema.discrete))

    def _limit_from(self, sample: Batch) -> int:
        """The most variables that a sample may have, given what one is like; -1 if none is to be taken."""
        shape, repeats_a_scope = _shape_of(self._program, sample)
        if self._options.tries_exact:
            plan = elimination_plans.cache.plan(self._kernels, shape, self._most_entries, math.inf, self._search_steps)
            if plan.buckets is not None:
                return _MOST_NARROW_VARIABLES if plan.steps < QUICK_STEPS else -1
        return -1 if repeats_a_scope else _MOST_WIDE_VARIABLES

    def route(
        self, batch: Batch, queries: Sequence[Query], purpose: Purpose, random_state: RandomState | None
    ) -> "_Route":
        """The methods for each query."""
        is_loss = purpose in LOSS_PURPOSES
        must_be_exact = purpose == "exact loss" or self._labels > MOST_SWEPT_VALUES
        verdicts = np.zeros(1 + batch.count, _VERDICT)  # C keeps the first for itself
        choices = _choices(self._options, tuple((each.beta, each.side if is_loss else None) for each in queries))
        packed = self._kernels.pack(
            native.ROUTE, verdicts=verdicts, is_loss=is_loss, must_be_exact=must_be_exact, choices=choices
        )
        return _Route(packed, verdicts[1:])


@functools.lru_cache(maxsize=256)
def _choices(options: Inference, queries: tuple[tuple[float, Side | None], ...]) -> Array:
    """A `Choice` for each query, given its beta and its side."""
    choices = np.zeros(len(queries), _CHOICE)
    for row, (beta, side) in zip(choices, queries, strict=True):
        methods = choice.for_reduction(options, beta, side=side)
        name = (FOR_MINIMA if beta == math.inf else FOR_SOFT_MINIMA).get(methods.approximation or "")
        row["eliminates"], row["cuts"], row["is_automatic"] = methods.eliminates, methods.cuts, methods.is_automatic
        row["method"] = _METHODS.index(name) if name else len(_METHODS)
    return choices


class _Route:
    """A `Route`: the methods of some queries, and each sample's verdict on how they fared."""

    carried: Sequence[Array] = ()

    def __init__(self, packed: Packed, verdicts: Array) -> None:
        self.memory, self._verdicts = packed.memory, verdicts
        self._packed = packed  # keeps alive what `memory` points to

    def _approximations(self) -> set[str]:
        used = int(np.bitwise_or.reduce(self._verdicts["methods"]))
        return {name for bit, name in enumerate(_METHODS) if used >> bit & 1} if used else set()

    def exactness(self) -> Exactness:
        verdicts = self._verdicts
        if not (methods := self._approximations()):
            return Exactness(len(verdicts))
        approximate, unconverged = (int(np.count_nonzero(verdicts[name])) for name in ("methods", "is_unconverged"))
        return Exactness(len(verdicts), approximate, unconverged, frozenset(methods), int(verdicts["beaten"].sum()))

    def mark(self, outcome: Outcome) -> None:
        if methods := self._approximations():
            outcome.exact, outcome.converged = (self._verdicts[name] == 0 for name in ("methods", "is_unconverged"))
            outcome.bounds, outcome.approximations = self._verdicts["bound"].copy(), methods


def _shape_of(program: Program, sample: Batch) -> tuple[Shape, bool]:
    """The graph of one sample's energy; and whether some factors have one scope, though their terms do not match."""
    layout = Layout(sample := dataclasses.replace(sample, is_fused=False), program.order)
    with np.errstate(all="ignore"):
        terms = instances_of(program.energy, program.energy.stage(sample)[0], 1)
    listed = (np.sort(layout.scopes_of(each).indices, 1) for each in terms if len(each.term.variables) > 1)
    joints = {(rows.shape, rows.tobytes()): rows for rows in listed}.values()
    arities, scopes, repeats_a_scope = [np.zeros(0, int)], [np.zeros(0, int)], False
    for arity in sorted({rows.shape[1] for rows in joints}):
        rows = np.concatenate([rows for rows in joints if rows.shape[1] == arity])
        distinct = rows[distinct_rows(rows)[0]]
        is_new = np.diff(distinct, axis=1, prepend=-1) > 0  # a scope may read a variable twice
        repeats_a_scope |= len(distinct) < len(rows) or not is_new.all()
        arities.append(is_new.sum(1))
        scopes.append(distinct[is_new])
    lengths, joined = (np.concatenate(parts).astype(np.int32) for parts in (arities, scopes))
    return Shape(layout.counts.astype(np.int32), lengths, joined, np.zeros(layout.size, bool)), repeats_a_scope
