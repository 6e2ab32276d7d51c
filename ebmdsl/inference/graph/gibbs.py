"""Gibbs sampling by several chains from scattered starts, with a test of whether they agree.

A *sample* is an item of data, with a factor graph of its own; a *draw* is a configuration from a Markov chain. A
*sweep* resamples each free variable once. `chosen` is a bool mask of the samples to work on.
"""

import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.agreement import chains_agree
from ebmdsl.inference.graph import minimum
from ebmdsl.inference.graph.kernels.interface import Search
from ebmdsl.inference.graph.task import Task
from ebmdsl.program.options import FOR_SOFT_MINIMA, NEAR_ZERO_BETA

SWEEPS = 1000  # the default of the option `iterations`
# The shares of those sweeps that a chain makes before its first draw, and between two draws of the query `sample`.
BURN_IN, THINNING = 0.2, 0.01
# The query `sample` gives each draw a chain of its own, within the first two limits. Marginals use the third number.
FEWEST_CHAINS, MOST_CHAINS, MARGINAL_CHAINS = 4, 32, 8
# The first half of the burn-in cools a chain through so many temperatures. In the second half its labels are counted so
# many times, for the test of agreement.
_COOLING_STAGES, _CHECKS = 10, 25
# Table entries that a chain may read in search of a start that breaks no hard constraint.
_START_EFFORT = 2 * 10**7


class Chains:
    """Gibbs samplers for each chosen sample, with one uint64 seed a sample.

    `start` is a possible configuration, or the proof that there is none. Once `draws` has run to its end, `agree`
    says for each sample whether the chains met each label of each variable about equally often.
    """

    def __init__(self, task: Task, chosen: Array, beta: float, seeds: Array) -> None:
        task.require_single_moves(chosen, FOR_SOFT_MINIMA["gibbs"])
        self._task, self._chosen, self._beta, self._seeds = task, chosen, beta, seeds
        self._sweeper, self._burn_in = task.sweeper(chosen), round(BURN_IN * (task.options.iterations or SWEEPS))
        self.start, self.agree = minimum.possible_start(task, chosen), np.zeros_like(chosen)

    def draws(self, count: int, gap: int, chains: int) -> Iterator[Array]:
        """Yields `count` configurations, a chain at a time, with `gap` sweeps before each. The array is reused."""
        structure, is_scattered = self._task.structure, self._chosen.copy()
        # Over the chains: the sum of each label's frequency, and of its square.
        sums, squares = np.zeros((2, structure.value_starts[-1]))
        streams = [np.random.SeedSequence(seed).generate_state(chains, np.uint64) for seed in self._seeds.tolist()]
        for number, seeds in enumerate(np.column_stack(streams)):
            labels, has_own_start = self._scattered(seeds)
            is_scattered &= has_own_start
            checks = self._cool(seeds, labels)
            first_draw = len(checks)
            checks += [checks[-1] + gap * (n + 1) for n in range(len(range(number, count, chains)))]
            visits = np.zeros(len(sums), np.int32)
            for n in range(1, len(checks)):
                self._sweep(self._beta, seeds, range(checks[n - 1], checks[n]), labels)
                visits[structure.value_starts[:-1] + labels] += 1
                if n >= first_draw:
                    yield labels
            frequencies = visits / max(len(checks) - 1, 1)
            sums += frequencies
            squares += frequencies**2
        between, within = (squares - sums**2 / chains) / max(chains - 1, 1), (sums - squares) / chains
        segment_ids = np.repeat(structure.segment_ids, structure.counts)
        self.agree = is_scattered & chains_agree(between, within, chains, segment_ids, structure.samples)

    def _sweep(
        self, betas: Array | float, seeds: Array, sweeps: range, labels: Array, penalty: float = math.inf
    ) -> None:
        """Runs the sweeps with these numbers on `labels`, in place. A broken hard constraint costs `penalty`."""
        each = np.ones(len(seeds))
        self._sweeper.gibbs(self._chosen, betas * each, penalty * each, seeds, sweeps, labels)

    def _scattered(self, seeds: Array) -> tuple[Array, Array]:
        """Random labels that break no hard constraint; and the samples that did not have to take those of `start`."""
        labels, is_lost = self.start.labels.copy(), np.zeros_like(self._chosen)
        self._sweep(NEAR_ZERO_BETA, seeds, range(1), labels, penalty=0)
        if (constrained := self._chosen & self._sweeper.facts.has_inf).any():
            is_lost = constrained & (self._sweeper.satisfy(constrained, _START_EFFORT, labels) != Search.FOUND)
            np.copyto(labels, self.start.labels, where=is_lost[self._task.structure.segment_ids])
        return labels, ~is_lost

    def _cool(self, seeds: Array, labels: Array) -> list[int]:
        """Anneals `labels` in place, since a sudden drop to beta would freeze the start's defects in.

        Returns the number of the next sweep, and then those at which to count the labels in the rest of the burn-in.
        """
        hot = np.minimum(minimum.melting_beta(self._task.structure) / self._sweeper.facts.scale, self._beta)
        cooled = 1 + self._burn_in // 2
        ends = np.linspace(1, cooled, _COOLING_STAGES + 1).astype(int).tolist()
        for stage, betas in enumerate(np.geomspace(hot, self._beta, _COOLING_STAGES)):
            self._sweep(betas, seeds, range(ends[stage], ends[stage + 1]), labels)
        return sorted(set(np.linspace(cooled, 1 + self._burn_in, _CHECKS + 1).astype(int).tolist()))
