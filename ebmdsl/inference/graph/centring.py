"""Centring: taking a constant off each table of energies before an approximate method runs, and adding it back after.

A constant changes no answer, but a large one would cost digits and upset the rules for stopping and for proving a
minimum. A table's *shift* is the constant taken off it, and a sample's *offset* is the weighted sum of its shifts. The
file also measures the tables' ranges. A `Task` is a batch of factor graphs, one for each sample.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Structure, TableRuns
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome


@dataclass(frozen=True)
class _Tables:
    """Copies of some of the graphs' tables on the host, joined end to end."""

    places: Array | slice  # of their entries in the graphs' energies
    entries: Array
    sizes: Array  # each table's number of entries

    @staticmethod
    def of_variables(task: Task) -> "_Tables":
        """The unary energies, as a table for each variable."""
        return _Tables(slice(int(task.structure.value_starts[-1])), task.unary_energies, task.structure.counts)

    @staticmethod
    def of_factors(task: Task, runs: TableRuns) -> tuple["_Tables", Array]:
        """The factors' distinct tables; and for each run of factors, the index of its table among them."""
        starts, firsts, numbers = np.unique(runs.table_at, return_index=True, return_inverse=True)
        sizes, energies = runs.sizes[firsts], task.graphs.energies
        places = np.repeat(starts, sizes) + ops.ordinals(sizes)
        return _Tables(places, to_host(energies[sent_to(energies, places)]), sizes), numbers

    def extremes(self) -> tuple[Array, Array]:
        """The least and the largest finite entry of each table; 0 if there is none."""
        firsts = ops.firsts(self.sizes)
        least = np.minimum.reduceat(self.entries, firsts)
        most = np.maximum.reduceat(np.where(self.entries < np.inf, self.entries, -np.inf), firsts)
        return np.where(least < np.inf, least, 0), np.where(least < np.inf, most, 0)

    def differ_by_integers(self) -> Array:
        """For each table, whether all differences between its finite entries are integers."""
        rises = self.entries.astype(np.float64) - np.repeat(self.extremes()[0], self.sizes)
        return np.asarray(np.logical_and.reduceat(rises == np.floor(rises), ops.firsts(self.sizes)))


def _factor_samples(structure: Structure) -> Array:
    """The sample of each factor."""
    return ops.segment_ids(np.diff(structure.factor_starts))


@dataclass(frozen=True)
class Centred:
    """A task whose tables have been shifted so that their ranges include 0, and what was taken off them."""

    task: Task
    offsets: Array  # for each sample
    shifts: Array | None = None  # of each factor's table, before its weight; None if there is no shift or no weight


def centre(task: Task) -> Centred:
    """Takes the entry nearest to 0 off each table that lies wholly on one side of it. So no entry loses a digit."""
    structure, graphs, runs = task.structure, task.graphs, task.structure.table_runs
    factor_tables, numbers = _Tables.of_factors(task, runs)
    # The kernels take the least of a variable's unary energies off by themselves, and add those up in float64.
    groups = [factor_tables, _Tables.of_variables(task)] if graphs.energies.itemsize == 8 else [factor_tables]
    shifts = [np.clip(0, *tables.extremes()) for tables in groups]
    if not any(shift.any() for shift in shifts):
        return Centred(task, np.zeros(structure.samples))
    energies = graphs.energies.copy()
    for tables, shift in zip(groups, shifts, strict=True):
        places = tables.places if isinstance(tables.places, slice) else sent_to(energies, tables.places)
        energies[places] = sent_to(energies, tables.entries - np.repeat(shift, tables.sizes))
    by_run, weights = shifts[0][numbers].astype(np.float64), np.diff(runs.starts)
    if graphs.weights is not None:
        weights = np.add.reduceat(to_host(graphs.weights), runs.starts[:-1], dtype=np.float64)
    offsets = np.bincount(runs.samples, by_run * weights, structure.samples)
    offsets = offsets + sum(
        np.bincount(structure.segment_ids, shift_of_each, structure.samples) for shift_of_each in shifts[1:]
    )
    by_factor = None if graphs.weights is None else by_run.repeat(np.diff(runs.starts))
    return Centred(dataclasses.replace(task, graphs=dataclasses.replace(graphs, energies=energies)), offsets, by_factor)


@contextlib.contextmanager
def centred(task: Task, outcome: Outcome, chosen: Array) -> Iterator[Task]:
    """Gives the centred task, with which to serve the chosen samples. Afterwards the outcome is that of `task`."""
    moved = centre(task)
    offsets = np.where(chosen, moved.offsets, 0)
    outcome.values -= offsets
    outcome.bounds -= offsets
    yield moved.task
    outcome.values += offsets
    outcome.bounds += offsets

    def add_shifts(weights: Array, gradient: GraphGradient) -> None:
        if gradient.weights is not None and moved.shifts is not None:
            masses = (weights * chosen)[_factor_samples(task.structure)]
            gradient.weights[:] += sent_to(gradient.weights, masses * moved.shifts)

    outcome.pullbacks.append(add_shifts)


def has_integer_differences(task: Task) -> Array:
    """For each sample, whether its tables show that any two configurations' energies differ by an integer."""
    structure, runs = task.structure, task.structure.table_runs
    tables, numbers = _Tables.of_factors(task, runs)
    is_fractional = ~tables.differ_by_integers()[numbers]
    if task.graphs.weights is not None:
        weights = to_host(task.graphs.weights)
        is_fractional |= np.logical_or.reduceat(weights != np.floor(weights), runs.starts[:-1])
    in_factors = np.bincount(runs.samples[is_fractional], minlength=structure.samples) > 0
    return np.asarray(~in_factors & ~structure.any_in_sample(~_Tables.of_variables(task).differ_by_integers()))


def has_only_constraints(task: Task) -> Array:
    """For each sample, whether each table has just one finite value, so that all allowed configurations tie."""
    structure, runs = task.structure, task.structure.table_runs
    tables, numbers = _Tables.of_factors(task, runs)
    is_flat = np.bincount(runs.samples[np.less(*tables.extremes())[numbers]], minlength=structure.samples) == 0
    if is_flat.any():
        is_flat &= ~structure.any_in_sample(np.less(*_Tables.of_variables(task).extremes()))
    return np.asarray(is_flat)


def typical_unary_range(task: Task) -> Array:
    """For each sample, the geometric mean of its variables' nonzero ranges of unary energy; inf if there are none."""
    structure, (least, most) = task.structure, _Tables.of_variables(task).extremes()
    segment_ids = structure.segment_ids[most > least]
    counts = np.bincount(segment_ids, minlength=structure.samples)
    logarithms = np.bincount(segment_ids, np.log((most - least)[most > least]), structure.samples)
    return np.where(counts > 0, np.exp(logarithms / np.maximum(counts, 1)), np.inf)
