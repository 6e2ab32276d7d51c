"""From the kernels' paths back to a lattice's states, variables and labels.

A path is a list of *moves*: an arc, with the step (the repetition of the automaton) that it leads into. A sample's
paths are *ranked*: rank 0 is its best path or first draw. A *setting* gives a value to each of the model's variables,
which keep it all along a path.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference import segments
from ebmdsl.inference.lattice import spans
from ebmdsl.inference.lattice.assembly import Assembly
from ebmdsl.inference.lattice.kernels.interface import EMPTY, Paths
from ebmdsl.inference.lattice.structure import Structure
from ebmdsl.inference.outcome import Listed, Outcome
from ebmdsl.program.lattice import FIRST_STATE, START

BEAM = "a beam"  # how an outcome names this approximation


def approximated(outcome: Outcome, is_pruned: Array) -> Outcome:
    """Marks the samples that a beam has pruned as approximate."""
    outcome.exact, outcome.bounds = outcome.exact & ~is_pruned, np.where(is_pruned, -np.inf, outcome.bounds)
    outcome.credit(is_pruned, BEAM)
    return outcome


def marks(assembly: Assembly, structure: Structure) -> tuple[Array, Array]:
    """What tells two answers apart in an n-best search: marks and groups, both int32 [arcs] and negative for none.

    An arc's mark is its label, or the number of the span that it covers. Only an arc from the start has a group, which
    is a number for the values that it gives the output variables.
    """
    labels = structure.labels
    if assembly.has_spans:
        labels = np.where(labels == EMPTY, EMPTY, assembly.segments.of_arcs).astype(np.int32)
    if not assembly.lattice.variables:
        return labels, np.full_like(labels, -1)
    sample_of = np.zeros(len(structure.arc_counts), np.int64)
    sample_of[structure.automaton_of] = np.arange(assembly.batch.count)
    samples, measure = np.repeat(sample_of, structure.arc_counts), assembly.measure
    groups = assembly.outputs_of(samples, measure.setting_of(samples, structure.joins[:, 1]))
    return labels, np.where(structure.joins[:, 0] == START, groups, -1).astype(np.int32)


def outcomes(assembly: Assembly, structure: Structure, paths: Paths, constants: Array) -> list[Outcome]:
    """An outcome for each rank. `constants`, by sample or one for all, are energies that the kernels did not see."""
    count, ranks = paths.lengths.shape
    firsts, results = ops.firsts(paths.lengths.reshape(-1)).reshape(count, ranks), []
    for rank in range(ranks):
        lengths = paths.lengths[:, rank]
        moves = np.repeat(firsts[:, rank], lengths) + ops.ordinals(lengths)
        outcome = Outcome.exactly(paths.energies[:, rank] + constants, np.zeros(assembly.layout.size, np.int32))
        _fill(outcome, assembly, structure, ops.segment_ids(lengths), paths.arcs[moves], paths.steps[moves])
        results.append(approximated(outcome, paths.is_pruned))
    return results


def _fill(
    outcome: Outcome, assembly: Assembly, structure: Structure, samples: Array, arcs: Array, steps: Array
) -> None:
    """Writes one path of each sample into the outcome. `samples`, `arcs` and `steps` are each [moves]."""
    lattice, measure, layout, count = assembly.lattice, assembly.measure, assembly.layout, assembly.batch.count
    (sources, targets), labels = structure.joins[arcs].T, structure.labels[arcs]
    starting = samples[sources == START]
    values = measure.values_of(starting, measure.setting_of(starting, targets[sources == START]))
    for name, value in zip(lattice.variables, values, strict=True):
        outcome.labels[layout.positions[name][starting]] = value
    enters = targets >= FIRST_STATE
    states = measure.coordinates(samples[enters], targets[enters], steps[enters])
    outcome.lists[lattice.name] = Listed(states, np.bincount(samples[enters], minlength=count), lattice.axes)
    if assembly.output and assembly.has_spans:
        first, lengths = spans.covers(measure, structure, samples, arcs, steps)
        first = first + assembly.batch.data.starts(assembly.output.shape)[samples]
        tokens, tags, _ = segments.tags_along(first, np.maximum(lengths, 0), labels)
        outcome.labels[layout.positions[assembly.output.name][tokens]] = tags
    elif assembly.output:
        emits, domain = labels != EMPTY, str(assembly.output.values) if assembly.output.kind == "label" else None
        counts = np.bincount(samples[emits], minlength=count)
        outcome.lists[assembly.output.name] = Listed(labels[emits, None], counts, (domain,))
