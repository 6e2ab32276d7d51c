"""Marginals of a lattice. Each is the gradient for a *probe*: a table of zeros that the arcs read for this purpose.

A lattice is an automaton repeated for some steps, such as the frames of a recording. A *read* packs a table's number
and an index, or *place*, in that table's row for the step. A *setting* gives a value to each of the model's variables,
which keep it all along a path. The gradient for PRIOR, the table over the settings, is their marginals.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.arcs import Arcs
from ebmdsl.inference.lattice import paths
from ebmdsl.inference.lattice.assembly import Assembly
from ebmdsl.inference.lattice.energies import Extra
from ebmdsl.inference.lattice.kernels import lattice_kernels
from ebmdsl.inference.lattice.kernels.interface import EMPTY, NO_READ, PLACE_MASK, TABLE_SHIFT, Lattices
from ebmdsl.inference.lattice.machines import read_of
from ebmdsl.inference.lattice.solver import LatticeSolver, Selection
from ebmdsl.inference.lattice.structure import labels_of
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.lattice import FIRST_STATE, PRIOR, PROBE, SECOND_PROBE
from ebmdsl.program.options import NEAR_ZERO_BETA
from ebmdsl.program.schema import Label

# By the number of its table: a place for each arc (negative for none), and the length of a row for each sample.
Probes = dict[int, tuple[Array, Array]]


def _reading(assembly: Assembly, selection: Selection, probes: Probes, energies: Mapping[int, Array]) -> Selection:
    """The selection with arcs that also read the probes. Those hold zeros, unless `energies` has their entries."""
    structure, extras = selection.structure, dict(selection.extras)
    for table, (places, widths) in probes.items():
        structure = structure.with_reads(np.where(places < 0, NO_READ, read_of(assembly.extra(table), places)))
        entries = energies[table] if table in energies else np.zeros(widths @ assembly.measure.steps, np.float32)
        extras[table] = Extra(assembly.batch.real(entries), widths, True)
    return dataclasses.replace(selection, structure=structure, extras=extras)


def _of_states_and_segments(assembly: Assembly, selection: Selection) -> Probes:
    """PROBE has an entry for each state, and with spans SECOND_PROBE one for each segment."""
    measure = assembly.measure
    probes = {PROBE: (selection.structure.joins[:, 1] - FIRST_STATE, measure.settings * measure.places)}
    if assembly.has_spans:
        probes[SECOND_PROBE] = assembly.segments.of_arcs, np.full(assembly.batch.count, assembly.segments.count)
    return probes


def tilted(assembly: Assembly, selection: Selection, energies: Mapping[str, Array]) -> Selection:
    """The selection with energies for its states, or its spans' tags, which are laid out as `of_states` gives those."""
    measure, entries = assembly.measure, {}
    if (of_states := energies.get(assembly.lattice.name)) is not None:
        parts = np.split(of_states.reshape(-1), np.cumsum(measure.steps * measure.places)[:-1])
        entries[PROBE] = np.concatenate(
            [
                np.tile(part.reshape(steps, places), settings).reshape(-1)
                for part, steps, settings, places in zip(
                    parts, measure.steps, measure.settings, measure.places, strict=True
                )
            ]
        )
    if assembly.output and assembly.output.name in energies:
        entries[SECOND_PROBE] = assembly.segments.sums(energies[assembly.output.name]).reshape(-1)
    return _reading(assembly, selection, _of_states_and_segments(assembly, selection), entries)


def _probed(
    problem: LatticeSolver, selection: Selection, over: Over, beta: float, probes: Probes
) -> tuple[dict[int, Array], Outcome]:
    """Runs a pass in which the arcs also read some probes, and returns each added table's gradient, and the outcome."""
    assembly = problem.assembly
    pool = problem.pool(_reading(assembly, selection, probes, {}))
    found = lattice_kernels(assembly.batch.kernels).forward(pool.lattices, beta, True)
    outcome = paths.approximated(Outcome.exactly(found.values + problem.constants, np.zeros(0)), found.is_pruned)
    problem.require_possible(outcome, over)
    found.backward(np.ones(assembly.batch.count), gradient := np.zeros_like(pool.lattices.energies))
    return {table: to_host(gradient[part]) for table, part in pool.parts.items()}, outcome


def of_states(problem: LatticeSolver, over: Over, beta: float) -> dict[str, Array]:
    """The marginals by name: [samples, values] for each variable, and [tokens, tags] for spans.

    Under the lattice's name is the probability of passing each state, flat over all samples.
    """
    assembly, (selection,) = problem.assembly, problem.selections(over, may_fold=False)
    measure, count, widths = assembly.measure, assembly.batch.count, assembly.layout.widths
    found, _ = _probed(problem, selection, over, beta, _of_states_and_segments(assembly, selection))
    samples, values = assembly.settings
    rows = {
        name: ops.scatter_add(found[PRIOR], (count, widths[name]), samples, value)
        for name, value in zip(assembly.lattice.variables, values, strict=True)
    }
    if assembly.output and assembly.has_spans:
        rows[assembly.output.name] = assembly.segments.tag_marginals(found[SECOND_PROBE], widths[assembly.output.name])
    states = []
    for n, of_sample in enumerate(
        np.split(found[PROBE], np.cumsum(measure.steps * measure.settings * measure.places)[:-1])
    ):
        by_setting = of_sample.reshape(measure.steps[n], measure.settings[n], measure.places[n])
        states.append(by_setting.sum(1).reshape(-1))
    return rows | {assembly.lattice.name: np.concatenate(states)}


def of_arcs(
    problem: LatticeSolver, over: Over, beta: float, answered: LatticeSolver | None = None
) -> tuple[Outcome, list[Arcs]]:
    """The outcome, and each sample's usable arcs, with their energies, marginals and whether the best path takes them.

    `answered` is the same problem with other labels for its single outputs, which the best path must then have.
    """
    assembly, (selection,) = problem.assembly, problem.selections(over, may_fold=False)
    structure, measure, vocabulary = selection.structure, assembly.measure, assembly.batch.vocabulary
    counts = structure.arc_counts[structure.automaton_of]
    probe = {PROBE: (ops.ordinals(structure.arc_counts), counts)}
    soft, outcome = _probed(problem, selection, over, beta, probe)
    best = answered.selections("truth", may_fold=False)[0] if answered else selection
    hard, _ = _probed(answered or problem, best, over, math.inf, probe)
    # With beta near 0, every arc on a path of finite energy has a marginal above 0.
    usable = _probed(problem, selection, over, NEAR_ZERO_BETA, probe)[0][PROBE] + soft[PROBE] + hard[PROBE] > 0
    lattices, results = problem.pool(selection).lattices, []
    lattices = dataclasses.replace(lattices, energies=to_host(lattices.energies))
    alphabet = vocabulary.schema.spelled_values(assembly.output) if assembly.output else 0
    entered = ops.segment_ids(np.diff(structure.automata.arc_starts))
    for n, first in enumerate(ops.firsts(counts * measure.steps)):
        places = np.flatnonzero(usable[first : first + counts[n] * measure.steps[n]])
        steps, arcs = np.divmod(places, counts[n])
        arcs += structure.arcs_of(structure.automaton_of[n]).start
        samples, (sources, targets) = np.full(len(arcs), n), structure.joins[arcs].T
        states = np.maximum(sources, targets)
        values = measure.values_of(samples, measure.setting_of(samples, states))
        variables = {}
        for name, numbers in zip(assembly.lattice.variables, values, strict=True):
            field = assembly.layout.fields[name]
            names = vocabulary.labels(field.values) if field.kind == "label" else range(2**31)
            variables[name] = _named(np.where(states < FIRST_STATE, EMPTY, numbers), names)
        reads = np.column_stack([structure.automata.arc_reads[arcs], structure.automata.state_reads[entered[arcs]]])
        results.append(
            Arcs(
                measure.coordinates(samples, sources, steps - structure.automata.backs[arcs]),
                measure.coordinates(samples, targets, steps),
                variables,
                _named(structure.labels[arcs], labels_of(vocabulary, alphabet)),
                _sums(lattices, n, reads, steps),
                soft[PROBE][first + places],
                hard[PROBE][first + places] > 0,
            )
        )
    return outcome, results


def _named(numbers: Array, names: Sequence[Label]) -> list[object]:
    return [None if number == EMPTY else names[number] for number in numbers.tolist()]


def _sums(lattices: Lattices, sample: int, reads: Array, steps: Array) -> Array:
    """The energy of each row of `reads`, [arcs, terms], at its step."""
    tables = np.maximum(reads, 0) >> TABLE_SHIFT
    places = lattices.firsts[sample, tables] + steps[:, None] * lattices.widths[sample, tables] + (reads & PLACE_MASK)
    return np.asarray(np.where(reads < 0, 0, lattices.energies.take(places, mode="clip")).sum(1, np.float64))
