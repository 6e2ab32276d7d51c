"""Looking for the least energy where elimination does not fit, or was not asked for."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ebmdsl.kernels.graph.interface import Search
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.inference import exact
from ebmdsl.runtime.inference.loopy import Propagation
from ebmdsl.runtime.inference.options import FOR_MINIMA, Inference
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.inference.task import Task

TRWS_ITERATIONS, TRWS_TOLERANCE = 100, 1e-6
ANNEALING_SWEEPS, EXPANSION_CYCLES = 1000, 20
_PROOF_ROUNDINGS = 200
# With a gap of this share of a table's range for each table, the relaxation says little, and annealing does better.
_WIDE_GAP, _BRIEF_SWEEPS = 0.01, 200
# Decoding costs as much as a few iterations, and its result goes up and down.
_DECODING_GAP = 10
# In units of one over the typical range of a table.
_FIRST_BETA, _LAST_BETA, _STAGES = 1.0, 40, 50
# Table entries that the search for a possible configuration may read: a second or so.
_SEARCH_EFFORT = 2 * 10**8


class Hunt:
    """Keeps each sample's best configuration and bound so far in an outcome."""

    def __init__(self, task: Task, outcome: Outcome, chosen: Array) -> None:
        self.task, self.outcome, self.chosen = task, outcome, chosen
        self.sweeper = task.sweeper(chosen)
        self.labels = np.maximum(task.fixed, 0)
        self.unbeatable = np.full(len(chosen), -np.inf)  # an energy this low meets the bound, within rounding

    @property
    def open(self) -> Array:
        return np.asarray(self.chosen & ~self.outcome.exact)

    def offer(self, active: Array, labels: Array, may_polish: bool = True) -> Array:
        """Keeps the labels where they are better, and returns where that is."""
        task, outcome = self.task, self.outcome
        if not active.any():
            return active
        labels = labels.copy()
        if may_polish and task.options.polish:
            self.sweeper.descend(active, labels)
        labels = task.with_fixed(labels)
        energies = task.kernels.energies(task.graphs, active, labels)
        is_better = active & (energies < outcome.values)
        task.adopt(outcome, is_better | (active & (outcome.values == np.inf)), energies, labels)
        return np.asarray(is_better)

    def close_gaps(self) -> None:
        """Marks as exact what the bounds prove. Whole energies that differ do so by at least 1."""
        outcome = self.outcome
        outcome.settle(self.open & (outcome.values <= np.maximum(self.unbeatable, outcome.bounds)))
        if (is_near := self.open & (outcome.values - outcome.bounds < 1)).any():
            outcome.settle(_has_whole_energies(self.task, is_near))

    def offer_decoded(self, active: Array) -> None:
        self.sweeper.decode(active, self.labels)
        self.offer(active, self.labels)

    def start_alone(self) -> None:
        """Each variable takes the label that its own energies favour."""
        self.labels = self.task.with_fixed(self.task.least_own(self.task.own_energies)[1])


def exact_cut(hunt: Hunt) -> None:
    """One minimum cut solves the samples that are binary and submodular."""
    structure = hunt.task.structure
    binary = hunt.open & hunt.sweeper.facts.has_only_pairs & ~structure.any_in_sample(structure.counts > 2)
    if binary.any():
        labels = np.zeros_like(hunt.labels)
        solved = binary & hunt.sweeper.expand(binary, 1, True, labels)
        hunt.offer(solved, labels, may_polish=False)
        hunt.outcome.settle(solved)


def cuts(hunt: Hunt) -> None:
    task = hunt.task
    problem = "graph cuts need every factor to read at most two variables"
    task.refuse(hunt.chosen & ~hunt.sweeper.facts.has_only_pairs, problem, "use trws or loopy")
    exact_cut(hunt)
    hunt.start_alone()
    running = hunt.open
    for _ in range(task.options.iterations or EXPANSION_CYCLES):
        if not running.any() or task.seconds_left < 0:
            break
        for alpha in range(task.structure.counts.max()):
            hunt.sweeper.expand(running, alpha, False, hunt.labels)
        has_gained = hunt.offer(running, hunt.labels, may_polish=False)
        hunt.outcome.converged |= running & ~has_gained
        running = has_gained
    hunt.offer(hunt.open, hunt.outcome.labels)


def trws(hunt: Hunt) -> None:
    task, outcome, running = hunt.task, hunt.outcome, hunt.open
    limit = task.options.iterations or TRWS_ITERATIONS
    tolerance = TRWS_TOLERANCE if task.options.tolerance is None else task.options.tolerance
    factors = np.diff(task.structure.factor_starts)
    # The allowance for rounding covers its worst case, but errors of both signs mostly cancel.
    usual_share = 1 / np.sqrt(1 + factors / 16)
    before, epsilon = np.full(len(running), -np.inf), np.finfo(task.graphs.energies.dtype).eps
    own_sizes = functools.cache(lambda: _own_sizes(task))  # a pass over all own energies, and seldom needed
    for number in range(1, limit + 1):
        if not running.any():
            break
        bounds, rounding = hunt.sweeper.tighten(running)
        np.copyto(outcome.bounds, np.maximum(outcome.bounds, bounds - rounding), where=running)
        has_stalled = bounds - before <= tolerance * hunt.sweeper.facts.scale * factors
        ending, before = running & (has_stalled | (number == limit) | (task.seconds_left < 0)), bounds
        hunt.offer_decoded(ending if number % _DECODING_GAP else running)
        outcome.converged |= running & has_stalled
        # Huge entries, even ones that the answer avoids, can leave too few digits for a proof.
        excess = rounding * usual_share / (_PROOF_ROUNDINGS * epsilon) - np.abs(bounds)
        is_sharp = excess <= (own_sizes() if (excess[running] > 0).any() else 0)
        np.copyto(hunt.unbeatable, np.where(is_sharp, bounds + rounding * usual_share, -np.inf), where=running)
        outcome.settle(running & (outcome.values <= hunt.unbeatable))
        running = running & ~ending & ~outcome.exact
    hunt.close_gaps()


def _own_sizes(task: Task) -> Array:
    """For each sample, the sum of the magnitudes of its variables' least own energies."""
    least = np.minimum.reduceat(task.own_energies, task.structure.value_starts[:-1])
    return np.bincount(task.structure.owners, np.abs(least), task.structure.samples)


def _has_whole_energies(task: Task, chosen: Array) -> Array:
    graphs, structure, whole = task.graphs.on_host, task.structure, np.zeros_like(chosen)
    fractions = np.append(0, np.cumsum(graphs.energies != np.floor(graphs.energies)))
    sizes = np.multiply.reduceat(structure.counts[structure.scopes], structure.slot_starts[:-1], dtype=np.int64)
    is_broken = fractions[structure.table_at + sizes] > fractions[structure.table_at]
    is_broken |= graphs.weights is not None and graphs.weights != np.floor(graphs.weights)
    for sample in np.flatnonzero(chosen):
        first, last = structure.value_starts[structure.starts[sample : sample + 2]]
        factors = slice(*structure.factor_starts[sample : sample + 2])
        whole[sample] = fractions[first] == fractions[last] and not is_broken[factors].any()
    return whole


def loopy(hunt: Hunt) -> None:
    chosen = hunt.open
    propagation = Propagation(hunt.task, hunt.sweeper, chosen, math.inf)
    for number, ending in propagation.iterations():
        hunt.offer_decoded(ending | (propagation.running & (number % _DECODING_GAP == 0)))
    np.copyto(hunt.outcome.converged, propagation.converged, where=chosen)
    hunt.outcome.settle(propagation.exact)


def anneal(hunt: Hunt) -> None:
    task, scale, active = hunt.task, hunt.sweeper.facts.scale, hunt.open
    sweeps = task.options.iterations or ANNEALING_SWEEPS
    seeds = np.full(len(active), task.options.seed, np.uint64)
    hunt.start_alone()
    stages, structure = min(_STAGES, sweeps), task.structure
    # A variable feels all its factors at once, so the more it has, the hotter the start must be.
    degrees = np.diff(structure.slot_starts[structure.factor_starts]) / np.maximum(np.diff(structure.starts), 1)
    for stage, beta in enumerate(np.geomspace(_LAST_BETA, _FIRST_BETA / np.sqrt(1 + degrees), stages)[::-1]):
        own = range(sweeps * stage // stages, sweeps * (stage + 1) // stages)
        hunt.sweeper.gibbs(active, beta / scale, scale, seeds, own, hunt.labels)
        is_last = stage == stages - 1 or task.seconds_left < 0
        if is_last or stage % 5 == 0:
            hunt.offer(active, hunt.labels)
        if is_last:
            break


def local(hunt: Hunt) -> None:
    hunt.start_alone()
    hunt.sweeper.descend(hunt.open, hunt.labels)
    hunt.offer(hunt.open, hunt.labels, may_polish=False)
    hunt.outcome.converged |= hunt.chosen


def mini_buckets(hunt: Hunt) -> None:
    relaxed, outcome, chosen = hunt.task.new_outcome(), hunt.outcome, hunt.open
    served = chosen & ~exact.eliminate(hunt.task, relaxed, chosen, math.inf, may_split=True)
    hunt.offer(served, relaxed.labels)
    rounding = 64 * np.finfo(hunt.task.graphs.energies.dtype).eps * np.abs(np.nan_to_num(relaxed.bounds, posinf=0))
    np.copyto(outcome.bounds, np.maximum(outcome.bounds, relaxed.bounds - rounding), where=served)
    outcome.converged |= served
    outcome.settle(served & (relaxed.exact | (outcome.values <= relaxed.bounds)))


def find_possible(hunt: Hunt, effort: int = _SEARCH_EFFORT) -> None:
    """For the samples whose best configuration so far breaks a hard constraint."""
    lost = hunt.open & (hunt.outcome.values == np.inf)
    if lost.any():
        labels = hunt.outcome.labels.copy()
        results = hunt.sweeper.satisfy(lost, effort, labels)
        hunt.offer(lost & (results == Search.FOUND), labels)
        hunt.outcome.settle(lost & (results == Search.NONE_EXISTS))


def try_to_prove(task: Task, outcome: Outcome, chosen: Array) -> None:
    """The quick ways to an exact minimum, which do not always succeed."""
    hunt = Hunt(task.using(Inference()), outcome, chosen)
    exact_cut(hunt)
    trws(hunt)


def automatic(hunt: Hunt) -> None:
    exact_cut(hunt)
    trws(hunt)
    task, outcome = hunt.task, hunt.outcome
    wide_gap = _WIDE_GAP * hunt.sweeper.facts.scale * np.diff(task.structure.factor_starts)
    is_frustrated = hunt.open & (outcome.values - outcome.bounds > wide_gap) & (outcome.values < np.inf)
    if (is_frustrated := is_frustrated & ~task.structure.any_in_sample(task.is_running_total)).any():
        options = Inference(iterations=_BRIEF_SWEEPS, polish=task.options.polish, seed=task.options.seed)
        anneal(Hunt(task.using(options), outcome, is_frustrated))
        outcome.credit(is_frustrated, FOR_MINIMA["anneal"])
    # Where the relaxation is loose around hard constraints, as in a code, plain messages often still decode.
    lost = hunt.open & (hunt.outcome.values == np.inf)
    if lost.any():
        converged = hunt.outcome.converged.copy()
        loopy(Hunt(hunt.task.using(Inference(polish=hunt.task.options.polish)), hunt.outcome, lost))
        hunt.outcome.converged = converged | hunt.outcome.exact


_METHODS: dict[str, Callable[[Hunt], None]] = {
    "auto": automatic,
    "exact": exact_cut,
    "trws": trws,
    "loopy": loopy,
    "cuts": cuts,
    "anneal": anneal,
    "local": local,
    "mini_buckets": mini_buckets,
}


def minimise(task: Task, outcome: Outcome, chosen: Array, method: str) -> None:
    if method in ("anneal", "local"):
        task.require_single_moves(chosen, FOR_MINIMA[method])
    hunt = Hunt(task, outcome, chosen)
    _METHODS[method](hunt)
    if method != "exact":
        find_possible(hunt)
        hunt.close_gaps()
        outcome.credit(chosen, FOR_MINIMA.get(method, FOR_MINIMA["trws"]))
