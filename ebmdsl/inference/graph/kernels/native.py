"""The C kernels for general factor graphs."""

import ctypes
import functools
import math
import time
import weakref
from ctypes import c_double, c_int64
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Build, address, call, checked, record, row_width, specialised
from ebmdsl.backends.interface import LINE_BYTES, Array
from ebmdsl.inference.graph.kernels.interface import (
    Elimination,
    ExactPass,
    Facts,
    GraphGradient,
    Graphs,
    Question,
    Shape,
    Sweeper,
)


@functools.cache
def elimination_source(dtype: np.dtype[Any]) -> str:
    return specialised(dtype, "inference/graph/kernels/exact.h")


@functools.cache
def sweeps_source(dtype: np.dtype[Any], labels: int) -> str:
    """Rows of few labels take part of a cache line, since these methods are bound by memory."""
    row_bytes = next((size for size in (16, 32) if labels * dtype.itemsize <= size), LINE_BYTES)
    width = row_bytes // dtype.itemsize if row_bytes < LINE_BYTES else row_width(labels, dtype)
    return f"#define EBM_WIDTH {width}\n#define EBM_MOST_VECTOR_BYTES {row_bytes}\n" + specialised(
        dtype, "inference/graph/kernels/sweep.h"
    )


@dataclass(frozen=True)
class _Words:
    """A `Plan` of buckets.h."""

    words: Array
    address: int


class NativeGraphKernels:
    name = "c"

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build

    @property
    def _library(self) -> ctypes.CDLL:
        return self._build(elimination_source(self._dtype))

    def plan(self, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        described, cost, found = _shape_record(shape), (c_double * 3)(), (c_int64 * 2)()
        call(self._library.ebm_plan, described, c_double(limit), c_double(cap), c_double(effort), cost, found)
        bits, steps, width = cost
        if not found[0]:
            return Elimination(bits, steps, int(width))
        words = np.frombuffer(ctypes.string_at(found[0], 8 * found[1]), np.int64)
        self._library.ebm_free(ctypes.c_void_p(found[0]))
        is_split = bool(cap < math.inf and words[0] > np.count_nonzero(shape.counts > 1) + 1)
        return Elimination(bits, steps, int(width), _Words(words, address(words)), int(words[1]), is_split)

    def cutset(self, shape: Shape, bits: float, seed: int) -> Array:
        held = np.zeros(len(shape.counts), bool)
        call(self._library.ebm_cutset, _shape_record(shape), c_double(bits), ctypes.c_uint64(seed), held)
        return held

    def eliminate(self, graphs: Graphs, question: Question, beta: float, seconds: float, keep: bool) -> ExactPass:
        deadline = time.monotonic() + seconds
        entries = sum(plan.entries for plan in question.plans if plan) * question.layers if keep else 0
        kept = [np.empty(entries, self._dtype)] if keep else []
        labels, values = np.zeros_like(question.fixed), np.zeros(graphs.structure.samples)

        def run(function: Any, *arguments: Any) -> None:
            self._ask(function, graphs, question, c_double(beta), c_double(deadline - time.monotonic()), *arguments)

        def backward(weights: Array, gradient: GraphGradient) -> bool:
            weights, scratch = weights.astype(np.float64), np.zeros_like(labels)
            messages = kept.pop() if kept else None  # the pass overwrites them
            run(self._library.ebm_eliminate_backward, messages, scratch, weights, _gradient_record(gradient))
            return not np.isnan(weights).any()

        run(self._library.ebm_eliminate, kept[0] if keep else None, labels, values)
        return ExactPass(values, labels, backward)

    def draw(self, graphs: Graphs, question: Question, beta: float, seeds: Array) -> Array:
        labels = np.zeros((len(seeds), len(question.fixed)), np.int32)
        arguments = (c_double(beta), c_int64(len(seeds)), checked(seeds, np.uint64), labels)
        self._ask(self._library.ebm_draw, graphs, question, *arguments)
        return labels

    def energies(self, graphs: Graphs, active: Array, labels: Array) -> Array:
        energies = np.full(graphs.structure.samples, np.inf)
        arguments = (checked(active, bool), checked(labels, np.int32), energies)
        call(self._library.ebm_energies, _graphs_record(graphs, self._dtype), *arguments)
        return energies

    def add_configuration(self, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
        arguments = (checked(labels, np.int32), checked(weights, np.float64), _gradient_record(gradient))
        call(self._library.ebm_add_configuration, _graphs_record(graphs, self._dtype), *arguments)

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        library = self._build(sweeps_source(self._dtype, int(graphs.structure.counts.max(initial=1))))
        return _NativeSweeper(library, graphs, self._dtype, fixed, chosen, threads)

    def _ask(self, function: Any, graphs: Graphs, question: Question, *arguments: Any) -> None:
        plans = np.array([plan.buckets.address if plan else 0 for plan in question.plans], np.int64)
        labels = (checked(question.fixed, np.int32), checked(question.avoided, np.int32))
        asked = record([], plans, *labels, checked(question.minimised, bool))
        call(function, _graphs_record(graphs, self._dtype), asked, *arguments)


class _NativeSweeper:
    def __init__(
        self, library: ctypes.CDLL, graphs: Graphs, dtype: Any, fixed: Array, chosen: Array, threads: int
    ) -> None:
        self._library, self._graphs, self._chosen = library, graphs, chosen.copy()
        self._handle, facts = ctypes.c_void_p(), np.ones((graphs.structure.samples, 5))
        weakref.finalize(self, library.ebm_close, self._handle)
        arguments = (
            checked(fixed, np.int32),
            checked(chosen, bool),
            c_int64(threads),
            facts,
            ctypes.byref(self._handle),
        )
        call(library.ebm_open, _graphs_record(graphs, dtype), *arguments)
        self.facts = Facts(facts[:, 0] > 0, facts[:, 1] > 0, facts[:, 2] > 0, facts[:, 3].copy(), facts[:, 4].copy())

    def _run(self, function: str, active: Array, *arguments: Any) -> None:
        call(getattr(self._library, f"ebm_{function}"), self._handle, active & self._chosen, *arguments)

    def _results(self, function: str, active: Array, *arguments: Any, dtype: Any = np.float64) -> Array:
        results = np.zeros(len(active), dtype)
        self._run(function, active, *arguments, results)
        return results

    def reweight(self) -> None:
        self._run("reweight", self._chosen)

    def propagate(self, active: Array, beta: float, damping: float, is_parallel: bool, units: Array) -> Array:
        arguments = (c_double(beta), c_double(damping), c_int64(is_parallel), checked(units, np.float64))
        return self._results("propagate", active, *arguments)

    def collect(self, active: Array, beta: float) -> None:
        self._run("collect", active, c_double(beta))

    def bethe(self, active: Array, beta: float) -> Array:
        return self._results("bethe", active, c_double(beta))

    def add_beliefs(self, active: Array, beta: float, weights: Array, gradient: GraphGradient) -> None:
        self._run("add_beliefs", active, c_double(beta), checked(weights, np.float64), _gradient_record(gradient))

    def beliefs(self, active: Array) -> Array:
        energies = np.zeros(self._graphs.structure.value_starts[-1])
        self._run("beliefs", active, energies)
        return energies

    def start_mean_field(self, active: Array, labels: Array | None) -> None:
        self._run("start_mean_field", active, checked(labels, np.int32))

    def mean_field(self, active: Array, beta: float, damping: float) -> Array:
        return self._results("mean_field", active, c_double(beta), c_double(damping))

    def mean_field_value(self, active: Array, beta: float) -> Array:
        return self._results("mean_field_value", active, c_double(beta))

    def add_mean_field(self, active: Array, weights: Array, gradient: GraphGradient) -> None:
        self._run("add_mean_field", active, checked(weights, np.float64), _gradient_record(gradient))

    def tighten(self, active: Array) -> tuple[Array, Array]:
        results = self._results("tighten", active, dtype=(np.float64, 2))
        return results[:, 0], results[:, 1]

    def decode(self, active: Array, labels: Array) -> None:
        self._run("decode", active, checked(labels, np.int32))

    def descend(self, active: Array, labels: Array) -> None:
        self._run("descend", active, checked(labels, np.int32))

    def gibbs(self, active: Array, betas: Array, penalties: Array, seeds: Array, sweeps: range, labels: Array) -> None:
        arrays = (checked(betas, np.float64), checked(penalties, np.float64), checked(seeds, np.uint64))
        self._run("gibbs", active, *arrays, c_int64(sweeps.start), c_int64(len(sweeps)), checked(labels, np.int32))

    def expand(self, active: Array, alpha: int, only_exact: bool, labels: Array) -> Array:
        arguments = (c_int64(alpha), c_int64(only_exact), checked(labels, np.int32))
        return self._results("expand", active, *arguments, dtype=bool)

    def satisfy(self, active: Array, effort: int, labels: Array) -> Array:
        return self._results("satisfy", active, c_int64(effort), checked(labels, np.int32), dtype=np.int8)


def _shape_record(shape: Shape) -> Array:
    lists = [checked(array, np.int32) for array in (shape.counts, shape.arities, shape.scopes)]
    return record([len(shape.counts), len(shape.arities)], *lists, checked(shape.late, bool))


def _graphs_record(graphs: Graphs, dtype: Any) -> Array:
    structure = graphs.structure
    return record(
        [structure.samples],
        checked(structure.starts, np.int64),
        checked(structure.counts, np.int32),
        checked(structure.value_starts, np.int64),
        checked(structure.factor_starts, np.int64),
        checked(structure.slot_starts, np.int64),
        checked(structure.scopes, np.int32),
        checked(structure.table_at, np.int64),
        checked(graphs.energies, dtype),
        checked(graphs.weights, dtype),
    )


def _gradient_record(gradient: GraphGradient) -> Array:
    return record([gradient.has_tables], checked(gradient.energies, np.float64), checked(gradient.weights, np.float64))
