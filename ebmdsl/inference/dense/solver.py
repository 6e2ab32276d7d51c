"""The solver for dense models: closed forms where they exist, elimination where it may fit, and else matrix products.

`over` says which configurations count: "all", those that agree with the given labels ("truth"), or the others
("wrong"). An element is *free* if the query does not hold its label fixed. *Listing* hands the pairs of free elements
to the solver for any graph. The methods' values lack each sample's constant, which is added here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.dense import routing, sweeps
from ebmdsl.inference.dense.best import best_near
from ebmdsl.inference.dense.energy import DenseEnergy, DenseGradient
from ebmdsl.inference.dense.listing import ChunkQuery, Listing, SolverMaker
from ebmdsl.inference.dense.state import State
from ebmdsl.inference.dense.task import RandomBits, Task, keyed_bits, random_bits
from ebmdsl.inference.discrete import GeneralSolver
from ebmdsl.inference.layout import Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache
from ebmdsl.program.options import FOR_SOFT_MINIMA, NEAR_ZERO_BETA, Side

# The query `sample` gives each draw a chain of its own, within these limits.
_FEWEST_CHAINS, _MOST_CHAINS = 4, 32
_SUMS = {"mean_field": sweeps.mean_field, "gibbs": sweeps.gibbs, "ais": sweeps.estimate}


class DenseSolver(GeneralSolver):
    """Answers the queries on a block. `cache` keeps what the block's labels and the energy's terms decide."""

    def __init__(self, energy: DenseEnergy, layout: Layout, make_solver: SolverMaker, cache: Cache) -> None:
        self.energy, self._layout, self._make_solver, self._cache = energy, layout, make_solver, cache
        self._options, self._tasks = energy.batch.inference, dict[str, Task]()
        self._entry_bytes = 4 if energy.batch.is_widened else energy.batch.dtype.itemsize
        # The last configuration that was given out. It often comes back, and its state has the fields already.
        self._latest: tuple[Array, State] | None = None

    def task(self, over: Over) -> Task:
        """The energy with the labels that a query over this set holds fixed."""
        key = "truth" if over == "truth" else "all"
        if key not in self._tasks:
            self._tasks[key] = Task(self.energy, self._layout if over == "truth" else None)
        return self._tasks[key]

    @functools.cached_property
    def gradient(self) -> DenseGradient:
        """The sum that `backward` adds to."""
        return DenseGradient(self.energy)

    def _listing(self, task: Task, chosen: Array) -> Listing:
        cache = self._cache.setdefault((task is self._tasks.get("truth"), task.energy.samples), {})
        return Listing(task, chosen, self._make_solver, cache)

    def _needs_listing(self, task: Task, chosen: Array, tries_exact: bool) -> Array:
        """Marks the chosen samples that the methods on matrices cannot serve, or would serve worse than elimination."""
        if not chosen.any() or self._options.method == "exact" or self.energy.forbids_pairs:
            return chosen
        found = np.zeros_like(chosen)
        if tries_exact:
            found[chosen] = routing.are_narrow(task.wiring, self._options, task.is_free[chosen], self._entry_bytes)
        return found

    def _with_constants(self, outcome: Outcome) -> Outcome:
        offsets = self.energy.offsets
        outcome.values = outcome.values + offsets
        outcome.bounds = np.where(offsets < np.inf, outcome.bounds + offsets, np.inf)
        outcome.exact |= offsets == np.inf
        return outcome

    def _solve(self, over: Over, solve: Callable[[Task], list[Outcome]]) -> list[Outcome]:
        """The outcomes of `solve`, which sees only one sample if the query is the same for all."""
        energy = self.energy
        if over != "all" or energy.samples == 1 or not energy.is_shared:
            return list(map(self._with_constants, solve(self.task(over))))
        return [self._with_constants(self._for_all(outcome)) for outcome in solve(Task(energy.of_one_sample(), None))]

    def _for_all(self, single: Outcome) -> Outcome:
        """The outcome of one sample as that of every sample."""
        count, names = self.energy.samples, ["values", "labels", "bounds", "exact", "converged"]
        names += [] if single.errors is None else ["errors"]
        tiled: dict[str, Any] = {name: np.tile(getattr(single, name), count) for name in names}
        outcome = dataclasses.replace(single, **tiled)

        def pull_back(weights: Array, gradient: DenseGradient) -> None:
            single.add_gradient(np.ones(1), own := DenseGradient(self.energy.of_one_sample(), gradient.has_couplings))
            gradient.add_multiples(own, weights)
            outcome.converged[:] = single.converged

        outcome.pullbacks = [pull_back]
        return outcome

    def _by_listing(self, over: Over, query: ChunkQuery) -> list[Outcome]:
        def solve(task: Task) -> list[Outcome]:
            self._listing(task, np.ones(task.energy.samples, bool)).fill(outcomes := list[Outcome](), query)
            return outcomes

        return self._solve(over, solve)

    def _reduce(self, over: Over, beta: float, method: routing.Method, tries_exact: bool, query: ChunkQuery) -> Outcome:
        """A soft minimum: in closed form, or by `query` on listed pairs where those need it, or else by `method`."""
        return self._solve(over, lambda task: [self._reduce_task(task, beta, method, tries_exact, query)])[0]

    def _reduce_task(
        self, task: Task, beta: float, method: routing.Method, tries_exact: bool, query: ChunkQuery
    ) -> Outcome:
        outcome, is_closed = task.new_outcome(), task.is_independent
        if is_closed.any():
            values, state = task.closed_form(beta)
            np.copyto(outcome.values, values, where=is_closed)
            outcome.settle(is_closed)
            outcome.labels = state.labels().reshape(-1) if beta == math.inf else outcome.labels
            beliefs = state.complete()
            outcome.pullbacks.append(lambda weights, to: to.add_beliefs(beliefs, (weights * is_closed)[:, None]))
        is_listed = ~is_closed if method == "listing" else self._needs_listing(task, ~is_closed, tries_exact)
        if is_listed.any():
            self._listing(task, is_listed).fill([outcome], query)
        if (left := ~is_closed & ~is_listed).any():
            outcome.settle(is_impossible := left & task.is_impossible)
            if beta == math.inf:
                sweeps.minimise(task, outcome, left & ~is_impossible, anneals=method == "anneal")
            else:
                _SUMS[method](task, outcome, left & ~is_impossible, beta)
        return outcome

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        def query(solver: GeneralSolver, _: Array) -> list[Outcome]:
            return [solver.reduce(over, beta, differentiable, side)]

        if over == "wrong":
            return self._by_listing(over, query)[0]
        wiring = self.energy.wiring
        is_shared = over == "all" and not wiring.reads_data and self.energy.is_shared
        method = routing.method_for(wiring, self._options, beta, differentiable, side, is_shared)
        return self._reduce(over, beta, method, self._options.method_for(beta) == "auto", query)

    def estimate(self, over: Over, beta: float) -> Outcome:
        return self._reduce(over, beta, "ais", True, lambda solver, _: [solver.estimate(over, beta)])

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        if beta == math.inf:
            return self.reduce(over, beta)
        return self._reduce(over, beta, "listing", True, lambda solver, _: [solver.free_energy_bounds(over, beta)])

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        if self.energy.wiring.is_large:  # where the bounds are far apart, and slow to find
            return self.task(over).new_outcome()
        return self._by_listing(over, lambda solver, rows: [solver.estimate_limits(over, beta, chosen[rows])])[0]

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        def query(solver: GeneralSolver, _: Array) -> list[Outcome]:
            return solver.best(over, count, latent_beta)

        wiring, is_free = self.energy.wiring, self.task(over).is_free
        method = routing.choose(wiring, self._options, is_free, self._entry_bytes, math.inf, False, None)
        if method not in ("anneal", "local") or over == "wrong" or self.energy.forbids_pairs:
            return self._by_listing(over, query)

        def reduce(task: Task, beta: float = latent_beta) -> Outcome:
            return self._reduce_task(task, beta, method if beta == math.inf else "mean_field", False, query)

        return self._solve(over, lambda task: best_near(task, reduce(task, math.inf), count, latent_beta, reduce))

    def _outcome_of(self, state: State, labels: Array) -> Outcome:
        """The energy of a state's only chain, with its gradient."""
        outcome, beliefs = Outcome.exactly(state.energies()[:, 0], labels), state.complete()
        outcome.pullbacks.append(lambda weights, to: to.add_beliefs(beliefs, weights[:, None]))
        return outcome

    def _state_at(self, labels: Array) -> State:
        if self._latest and self._latest[0] is labels:
            return self._latest[1].copy()
        return State.of(self.energy, labels.reshape(self.energy.samples, -1))

    def score(self, labels: Array) -> Outcome:
        return self._with_constants(self._outcome_of(self._state_at(labels), labels))

    def chain_start(self, keys: Array) -> Outcome | None:
        """A draw that agrees with the labels, by a uint64 key for each sample; None if that needs listed pairs.

        Where the free elements depend on each other, it is one sweep from the beliefs of mean field.
        """
        task, energy = self.task("truth"), self.energy
        method = routing.chain_start(task.wiring, self._options, task.is_free, self._entry_bytes)
        if method == "listing" or (method == "mean_field" and energy.forbids_pairs):
            return None
        bits = keyed_bits(keys[:, None], 0, task.wiring.size)
        if method == "closed_form":
            state = task.draw_independently(1, bits)
        else:
            state = sweeps.mean_field(task, task.new_outcome(), np.ones(energy.samples, bool), 1).copy()
            sweeps.gibbs_sweep(task, state, 1, bits)
        self._latest = state.labels().reshape(-1), state
        return self._with_constants(Outcome.exactly(np.where(task.is_impossible, np.inf, 0), self._latest[0]))

    def run_chains(self, labels: Array, steps: int, keys: Array) -> Array:
        """The configuration after some sweeps of Gibbs sampling from `labels`, by a uint64 key for each sample."""
        task, state = self.task("all"), self._state_at(labels)
        for step in range(1, steps + 1):
            sweeps.gibbs_sweep(task, state, 1, keyed_bits(keys[:, None], step, task.wiring.size))
        self._latest = state.labels().reshape(-1), state
        return self._latest[0]

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        task, options = self.task(over), self._options
        is_uniform = beta <= NEAR_ZERO_BETA and not self.energy.forbids_pairs
        is_closed = task.is_independent | is_uniform
        is_listed = self._needs_listing(task, ~is_closed, options.method != "gibbs")
        is_swept = ~is_closed & ~is_listed
        outcomes = [task.new_outcome() for _ in range(count)] if not is_closed.all() else []

        def bits(chosen: Array, chains: int) -> Array:
            """From the streams of the chosen samples alone, so that what a sample draws does not depend on others."""
            if all(stream is streams[0] for stream in streams):
                return random_bits(streams[0], len(chosen), chains, task.wiring.size)
            numbers = np.zeros((len(chosen), chains, task.wiring.size), np.uint32)
            for sample in np.flatnonzero(chosen).tolist():
                numbers[sample] = random_bits(streams[sample], chains, task.wiring.size)
            return numbers

        for number in range(count if is_closed.any() else 0):
            state = task.draw_independently(beta, bits(is_closed, 1))
            drawn = self._outcome_of(state, state.labels().reshape(-1))
            drawn.values[task.is_impossible] = np.inf
            self._latest = (drawn.labels, state) if is_closed.all() else None
            outcomes[number : number + 1] = [drawn]
            drawn.exact, drawn.converged = is_closed.copy(), is_closed.copy()
        if is_swept.any():
            chains = options.draws or min(max(count, _FEWEST_CHAINS), _MOST_CHAINS)
            _draw_by_sweeps(task, outcomes, is_swept, beta, functools.partial(bits, is_swept, chains), chains)
        if is_listed.any():
            self._listing(task, is_listed).fill(
                outcomes, lambda solver, rows: solver.draw(over, beta, count, [streams[row] for row in rows])
            )
        return list(map(self._with_constants, outcomes))

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        outcome.add_gradient(np.ones(self.energy.samples), gradient := DenseGradient(self.energy, has_couplings=False))
        return {
            variable.name: np.minimum(gradient.of_unary(number)[:, 0].transpose(0, 2, 1), 1).reshape(-1, variable.width)
            for number, variable in enumerate(self.energy.wiring.variables)
        }

    def backward(self, outcome: Outcome, weights: Array) -> None:
        self.gradient.offsets += np.where(outcome.values < np.inf, weights, 0)
        outcome.add_gradient(weights, self.gradient)

    def table_gradients(self) -> list[Table]:
        return self.gradient.listed_gradients()


def _draw_by_sweeps(
    task: Task, outcomes: Sequence[Outcome], chosen: Array, beta: float, bits: RandomBits, chains: int
) -> None:
    """Gives the chosen samples a draw in each outcome. The chains take turns, so that any run of draws is from many."""
    sampler, samples = sweeps.Chains(task, beta, bits), task.energy.samples
    gap = max(1, round(sweeps.THINNING * (task.options.iterations or sweeps.GIBBS_SWEEPS)))
    for turn, state in enumerate(sampler.draws(math.ceil(len(outcomes) / chains), gap)):
        energies, labels = np.where(task.is_impossible[:, None], np.inf, state.energies()), state.labels()
        for chain, outcome in enumerate(outcomes[turn * chains : (turn + 1) * chains]):
            outcome.values[chosen], outcome.bounds[chosen] = energies[chosen, chain], -np.inf
            outcome.labels.reshape(samples, -1)[chosen] = labels[chosen, chain]
    for outcome in outcomes:
        outcome.settle(chosen & task.is_impossible)
        outcome.converged |= chosen & sampler.agree
        outcome.credit(chosen, FOR_SOFT_MINIMA["gibbs"])
