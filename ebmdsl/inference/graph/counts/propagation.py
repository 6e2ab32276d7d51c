"""Loopy belief propagation on samples that share a `CountGraph`: its settings, and the answers that it leads to.

Each sample has a row of energies. A *code* is a graph of binary variables whose factors are all functions of a parity.
It is *hard* if each forbids one parity, and a *codeword* breaks none. *Masses* are a value's gradient for a row of
energies.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import loopy
from ebmdsl.inference.graph.counts import estimates, ordered_statistics
from ebmdsl.inference.graph.counts.count_graph import CountGraph, Parities
from ebmdsl.inference.graph.counts.interface import Propagate, Propagated, Settings
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

# Around cycles min-sum overstates its messages. Scaling them down (Chen and Fossorier 2002) decodes far more words.
MIN_SUM_SCALE = 0.8
_CERTAIN_LOGIT = 20  # beyond it, a bit's probability is 0 or 1 to nine digits


@dataclass
class Solved:
    """An outcome whose labels are [samples, variables]. `masses` takes whether those of the tables are wanted too."""

    outcome: Outcome
    masses: Callable[[bool], Array]
    beliefs: Array | None = None  # as `Propagated` has them, if messages were passed


@dataclass(frozen=True, eq=False)
class Samples:
    """Some samples of one graph."""

    graph: CountGraph
    energies: Array

    def __getitem__(self, chosen: Array) -> "Samples":
        return self if chosen.all() else Samples(self.graph, self.energies[chosen])

    def keeping(self, is_kept: Array) -> "Samples":
        """With inf for the values that are not marked, which are [samples, the first values of a row]."""
        energies = self.energies.copy()
        energies[:, : is_kept.shape[1]][~is_kept] = np.inf
        return Samples(self.graph, energies)

    @functools.cached_property
    def _parities(self) -> Parities | None:
        """None unless it is a code."""
        parities = self.graph.parities
        if parities is None or not np.array_equal(*(self.energies.take(e, 1) for e in parities.equal.T)):
            return None
        return parities if (self._of_parities(parities).min(1) < np.inf).all() else None

    def _of_parities(self, parities: Parities) -> Array:
        """[samples, even or odd, distinct tables]."""
        return self.energies.take(parities.distinct.T, 1)

    @functools.cached_property
    def is_hard_code(self) -> bool:
        """Whether every factor forbids one parity of its bits."""
        return self._parities is not None and bool((self._of_parities(self._parities).max(1) == np.inf).all())

    def floor(self, sample: int) -> float:
        """The sum of the least entry of each table, and of each variable's least unary energy."""
        graph, energies = self.graph, np.append(self.energies[sample], np.inf)
        starts = np.concatenate([graph.value_starts[:-1], graph.table_at, graph.constants])
        lengths = np.concatenate([graph.counts, graph.spans[graph.slot_starts[1:] - 1], np.ones_like(graph.constants)])
        return float(np.minimum.reduceat(energies, np.column_stack([starts, starts + lengths]).reshape(-1))[::2].sum())

    def scored(self, labels: Array) -> Solved:
        """The exact energies of these labels of the declared variables."""
        labels = estimates.completed(self.graph, labels)
        return self.with_labels(Outcome.exactly(estimates.energies_of(self.graph, self.energies, labels), labels))

    def with_labels(self, outcome: Outcome, beliefs: Array | None = None) -> Solved:
        """An outcome whose values are the energies of its labels, with their gradient."""
        return Solved(outcome, lambda has_tables: estimates.masses_of(self.graph, outcome.labels), beliefs)

    def _settings(self, options: Inference, beta: float) -> Settings:
        if self.graph.is_forest:
            return Settings(beta, 1)
        settings = Settings(
            beta,
            options.iterations or loopy.ITERATIONS,
            loopy.TOLERANCE if options.tolerance is None else options.tolerance,
            damping=loopy.LATER_DAMPING if options.damping is None else options.damping,
            undamped=loopy.UNDAMPED_ITERATIONS if options.damping is None else 0,
            is_parallel=options.schedule == "parallel",
        )
        if not self.is_hard_code:
            return settings
        scale = MIN_SUM_SCALE if beta == math.inf else 1
        return dataclasses.replace(settings, certainty=_CERTAIN_LOGIT / beta, scale=scale)

    def _units(self, beta: float) -> Array:
        """In which changes of messages are measured: the temperature, or for minima a typical unary range."""
        starts = self.graph.value_starts[: self.graph.declared + 1]
        if beta < math.inf or self.is_hard_code or len(starts) == 1:
            return np.full(len(self.energies), 1 / beta)
        unary = self.energies[:, : starts[-1]]
        least = np.minimum.reduceat(unary, starts[:-1], 1)
        most = np.maximum.reduceat(np.where(unary < np.inf, unary, -np.inf), starts[:-1], 1)
        ranges = np.maximum(most - least, 0).mean(1, np.float64)
        return np.where(ranges > 0, ranges, 1.0)

    def propagate(self, kernel: Propagate, options: Inference, beta: float) -> Solved:
        """Min-sum for beta = inf, and otherwise sum-product with Bethe's free energy. Both are exact on a forest."""
        settings = self._settings(options, beta)
        is_decoding = beta == math.inf and settings.certainty >= 0
        run = kernel(
            self.graph, self.energies, self._parities is not None, settings, self._units(beta), not is_decoding
        )
        outcome = Outcome.unknown(len(self.energies), estimates.completed(self.graph, run.labels))
        outcome.converged = run.converged
        if is_decoding:
            self._finish_decoding(outcome, run, options.polish)
            return self.with_labels(outcome, run.beliefs)
        if beta == math.inf:
            self._finish_min_sum(outcome, run)
            return self.with_labels(outcome, run.beliefs)
        beliefs = self._beliefs(run, slice(None), beta)
        outcome.values = beliefs.free_energies()
        outcome.settle((outcome.values == np.inf) | self.graph.is_forest)
        return Solved(outcome, beliefs.masses, run.beliefs)

    def exact_beliefs(self, kernel: Propagate, beta: float) -> estimates.Beliefs:
        """Those of a forest, after sum-product."""
        run = kernel(self.graph, self.energies, False, Settings(beta, 1), self._units(beta), True)
        return self._beliefs(run, slice(None), beta)

    def codeword_near(self, sample: int, beliefs: Array) -> Array | None:
        """For a hard code: labels that keep the most reliable of these beliefs, or None if there is no codeword."""
        assert self._parities is not None
        (zeros, ones), even = beliefs.reshape(-1, 2).T, self.energies[sample, self._parities.entries[:, 0]]
        labels = (ones < zeros).astype(np.int32)
        return ordered_statistics.nearby_codeword(self.graph, even == np.inf, labels, abs(ones - zeros))

    def _beliefs(self, run: Propagated, rows: Array | slice, beta: float) -> estimates.Beliefs:
        assert run.messages is not None
        return estimates.Beliefs(self.graph, self.energies[rows], run.beliefs[rows], run.messages[rows], beta)

    def _finish_min_sum(self, outcome: Outcome, run: Propagated) -> None:
        """Each variable's best label may not fit the others', if there are ties. Then they are chosen together."""
        graph, labels = self.graph, outcome.labels
        outcome.values = estimates.energies_of(graph, self.energies, labels)
        if (doubtful := (outcome.values == np.inf) | graph.is_forest).any():
            labels[doubtful] = self._beliefs(run, doubtful, math.inf).decoded()
            outcome.values[doubtful] = estimates.energies_of(graph, self.energies[doubtful], labels[doubtful])
        outcome.settle(np.full(len(labels), graph.is_forest))

    def _finish_decoding(self, outcome: Outcome, run: Propagated, repairs: bool) -> None:
        graph, parities, labels, is_codeword = self.graph, self._parities, outcome.labels, run.converged.copy()
        assert parities is not None
        if graph.definitions:  # only auxiliary labels may have been wrong
            is_codeword |= estimates.energies_of(graph, self.energies, labels) < np.inf
        repairs = repairs and len(graph.table_at) <= ordered_statistics.MOST_CHECKS
        for sample in np.flatnonzero(~is_codeword & repairs).tolist():
            found = self.codeword_near(sample, run.beliefs[sample])
            is_codeword[sample], outcome.exact[sample] = found is not None, found is None
            labels[sample] = labels[sample] if found is None else found
        # All codewords read the same energies from the checks, so the bound takes those and each bit's least.
        checks = self._of_parities(parities).min(1).astype(np.float64) @ parities.repeats
        checks += self.energies[:, graph.constants].sum(1, np.float64)
        zeros, ones = (self.energies[:, label : 2 * len(graph.counts) : 2] for label in (0, 1))
        outcome.bounds = np.minimum(zeros, ones).sum(1, np.float64) + checks
        outcome.values = np.where(is_codeword, np.where(labels, ones, zeros).sum(1, np.float64) + checks, np.inf)
        for sample in np.flatnonzero(outcome.values == np.inf).tolist():
            outcome.exact[sample] |= (run.beliefs[sample].reshape(-1, 2) == np.inf).all(1).any()
        outcome.settle(outcome.exact | (outcome.values <= outcome.bounds))
