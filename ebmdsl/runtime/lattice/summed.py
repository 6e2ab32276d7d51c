"""The best outputs, with the paths and latents summed out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.runtime import ops
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.lattice import paths
from ebmdsl.runtime.lattice.assembly import Assembly, Labels

if TYPE_CHECKING:
    from ebmdsl.runtime.lattice.problem import LatticeProblem

# Finding the likeliest sequence is NP-hard, so it is sought among those of this many best paths.
RESCORED = 9


def best_outputs(problem: "LatticeProblem", over: Over, beta: float) -> Outcome:
    labels, is_pruned, is_cut = (_rescored if problem.assembly.output else _likeliest)(problem, over, beta)
    chosen = problem.given(labels)
    (outcome,), values = chosen.best("truth", 1), chosen.reduce("truth", beta).values
    outcome.values, outcome.exact, outcome.bounds = values, ~is_cut, np.where(is_cut, -np.inf, values)
    outcome.credit(is_cut, "rescoring the best paths")
    return paths.approximated(outcome, is_pruned)


def _likeliest(problem: "LatticeProblem", over: Over, beta: float) -> tuple[Labels, Array, Array]:
    """The gradient for the prior is each setting's probability."""
    assembly, layout, counts = problem.assembly, problem.layout, problem.assembly.measure.settings
    scratch = problem.given(assembly.given)
    outcome = problem.require_possible(scratch.reduce(over, beta, differentiable=True), over)
    scratch.backward(outcome, np.ones(len(counts)))
    samples, values = assembly.settings
    groups = ops.firsts(counts)[samples] + assembly.outputs_of(samples, ops.ordinals(counts))
    chances = np.bincount(groups, to_host(scratch.energies.prior_gradient))[groups]
    winners, positions = np.lexsort((-chances, samples))[ops.firsts(counts)], np.zeros(layout.size, np.int64)
    for name, own in zip(assembly.lattice.variables, values, strict=True):
        positions[layout.positions[name]] = own[winners]
    return Labels(np.where(layout.is_output, positions, -1), ()), ~outcome.exact, np.zeros(len(counts), bool)


def _rescored(problem: "LatticeProblem", over: Over, beta: float) -> tuple[Labels, Array, Array]:
    assembly, ranks = problem.assembly, problem.best(over, RESCORED)
    problem.require_possible(ranks[0], over)
    values = np.full((len(ranks), assembly.batch.count), np.inf)
    for rank, own in zip(ranks, values, strict=True):
        summed = problem.given(_labels_of(assembly, [rank], np.zeros(len(own), np.int64))).reduce("truth", beta)
        own[rank.values < np.inf] = summed.values[rank.values < np.inf]
    is_cut = (ranks[-1].values < np.inf) & (len(ranks) == RESCORED)
    return _labels_of(assembly, ranks, values.argmin(0)), ~ranks[0].exact, is_cut


def _labels_of(assembly: Assembly, ranks: Sequence[Outcome], winners: Array) -> Labels:
    """For each sample, the outputs of one of the ranks."""
    layout, output, sequences = assembly.layout, assembly.output, list[Array | None]()
    positions = np.array([rank.labels for rank in ranks])[
        winners[ops.owners(np.diff(layout.starts))], np.arange(layout.size)
    ]
    if output and output.is_sequence:
        lists = [rank.lists[output.name].split() for rank in ranks]
        sequences = [lists[winner][sample][:, 0] for sample, winner in enumerate(winners)]
    return Labels(np.where(layout.is_output, positions, -1), sequences)
