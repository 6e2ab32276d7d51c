"""Annealed importance sampling on any graph: Gibbs sweeps at a beta that rises from 0 to the query's.

A `Task` is a batch of factor graphs, one for each sample, and `chosen` is a bool mask of the samples to work on. A
*chain* is one run from a uniform draw.
"""

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference import ais
from ebmdsl.inference.graph.kernels.interface import GraphGradient
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import NEAR_ZERO_BETA

_SWEEPS_A_CALL = 1000


def estimate(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """The free energy with its standard error, and its gradient from the weighted chains."""
    task.require_single_moves(chosen, ais.NAME)
    structure, sweeper, (chains, sweeps) = task.structure, task.sweeper(chosen), ais.Effort.of(task.options)
    if (to_host(task.graphs.energies[int(structure.value_starts[-1]) :]) == np.inf).any():
        problem = f"{ais.NAME} starts from a uniform draw, which a hard constraint on several variables rules out"
        task.refuse(chosen & sweeper.facts.has_inf, problem, "give the constraint a large finite energy")
    unary = task.unary_energies
    allowed = np.add.reduceat(unary < np.inf, structure.value_starts[:-1], dtype=np.int64)
    is_allowed = unary[structure.value_starts[:-1] + np.maximum(task.fixed, 0)] < np.inf
    log_counts = np.log(np.where(task.fixed < 0, allowed, is_allowed))
    log_starts = np.bincount(structure.segment_ids, log_counts, structure.samples)
    outcome.settle(chosen & (log_starts == -np.inf))
    chosen, each = chosen & (log_starts > -np.inf), np.ones(structure.samples)
    step, lowest = beta / (sweeps + 1), task.with_fixed(task.min_by_variable(unary)[1]).astype(np.int32)
    ends, log_weights = [], np.zeros((structure.samples, chains))
    for chain, seed in enumerate(np.random.SeedSequence(task.options.seed).generate_state(chains, np.uint64)):
        seeds, labels = np.full(structure.samples, seed), lowest.copy()
        sweeper.gibbs(chosen, NEAR_ZERO_BETA * each, np.inf * each, seeds, range(1), labels)
        energies = np.where(chosen, task.kernels.energies(task.graphs, chosen, labels), 0)
        log_weights[:, chain] = -step * energies
        for first in range(1, sweeps + 1, _SWEEPS_A_CALL):
            numbers = range(first, min(first + _SWEEPS_A_CALL, sweeps + 1))
            changes = np.zeros((len(numbers), structure.samples))
            sweeper.gibbs(chosen, step * np.outer(numbers, each), np.inf * each, seeds, numbers, labels, changes)
            after_each = energies + changes.cumsum(0)
            log_weights[:, chain] -= step * after_each.sum(0)
            energies = after_each[-1]
        ends.append(labels)
    shares = ais.adopt_estimate(outcome, chosen, log_weights + log_starts[:, None], beta)

    def add_chains(weights: Array, gradient: GraphGradient) -> None:
        for labels, share in zip(ends, shares.T, strict=True):
            task.kernels.add_configuration(task.graphs, labels, weights * share, gradient)

    outcome.pullbacks.append(add_chains)
