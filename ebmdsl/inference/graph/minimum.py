"""Approximate MAP: searching for the minimum energy where elimination does not fit, or was not asked for.

A `Task` is a batch of factor graphs, one for each sample. `chosen`, `active` and `running` are bool masks of samples.
The *incumbent* is the best configuration so far. An `Outcome` holds it, its energy (`values`) and a lower bound, and
`settle` marks it as proven. The *sweeper* has the kernels, and `facts` about each graph: `scale` is a table's typical
range, and `floor` the sum of the tables' minima. An energy's *height* is its excess over the floor, and the *gap* is
the incumbent's energy less the bound.

The loops here drive the kernels a step at a time. The C back end has whole `runs` by the same rules instead.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import centring, exact
from ebmdsl.inference.graph.choice import Choice
from ebmdsl.inference.graph.kernels.interface import Incumbents, Search, Structure, Sweeper
from ebmdsl.inference.graph.loopy import Propagation
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES, Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_MINIMA, Inference

TRWS_ITERATIONS, TRWS_TOLERANCE = 100, 1e-6
ANNEALING_SWEEPS, EXPANSION_CYCLES = 1000, 20
# Gaps, as shares of the bound's height. Within the first, an answer has converged. Within the second, TRW-S stops once
# its bound has stalled.
_CONVERGED_GAP, _FINAL_GAP = 1e-3, 2e-3
# A bound proves a minimum only if its rounding error is at most so many machine epsilons of its height, or this share
# of a table's typical range.
_PROOF_ROUNDINGS, _PROOF_SHARE = 200, 1e-3
# With a gap above this share of `total_range`, the relaxation says little, and so many sweeps of annealing follow.
# Binary variables with pairwise factors sweep so quickly that they get the usual number.
_WIDE_GAP, _BRIEF_SWEEPS = 0.01, 200
# Iterations between two decodings of the messages. One costs as much as a few iterations, and may be worse than the
# last.
_DECODING_GAP = 10
# Annealing's betas, in units of one over a table's typical range. Few variables still move beyond the second, so the
# schedule gets there only after this share of its sweeps.
_FIRST_BETA, _FREEZING_BETA, _LAST_BETA, _SHARE_BEFORE_FREEZING = 1.0, 5, 40, 0.9
# Annealing looks at the clock between runs of sweeps, and tries the labels after each run from this share on.
_FEWEST_RUNS, _LONGEST_RUN, _SHARE_BEFORE_TRIES = 10, 100, 0.8
# Table entries that the search for a possible configuration may read: a second or so, and less on a first try.
_SEARCH_EFFORT, _BRIEF_EFFORT = 2 * 10**8, 2 * 10**7
_TRWS_SLOWNESS = 4  # a try by TRW-S is worth it only where elimination is so slow


class MapSearch:
    """The state that the methods for minima share: each sample's incumbent and lower bound, in an outcome."""

    def __init__(self, task: Task, outcome: Outcome, chosen: Array) -> None:
        self.task, self.outcome, self.chosen = task, outcome, chosen
        self.labels = np.maximum(task.fixed, 0)  # the working configuration, which may be worse than the incumbent
        self.unbeatable = np.full(len(chosen), -np.inf)  # an energy this low meets the bound, within rounding

    @functools.cached_property
    def sweeper(self) -> Sweeper:
        """The kernels of the methods that sweep. Graph cuts need none."""
        return self.task.sweeper(self.chosen)

    @property
    def open(self) -> Array:
        """Marks the chosen samples whose incumbent is not yet proven to be the minimum."""
        return np.asarray(self.chosen & ~self.outcome.exact)

    @property
    def incumbents(self) -> Incumbents:
        """The state, for a whole run of a method."""
        return Incumbents(self.outcome, self.task.fixed, self.unbeatable)

    def update_incumbent(self, active: Array, labels: Array, may_polish: bool = True) -> Array:
        """Keeps the labels where they are better, and returns where that is.

        If `may_polish`, and the option `polish` is set, iterated conditional modes improves them first.
        """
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

    @functools.cached_property
    def total_range(self) -> Array:
        """For each sample, a table's typical range times the number of factors."""
        return np.asarray(self.sweeper.facts.scale * np.diff(self.task.structure.factor_starts))

    @functools.cached_property
    def _unary_range(self) -> Array:
        return centring.typical_unary_range(self.task)  # a pass over all variables, and seldom needed

    def heights(self, energies: Array) -> Array:
        """The energies above the sum of the tables' minima, so that no constant in a table changes them."""
        return np.asarray(np.maximum(energies - self.sweeper.facts.floor, 0))

    def prove(self, active: Array, bounds: Array, rounding: Array) -> None:
        """Marks as exact the answers that meet these lower bounds, which rounding may have moved this far."""
        # `rounding` is the worst case, but errors of both signs mostly cancel.
        allowance = rounding / np.sqrt(1 + np.diff(self.task.structure.factor_starts) / 16)
        # Huge entries, even ones that the answer avoids, can leave too few digits for a proof.
        sizes = np.minimum(self.heights(bounds), np.abs(bounds))
        is_sharp = allowance <= _PROOF_ROUNDINGS * np.finfo(self.task.graphs.energies.dtype).eps * sizes
        if not is_sharp[active].all():
            is_sharp |= allowance <= _PROOF_SHARE * np.minimum(self.sweeper.facts.scale, self._unary_range)
        np.copyto(self.unbeatable, np.where(is_sharp, bounds + allowance, -np.inf), where=active)
        self.outcome.settle(active & (self.outcome.values <= self.unbeatable))

    def close_gaps(self) -> None:
        """Marks as exact what the bounds prove. Energies that differ by an integer do so by at least 1."""
        outcome = self.outcome
        outcome.settle(self.open & (outcome.values <= np.maximum(self.unbeatable, outcome.bounds)))
        if (is_near := self.open & (outcome.values - outcome.bounds < 1)).any():
            outcome.settle(is_near & centring.has_integer_differences(self.task))

    def try_decoded(self, active: Array) -> None:
        """Reads a configuration off the present messages, and keeps it where it is better."""
        self.sweeper.decode(active, self.labels)
        self.update_incumbent(active, self.labels)

    def start_from_unary(self) -> None:
        """Gives each variable the label with the lowest unary energy."""
        self.labels = self.task.with_fixed(self.task.min_by_variable(self.task.unary_energies)[1])


def exact_cut(search: MapSearch) -> None:
    """One minimum cut solves the samples that are binary and submodular."""
    task, structure = search.task, search.task.structure
    binary = search.open & structure.has_only_pairs & ~structure.any_in_sample(structure.counts > 2)
    if binary.any():
        labels = np.zeros_like(search.labels)
        # Expands label 1 from all 0, only where that is exact.
        solved = binary & task.kernels.expand(task.graphs, task.fixed, binary, 1, True, labels)
        search.update_incumbent(solved, labels, may_polish=False)
        search.outcome.settle(solved)


def cuts(search: MapSearch) -> None:
    """Alpha-expansion (Boykov, Veksler and Zabih 2001), until a cycle over the labels gains nothing."""
    task = search.task
    problem = "graph cuts need every factor to read at most two variables"
    task.refuse(search.chosen & ~task.structure.has_only_pairs, problem, "use trws or loopy")
    if task.kernels.runs:
        task.kernels.runs.expansion(task.graphs, search.open, task.effort, search.incumbents)
    else:
        _expand_by_steps(search)
    search.update_incumbent(search.open, search.outcome.labels)


def _expand_by_steps(search: MapSearch) -> None:
    task, running = search.task, search.open
    search.start_from_unary()
    for _ in range(task.options.iterations or EXPANSION_CYCLES):
        if not running.any() or task.seconds_left < 0:
            break
        for alpha in range(task.structure.counts.max()):
            task.kernels.expand(task.graphs, task.fixed, running, alpha, False, search.labels)
        has_gained = search.update_incumbent(running, search.labels, may_polish=False)
        search.outcome.converged |= running & ~has_gained
        running = has_gained


def trws(search: MapSearch) -> None:
    """Sequential tree-reweighted message passing (Kolmogorov 2006), which also raises the lower bound.

    The decoded answer can go on falling long after the bound has stalled, so only a small gap is convergence.
    """
    if not (runs := search.task.kernels.runs):
        _trws_by_steps(search)
    elif search.open.any():
        runs.trws(search.sweeper, search.open, search.task.effort, search.incumbents)
    search.close_gaps()


def _trws_by_steps(search: MapSearch) -> None:
    task, outcome, running = search.task, search.outcome, search.open
    limit = task.options.iterations or TRWS_ITERATIONS
    tolerance = TRWS_TOLERANCE if task.options.tolerance is None else task.options.tolerance
    before, had_stalled = np.full(len(running), -np.inf), np.zeros_like(running)
    for number in range(1, limit + 1):
        if not running.any():
            break
        bounds, rounding = search.sweeper.tighten(running)
        np.copyto(outcome.bounds, np.maximum(outcome.bounds, bounds - rounding), where=running)
        has_stalled, before = bounds - before <= tolerance * search.total_range, bounds
        is_last = number == limit or task.seconds_left < 0
        search.try_decoded(running & (is_last or number % _DECODING_GAP == 0 or has_stalled & ~had_stalled))
        had_stalled |= has_stalled
        search.prove(running, bounds, rounding)
        gaps, heights = outcome.values - bounds, search.heights(bounds)
        outcome.converged |= running & (gaps <= _CONVERGED_GAP * heights)
        may_stop = (gaps <= _FINAL_GAP * heights) | _has_wide_gap(search) | (task.options.tolerance is not None)
        running = running & ~((has_stalled & may_stop) | outcome.exact | is_last)


def _has_wide_gap(search: MapSearch) -> Array:
    return np.asarray(search.outcome.values - search.outcome.bounds > _WIDE_GAP * search.total_range)


def loopy(search: MapSearch) -> None:
    """Loopy min-sum, which is exact on a tree."""
    chosen = search.open
    if runs := search.task.kernels.runs:
        runs.min_sum(search.sweeper, chosen, search.task.effort, search.incumbents)
        return
    propagation = Propagation(search.task, search.sweeper, chosen, math.inf)
    for number, ending in propagation.iterations():
        search.try_decoded(ending | (propagation.running & (number % _DECODING_GAP == 0)))
    np.copyto(search.outcome.converged, propagation.converged, where=chosen)
    search.outcome.settle(propagation.exact)


def melting_beta(structure: Structure) -> Array:
    """For each sample, a beta at which single moves mix quickly, in units of one over the typical range of a table."""
    # A variable feels all its factors at once, so the more it has, the hotter it must be.
    degrees = structure.slot_counts / np.maximum(np.diff(structure.starts), 1)
    return np.asarray(_FIRST_BETA / np.sqrt(1 + degrees))


def anneal(search: MapSearch) -> None:
    """Simulated annealing by Gibbs sweeps. Beta rises geometrically, and much faster at the end."""
    task, scale, active = search.task, search.sweeper.facts.scale, search.open
    if task.kernels.runs:
        task.kernels.runs.anneal(search.sweeper, active, task.effort, search.incumbents)
        return
    sweeps = task.options.iterations or ANNEALING_SWEEPS
    seeds = np.full(len(active), task.options.seed, np.uint64)
    search.start_from_unary()
    first_beta = 1.5 * melting_beta(task.structure)  # hotter sweeps cost most, and lead to no lower energy
    length = min(math.ceil(sweeps / _FEWEST_RUNS), _LONGEST_RUN)
    for first in range(0, sweeps, length):
        run = range(first, min(first + length, sweeps))
        done = np.arange(run.start + 1, run.stop + 1)[:, None] / sweeps
        cooled = np.minimum(done / _SHARE_BEFORE_FREEZING, 1)
        frozen = np.maximum(done - _SHARE_BEFORE_FREEZING, 0) / (1 - _SHARE_BEFORE_FREEZING)
        betas = first_beta * (_FREEZING_BETA / first_beta) ** cooled * (_LAST_BETA / _FREEZING_BETA) ** frozen
        search.sweeper.gibbs(active, betas / scale, scale, seeds, run, search.labels)
        is_late = task.seconds_left < 0
        if is_late or run.stop >= _SHARE_BEFORE_TRIES * sweeps:
            search.update_incumbent(active, search.labels)
        if is_late:
            break


def local(search: MapSearch) -> None:
    """Iterated conditional modes, from the labels that the unary energies favour."""
    search.start_from_unary()
    search.sweeper.descend(search.open, search.labels)
    search.update_incumbent(search.open, search.labels, may_polish=False)
    search.outcome.converged |= search.chosen


def mini_buckets(search: MapSearch) -> None:
    """Mini-bucket elimination, which gives a configuration and a lower bound."""
    relaxed, outcome, chosen = search.task.new_outcome(), search.outcome, search.open
    served = chosen & ~exact.eliminate(search.task, relaxed, chosen, math.inf, may_split=True)
    search.update_incumbent(served, relaxed.labels)
    magnitudes = np.nan_to_num(search.heights(relaxed.bounds), posinf=0) + search.total_range
    rounding = 16 * np.finfo(search.task.graphs.energies.dtype).eps * magnitudes
    np.copyto(outcome.bounds, np.maximum(outcome.bounds, relaxed.bounds - rounding), where=served)
    outcome.converged |= served
    outcome.settle(served & relaxed.exact)
    search.prove(served, relaxed.bounds, rounding)


def find_possible(search: MapSearch, effort: int = _SEARCH_EFFORT) -> None:
    """Backtracking search for an allowed configuration, where the incumbent breaks a hard constraint."""
    lost = search.open & (search.outcome.values == np.inf)
    if lost.any():
        labels = search.outcome.labels.copy()
        results = search.sweeper.satisfy(lost, effort, labels)
        search.update_incumbent(lost & (results == Search.FOUND), labels)
        search.outcome.settle(lost & (results == Search.NONE_EXISTS))


def possible_start(task: Task, chosen: Array) -> Outcome:
    """A configuration that breaks no hard constraint, if one can be found."""
    outcome = task.new_outcome()
    search = MapSearch(task.using(Inference()), outcome, chosen)
    local(search)
    find_possible(search)
    return outcome


def try_to_prove(task: Task, outcome: Outcome, slowness: Array) -> None:
    """The quick ways to an exact minimum, which do not always succeed, where `exact.slowness` repays the try."""
    exact_cut(MapSearch(task, outcome, slowness > 0))
    if (chosen := (slowness > _TRWS_SLOWNESS) & ~outcome.exact).any():
        with centring.centred(task.using(Inference()), outcome, chosen) as centred:
            trws(MapSearch(centred, outcome, chosen))


def satisfy_constraints(search: MapSearch) -> None:
    """A brief backtracking search where the energy is only hard constraints, so that any allowed answer is best."""
    if (chosen := search.open & search.sweeper.facts.has_inf).any():
        chosen &= centring.has_only_constraints(search.task)
        labels = search.labels.copy()
        results = search.sweeper.satisfy(chosen, _BRIEF_EFFORT, labels)
        search.update_incumbent(chosen & (results == Search.FOUND), labels, may_polish=False)
        search.outcome.settle(chosen & (results != Search.GAVE_UP))


def automatic(search: MapSearch) -> None:
    """TRW-S, and then annealing or loopy min-sum where the bound stays loose."""
    satisfy_constraints(search)
    trws(search)
    task, outcome = search.task, search.outcome
    is_frustrated = search.open & _has_wide_gap(search) & (outcome.values < np.inf)
    if (is_frustrated := is_frustrated & ~task.structure.any_in_sample(task.is_running_total)).any():
        are_spins = task.structure.has_only_pairs & ~task.structure.any_in_sample(task.structure.counts > 2)
        for chosen, sweeps in ((is_frustrated & are_spins, None), (is_frustrated & ~are_spins, _BRIEF_SWEEPS)):
            if chosen.any():
                options = Inference(iterations=sweeps, polish=task.options.polish, seed=task.options.seed)
                annealing = MapSearch(task.using(options), outcome, chosen)
                annealing.sweeper = search.sweeper  # Gibbs sweeps leave its messages alone
                anneal(annealing)
        outcome.credit(is_frustrated, FOR_MINIMA["anneal"])
    # Where the relaxation is loose around hard constraints, as in a code, plain messages often still decode.
    lost = search.open & (search.outcome.values == np.inf)
    if lost.any():
        converged = search.outcome.converged.copy()
        loopy(MapSearch(search.task.using(Inference(polish=search.task.options.polish)), search.outcome, lost))
        search.outcome.converged = converged | search.outcome.exact


_METHODS: dict[str, Callable[[MapSearch], None]] = {
    "trws": trws,
    "loopy": loopy,
    "cuts": cuts,
    "anneal": anneal,
    "local": local,
    "mini_buckets": mini_buckets,
}


def minimise(task: Task, outcome: Outcome, chosen: Array, methods: Choice) -> None:
    """Runs those of the methods that follow elimination on the chosen samples, into `outcome`."""
    method = methods.approximation
    if method in ("anneal", "local"):
        task.require_single_moves(chosen, FOR_MINIMA[method])
    if methods.cuts:
        exact_cut(MapSearch(task, outcome, chosen))  # it works on differences in float64, and so needs no centring
        chosen = chosen & ~outcome.exact
    if method is None or not chosen.any():
        return
    labels = int(task.structure.counts.max(initial=1))
    if method == "trws" and task.threads > 1 and labels <= MOST_SWEPT_VALUES:
        task.kernels.build_ahead(labels, task.threads, only_trws=True)
    with centring.centred(task, outcome, chosen) as centred:
        search = MapSearch(centred, outcome, chosen)
        (automatic if methods.is_automatic else _METHODS[method])(search)
        find_possible(search)
        search.close_gaps()
        outcome.credit(chosen, FOR_MINIMA[method])
