"""Calls the C kernels for lattices: declares their structs and functions, and allocates their results.

A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every step,
and closing states only at the last. An arc's `back` is how many steps earlier its source lies.

The structs mirror the records of interface.py, which gives each array's shape, and the fields are those of the headers
named below.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Build, Function, In, Library, Out, Packed, Struct, handle
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, aligned_empty
from ebmdsl.inference.lattice.kernels.interface import (
    Automata,
    LatticeKernels,
    LatticePass,
    Lattices,
    Machines,
    Ordering,
    Paths,
    Product,
)

_PRUNED = 1  # among the `methods` that the forward pass reports: the beam dropped a cell. As in passes.h.

# containers.h: a growing list of int64, which C allocates
_LIST = Struct("List", count=INT64, capacity=INT64, items=handle("int64_t"))
_FREE_LIST = Function("ebm_free_list", is_void=True, list=Out(_LIST))

# lattice.h
_LATTICES = Struct(
    "Lattices",
    samples=INT64,
    tables=INT64,
    automata=INT64,
    arc_terms=INT64,
    state_terms=INT64,
    state_starts=In(np.int64),
    running=In(np.int32),
    arc_starts=In(np.int64),
    sources=In(np.int32),
    backs=In(np.int32),
    arc_reads=In(np.int64),
    state_reads=In(np.int64),
    automaton_of=In(np.int64),
    steps=In(np.int64),
    energies=In(REAL),
    firsts=In(np.int64),
    widths=In(np.int64),
)
# A step's forward values are stored less its `base`, and the beam drops those above its `limit`.
_STEP = Struct("Step", base=DOUBLE, limit=DOUBLE)
_LIST_DTYPE, _STEP_DTYPE = _LIST.dtype(), _STEP.dtype()
# A request for paths, and its results. Random paths need `seeds`. The best need `marks` and `groups`, numbers on the
# arcs that tell answers apart. `moves` takes the paths as (arc, step) pairs.
_WANTED = Struct(
    "Wanted",
    count=INT64,
    marks_have_steps=INT64,
    marks=In(np.int32, optional=True),
    groups=In(np.int32, optional=True),
    seeds=In(np.uint64, optional=True),
    energies=Out(np.float64),
    lengths=Out(np.int64),
    is_pruned=Out(bool),
    moves=Out(_LIST),
)
_FORWARD = Function(
    "ebm_lattice_forward",
    lattices=_LATTICES,
    beta=DOUBLE,
    beam=DOUBLE,
    cells=Out(REAL, optional=True),
    steps=Out(_STEP, optional=True),
    values=Out(np.float64),
    methods=Out(np.uint8),
)
_BACKWARD = Function(
    "ebm_lattice_backward",
    lattices=_LATTICES,
    beta=DOUBLE,
    cells=Out(REAL),
    steps=Out(_STEP),
    methods=In(np.uint8),
    weights=In(np.float64),
    gradient=Out(REAL),
)
_PATHS = Function("ebm_lattice_paths", lattices=_LATTICES, beta=DOUBLE, beam=DOUBLE, wanted=_WANTED)

# structure.h
_COMPOSITION = Struct(
    "Composition",
    automata=INT64,
    pairs=INT64,
    state_starts=In(np.int64),
    arc_starts=In(np.int64),
    running=In(np.int32),
    sources=In(np.int32),
    backs=In(np.int32),
    labels=In(np.int32),
    right_firsts=In(np.int64),
    right_starts=In(np.int64),
    inputs=In(np.int32),
    right_targets=In(np.int64),
    lefts=In(np.int64),
    rights=In(np.int64),
    product_starts=Out(np.int64),
    states=Out(_LIST),
    arcs=Out(_LIST),
)
_PRODUCT = Struct(
    "Product",
    entered=Out(np.int64),
    is_closing=Out(bool),
    sources=Out(np.int64),
    targets=Out(np.int64),
    backs=Out(np.int64),
    left_arcs=Out(np.int64),
    right_arcs=Out(np.int64),
)
# The states and arcs that lie on a path from start to end, in topological order.
_KEPT = Struct(
    "Ordering.kept",
    state_starts=Out(np.int64),
    running=Out(np.int32),
    levels=Out(np.int32),
    arc_starts=Out(np.int64),
    sources=Out(np.int32),
    backs=Out(np.int32),
    states=Out(np.int64),
    arcs=Out(np.int64),
)
_ORDERING = Struct(
    "Ordering",
    graphs=INT64,
    arc_count=INT64,
    state_starts=In(np.int64),
    is_closing=In(bool),
    sources=In(np.int64),
    targets=In(np.int64),
    backs=In(np.int64),
    kept=_KEPT,
)
_COMPOSE = Function("ebm_lattice_compose", composition=_COMPOSITION)
_COPY_PRODUCT = Function("ebm_lattice_copy_product", composition=_COMPOSITION, product=_PRODUCT)
_ORDER = Function("ebm_lattice_order", ordering=_ORDERING)


@functools.cache
def lattice_source(dtype: np.dtype[Any]) -> str:
    """The C of the passes, of composition and of ordering."""
    return specialised(dtype, "inference/lattice/kernels/lattice.h", "inference/lattice/kernels/structure.h")


def _columns(c_list: Array, width: int) -> Array:
    """A copy of the items of a `_LIST`, which are rows of this width, as [width, rows]."""
    count, _, pointer = c_list.item()
    items = np.frombuffer((ctypes.c_int64 * count).from_address(pointer), np.int64) if count else np.zeros(0, np.int64)
    return items.reshape(-1, width).T.copy()


class NativeLatticeKernels(LatticeKernels):
    """`LatticeKernels` in C."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._library = dtype, Library(functools.partial(lattice_source, dtype), dtype, build)

    def _pack(self, lattices: Lattices) -> Packed:
        automata = lattices.automata
        return self._library.pack(
            _LATTICES,
            samples=len(lattices.firsts),
            tables=lattices.firsts.shape[1],
            automata=len(automata.running),
            arc_terms=automata.arc_reads.shape[1],
            state_terms=automata.state_reads.shape[1],
            state_starts=automata.state_starts,
            running=automata.running,
            arc_starts=automata.arc_starts,
            sources=automata.sources,
            backs=automata.backs,
            arc_reads=automata.arc_reads,
            state_reads=automata.state_reads,
            automaton_of=lattices.automaton_of,
            steps=lattices.steps,
            energies=lattices.energies,
            firsts=lattices.firsts,
            widths=lattices.widths,
        )

    @contextlib.contextmanager
    def _list(self) -> Iterator[Array]:
        """An empty `_LIST` for C to fill, which is freed afterwards."""
        c_list = np.zeros(1, _LIST_DTYPE)
        try:
            yield c_list
        finally:
            if c_list["items"][0]:
                self._library.release(_FREE_LIST, c_list)

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        cells = steps = None  # what the backward pass needs: the forward values, and a `_STEP` for each step
        if differentiable:
            starts = lattices.automata.state_starts
            counts = np.diff([starts, lattices.automata.arc_starts[starts]])[:, lattices.automaton_of]
            widths, arcs = (counts + 31) // 16 * 16  # as `row_width` in sample.h
            cells = aligned_empty((int(widths @ (lattices.steps + 1) + arcs.sum()) + 1,), self._dtype)
            steps = np.empty(int(lattices.steps.sum()) + 1, _STEP_DTYPE)
        values, methods = np.empty(len(lattices.steps)), np.empty(len(lattices.steps), np.uint8)
        packed = self._pack(lattices)
        self._library.call(_FORWARD, packed, beta, lattices.beam, cells, steps, values, methods)

        def backward(weights: Array, gradient: Array) -> None:
            assert differentiable and len(weights) == len(values) and gradient.shape == lattices.energies.shape
            self._library.call(_BACKWARD, packed, beta, cells, steps, methods, weights, gradient)

        return LatticePass(values, methods == _PRUNED, backward)

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        return self._paths(
            lattices, math.inf, count, marks_have_steps=int(marks_have_steps), marks=marks, groups=groups, seeds=None
        )

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        return self._paths(lattices, beta, count, marks_have_steps=0, marks=None, groups=None, seeds=seeds)

    def _paths(self, lattices: Lattices, beta: float, count: int, **fields: Any) -> Paths:
        """`fields` are those of `_WANTED` that say which paths."""
        shape = (len(lattices.steps), count)
        energies, lengths, is_pruned = np.full(shape, np.inf), np.zeros(shape, np.int64), np.empty(shape[0], bool)
        with self._list() as moves:
            wanted = self._library.pack(
                _WANTED, count=count, energies=energies, lengths=lengths, is_pruned=is_pruned, moves=moves, **fields
            )
            self._library.call(_PATHS, self._pack(lattices), beta, lattices.beam, wanted)
            return Paths(energies, is_pruned, lengths, *_columns(moves, 2))

    def compose(self, automata: Automata, labels: Array, machines: Machines, lefts: Array, rights: Array) -> Product:
        starts = np.zeros(len(lefts) + 1, np.int64)
        with self._list() as states, self._list() as arcs:
            composition = self._library.pack(
                _COMPOSITION,
                automata=len(automata.running),
                pairs=len(lefts),
                state_starts=automata.state_starts,
                arc_starts=automata.arc_starts,
                running=automata.running,
                sources=automata.sources,
                backs=automata.backs,
                labels=labels,
                right_firsts=machines.firsts,
                right_starts=machines.arc_starts,
                inputs=machines.inputs,
                right_targets=machines.targets,
                lefts=lefts,
                rights=rights,
                product_starts=starts,
                states=states,
                arcs=arcs,
            )
            self._library.call(_COMPOSE, composition)
            arc_count = arcs["count"][0] // 4  # an arc takes four items
            arrays = {"entered": np.empty(starts[-1], np.int64), "is_closing": np.empty(starts[-1], bool)}
            arrays |= {
                name: np.empty(arc_count, np.int64)
                for name in ("sources", "targets", "backs", "left_arcs", "right_arcs")
            }
            self._library.call(_COPY_PRODUCT, composition, self._library.pack(_PRODUCT, **arrays))
            return Product(starts, **arrays)

    def order(self, state_starts: Array, is_closing: Array, sources: Array, targets: Array, backs: Array) -> Ordering:
        graphs, states, arcs = len(state_starts) - 1, len(is_closing), len(sources)
        kept = Ordering(  # long enough for all states and arcs
            state_starts=np.zeros(graphs + 1, np.int64),
            running=np.zeros(graphs, np.int32),
            levels=np.empty(states, np.int32),
            arc_starts=np.zeros(states + 1, np.int64),
            sources=np.empty(arcs, np.int32),
            backs=np.empty(arcs, np.int32),
            states=np.empty(states, np.int64),
            arcs=np.empty(arcs, np.int64),
        )
        ordering = self._library.pack(
            _ORDERING,
            graphs=graphs,
            arc_count=arcs,
            state_starts=state_starts,
            is_closing=is_closing,
            sources=sources,
            targets=targets,
            backs=backs,
            kept=self._library.pack(_KEPT, **vars(kept)),
        )
        self._library.call(_ORDER, ordering)
        states = kept.state_starts[-1]
        arcs = kept.arc_starts[states]
        return Ordering(
            kept.state_starts,
            kept.running,
            kept.levels[:states],
            kept.arc_starts[: states + 1],
            kept.sources[:arcs],
            kept.backs[:arcs],
            kept.states[:states],
            kept.arcs[:arcs],
        )
