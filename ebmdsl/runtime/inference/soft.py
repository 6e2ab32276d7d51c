"""Free energies, marginals and random draws where elimination does not fit, or was not asked for."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ebmdsl.kernels.graph.interface import GraphGradient
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.inference import exact, minimum
from ebmdsl.runtime.inference.loopy import ITERATIONS, TOLERANCE, Propagation
from ebmdsl.runtime.inference.options import FOR_SOFT_MINIMA, Inference
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.inference.task import Task

GIBBS_SWEEPS = 1000
# The share of those that come before the first draw, and between two draws.
BURN_IN, THINNING = 0.2, 0.01


def loopy(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    sweeper = task.sweeper(chosen)
    propagation = Propagation(task, sweeper, chosen, beta).run()
    np.copyto(outcome.values, sweeper.bethe(chosen, beta), where=chosen)
    outcome.converged |= propagation.converged
    outcome.settle(propagation.exact | (chosen & (outcome.values == np.inf)))
    outcome.pullbacks.append(lambda weights, to: sweeper.add_beliefs(chosen & (weights != 0), beta, weights, to))


def mean_field(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    sweeper, options = task.sweeper(chosen), task.options
    sweeper.start_mean_field(chosen, None)
    if (constrained := chosen & sweeper.facts.has_inf).any():  # even odds would break a rule, at infinite cost
        start = _start(task, constrained)
        sweeper.start_mean_field(constrained, start.labels)
        outcome.settle(start.exact & (start.values == np.inf))
    running = chosen.copy()
    for _ in range(options.iterations or ITERATIONS):
        changes = sweeper.mean_field(running, beta, options.damping or 0)
        running &= changes > (TOLERANCE if options.tolerance is None else options.tolerance)
        if not running.any() or task.seconds_left < 0:
            break
    np.copyto(outcome.values, sweeper.mean_field_value(chosen, beta), where=chosen)
    outcome.converged |= chosen & ~running
    outcome.pullbacks.append(lambda weights, to: sweeper.add_mean_field(chosen & (weights != 0), weights, to))


def gibbs(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Draws give the marginals. They give no free energy, so that is Bethe's."""
    estimate, sweeps = task.new_outcome(), task.options.iterations or GIBBS_SWEEPS
    loopy(task.using(Inference()), estimate, chosen, beta)
    chain = Chain(task, chosen, beta, np.full(len(chosen), task.options.seed, np.uint64))
    np.copyto(outcome.values, np.where(chain.start.values < np.inf, estimate.values, np.inf), where=chosen)
    outcome.settle(chain.start.exact & (chain.start.values == np.inf))

    def add_counts(weights: Array, gradient: GraphGradient) -> None:
        counts, draws = GraphGradient.zeros(task.graphs, gradient.has_tables), 0
        for labels in chain.draws(sweeps, gap=1):
            task.kernels.add_configuration(task.graphs, labels, weights * chosen, counts)
            draws += 1
            if task.seconds_left < 0:
                break
        gradient.energies[:] += counts.energies / draws
        if gradient.weights is not None and counts.weights is not None:
            gradient.weights[:] += counts.weights / draws

    outcome.pullbacks.append(add_counts)


class Chain:
    """A Gibbs sampler for each chosen sample."""

    def __init__(self, task: Task, chosen: Array, beta: float, seeds: Array) -> None:
        task.require_single_moves(chosen, FOR_SOFT_MINIMA["gibbs"])
        self.start, self._sweeps = _start(task, chosen), task.options.iterations or GIBBS_SWEEPS
        betas, penalties = np.full(len(chosen), float(beta)), np.full(len(chosen), np.inf)
        self._run = functools.partial(task.sweeper(chosen).gibbs, chosen, betas, penalties, seeds)

    def draws(self, count: int, gap: int | None = None) -> Iterator[Array]:
        labels, done, ahead = self.start.labels.copy(), 0, round(BURN_IN * self._sweeps)
        for _ in range(count):
            ahead += gap or max(1, round(THINNING * self._sweeps))
            self._run(range(done, ahead), labels)
            done = ahead
            yield labels


def _start(task: Task, chosen: Array) -> Outcome:
    """A configuration that breaks no hard constraint, if one can be found."""
    outcome = task.new_outcome()
    hunt = minimum.Hunt(task.using(Inference()), outcome, chosen)
    minimum.local(hunt)
    minimum.find_possible(hunt)
    return outcome


def mini_buckets(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    exact.eliminate(task, outcome, chosen, beta, may_split=True)


_METHODS: dict[str, Callable[[Task, Outcome, Array, float], None]] = {
    "loopy": loopy,
    "mean_field": mean_field,
    "gibbs": gibbs,
    "mini_buckets": mini_buckets,
}


def soften(task: Task, outcome: Outcome, chosen: Array, beta: float, method: str) -> None:
    method = "loopy" if method == "auto" else method
    _METHODS[method](task, outcome, chosen, beta)
    outcome.credit(chosen, FOR_SOFT_MINIMA[method])
