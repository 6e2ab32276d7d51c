"""The C kernels for general factor graphs: the declarations of their structs and functions, and the calls.

exact.h has variable elimination, cuts.h graph cuts, and sweep.h the iterative methods. The classes here implement
`GraphKernels`, `Sweeper` and `Runs` of interface.py, which document each method and argument. A *plan* is one sample's
junction tree.
"""

import ctypes
import dataclasses
import functools
import math
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.c_calls import (
    DOUBLE,
    INT64,
    REAL,
    UINT64,
    Build,
    Function,
    In,
    Library,
    Out,
    Packed,
    Scalar,
    Struct,
    handle,
)
from ebmdsl.backends.c_source import row_width, specialised
from ebmdsl.backends.interface import LINE_BYTES, Array
from ebmdsl.backends.threads import run_each
from ebmdsl.inference.graph.kernels.interface import (
    Effort,
    Elimination,
    ExactPass,
    Facts,
    GraphGradient,
    GraphKernels,
    Graphs,
    Incumbents,
    Question,
    Runs,
    Shape,
    Structure,
    Sweeper,
)
from ebmdsl.program.options import Inference

_OFFSETS = ("offset", "third", "fourth")  # of the later variables of a stencil's factor
_STENCIL = Struct(
    "Stencil",
    **dict.fromkeys(("rows", "length", "first", "step", "arity", *_OFFSETS), INT64),
    **dict.fromkeys(("factor", "slot", "table_at", "table_step"), INT64),
)
_ROW_LOOP = Struct("RowLoop", extent=INT64, step=INT64)
_GRAPHS = Struct(
    "Graphs",
    samples=INT64,
    starts=In(np.int64),
    counts=In(np.int32),
    value_starts=In(np.int64),
    factor_starts=In(np.int64),
    slot_starts=In(np.int64, optional=True),
    scopes=In(np.int32, optional=True),
    table_at=In(np.int64, optional=True),
    energies=In(REAL),
    weights=In(REAL, optional=True),
    stencil_count=INT64,
    row_loop_count=INT64,
    stencils=In(_STENCIL, optional=True),
    row_loops=In(_ROW_LOOP, optional=True),
)
_GRADIENT = Struct("Gradient", has_tables=INT64, energies=Out(np.float64), weights=Out(np.float64, optional=True))

# exact.h
_SHAPE = Struct(
    "Shape",
    variables=INT64,
    factors=INT64,
    counts=In(np.int32),
    arities=In(np.int32),
    scopes=In(np.int32),
    late=In(bool),
)
_QUESTION = Struct(
    "Question",
    plans=In(np.uintp, c_type="const Plan *"),
    fixed=In(np.int32),
    avoided=In(bool, optional=True),
    minimised=In(bool, optional=True),
    workspace=Out(REAL, optional=True),
    workspace_bytes=INT64,
)
_PLAN = Function(
    "ebm_plan", shape=_SHAPE, limit=DOUBLE, cap=DOUBLE, effort=DOUBLE, cost=Out(np.float64), found=Out(np.int64)
)
_SLICE = Function(
    "ebm_slice", shape=_SHAPE, plan=handle("const Plan"), small=DOUBLE, held=Out(bool), found=Out(np.int64)
)
_FREE = Function("ebm_free", memory=handle("void"))
_CUTSET = Function("ebm_cutset", shape=_SHAPE, bits=DOUBLE, seed=UINT64, held=Out(bool))
_ELIMINATE = Function(
    "ebm_eliminate",
    graphs=_GRAPHS,
    question=_QUESTION,
    beta=DOUBLE,
    seconds=DOUBLE,
    messages=Out(REAL, optional=True),
    is_scaled=Out(bool),
    labels=Out(np.int32),
    values=Out(np.float64),
)
_ELIMINATE_BACKWARD = Function(
    "ebm_eliminate_backward",
    graphs=_GRAPHS,
    question=_QUESTION,
    beta=DOUBLE,
    seconds=DOUBLE,
    messages=Out(REAL, optional=True),
    is_scaled=Out(bool),
    labels=Out(np.int32),
    weights=Out(np.float64),
    gradient=_GRADIENT,
)
_DRAW = Function(
    "ebm_draw", graphs=_GRAPHS, question=_QUESTION, beta=DOUBLE, count=INT64, seeds=In(np.uint64), labels=Out(np.int32)
)

# configurations.h
_ENERGIES = Function("ebm_energies", graphs=_GRAPHS, active=In(bool), labels=In(np.int32), energies=Out(np.float64))
_ADD_CONFIGURATION = Function(
    "ebm_add_configuration", graphs=_GRAPHS, labels=In(np.int32), weights=In(np.float64), gradient=_GRADIENT
)

# incumbents.h
_EFFORT = Struct(
    "Effort",
    **dict.fromkeys(("iterations", "is_parallel", "polish"), INT64),
    seed=UINT64,
    damping=DOUBLE,
    tolerance=DOUBLE,
    seconds=DOUBLE,
    cancelled=In(bool, optional=True),
)
_INCUMBENTS = Struct(
    "Incumbents",
    fixed=In(np.int32),
    labels=Out(np.int32),
    **dict.fromkeys(("values", "bounds", "unbeatable"), Out(np.float64)),
    exact=Out(bool),
    converged=Out(bool),
)

# cuts.h
_RUN_EXPANSION = Function(
    "ebm_run_expansion", graphs=_GRAPHS, active=In(bool), effort=_EFFORT, best=_INCUMBENTS, labels=Out(np.int32)
)
_EXPAND = Function(
    "ebm_expand",
    graphs=_GRAPHS,
    fixed=In(np.int32),
    active=In(bool),
    alpha=INT64,
    only_exact=INT64,
    labels=Out(np.int32),
    was_exact=Out(bool),
)


def _sweeper_method(name: str, **parameters: Scalar | In | Struct) -> Function:
    """Declares a C function that takes a sweeper, a bool for each sample to work on, and then these parameters."""
    return Function(name, is_void=False, sweeper=handle("Sweeper"), active=In(bool), **parameters)


# sweep.h
_FACTS = Struct("Facts", is_forest=DOUBLE, has_inf=DOUBLE, scale=DOUBLE, floor=DOUBLE)
_BOUND = Struct("Bound", bound=DOUBLE, rounding=DOUBLE)
_FACTS_DTYPE, _BOUND_DTYPE = _FACTS.dtype(), _BOUND.dtype()
_OPEN = Function(
    "ebm_open",
    graphs=_GRAPHS,
    fixed=In(np.int32),
    chosen=In(bool),
    threads=INT64,
    facts=Out(_FACTS),
    opened=Out(np.uintp, c_type="Sweeper *"),
)
_CLOSE = Function("ebm_close", sweeper=handle("Sweeper"))
_REWEIGHT = _sweeper_method("ebm_reweight")
_PROPAGATE = _sweeper_method(
    "ebm_propagate", beta=DOUBLE, damping=DOUBLE, is_parallel=INT64, units=In(np.float64), changes=Out(np.float64)
)
_COLLECT = _sweeper_method("ebm_collect", beta=DOUBLE)
_BETHE = _sweeper_method("ebm_bethe", beta=DOUBLE, values=Out(np.float64))
_ADD_BELIEFS = _sweeper_method("ebm_add_beliefs", beta=DOUBLE, weights=In(np.float64), gradient=_GRADIENT)
_BELIEFS = _sweeper_method("ebm_beliefs", energies=Out(np.float64))
_START_MEAN_FIELD = _sweeper_method("ebm_start_mean_field", labels=In(np.int32, optional=True))
_MEAN_FIELD = _sweeper_method("ebm_mean_field", beta=DOUBLE, damping=DOUBLE, changes=Out(np.float64))
_MEAN_FIELD_VALUE = _sweeper_method("ebm_mean_field_value", beta=DOUBLE, values=Out(np.float64))
_ADD_MEAN_FIELD = _sweeper_method("ebm_add_mean_field", weights=In(np.float64), gradient=_GRADIENT)
_TIGHTEN = _sweeper_method("ebm_tighten", bounds=Out(_BOUND))
_BOUND_MIN_MARGINALS = _sweeper_method("ebm_bound_min_marginals", iterations=INT64, bounds=Out(np.float64))
_DECODE = _sweeper_method("ebm_decode", labels=Out(np.int32))
_DESCEND = _sweeper_method("ebm_descend", labels=Out(np.int32))
_GIBBS = _sweeper_method(
    "ebm_gibbs",
    betas=In(np.float64),
    beta_step=INT64,
    penalties=In(np.float64),
    seeds=In(np.uint64),
    first_sweep=INT64,
    sweeps=INT64,
    labels=Out(np.int32),
    changes=Out(np.float64, optional=True),
)
_SATISFY = _sweeper_method("ebm_satisfy", effort=INT64, labels=Out(np.int32), outcomes=Out(np.int8))
_RUN_TRWS = _sweeper_method("ebm_run_trws", effort=_EFFORT, best=_INCUMBENTS)
_RUN_MIN_SUM = _sweeper_method("ebm_run_min_sum", effort=_EFFORT, best=_INCUMBENTS)
_RUN_ANNEALING = _sweeper_method("ebm_run_annealing", effort=_EFFORT, best=_INCUMBENTS)
_RUN_LOOPY = _sweeper_method("ebm_run_loopy", beta=DOUBLE, effort=_EFFORT, converged=Out(bool), exact=Out(bool))
_RUN_MEAN_FIELD = _sweeper_method("ebm_run_mean_field", beta=DOUBLE, effort=_EFFORT, converged=Out(bool))

# assembly.h and the headers that it includes
SETTINGS = Struct(
    "Settings",
    builder=UINT64,
    addresses=Out(np.uint64),
    wide_shapes=Out(np.uint64),
    most_entries=INT64,
    search_steps=INT64,
    effort=_EFFORT,
)
CHOICE = Struct("Choice", eliminates=INT64, cuts=INT64, method=INT64, is_automatic=INT64)
VERDICT = Struct("Verdict", methods=INT64, is_unconverged=INT64, beaten=INT64, bound=DOUBLE)
ROUTE = Struct("GraphRoute", verdicts=Out(VERDICT), is_loss=INT64, must_be_exact=INT64, choices=In(CHOICE))

# The functions that are built together, since few jobs need more than two or three of these groups.
_ELIMINATION_UNITS = [(_PLAN, _SLICE, _FREE, _CUTSET), (_ENERGIES, _ADD_CONFIGURATION), (_EXPAND, _RUN_EXPANSION)]
_SWEEP_UNITS = [
    (_OPEN, _CLOSE),
    (_TIGHTEN, _RUN_TRWS, _BOUND_MIN_MARGINALS, _DECODE, _DESCEND),
    (_START_MEAN_FIELD, _MEAN_FIELD, _RUN_MEAN_FIELD, _MEAN_FIELD_VALUE, _ADD_MEAN_FIELD),
    (_GIBBS, _RUN_ANNEALING),
    (_SATISFY,),
    (_PROPAGATE, _RUN_LOOPY, _RUN_MIN_SUM, _REWEIGHT, _COLLECT, _BETHE, _ADD_BELIEFS, _BELIEFS),
]
_MOST_CELLS_A_SLOT = 4
# The kernels that a native call may need, in the order of assembly_plans.h.
_CALLED_FROM_C = (
    *(_PLAN, _FREE, _ELIMINATE, _ELIMINATE_BACKWARD, _EXPAND, _RUN_EXPANSION, _OPEN, _CLOSE, _RUN_TRWS, _RUN_MIN_SUM),
    *(_RUN_ANNEALING, _DESCEND, _SATISFY, _REWEIGHT, _RUN_LOOPY, _COLLECT, _BETHE, _ADD_BELIEFS, _START_MEAN_FIELD),
    *(_RUN_MEAN_FIELD, _MEAN_FIELD_VALUE, _ADD_MEAN_FIELD),
)
_WANTED = 1  # `ADDRESS_WANTED` of native_solver.h


@functools.cache
def elimination_source(dtype: np.dtype[Any]) -> str:
    """The C of variable elimination, graph cuts and configurations' energies, for any number of labels."""
    return specialised(dtype, *(f"inference/graph/kernels/{name}.h" for name in ("exact", "configurations", "cuts")))


@functools.cache
def sweeps_source(dtype: np.dtype[Any], labels: int) -> str:
    """The C of the iterative methods. They are bound by memory, so rows of few labels take part of a cache line."""
    row_bytes = next((size for size in (16, 32) if labels * dtype.itemsize <= size), LINE_BYTES)
    width = row_bytes // dtype.itemsize if row_bytes < LINE_BYTES else row_width(labels, dtype)
    return f"#define EBM_WIDTH {width}\n#define EBM_MOST_VECTOR_BYTES {row_bytes}\n" + specialised(
        dtype, "inference/graph/kernels/sweep.h"
    )


@dataclasses.dataclass(frozen=True)
class _Words:
    """A `Plan` of buckets.h, as int64 words. The first two count its buckets and the entries of its messages."""

    words: Array
    address: int  # of `words`


class NativeGraphKernels(GraphKernels):
    """`GraphKernels` in C."""

    name = "c"

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build
        self._library = Library(functools.partial(elimination_source, dtype), dtype, build, _ELIMINATION_UNITS)
        self._sweep_libraries: dict[int, Library] = {}  # by the number of labels
        self.runs = _NativeRuns(self._library)

    def plan(self, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        cost, found = np.zeros(3), np.zeros(2, np.int64)
        self._library.call(_PLAN, self._pack_shape(shape), limit, cap, effort, cost, found)
        bits, steps, width = cost.tolist()
        if not found[0]:
            return Elimination(bits, steps, int(width))
        words = self._taken(*found.tolist())
        # Without mini-buckets, there is one bucket for each free variable, and the root.
        is_split = bool(cap < math.inf and words[0] > np.count_nonzero(shape.counts > 1) + 1)
        return Elimination(bits, steps, int(width), _Words(words, words.ctypes.data), int(words[1]), is_split)

    def sliced(self, shape: Shape, plan: Elimination, small: float) -> tuple[Elimination, Array]:
        held, found = np.zeros(len(shape.counts), bool), np.zeros(2, np.int64)
        self._library.call(_SLICE, self._pack_shape(shape), plan.buckets.address, small, held, found)
        words = self._taken(*found.tolist())
        return dataclasses.replace(plan, buckets=_Words(words, words.ctypes.data), entries=int(words[1])), held

    def _taken(self, address: int, length: int) -> Array:
        """The words of a plan that C has allocated, which this frees."""
        words = np.frombuffer(ctypes.string_at(address, 8 * length), np.int64)
        self._library.release(_FREE, address)
        return words

    def address(self, function: Function, labels: int) -> int:
        """That of a kernel for variables of at most `labels` values, which this builds."""
        is_sweep = any(function in unit for unit in _SWEEP_UNITS)
        return (self._sweep_library(labels) if is_sweep else self._library).address(function)

    def pack(self, declaration: Struct, /, **fields: Any) -> Packed:
        """As `Library.pack`."""
        return self._library.pack(declaration, **fields)

    def pack_effort(self, options: Inference) -> Packed:
        """The struct `Effort` for these options and no deadline."""
        return _pack_effort(self._library, Effort(options))

    def cutset(self, shape: Shape, bits: float, seed: int) -> Array:
        held = np.zeros(len(shape.counts), bool)
        self._library.call(_CUTSET, self._pack_shape(shape), bits, seed, held)
        return held

    def eliminate(self, graphs: Graphs, question: Question, beta: float, seconds: float, keep: bool) -> ExactPass:
        deadline = time.monotonic() + seconds
        entries = sum(plan.entries for plan in question.plans if plan) * question.layers if keep else 0
        spare = LINE_BYTES // self._dtype.itemsize
        kept = []  # the messages, until a backward pass takes them
        if keep:
            is_enough = question.workspace is not None and len(question.workspace) >= entries + spare
            kept.append(question.workspace if is_enough else np.empty(entries + spare, self._dtype))
        labels, values = np.zeros_like(question.fixed), np.zeros(graphs.structure.samples)
        is_scaled = np.zeros(len(values), bool)  # whether a sample's kept messages are probabilities

        def run(function: Function, *arguments: Any) -> None:
            packed = _pack_graphs(self._library, graphs), self._pack_question(question)
            self._library.call(function, *packed, beta, deadline - time.monotonic(), *arguments)

        def backward(weights: Array, gradient: GraphGradient) -> bool:
            weights, scratch = weights.astype(np.float64), np.zeros_like(labels)
            messages = kept.pop() if kept else None  # the pass overwrites them
            run(_ELIMINATE_BACKWARD, messages, is_scaled, scratch, weights, _pack_gradient(self._library, gradient))
            return not np.isnan(weights).any()  # the C sets a weight to NaN if time runs out

        run(_ELIMINATE, kept[0] if keep else None, is_scaled, labels, values)
        return ExactPass(values, labels, backward)

    def draw(self, graphs: Graphs, question: Question, beta: float, seeds: Array) -> Array:
        labels = np.zeros((len(seeds), len(question.fixed)), np.int32)
        packed = _pack_graphs(self._library, graphs), self._pack_question(question)
        self._library.call(_DRAW, *packed, beta, len(seeds), seeds, labels)
        return labels

    def energies(self, graphs: Graphs, active: Array, labels: Array) -> Array:
        energies = np.full(graphs.structure.samples, np.inf)
        self._library.call(
            _ENERGIES, _pack_graphs(self._library, graphs, takes_stencils=True), active, labels, energies
        )
        return energies

    def add_configuration(self, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
        library = self._library
        library.call(
            _ADD_CONFIGURATION,
            _pack_graphs(library, graphs, takes_stencils=True),
            labels,
            weights,
            _pack_gradient(library, gradient),
        )

    def expand(self, graphs: Graphs, fixed: Array, active: Array, alpha: int, only_exact: bool, labels: Array) -> Array:
        was_exact, packed = np.zeros_like(active), _pack_graphs(self._library, graphs, takes_stencils=True)
        self._library.call(_EXPAND, packed, fixed, active, alpha, only_exact, labels, was_exact)
        return was_exact

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        library = self._sweep_library(int(graphs.structure.counts.max(initial=1)))
        return _NativeSweeper(library, graphs, fixed, chosen, threads)

    def build_ahead(self, labels: int, threads: int, only_trws: bool = False) -> None:
        sweeps = [_TIGHTEN, _OPEN] if only_trws else [unit[0] for unit in _SWEEP_UNITS]
        others = [_ENERGIES] if only_trws else [_ELIMINATE, *(unit[0] for unit in _ELIMINATION_UNITS)]
        wanted = [(self._sweep_library(labels), function) for function in sweeps if labels]
        wanted += [(self._library, function) for function in others]
        if missing := [(library, function) for library, function in wanted if not library.has_loaded(function)]:
            run_each(lambda pair: pair[0].load(pair[1]), missing, threads)

    def _sweep_library(self, labels: int) -> Library:
        if labels not in self._sweep_libraries:
            source = functools.partial(sweeps_source, self._dtype, labels)
            self._sweep_libraries[labels] = Library(source, self._dtype, self._build, _SWEEP_UNITS)
        return self._sweep_libraries[labels]

    def _pack_shape(self, shape: Shape) -> Packed:
        return self._library.pack(
            _SHAPE,
            variables=len(shape.counts),
            factors=len(shape.arities),
            counts=shape.counts,
            arities=shape.arities,
            scopes=shape.scopes,
            late=shape.late,
        )

    def _pack_question(self, question: Question) -> Packed:
        plans = np.array([plan.buckets.address if plan else 0 for plan in question.plans], np.uintp)
        return self._library.pack(
            _QUESTION,
            plans=plans,
            fixed=question.fixed,
            avoided=question.avoided,
            minimised=question.minimised,
            workspace=question.workspace,
            workspace_bytes=0 if question.workspace is None else question.workspace.nbytes,
        )


class KernelAddresses:
    """The `table` of the kernels that a native call may need. C marks one as wanted, and calls this object."""

    def __init__(self, kernels: NativeGraphKernels, labels: int) -> None:
        self._kernels, self._labels, self.table = kernels, labels, np.zeros(len(_CALLED_FROM_C), np.uint64)

    def __call__(self) -> None:
        for number in np.flatnonzero(self.table == _WANTED):
            self.table[number] = self._kernels.address(_CALLED_FROM_C[number], self._labels)

    def build_elimination(self) -> None:
        """Builds those kernels now, while others are being built beside them."""
        self._kernels.address(_ELIMINATE, self._labels)


class _NativeSweeper:
    """A `Sweeper` whose state is in C, behind `_handle`, and is freed with this object."""

    def __init__(self, library: Library, graphs: Graphs, fixed: Array, chosen: Array, threads: int) -> None:
        self._library, self._graphs, self._chosen = library, graphs, chosen.copy()
        opened, facts = np.zeros(1, np.uintp), np.ones(graphs.structure.samples, _FACTS_DTYPE)
        # Before the call, since one that is interrupted leaves a sweeper to close.
        weakref.finalize(self, _close, library, opened)
        structure = graphs.structure
        # Laying stencils out takes a number for each variable and stencil, which is wasteful if most have few factors.
        is_dense = len(structure.stencils) * len(structure.counts) <= _MOST_CELLS_A_SLOT * structure.slot_counts.sum()
        library.call(
            _OPEN, _pack_graphs(library, graphs, takes_stencils=is_dense), fixed, chosen, threads, facts, opened
        )
        self._handle = opened.item()
        self.facts = Facts(facts["is_forest"] > 0, facts["has_inf"] > 0, facts["scale"].copy(), facts["floor"].copy())

    def call(self, function: Function, active: Array, *arguments: Any) -> None:
        """Calls one of the functions that take a sweeper."""
        self._library.call(function, self._handle, active & self._chosen, *arguments)

    def _results(self, function: Function, active: Array, *arguments: Any, dtype: Any = np.float64) -> Array:
        """For a function whose last parameter takes a result for each sample."""
        results = np.zeros(len(active), dtype)
        self.call(function, active, *arguments, results)
        return results

    def reweight(self) -> None:
        self.call(_REWEIGHT, self._chosen)

    def propagate(self, active: Array, beta: float, damping: float, is_parallel: bool, units: Array) -> Array:
        return self._results(_PROPAGATE, active, beta, damping, is_parallel, units)

    def collect(self, active: Array, beta: float) -> None:
        self.call(_COLLECT, active, beta)

    def bethe(self, active: Array, beta: float) -> Array:
        return self._results(_BETHE, active, beta)

    def add_beliefs(self, active: Array, beta: float, weights: Array, gradient: GraphGradient) -> None:
        self.call(_ADD_BELIEFS, active, beta, weights, _pack_gradient(self._library, gradient))

    def beliefs(self, active: Array) -> Array:
        energies = np.zeros(self._graphs.structure.value_starts[-1])
        self.call(_BELIEFS, active, energies)
        return energies

    def start_mean_field(self, active: Array, labels: Array | None) -> None:
        self.call(_START_MEAN_FIELD, active, labels)

    def mean_field(self, active: Array, beta: float, damping: float) -> Array:
        return self._results(_MEAN_FIELD, active, beta, damping)

    def mean_field_value(self, active: Array, beta: float) -> Array:
        return self._results(_MEAN_FIELD_VALUE, active, beta)

    def add_mean_field(self, active: Array, weights: Array, gradient: GraphGradient) -> None:
        self.call(_ADD_MEAN_FIELD, active, weights, _pack_gradient(self._library, gradient))

    def tighten(self, active: Array) -> tuple[Array, Array]:
        results = self._results(_TIGHTEN, active, dtype=_BOUND_DTYPE)
        return results["bound"], results["rounding"]

    def bound_min_marginals(self, active: Array, iterations: int) -> Array:
        bounds = np.full(self._graphs.structure.value_starts[-1], -np.inf)
        self.call(_BOUND_MIN_MARGINALS, active, iterations, bounds)
        return bounds

    def decode(self, active: Array, labels: Array) -> None:
        self.call(_DECODE, active, labels)

    def descend(self, active: Array, labels: Array) -> None:
        self.call(_DESCEND, active, labels)

    def gibbs(
        self,
        active: Array,
        betas: Array,
        penalties: Array,
        seeds: Array,
        sweeps: range,
        labels: Array,
        changes: Array | None = None,
    ) -> None:
        step = len(active) * (betas.ndim - 1)
        self.call(_GIBBS, active, betas, step, penalties, seeds, sweeps.start, len(sweeps), labels, changes)

    def satisfy(self, active: Array, effort: int, labels: Array) -> Array:
        return self._results(_SATISFY, active, effort, labels, dtype=np.int8)


class _NativeRuns(Runs):
    """`Runs` in C. `library` has the graph cuts."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def trws(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        self._run(sweeper, _RUN_TRWS, active, *self._pack(effort, best))

    def min_sum(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        self._run(sweeper, _RUN_MIN_SUM, active, *self._pack(effort, best))

    def anneal(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        self._run(sweeper, _RUN_ANNEALING, active, *self._pack(effort, best))

    def expansion(self, graphs: Graphs, active: Array, effort: Effort, best: Incumbents) -> None:
        packed = _pack_graphs(self._library, graphs, takes_stencils=True)
        self._library.call(_RUN_EXPANSION, packed, active, *self._pack(effort, best), np.zeros_like(best.fixed))

    def loopy(self, sweeper: Sweeper, active: Array, beta: float, effort: Effort) -> tuple[Array, Array]:
        converged, exact = np.zeros_like(active), np.zeros_like(active)
        self._run(sweeper, _RUN_LOOPY, active, beta, _pack_effort(self._library, effort), converged, exact)
        return converged, exact

    def mean_field(self, sweeper: Sweeper, active: Array, beta: float, effort: Effort) -> Array:
        converged = np.zeros_like(active)
        self._run(sweeper, _RUN_MEAN_FIELD, active, beta, _pack_effort(self._library, effort), converged)
        return converged

    @staticmethod
    def _run(sweeper: Sweeper, function: Function, active: Array, *arguments: Any) -> None:
        assert isinstance(sweeper, _NativeSweeper)
        sweeper.call(function, active, *arguments)

    def _pack(self, effort: Effort, best: Incumbents) -> tuple[Packed, Packed]:
        arrays = {name: getattr(best.outcome, name) for name in ("labels", "values", "bounds", "exact", "converged")}
        incumbents = self._library.pack(_INCUMBENTS, fixed=best.fixed, unbeatable=best.unbeatable, **arrays)
        return _pack_effort(self._library, effort), incumbents


def _pack_effort(library: Library, effort: Effort) -> Packed:
    options = effort.options
    return library.pack(
        _EFFORT,
        iterations=options.iterations or 0,
        is_parallel=options.schedule == "parallel",
        polish=options.polish,
        seed=options.seed,
        damping=-1 if options.damping is None else options.damping,
        tolerance=-1 if options.tolerance is None else options.tolerance,
        seconds=effort.seconds,
        cancelled=effort.cancelled,
    )


def _close(library: Library, opened: Array) -> None:
    if address := opened.item():
        library.release(_CLOSE, address)


class _Stencils(NamedTuple):
    """A structure's stencils, as tables.h has them."""

    stencils: Array  # [samples, stencils]
    row_loops: Array  # [samples, stencils, loops]


_known_stencils: weakref.WeakKeyDictionary[Structure, _Stencils] = weakref.WeakKeyDictionary()


def _stencils_of(structure: Structure) -> _Stencils | None:
    """None unless stencils describe the factors, and those have at most four variables."""
    if not structure.stencils or any(each.scopes.firsts.shape[1] > 1 + len(_OFFSETS) for each in structure.stencils):
        return None
    if (known := _known_stencils.get(structure)) is not None:
        return known
    stencils = np.zeros((structure.samples, len(structure.stencils)), _STENCIL.dtype())
    depth = max(factors.scopes.extents.shape[1] for factors in structure.stencils) - 1
    row_loops, numbers = np.ones((*stencils.shape, depth), _ROW_LOOP.dtype()), structure.factor_starts[:-1]
    slots = ops.firsts(structure.slot_counts)
    for factors, stencil, loops in zip(structure.stencils, stencils.T, row_loops.swapaxes(0, 1), strict=True):
        scopes = factors.scopes
        extents, steps = scopes.extents[:, ::-1], scopes.steps[:, 0, ::-1]  # the innermost loop first
        stencil["rows"], stencil["length"], stencil["step"] = extents[:, 1:].prod(1), extents[:, 0], steps[:, 0]
        stencil["first"], stencil["arity"], stencil["slot"] = scopes.firsts[:, 0], scopes.firsts.shape[1], slots
        slots = slots + scopes.counts * scopes.firsts.shape[1]
        for name, later in zip(_OFFSETS, scopes.firsts.T[1:], strict=False):
            stencil[name] = later - scopes.firsts[:, 0]
        stencil["table_at"] = factors.first_table + factors.table_step * ops.firsts(scopes.counts)
        stencil["table_step"], stencil["factor"], numbers = factors.table_step, numbers, numbers + scopes.counts
        outer = loops[:, : extents.shape[1] - 1]
        outer["extent"], outer["step"] = extents[:, 1:], steps[:, 1:]
    return _known_stencils.setdefault(structure, _Stencils(stencils, row_loops))


def _pack_graphs(library: Library, graphs: Graphs, takes_stencils: bool = False) -> Packed:
    """For a function that `takes_stencils`, the factors are not listed if they have stencils."""
    structure = graphs.structure
    found = _stencils_of(structure) if takes_stencils else None
    return library.pack(
        _GRAPHS,
        samples=structure.samples,
        starts=structure.starts,
        counts=structure.counts,
        value_starts=structure.value_starts,
        factor_starts=structure.factor_starts,
        slot_starts=None if found else structure.slot_starts,
        scopes=None if found else structure.scopes,
        table_at=None if found else structure.table_at,
        energies=graphs.energies,
        weights=graphs.weights,
        stencil_count=found.row_loops.shape[1] if found else 0,
        row_loop_count=found.row_loops.shape[2] if found else 0,
        stencils=found.stencils if found else None,
        row_loops=found.row_loops if found else None,
    )


def _pack_gradient(library: Library, gradient: GraphGradient) -> Packed:
    return library.pack(
        _GRADIENT, has_tables=int(gradient.has_tables), energies=gradient.energies, weights=gradient.weights
    )
