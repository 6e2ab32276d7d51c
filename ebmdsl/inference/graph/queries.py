"""Each query on general graphs: elimination for the samples that it fits, and another method for the rest.

A `Task` is a batch of factor graphs, one for each sample; `task.fixed` is each variable's clamped label, or -1.
`chosen` and `left` are bool masks of the samples to solve, and of those still unsolved. An `Outcome` holds each
sample's value, labels and lower bound; `settle` marks values as exact, and `credit` names an approximate method. The
*soft minimum* is -log(sum(exp(-beta E))) / beta: the free energy, or for beta = inf the minimum.
"""

import dataclasses
import math

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import centring, choice, exact, gibbs, minimum, soft
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Question
from ebmdsl.inference.graph.loopy import converge
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_SOFT_MINIMA, Inference, Side

_MIN_MARGINALS = "the least min-marginal of an incorrect value"
# For mini-buckets beside other bounds, unless the user sets `memory`. Their time grows with it, and their bound hardly.
_SPLIT_MEGABYTES = 32


def reduce(task: Task, chosen: Array, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
    """The soft minimum over the configurations that agree with the fixed labels.

    Where a sum must be approximated, `side` asks for a bound in place of an estimate, unless the user named a method.
    """
    outcome, methods = task.new_outcome(), choice.for_reduction(task.options, beta, side=side)
    chosen = _score_clamped(task, outcome, chosen)
    if beta == math.inf and methods.eliminates and (slowness := exact.slowness(task, chosen)).any():
        minimum.try_to_prove(task, outcome, slowness)
        chosen = chosen & ~outcome.exact
    eliminated = _to_eliminate(task, chosen, methods)
    left = exact.eliminate(task, outcome, eliminated, beta, differentiable=differentiable) | (chosen & ~eliminated)
    if left.any() and beta == math.inf:
        minimum.minimise(task, outcome, left, methods)
    exact.refuse_to_approximate(task, left & ~outcome.exact)
    if left.any() and beta < math.inf:
        with centring.centred(task, outcome, left) as centred:
            soft.approximate(centred, outcome, left, beta, methods)
    return _with_gradient_of_labels(task, outcome) if beta == math.inf else outcome


def _score_clamped(task: Task, outcome: Outcome, chosen: Array) -> Array:
    """Serves the chosen samples whose labels are all clamped, which need no plan. Returns the marks of the others."""
    clamped = chosen & ~task.structure.any_in_sample(task.fixed < 0)
    if clamped.any():
        labels, kernels = outcome.labels.copy(), task.kernels
        np.copyto(outcome.values, kernels.energies(task.graphs, clamped, labels), where=clamped)
        outcome.settle(clamped)
        outcome.pullbacks.append(
            lambda weights, to: kernels.add_configuration(task.graphs, labels, weights * clamped, to)
        )
    return np.asarray(chosen & ~clamped)


def _to_eliminate(task: Task, chosen: Array, methods: choice.Choice) -> Array:
    """Marks the samples to try elimination on. Under an approximate method, only those with every label clamped."""
    if methods.eliminates:
        return chosen
    return np.asarray(chosen & ~task.structure.any_in_sample((task.fixed < 0) & ~task.is_running_total))


def _with_gradient_of_labels(task: Task, outcome: Outcome) -> Outcome:
    """Gives the outcome the gradient of a minimum: the indicator of its configuration."""
    labels = outcome.labels
    outcome.pullbacks = [lambda weights, to: task.kernels.add_configuration(task.graphs, labels, weights, to)]
    return outcome


def reduce_wrong(task: Task, chosen: Array, beta: float, avoided: Array, differentiable: bool = False) -> Outcome:
    """As `reduce`, over the configurations in which some free variable has a value that is not `avoided`.

    Those are marked in an array that is laid out like the unary energies.
    """
    outcome, is_labelled = task.new_outcome(), task.structure.has_unmarked(avoided) & (task.fixed < 0)
    outcome.settle(chosen & ~task.structure.any_in_sample(is_labelled))
    left, methods = chosen & ~outcome.exact, choice.for_reduction(task.options, beta, "wrong")
    if methods.eliminates:
        left = exact.eliminate(task, outcome, left, beta, differentiable=differentiable, avoided=avoided)
        exact.refuse_to_approximate(task, left, layers=2)
    if beta < math.inf:
        why = "this graph is too wide for that" if methods.eliminates else f"'{task.options.method}' was asked for"
        problem = f"softmin over wrong needs exact inference, and {why}"
        task.refuse(left, problem, "use a loss over min(E over wrong), such as log_loss(), or use nll()")
        return outcome
    if left.any():
        _approximate_wrong(task, outcome, left, avoided, is_labelled)
    return _with_gradient_of_labels(task, outcome)


def _approximate_wrong(task: Task, outcome: Outcome, chosen: Array, avoided: Array, is_labelled: Array) -> None:
    """The best configuration if it differs from `avoided`; otherwise the best once one avoided label is forbidden.

    That label is the one with the least regret: the rise in its variable's min-marginal on taking another label.
    """
    structure, best = task.structure, reduce(task, chosen, math.inf)
    labelled = np.flatnonzero(is_labelled & chosen[structure.segment_ids])
    differing = labelled[~avoided[structure.value_starts[labelled] + best.labels[labelled]]]
    is_wrong = structure.any_in_sample(differing) | (best.values == np.inf)
    _copy(task, outcome, best, chosen & is_wrong)
    left = chosen & ~is_wrong
    if not left.any():
        return
    sweeper = centring.centre(task).task.sweeper(left)
    converged, is_exact = converge(task, sweeper, left, math.inf)
    beliefs = sweeper.beliefs(left)
    least = task.min_by_variable(beliefs)[0]
    beliefs[np.flatnonzero(avoided)] = np.inf
    regrets = np.where(is_labelled & (least < np.inf), task.min_by_variable(beliefs)[0] - least, np.inf)
    by_regret = np.lexsort((regrets, structure.segment_ids))
    weakest = by_regret[structure.starts[:-1][left]]
    weakest = weakest[regrets[weakest] < np.inf]
    has_choice = structure.any_in_sample(weakest)
    outcome.settle(left & ~has_choice)  # an infinite message proves that no other label is possible
    is_weakest = np.repeat(np.bincount(weakest, minlength=len(is_labelled)) > 0, structure.counts)
    second = reduce(task.forbidding(np.flatnonzero(avoided & is_weakest)), has_choice, math.inf)
    task.adopt(outcome, has_choice, second.values, second.labels)
    np.copyto(outcome.bounds, best.bounds, where=has_choice)
    outcome.converged |= has_choice & converged & second.converged
    outcome.settle(has_choice & is_exact & second.exact)
    outcome.credit(has_choice, _MIN_MARGINALS)


def _copy(task: Task, outcome: Outcome, source: Outcome, chosen: Array) -> None:
    task.adopt(outcome, chosen, source.values, source.labels)
    for name in ("bounds", "exact", "converged"):
        np.copyto(getattr(outcome, name), getattr(source, name), where=chosen)
    for method in source.approximations:
        outcome.credit(chosen, method)


def marginals(task: Task, outcome: Outcome) -> Array:
    """As `placed_marginals`, on the host."""
    return to_host(placed_marginals(task, outcome))


def placed_marginals(task: Task, outcome: Outcome) -> Array:
    """The probability of each value of each variable, laid out like the unary energies; NaN if time ran out.

    The result is where the kernels keep their arrays, which may be a GPU.
    """
    gradient = GraphGradient.zeros(task.graphs, has_tables=False)
    had_time = outcome.add_gradient(np.ones(task.structure.samples), gradient)
    return np.minimum(gradient.energies, 1 if had_time else np.nan)


def free_energy_bounds(task: Task, beta: float) -> Outcome:
    """An outcome whose `bounds` are lower bounds on the free energies, and whose `values` are upper bounds."""
    split_megabytes = task.options.memory or _SPLIT_MEGABYTES
    task = task.using(dataclasses.replace(task.options, method="auto", memory=task.options.megabytes))
    if beta == math.inf:
        return reduce(task, task.everyone, beta)
    outcome = task.new_outcome()
    left = exact.eliminate(task, outcome, task.everyone, beta)
    if left.any():
        with centring.centred(task, outcome, left) as centred:
            _bound_both_sides(centred, outcome, left, beta, split_megabytes)
    return outcome


def _bound_both_sides(task: Task, outcome: Outcome, chosen: Array, beta: float, split_megabytes: float) -> None:
    """From below by mini-buckets and tree-reweighting; from above by mean field and the best configuration."""
    exact.eliminate(task.using(Inference(memory=split_megabytes)), outcome, chosen, beta, may_split=True)
    chosen = chosen & ~outcome.exact
    reweighted, from_even, from_best = (task.new_outcome() for _ in range(3))
    soft.tree_reweighted(task, reweighted, chosen, beta)
    soft.mean_field(task, from_even, chosen, beta)
    best = reduce(task, chosen, math.inf)
    soft.mean_field(task, from_best, chosen, beta, best.labels)  # uniform beliefs can be a saddle point
    upper = np.minimum.reduce([from_even.values, from_best.values, best.values])
    lower = np.maximum(outcome.bounds, reweighted.bounds)
    np.copyto(outcome.values, upper, where=chosen)
    np.copyto(outcome.bounds, np.minimum(lower, upper), where=chosen)  # rounding may cross them


def estimate_limits(task: Task, chosen: Array, beta: float) -> Outcome:
    """The `free_energy_bounds` of those chosen samples that are too wide to eliminate; -inf and inf for the others.

    So a method that the user named on a narrow graph keeps its own value, and so does one that is itself a bound.
    """
    outcome = task.new_outcome()
    if chosen.any() and choice.is_estimate(task.options, beta):
        is_wide = chosen & np.array([plan is None for plan in exact.fitting_plans(task, chosen)])
        if is_wide.any():
            automatic = task.using(dataclasses.replace(task.options, method="auto"))
            with centring.centred(automatic, outcome, is_wide) as centred:
                _bound_both_sides(centred, outcome, is_wide, beta, task.options.memory or _SPLIT_MEGABYTES)
    return outcome


def draw(task: Task, beta: float, seeds: Array) -> list[Outcome]:
    """Random configurations: an outcome for each row of `seeds`, which is uint64 [draws, samples].

    They are exact where elimination serves, and from Gibbs sampling elsewhere.
    """
    methods = choice.for_draws(task.options)
    plans = exact.fitting_plans(task, _to_eliminate(task, task.everyone, methods))
    left = np.array([plan is None for plan in plans], bool)
    exact.refuse_to_approximate(task, left)
    rows, is_settled = task.kernels.draw(task.graphs, Question(plans, task.fixed), beta, seeds), ~left
    agree = np.zeros_like(left)
    if left.any():
        options = Inference() if methods.is_automatic else task.options
        chains = gibbs.Chains(centring.centre(task).task.using(options), left, beta, seeds[0])
        is_settled |= chains.start.exact & (chains.start.values == np.inf)
        count = options.draws or min(max(len(rows), gibbs.FEWEST_CHAINS), gibbs.MOST_CHAINS)
        gap = max(1, round(gibbs.THINNING * (options.iterations or gibbs.SWEEPS)))
        # The chains take turns, so that any run of draws comes from many.
        places = np.argsort(np.arange(len(rows)) % count, kind="stable")
        for place, labels in zip(places, chains.draws(len(rows), gap, count), strict=True):
            np.copyto(rows[place], labels, where=left[task.structure.segment_ids])
        agree = chains.agree
    outcomes = []
    for row in rows:
        labels = task.with_fixed(row)
        energies = task.kernels.energies(task.graphs, task.everyone, labels)
        outcomes.append(Outcome(energies, labels, np.full(len(left), -np.inf), is_settled, is_settled | agree))
        outcomes[-1].credit(left, FOR_SOFT_MINIMA["gibbs"])
    return outcomes
