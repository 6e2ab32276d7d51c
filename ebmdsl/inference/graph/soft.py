"""Free energies and marginals where elimination does not fit, or was not asked for.

A `Task` is a batch of factor graphs, one for each sample. Each method solves the samples in the bool mask `chosen`, and
writes their free energies to `outcome.values`. It gives marginals as their gradient, by a function in
`outcome.pullbacks` that takes a weight for each sample and a gradient to add to. The *sweeper* holds the messages or
beliefs, and has the kernels.
"""

from collections.abc import Callable

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import ais, choice, exact, minimum
from ebmdsl.inference.graph.gibbs import MARGINAL_CHAINS, SWEEPS, Chains
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Sweeper
from ebmdsl.inference.graph.loopy import ITERATIONS, TOLERANCE, converge
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_SOFT_MINIMA, Inference


def loopy(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Loopy sum-product, with Bethe's estimate of the free energy. It is exact on a tree."""
    sweeper = task.sweeper(chosen)
    _adopt_beliefs(outcome, sweeper, converge(task, sweeper, chosen, beta), chosen, beta)


def tree_reweighted(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Tree-reweighted sum-product, which gives a lower bound however early it stops.

    At convergence the bound is concave in the energies, as the true value is.
    """
    sweeper = task.sweeper(chosen)
    ending = converge(task, sweeper, chosen, beta, is_reweighted=True)
    sweeper.collect(chosen, beta)
    _adopt_beliefs(outcome, sweeper, ending, chosen, beta)
    np.copyto(outcome.bounds, outcome.values, where=chosen)


def _adopt_beliefs(outcome: Outcome, sweeper: Sweeper, ending: tuple[Array, Array], chosen: Array, beta: float) -> None:
    converged, is_exact = ending
    np.copyto(outcome.values, sweeper.bethe(chosen, beta), where=chosen)
    outcome.converged |= converged
    outcome.settle(is_exact | (chosen & (outcome.values == np.inf)))
    outcome.pullbacks.append(lambda weights, to: sweeper.add_beliefs(chosen & (weights != 0), beta, weights, to))


def mean_field(task: Task, outcome: Outcome, chosen: Array, beta: float, labels: Array | None = None) -> None:
    """Naive mean field, an upper bound. It starts from `labels` if they are given, or else from uniform beliefs."""
    sweeper = task.sweeper(chosen)
    sweeper.start_mean_field(chosen, labels)
    constrained = chosen & sweeper.facts.has_inf
    if labels is None and constrained.any():  # uniform beliefs would break a rule, at infinite cost
        start = task.new_outcome()
        # A good start, as constraints may trap it there.
        minimum.minimise(task.using(Inference()), start, constrained, choice.for_reduction(Inference(), np.inf))
        sweeper.start_mean_field(constrained, start.labels)
        outcome.settle(start.exact & (start.values == np.inf))
    outcome.converged |= _sweep_mean_field(task, sweeper, chosen, beta)
    np.copyto(outcome.values, sweeper.mean_field_value(chosen, beta), where=chosen)
    outcome.pullbacks.append(lambda weights, to: sweeper.add_mean_field(chosen & (weights != 0), weights, to))


def _sweep_mean_field(task: Task, sweeper: Sweeper, chosen: Array, beta: float) -> Array:
    """Sweeps until no probability changes. Returns the marks of the samples that got so far."""
    if task.kernels.runs:
        return task.kernels.runs.mean_field(sweeper, chosen, beta, task.effort)
    running, options = chosen.copy(), task.options
    for _ in range(options.iterations or ITERATIONS):
        changes = sweeper.mean_field(running, beta, options.damping or 0)
        running &= changes > (TOLERANCE if options.tolerance is None else options.tolerance)
        if not running.any() or task.seconds_left < 0:
            break
    return np.asarray(chosen & ~running)


def gibbs(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Marginals by Gibbs sampling. Draws give no free energy, so that is Bethe's estimate."""
    estimate, sweeps = task.new_outcome(), task.options.iterations or SWEEPS
    loopy(task.using(Inference()), estimate, chosen, beta)
    chains = Chains(task, chosen, beta, np.full(len(chosen), task.options.seed, np.uint64))
    np.copyto(outcome.values, np.where(chains.start.values < np.inf, estimate.values, np.inf), where=chosen)
    outcome.settle(chains.start.exact & (chains.start.values == np.inf))

    def add_counts(weights: Array, gradient: GraphGradient) -> None:
        counts, draws = GraphGradient.zeros(task.graphs, gradient.has_tables), 0
        for labels in chains.draws(sweeps, 1, task.options.draws or MARGINAL_CHAINS):
            task.kernels.add_configuration(task.graphs, labels, weights * chosen, counts)
            draws += 1
            if task.seconds_left < 0:
                break
        gradient.energies[:] += counts.energies / draws
        if gradient.weights is not None and counts.weights is not None:
            gradient.weights[:] += counts.weights / draws
        outcome.converged |= chains.agree  # only known now, since only marginals need the chains to run

    outcome.pullbacks.append(add_counts)


def mini_buckets(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Mini-bucket elimination, a lower bound."""
    exact.eliminate(task, outcome, chosen, beta, may_split=True)


_METHODS: dict[str, Callable[[Task, Outcome, Array, float], None]] = {
    "loopy": loopy,
    "trw": tree_reweighted,
    "mean_field": mean_field,
    "gibbs": gibbs,
    "mini_buckets": mini_buckets,
}


def approximate(task: Task, outcome: Outcome, chosen: Array, beta: float, methods: choice.Choice) -> None:
    """Runs the approximation among these methods on the chosen samples."""
    method = methods.approximation
    assert method is not None
    if method == "ais":
        ais.estimate(task, outcome, chosen, beta)
        return
    if methods.is_automatic and method == "mean_field":
        if (forests := chosen & task.sweeper(chosen).facts.is_forest).any():
            loopy(task.using(Inference()), outcome, forests, beta)  # exact, as mean field is not
        if not (chosen := chosen & ~forests).any():
            return
    _METHODS[method](task, outcome, chosen, beta)
    outcome.credit(chosen, FOR_SOFT_MINIMA[method])
