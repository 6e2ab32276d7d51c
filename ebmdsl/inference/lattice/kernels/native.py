"""The C kernels for lattices."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Build, call, checked, record, specialised
from ebmdsl.backends.interface import Array, aligned_empty
from ebmdsl.inference.lattice.kernels.interface import (
    Automata,
    LatticePass,
    Lattices,
    Machines,
    Ordering,
    Paths,
    Product,
)

_PRUNED = 1  # as in passes.h


@functools.cache
def lattice_source(dtype: np.dtype[Any]) -> str:
    headers = "lattice.h", "structure.h"
    return specialised(dtype, *(f"inference/lattice/kernels/{name}" for name in headers))


def _all(dtype: Any, *arrays: Array) -> list[Array | None]:
    return [checked(array, dtype) for array in arrays]


def _columns(numbers: Array, width: int) -> Array:
    """A copy of what a `List` of containers.h holds, in rows of this width."""
    count, _, pointer = numbers.tolist()
    items = np.frombuffer((ctypes.c_int64 * count).from_address(pointer), np.int64) if count else np.zeros(0, np.int64)
    return items.reshape(-1, width).T.copy()


class NativeLatticeKernels:
    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build

    @property
    def _library(self) -> ctypes.CDLL:
        return self._build(lattice_source(self._dtype))

    def _described(self, lattices: Lattices) -> Array:
        a = lattices.automata
        return record(
            [*lattices.firsts.shape, len(a.running), a.arc_reads.shape[1], a.state_reads.shape[1]],
            checked(a.state_starts, np.int64),
            checked(a.running, np.int32),
            checked(a.arc_starts, np.int64),
            *_all(np.int32, a.sources, a.backs),
            *_all(np.int64, a.arc_reads, a.state_reads, lattices.automaton_of, lattices.steps),
            checked(lattices.energies, self._dtype),
            *_all(np.int64, lattices.firsts, lattices.widths),
        )

    @contextlib.contextmanager
    def _list(self) -> Iterator[Array]:
        numbers = np.zeros(3, np.int64)
        try:
            yield numbers
        finally:
            self._library.ebm_free_list(ctypes.c_void_p(numbers.ctypes.data))

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        kept = steps = None
        if differentiable:
            starts = lattices.automata.state_starts
            counts = np.diff([starts, lattices.automata.arc_starts[starts]])[:, lattices.automaton_of]
            widths, arcs = (counts + 31) // 16 * 16  # see `in_kept` in lattice.h
            kept = aligned_empty((int(widths @ (lattices.steps + 1) + arcs.sum()) + 1,), self._dtype)
            steps = np.empty((int(lattices.steps.sum()) + 1, 2))
        values, methods = np.empty(len(lattices.steps)), np.empty(len(lattices.steps), np.uint8)
        numbers = ctypes.c_double(beta), ctypes.c_double(lattices.beam)
        call(self._library.ebm_lattice_forward, self._described(lattices), *numbers, kept, steps, values, methods)

        def backward(weights: Array, gradient: Array) -> None:
            assert differentiable and len(weights) == len(values) and gradient.shape == lattices.energies.shape
            arrays = kept, steps, methods, checked(weights, np.float64), checked(gradient, self._dtype)
            call(self._library.ebm_lattice_backward, self._described(lattices), numbers[0], *arrays)

        return LatticePass(values, methods == _PRUNED, backward)

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        return self._paths(lattices, math.inf, [count, marks_have_steps], *_all(np.int32, marks, groups), None)

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        return self._paths(lattices, beta, [count, 0], None, None, checked(seeds, np.uint64))

    def _paths(self, lattices: Lattices, beta: float, numbers: list[int], *guides: Array | None) -> Paths:
        shape = (len(lattices.steps), numbers[0])
        energies, lengths, is_pruned = np.full(shape, np.inf), np.zeros(shape, np.int64), np.empty(shape[0], bool)
        with self._list() as moves:
            wanted = record(numbers, *guides, energies, lengths, is_pruned, moves)
            arguments = self._described(lattices), ctypes.c_double(beta), ctypes.c_double(lattices.beam), wanted
            call(self._library.ebm_lattice_paths, *arguments)
            return Paths(energies, is_pruned, lengths, *_columns(moves, 2))

    def compose(self, automata: Automata, labels: Array, machines: Machines, lefts: Array, rights: Array) -> Product:
        starts = np.zeros(len(lefts) + 1, np.int64)
        with self._list() as states, self._list() as arcs:
            described = record(
                [len(automata.running), len(lefts)],
                *_all(np.int64, automata.state_starts, automata.arc_starts),
                *_all(np.int32, automata.running, automata.sources, automata.backs, labels),
                *_all(np.int64, machines.firsts, machines.arc_starts),
                checked(machines.inputs, np.int32),
                *_all(np.int64, machines.targets, lefts, rights, starts, states, arcs),
            )
            call(self._library.ebm_lattice_compose, described)
            entered, is_closing = np.empty(starts[-1], np.int64), np.empty(starts[-1], bool)
            columns = [np.empty(arcs[0] // 4, np.int64) for _ in range(5)]
            call(self._library.ebm_lattice_copy_product, described, record([], entered, is_closing, *columns))
            return Product(starts, entered, is_closing, *columns)

    def order(self, state_starts: Array, is_closing: Array, sources: Array, targets: Array, backs: Array) -> Ordering:
        graphs, count = len(state_starts) - 1, len(is_closing)
        starts, running = np.zeros(graphs + 1, np.int64), np.zeros(graphs, np.int32)
        levels, arc_starts, states = np.empty(count, np.int32), np.zeros(count + 1, np.int64), np.empty(count, np.int64)
        ends, lags, arcs = (np.empty(len(sources), dtype) for dtype in (np.int32, np.int32, np.int64))
        described = record(
            [graphs, len(sources)],
            checked(state_starts, np.int64),
            checked(is_closing, bool),
            *_all(np.int64, sources, targets, backs),
            *(starts, running, levels, arc_starts, ends, lags, states, arcs),
        )
        call(self._library.ebm_lattice_order, described)
        kept, used = starts[-1], arc_starts[starts[-1]]
        return Ordering(
            starts, running, levels[:kept], arc_starts[: kept + 1], ends[:used], lags[:used], states[:kept], arcs[:used]
        )
