"""The passes of inference/passes.py, by a generated recurrence. Any of them may raise `UnservedError`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.chart.derivations import progressions
from ebmdsl.inference.generated.interface import (
    TRACE_IS_FULL,
    TRACE_IS_LOST,
    Job,
    RecurrenceKernels,
    Traced,
    UnservedError,
)
from ebmdsl.inference.generated.limits import limits_of
from ebmdsl.inference.generated.operands import Sizes
from ebmdsl.inference.passes import Derivations, Extras, Gradients, Inside
from ebmdsl.inference.tables import Evaluated

Result = TypeVar("Result")


class GeneratedPasses:
    """`Passes` for a positive `scale` times the `energy`, whose extra tables are the recurrence's real operands.

    The recurrence sees the energy itself, at `scale` times the inverse temperature.
    """

    def __init__(self, sizes: Sizes, energy: Evaluated, scale: float) -> None:
        self._sizes, self._energy, self._scale, self._batch = sizes, energy, scale, sizes.space.batch
        self._kernels: RecurrenceKernels
        if self._batch.is_on_device:
            from ebmdsl.inference.generated import cuda as kernels
        else:
            from ebmdsl.inference.generated import native as kernels  # type: ignore[no-redef]
        self._kernels = kernels

    def _job(self, extras: Extras, beta: float, dtype: np.dtype[Any]) -> Job:
        sizes, names = self._sizes, self._sizes.recurrence.outputs
        counts, agreed, unerring = (
            (extras.mistakes, extras.agreed, None) if extras.over == "truth" else ({}, None, None)
        )
        if extras.over == "wrong":  # one table holds both counts; mirrors wrong.h
            counted = extras.mistakes.keys() | extras.required.keys()
            counts = {n: np.asarray(4 * extras.mistakes.get(n, 0) + extras.required.get(n, 0)) for n in counted}
            agreed, unerring = extras.met, extras.agreed
        added = [extras.prior, *map(extras.choices.get, names)]
        added = added if self._scale == 1 else [None if table is None else table / self._scale for table in added]
        mistakes = [self._batch.place(counts[name]) if name in counts else None for name in names]
        tables = [*self._energy.extra_tables, *sizes.integers(dtype), *added, *mistakes]
        tables += [] if sizes.sequences is None else [sizes.as_reals(sizes.sequences, dtype)]
        as_flat = self._batch.kernels.arrays.ascontiguousarray
        operands = [None if table is None else as_flat(table, dtype).reshape(-1) for table in tables]
        for operand, size in zip(operands, sizes.totals, strict=True):
            if operand is not None and operand.size != size:  # the recurrence would read out of bounds
                raise TypeError(f"an operand of the recurrence has {operand.size} entries, not {size}")
        totals = (None if each is None else np.asarray(each, np.float64) for each in (agreed, unerring))
        return Job(sizes, dtype, operands, beta * self._scale, *totals)

    def _run(
        self, extras: Extras, beta: float, run: Callable[[Job], tuple[Array, Result]], differentiable: bool = False
    ) -> tuple[Array, Result]:
        """Runs a pass that gives the samples' values first; in float64, if float32 may not do."""
        sizes, dtype = self._sizes, self._batch.dtype
        if not all(sizes.totals[n] for n, on in enumerate(sizes.recurrence.shared) if on):
            raise UnservedError
        is_wide = dtype == FLOAT64 or any(table.dtype == FLOAT64 for table in self._energy.extra_tables)
        is_wide |= beta == math.inf and sizes.longest > limits_of(sizes.recurrence, dtype).minimum_length
        if is_wide and beta == math.inf and not differentiable and self._is_exact_in_float32(extras):
            dtype, is_wide = np.dtype(np.float32), False
        for each in (FLOAT64,) if is_wide or not self._fits(dtype) else (dtype, FLOAT64):
            values, result = run(job := self._job(extras, beta, each))
            largest = limits_of(sizes.recurrence, each).largest_free_energy(sizes.longest)
            if _is_within(values, job.beta, largest, may_be_inf=each == FLOAT64 or not sizes.recurrence.has_formulas):
                return values, result
        raise UnservedError

    def _fits(self, dtype: np.dtype[Any]) -> bool:
        """Whether the sizes and the whole numbers allow a pass in this dtype."""
        (number, integer), limits = self._sizes.largest_numbers, limits_of(self._sizes.recurrence, dtype)
        return number <= limits.number and integer <= limits.integer

    def _is_exact_in_float32(self, extras: Extras) -> bool:
        """Whether every path adds up whole numbers, as an alignment's scores are, to a sum that float32 holds."""
        count = self._sizes.recurrence.step_energies * self._sizes.longest
        if not count or self._batch.is_on_device or extras.prior is not None or extras.choices or extras.over != "all":
            return False
        finite = [table[table != np.inf] for table in self._energy.extra_tables]
        return count < 2**24 and all(((x == np.round(x)) & (np.abs(x) < 2**24 / count)).all() for x in finite)

    def inside(self, extras: Extras, beta: float, differentiable: bool) -> Inside:
        """The soft minimum over each sample's derivations; the minimum for beta = inf."""
        values, outside = self._run(extras, beta, lambda job: self._kernels.inside(job, differentiable), differentiable)
        sizes, tables, batch, scale = self._sizes, self._energy.extra_tables, self._batch, self._scale
        names, zeros = sizes.recurrence.outputs, batch.kernels.arrays.zeros

        def backward(weights: Array, wants_states: bool) -> Gradients:
            wanted = [
                *(self._energy.source.differentiated or ()),
                *[False] * (len(sizes.recurrence.shared) - len(tables)),
            ]
            cut = len(wanted)
            wanted += [
                extras.prior is not None,
                *(wants_states or (name in extras.choices and name in sizes.space.chart.assigned) for name in names),
            ]
            wanted += [False] * (len(sizes.totals) - len(wanted))
            found, states = outside(np.asarray(weights, np.float64), wanted, wants_states)
            of_tables = [
                zeros(table.shape, batch.dtype)
                if flat is None
                else batch.real(_scaled(flat, scale)).reshape(table.shape)
                for table, flat in zip(tables, found, strict=False)
            ]
            prior, *choices = (None if flat is None else batch.real(flat) for flat in found[cut:])
            return Gradients(
                of_tables,
                zeros(sizes.totals[cut], batch.dtype) if prior is None else prior,
                {
                    name: flat.reshape(int(elements.sum()), width)
                    for name, flat, elements, width in zip(names, choices, sizes.elements, sizes.widths, strict=False)
                    if flat is not None
                },
                None if states is None else batch.real(states),
            )

        return Inside(_scaled(values, scale), backward)

    def best(self, extras: Extras) -> Derivations:
        """Each sample's best derivation."""
        extras = self._like_best(extras) if extras.over == "wrong" else extras
        return self.draw(extras, math.inf, np.zeros((self._batch.count, 1), np.uint64))

    def _like_best(self, extras: Extras) -> Extras:
        """Keeps just the derivations that set what the best one sets, which the gradient of the minimum shows."""
        space, inside = self._sizes.space, self.inside(extras, math.inf, True)
        found = inside.backward((exists := inside.values < np.inf).astype(np.float64), True)
        choices, mistakes, agreed = {}, {}, np.where(exists, 0, -1)
        for name, counts in found.choices.items():
            choices[name] = np.where(counts > 0.5, extras.choices.get(name, 0.0), np.inf)
            mistakes[name] = -to_host(counts > 0.5).astype(np.int32)
            agreed -= np.bincount(space.samples[name][mistakes[name].any(1)], minlength=len(agreed))
        prior = None if extras.prior is None else np.where(found.prior > 0.5, extras.prior, np.inf)
        return Extras(prior, choices, "truth", mistakes, agreed)

    def draw(self, extras: Extras, beta: float, seeds: Array) -> Derivations:
        """A random derivation for each of the uint64 `seeds` [samples, ranks]."""
        return self._traced(extras, beta, seeds, self._kernels.trace)

    def search(self, extras: Extras, count: int) -> Derivations:
        """The `count` best paths with distinct outputs, in a lattice that spells one."""
        if count * self._batch.count > limits_of(self._sizes.recurrence, self._batch.dtype).traced_arcs:
            raise UnservedError
        return self._traced(extras, math.inf, np.zeros((self._batch.count, count), np.uint64), self._kernels.search)

    def _traced(
        self, extras: Extras, beta: float, seeds: Array, trace: Callable[[Job, Array, Array], Traced]
    ) -> Derivations:
        assert extras.over != "wrong"
        space, limits = self._sizes.space, limits_of(self._sizes.recurrence, self._batch.dtype)
        room = np.repeat(space.most_sources * sum(space.measure.axes) + limits.spare_arcs, seeds.shape[1])
        while room.sum(dtype=float) <= limits.traced_arcs:
            starts = ops.starts(room)

            def run(job: Job, starts: Array = starts) -> Any:
                return (found := trace(job, seeds, starts)).values, found

            _, found = self._run(extras, beta, run)
            lengths = found.lengths.reshape(-1)
            if lengths.min() >= 0:
                arcs = found.records.take(progressions(starts[:-1], lengths), 0)
                cut = 1 + len(space.lattice.variables) + len(space.lattice.axes)
                sets = arcs[:, cut:-1].reshape(len(arcs), self._sizes.recurrence.most_sets, 2)
                return Derivations(
                    _scaled(found.energies, self._scale), found.lengths, arcs[:, 0], arcs[:, 1:cut], sets
                )
            if (lengths == TRACE_IS_LOST).any():
                break
            room = np.where(lengths == TRACE_IS_FULL, limits.growth * room, room)
        raise UnservedError


def _scaled(values: Array, scale: float) -> Array:
    return values if scale == 1 else scale * values


def _is_within(values: Array, beta: float, largest: float, may_be_inf: bool) -> bool:
    """Whether the values are numbers, and for a soft minimum have at most this size at the inverse temperature."""
    sizes: Sequence[float] | Array = np.abs(values[values != np.inf] if may_be_inf else values)
    size = float(np.max(sizes, initial=0))
    return size < math.inf if beta == math.inf else size * beta <= largest
