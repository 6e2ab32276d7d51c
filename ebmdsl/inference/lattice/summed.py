"""The best outputs, with the paths and latents summed out.

A *rank* is the nth best answer of every sample. A *setting* gives a value to each of the model's variables, which keep
it all along a path. The *prior* is the sum of the factors and costs for each setting. `over` names a set of paths:
"all", "truth" (those that agree with the given labels) or "wrong" (the rest).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.lattice import paths
from ebmdsl.inference.lattice.assembly import Assembly, Labels
from ebmdsl.inference.lattice.solver import LatticeSolver
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.passes import RESCORED


class _Rank(NamedTuple):
    """The outputs of one rank. The arrays are bool [samples]."""

    labels: Labels
    exists: Array  # the sample has this many answers
    is_pruned: Array  # by a beam
    is_cut: Array  # better outputs may lie beyond those that were scored


def best_outputs(problem: LatticeSolver, over: Over, count: int, beta: float) -> list[Outcome]:
    """Up to `count` ranks by free energy. Each has the best path for its outputs."""
    ranks = _rescored(problem, over, beta, count) if problem.assembly.output else _likeliest(problem, over, beta)
    outcomes = []
    for rank in itertools.islice(ranks, count):
        chosen = problem.given(rank.labels)
        (outcome,), values = (
            chosen.best_paths("truth", 1),
            np.where(rank.exists, chosen.reduce("truth", beta).values, np.inf),
        )
        outcome.values, outcome.exact, outcome.bounds = values, ~rank.is_cut, np.where(rank.is_cut, -np.inf, values)
        outcome.credit(rank.is_cut, "rescoring the best paths")
        outcomes.append(paths.approximated(outcome, rank.is_pruned))
    return outcomes


def _likeliest(problem: LatticeSolver, over: Over, beta: float) -> Iterator[_Rank]:
    """The ranks, for outputs that are single values. The gradient for the prior is each setting's probability.

    Each rank takes a pass with the earlier ones forbidden, since their probabilities could swamp its own.
    """
    assembly, layout, counts = problem.assembly, problem.layout, problem.assembly.measure.settings
    samples, values = assembly.settings
    # Settings of one sample that differ only in their latents form a group.
    groups = ops.firsts(counts)[samples] + assembly.outputs_of(samples, ops.ordinals(counts))
    is_listed = np.zeros(len(samples), bool)
    while not is_listed.all():
        scratch = problem.given(assembly.given)
        scratch.energies.prior = np.where(assembly.batch.place(is_listed), np.inf, scratch.energies.prior)
        outcome = scratch.reduce(over, beta, differentiable=True)
        if not is_listed.any():
            problem.require_possible(outcome, over)
        if not (exists := outcome.values < np.inf).any():
            return
        scratch.backward(outcome, np.ones(len(counts)))
        probabilities = np.bincount(groups, to_host(scratch.energies.prior_gradient))[groups]
        winners, positions = np.lexsort((-probabilities, samples))[ops.firsts(counts)], np.zeros(layout.size, np.int64)
        for name, value in zip(assembly.lattice.variables, values, strict=True):
            positions[layout.positions[name]] = value[winners]
        yield _Rank(
            Labels(np.where(layout.is_output, positions, -1), ()), exists, ~outcome.exact, np.zeros_like(exists)
        )
        is_listed |= groups == groups[winners][samples]


def _rescored(problem: LatticeSolver, over: Over, beta: float, count: int) -> Iterator[_Rank]:
    """The ranks, for a sequence or spans: the outputs of the best paths, sorted again by their free energy."""
    wanted = RESCORED + count - 1
    assembly, ranks = problem.assembly, problem.best_paths(over, wanted)
    problem.require_possible(ranks[0], over)
    values = np.full((len(ranks), assembly.batch.count), np.inf)
    for rank, row in zip(ranks, values, strict=True):
        summed = problem.given(_labels_of(assembly, [rank], np.zeros(len(row), np.int64))).reduce("truth", beta)
        row[rank.values < np.inf] = summed.values[rank.values < np.inf]
    is_cut = (ranks[-1].values < np.inf) & (len(ranks) == wanted)
    for winners in np.argsort(values, axis=0, kind="stable"):
        exists = values[winners, np.arange(len(winners))] < np.inf
        yield _Rank(_labels_of(assembly, ranks, winners * exists), exists, ~ranks[0].exact, is_cut)


def _labels_of(assembly: Assembly, ranks: Sequence[Outcome], winners: Array) -> Labels:
    """For each sample, its outputs in the rank that `winners`, [samples], names."""
    layout, output, sequences = assembly.layout, assembly.output, list[Array | None]()
    positions = np.array([rank.labels for rank in ranks])[
        winners[ops.segment_ids(np.diff(layout.starts))], np.arange(layout.size)
    ]
    if output and output.is_sequence:
        lists = [rank.lists[output.name].split() for rank in ranks]
        sequences = [lists[winner][sample][:, 0] for sample, winner in enumerate(winners)]
    return Labels(np.where(layout.is_output, positions, -1), sequences)
