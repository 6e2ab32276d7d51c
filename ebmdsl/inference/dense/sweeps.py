"""The approximate methods on matrices: Gibbs sampling, mean field, annealing and annealed importance sampling.

A *sweep* updates each *group* of elements that no coupling joins, by one matrix product over all samples and chains.
Each method fills in an outcome for the samples in the bool mask `chosen`. Its values lack the samples' constants, and
its pullbacks add to a `DenseGradient`. *Beliefs* are the probabilities of each element's values.
"""

import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import random_words
from ebmdsl.inference import ais
from ebmdsl.inference.agreement import chains_agree
from ebmdsl.inference.dense.energy import DenseGradient
from ebmdsl.inference.dense.kernels.reference import VALUES, total
from ebmdsl.inference.dense.state import State, part_of
from ebmdsl.inference.dense.task import RandomBits, Task, keyed_bits, random_bits
from ebmdsl.inference.dense.wiring import Group
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_MINIMA, FOR_SOFT_MINIMA, NEAR_ZERO_BETA, Inference

# The defaults of the option `iterations`, and that of `tolerance`.
GIBBS_SWEEPS, MEAN_FIELD_SWEEPS, ANNEALING_SWEEPS, _TOLERANCE = 1000, 100, 30, 1e-4
# The shares of the Gibbs sweeps that a chain makes before its first draw, and between two draws of the query `sample`.
_BURN_IN, THINNING = 0.2, 0.01
_MARGINAL_CHAINS, ANNEALING_CHAINS = 8, 2
MOST_DESCENT_SWEEPS = 1000  # rounding could otherwise make two tied configurations take turns for ever
COOLING = 20  # the ratio of annealing's first temperature to its last
_PILOT_SHARE, _SMOOTHING = 0.1, 0.05  # see `estimate`


def tolerance(options: Inference) -> float:
    """How far a belief may be from its update when mean field has converged."""
    return _TOLERANCE if options.tolerance is None else options.tolerance


def shared_bits(task: Task, chains: int) -> RandomBits:
    """The same numbers for every sample, so that its result depends on neither blocks nor threads."""
    random = np.random.default_rng(task.options.seed)
    return lambda: random_bits(random, 1, chains, task.wiring.size)


def gibbs_sweep(
    task: Task, state: State, beta: float | Array, bits: Array, other: tuple[dict[int, Array], float] | None = None
) -> None:
    """Draws each group in turn. `beta` may be a placed array that broadcasts against the beliefs.

    `other` holds energies of single elements and their share: the sweep is then at the mixture of those and the task's.
    """
    placed = task.energy.batch.place(bits)
    for group in task.groups:
        check_cancelled()
        local = state.local(group, task.unary[group.variable])
        if other:
            local = (1 - other[1]) * local + other[1] * part_of(other[0][group.variable], group)
        own = part_of(placed[..., task.wiring.variables[group.variable].positions], group)
        local, scale = (local, beta) if isinstance(beta, float | int) else (beta * local, 1)
        state.update(group, task.kernels.draw(local, scale, own))


def mean_field(task: Task, outcome: Outcome, chosen: Array, beta: float) -> State:
    """Naive mean field from uniform beliefs, an upper bound. Returns the beliefs."""
    options, batch = task.options, task.energy.batch
    state = task.started(1, lambda number: task.kernels.soft_minima(task.unary[number], NEAR_ZERO_BETA)[1])
    is_running = chosen.copy()
    for _ in range(options.iterations or MEAN_FIELD_SWEEPS):
        # A sample stops when it has converged, so that its result does not depend on the others.
        steps = batch.real(is_running * (1 - (options.damping or 0)))[:, None, None, None]
        changes = task.energy.zeros((len(chosen),))
        for group in task.groups:
            check_cancelled()
            old = part_of(state.beliefs[group.variable], group)  # type: ignore[arg-type]
            new = task.kernels.soft_minima(state.local(group, task.unary[group.variable]), beta)[1]
            changes = np.maximum(changes, np.abs(new - old).max((1, 2, 3)))
            state.update(group, (1 - steps) * old + steps * new)
        is_running &= to_host(changes) > tolerance(options)
        if not is_running.any():
            break
    beliefs = state.complete()
    entropies = -sum(task.kernels.means(np.log(beliefs[number]), beliefs[number]) for number in task.unary)
    np.copyto(outcome.values, (state.energies() - entropies / beta)[:, 0], where=chosen)
    outcome.converged |= chosen & ~is_running
    outcome.pullbacks.append(lambda weights, to: to.add_beliefs(beliefs, (weights * chosen)[:, None]))
    outcome.credit(chosen, FOR_SOFT_MINIMA["mean_field"])
    return state


def _scale(task: Task, state: State) -> Array:
    """For each chain, the mean gap between a free element's best value and its mean one, as [samples, chains, 1, 1]."""
    sums = np.zeros((task.energy.samples, 1))
    for number, unary in task.unary.items():
        local = state.local(Group(number, None), unary)
        gaps = local - local.min(VALUES, keepdims=True)
        sums = sums + total(np.where(np.isfinite(gaps), gaps, 0)) / local.shape[VALUES]
    return np.asarray(np.maximum(sums / np.maximum(task.is_free.sum(1, keepdims=True), 1), 1e-20)[:, :, None, None])


def minimise(task: Task, outcome: Outcome, chosen: Array, anneals: bool = True) -> None:
    """The best of a few chains, which anneal from random labels and then descend to a local minimum."""
    options, batch = task.options, task.energy.batch
    # All samples get the same numbers, so that a result depends on neither blocks nor threads.
    keys = random_words(np.array([[options.seed]], np.uint64), np.arange(options.draws or ANNEALING_CHAINS))
    state = task.drawn(task.unary, NEAR_ZERO_BETA, keyed_bits(keys, 0, task.wiring.size))
    if anneals:
        hot = 0.5 / _scale(task, state)
        for number, ratio in enumerate(np.geomspace(1, COOLING, options.iterations or ANNEALING_SWEEPS), 1):
            gibbs_sweep(task, state, batch.real(hot * ratio), keyed_bits(keys, number, task.wiring.size))
    for _ in range(MOST_DESCENT_SWEEPS):
        before = state.complete()
        for group in task.groups:
            check_cancelled()
            state.update(group, task.kernels.soft_minima(state.local(group, task.unary[group.variable]), math.inf)[1])
        if all(np.array_equal(*pair) for pair in zip(before, state.complete(), strict=True)):
            outcome.converged |= chosen
            break
    energies, samples = state.energies(), np.arange(len(chosen))
    best, beliefs = energies.argmin(1), state.complete()
    np.copyto(outcome.values, energies[samples, best], where=chosen)
    outcome.labels.reshape(len(chosen), -1)[chosen] = state.labels()[samples, best][chosen]
    is_best = (np.arange(energies.shape[1]) == best[:, None]) & chosen[:, None]
    outcome.pullbacks.append(lambda weights, to: to.add_beliefs(beliefs, weights[:, None] * is_best))
    outcome.credit(chosen, FOR_MINIMA["anneal" if anneals else "local"])


class Chains:
    """Gibbs samplers for each sample, from scattered starts. `bits` decides how many there are.

    Once `draws` has run to its end, `agree` says for each sample whether the chains met each value of each element
    about equally often.
    """

    def __init__(self, task: Task, beta: float, bits: RandomBits) -> None:
        self._task, self._beta, self._bits = task, beta, bits
        self.agree = np.zeros(task.energy.samples, bool)

    def draws(self, count: int, gap: int) -> Iterator[State]:
        """Yields the state of all chains `count` times, with `gap` sweeps before each. The state is reused."""
        task, beta, bits = self._task, self._beta, self._bits
        state = task.drawn(task.unary, NEAR_ZERO_BETA, bits())
        half = max(round(_BURN_IN * (task.options.iterations or GIBBS_SWEEPS) / 2), 1)
        # The first half of the burn-in cools the chains, since a sudden drop to beta would freeze defects in.
        hot = np.minimum(0.5 / _scale(task, state), beta)
        for betas in np.geomspace(hot, beta, half):
            gibbs_sweep(task, state, task.energy.batch.real(betas), bits())
        visits = {number: task.energy.zeros(state.complete()[number].shape) for number in task.unary}
        for sweep in range(1 - half, count * gap + 1):
            gibbs_sweep(task, state, beta, bits())
            for number, counts in visits.items():
                counts += state.beliefs[number]
            if sweep > 0 and sweep % gap == 0:
                yield state
        frequencies = np.concatenate([to_host(c).reshape(*c.shape[:2], -1) for c in visits.values()], 2)
        frequencies = frequencies.astype(np.float64) / (half + count * gap)
        samples, chains, quantities = frequencies.shape
        between, within = frequencies.var(1, ddof=min(chains - 1, 1)), (frequencies * (1 - frequencies)).mean(1)
        segment_ids = np.arange(samples).repeat(quantities)
        self.agree = chains_agree(between.reshape(-1), within.reshape(-1), chains, segment_ids, samples)


def gibbs(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """Marginals by Gibbs sampling. Draws give no free energy, so that is mean field's."""
    bound, count = task.new_outcome(), task.options.draws or _MARGINAL_CHAINS
    mean_field(task, bound, chosen, beta)
    np.copyto(outcome.values, bound.values, where=chosen)
    rounds = math.ceil((task.options.iterations or GIBBS_SWEEPS) / count)

    def add_counts(weights: Array, gradient: DenseGradient) -> None:
        chains = Chains(task, beta, shared_bits(task, count))
        for state in chains.draws(rounds, 1):
            gradient.add_beliefs(state.complete(), (weights * chosen / (rounds * count))[:, None].repeat(count, 1))
        outcome.converged |= chosen & chains.agree  # only known now, since only marginals need the chains to run

    outcome.pullbacks.append(add_counts)
    outcome.credit(chosen, FOR_SOFT_MINIMA["gibbs"])


def estimate(task: Task, outcome: Outcome, chosen: Array, beta: float) -> None:
    """The free energy by annealed importance sampling, and its gradient from the weighted chains.

    The chains start from independent elements, and the weights vary less the closer those are to the model. So a short
    pilot run from the unary energies alone finds the marginals, a little smoothed, at which the real run starts.
    """
    chains, sweeps = ais.Effort.of(task.options)
    bits = shared_bits(task, chains)
    pilot, _ = _anneal(task, task.unary, beta, math.ceil(_PILOT_SHARE * sweeps), bits)
    start = {}
    for number, unary in task.unary.items():
        marginals = task.kernels.soft_minima(pilot.local(Group(number, None), unary), beta)[1].sum(1)[:, None] / chains
        start[number] = np.where(unary < np.inf, -np.log(marginals + _SMOOTHING / chains) / beta, np.inf)
    state, log_weights = _anneal(task, start, beta, sweeps, bits)
    shares, beliefs = ais.adopt_estimate(outcome, chosen, log_weights, beta), state.complete()
    outcome.pullbacks.append(lambda weights, to: to.add_beliefs(beliefs, weights[:, None] * shares))


def _anneal(task: Task, start: dict[int, Array], beta: float, sweeps: int, bits: RandomBits) -> tuple[State, Array]:
    """The chains after moving in even steps from the energies `start` to the task's, and their log weights."""
    state = task.drawn(start, beta, bits())
    free_energies = sum(total(task.kernels.soft_minima(energies, beta)[0]) for energies in start.values())
    work = np.zeros(1)
    for sweep in range(sweeps + 1):
        if sweep:
            gibbs_sweep(task, state, beta, bits(), (start, 1 - sweep / (sweeps + 1)))
        beliefs = state.complete()
        work = work + state.energies() - sum(task.kernels.means(start[number], beliefs[number]) for number in start)
    return state, np.where(free_energies < np.inf, -beta * (free_energies + work / (sweeps + 1)), -np.inf)
