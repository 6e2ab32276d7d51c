"""Minima, runners-up and bounds for samples that share a `CountGraph`, with no running totals.

Belief propagation does what it can for all samples at once. Dual ascent and search then take one sample at a time. An
outcome's labels are [samples, variables], with the auxiliary variables. A *hard code* has only binary variables, and
factors that each forbid one parity.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import LINE_BYTES, Array, Kernels
from ebmdsl.inference.graph import loopy, ranking
from ebmdsl.inference.graph.counts import estimates
from ebmdsl.inference.graph.counts.bounds import Decomposition
from ebmdsl.inference.graph.counts.diagrams import diagrams_of
from ebmdsl.inference.graph.counts.kernels import propagation_kernel, sequential_kernels
from ebmdsl.inference.graph.counts.propagation import Samples, Solved
from ebmdsl.inference.graph.kernels.interface import Search
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_MINIMA, Inference

_ASCENT = "dual ascent with search"
_ASCENT_ITERATIONS, _SEARCH_GAP = 100, 10  # the default limit, and how many lie between two searches
# A bound has stalled once it moves by this share of its whole rise between two searches: for minima, and for the rest.
_STALLED_RISE, _STALLED_SPREAD = 1e-6, 1e-3
_LEAST_MEGABYTES = 64  # a small `memory` rules out elimination, and must leave the methods that replace it
_RERUNS = 8  # for a runner-up, each with another variable made to differ; they fill the SIMD lanes
_MOST_RERUN_ENTRIES = 1 << 24  # in the energies of the reruns that run together


@dataclass(frozen=True)
class Queries:
    """The queries, with these options and on this back end."""

    options: Inference
    backend: Kernels

    @property
    def most_entries(self) -> float:
        """The limit on a sample's messages or diagrams."""
        return max(self.options.megabytes, _LEAST_MEGABYTES) * 2**20 / LINE_BYTES

    def propagate(self, samples: Samples, beta: float) -> Solved:
        """Belief propagation alone."""
        return samples.propagate(propagation_kernel(self.backend), self.options, beta)

    def decomposition(self, samples: Samples, sample: int, beta: float) -> Decomposition | None:
        """That of one sample, or None if its diagrams do not fit in memory."""
        most_edges = int(min(self.most_entries, 2**30))
        energies = samples.energies[sample]
        if (diagrams := diagrams_of(samples.graph, energies, most_edges)) is None:
            return None
        return Decomposition(samples.graph, diagrams, energies, sequential_kernels(self.backend), beta)

    def minimum(self, samples: Samples) -> Solved:
        """Min-sum; then dual ascent and search, unless min-sum was named and found an allowed configuration."""
        solved = self.propagate(samples, math.inf)
        outcome, is_named = solved.outcome, self.options.method == "loopy"
        if not samples.is_hard_code:
            for sample in np.flatnonzero(~outcome.exact & ((outcome.values == np.inf) | (not is_named))).tolist():
                self._improve(samples, sample, solved)
        outcome.credit(~outcome.exact, FOR_MINIMA["loopy"])
        return solved

    def _improve(self, samples: Samples, sample: int, solved: Solved) -> None:
        """Takes turns at ascent and search, until the bound proves the sample's answer or stalls."""
        graph, energies, outcome = samples.graph, samples.energies[sample : sample + 1], solved.outcome
        if (decomposition := self.decomposition(samples, sample, math.inf)) is None:
            return
        assert solved.beliefs is not None
        # With the method "loopy", the option `iterations` is for min-sum alone.
        limit = (self.options.method != "loopy" and self.options.iterations) or _ASCENT_ITERATIONS
        floor, is_integer = samples.floor(sample), (energies == energies.round()).all()
        bounds, result, is_proven = list[float](), Search.FOUND, False
        while not is_proven and len(bounds) < limit:
            bounds += [decomposition.ascend() for _ in range(min(_SEARCH_GAP, limit - len(bounds)))]
            if is_proven := (bound := max(floor, *bounds)) == np.inf:
                break
            if result == Search.FOUND:  # a search that gave up would do so again
                result, labels = decomposition.search()
                energy = estimates.energies_of(graph, energies, labels[None])[0] if result == Search.FOUND else np.inf
                if energy < outcome.values[sample]:
                    outcome.values[sample], outcome.labels[sample] = energy, labels
            # Integers differ by at least 1. Other energies count as equal if their dtype cannot tell them apart.
            allowance = 0.999 if is_integer else 4 * np.finfo(energies.dtype).eps * min(abs(bound), bound - floor)
            is_proven = result == Search.NONE_EXISTS or outcome.values[sample] - bound <= allowance
            if bound - bounds[-_SEARCH_GAP:][0] <= _STALLED_RISE * (bound - bounds[0]):
                break
        is_this = np.arange(len(outcome.values)) == sample
        outcome.bounds[sample], solved.beliefs[sample] = min(bound, outcome.values[sample]), decomposition.beliefs
        outcome.settle(is_this & is_proven)
        outcome.credit(is_this, _ASCENT)

    def wrong(self, samples: Samples, avoided: Array) -> Solved:
        """The best configuration with a value that is not `avoided`. Those marks are [samples, declared values].

        If the best of all has none, some variables are each made to take one: those whose beliefs rise least by that.
        """
        graph, best = samples.graph, self.minimum(samples)
        outcome, starts = best.outcome, graph.value_starts[: graph.declared + 1]
        agrees = np.take_along_axis(avoided, starts[:-1] + outcome.labels[:, : graph.declared], 1).all(1)
        left = np.flatnonzero(agrees & (outcome.values < np.inf))
        assert best.beliefs is not None
        beliefs = best.beliefs[left, : starts[-1]]
        others = np.minimum.reduceat(np.where(avoided[left], np.inf, beliefs), starts[:-1], 1)
        regrets = others - np.nan_to_num(np.minimum.reduceat(beliefs, starts[:-1], 1), posinf=0)
        order, choices = regrets.argsort(1, kind="stable"), np.isfinite(regrets).sum(1)  # the others are impossible
        outcome.values[left], outcome.exact[left] = np.inf, True
        rows, tried, width = np.arange(len(left)), 0, 1 if graph.is_forest else _RERUNS
        while len(rows := rows[(choices[rows] > tried) & (outcome.values[left[rows]] == np.inf)]):
            reruns = np.minimum(choices[rows] - tried, width)
            owners, step = rows.repeat(reruns), max(_MOST_RERUN_ENTRIES // graph.size, 1)
            variables = order[owners, tried + ops.ordinals(reruns)]
            for run in (slice(first, first + step) for first in range(0, len(owners), step)):
                self._rerun(samples, avoided, left[owners[run]], variables[run], outcome)
            tried += width
            has_none = outcome.values[left[rows]] == np.inf
            outcome.exact[left[rows]] &= graph.is_forest | (choices[rows] <= tried) | has_none
            rows = rows[outcome.exact[left[rows]]]  # it goes on only where those reruns were proven impossible
        outcome.settle(outcome.exact)
        outcome.approximations = set() if outcome.exact.all() else {FOR_MINIMA["loopy"], *outcome.approximations}
        return samples.with_labels(outcome)

    def _rerun(self, samples: Samples, avoided: Array, owners: Array, variables: Array, outcome: Outcome) -> None:
        """For each of the samples `owners`, forbids one variable's avoided values. The outcome keeps the best."""
        graph = samples.graph
        is_forbidden = avoided[owners] & (ops.segment_ids(graph.counts[: graph.declared]) == variables[:, None])
        found = self.minimum(Samples(graph, samples.energies[owners]).keeping(~is_forbidden)).outcome
        for rerun, sample in enumerate(owners):
            outcome.exact[sample] &= found.exact[rerun]
            if found.values[rerun] < outcome.values[sample]:
                outcome.values[sample], outcome.labels[sample] = found.values[rerun], found.labels[rerun]
                outcome.converged[sample] = found.converged[rerun]
        outcome.approximations |= found.approximations

    def best(self, samples: Samples, is_output: Array, count: int, latent_beta: float) -> list[Outcome]:
        """As `ranking.best_distinct`, with labels of the declared variables, which `is_output` marks in one sample."""
        graph, rows = samples.graph, len(samples.energies)
        counts = graph.counts[: graph.declared]
        labels, are_outputs = ops.ordinals(counts), is_output.repeat(counts)

        def agreeing(given: Array) -> Array:
            return np.asarray((given[:, : graph.declared].repeat(counts, 1) == labels) | ~are_outputs)

        def summed(part: Samples, joint: Outcome) -> Outcome:
            """The outcome with its latents summed out. Its outputs then need not be the best ones."""
            if latent_beta == math.inf or not (is_possible := joint.values < np.inf).any():
                return joint
            free = self.propagate(part.keeping(agreeing(joint.labels))[is_possible], latent_beta).outcome
            joint.values[is_possible], joint.bounds[is_possible] = free.values, -np.inf
            joint.exact[is_possible] = False
            joint.converged[is_possible] &= free.converged
            joint.credit(is_possible, "comparing a few candidates")
            return joint

        def runners_up(forbidden: Array, chosen: Array, avoided: Array) -> Outcome:
            outcome = Outcome.unknown(rows, np.zeros((rows, len(graph.counts)), np.int32))
            is_kept = np.ones((rows, len(labels)), bool)
            is_kept.flat[forbidden] = False
            if chosen.any():
                part = samples.keeping(is_kept)[chosen]
                found = summed(part, self.wrong(part, agreeing(avoided.reshape(rows, -1)[chosen])).outcome)
                copy_outcome(found, outcome, chosen, chosen)
            return declared(outcome)

        def declared(outcome: Outcome) -> Outcome:
            return dataclasses.replace(outcome, labels=outcome.labels[:, : graph.declared].reshape(-1))

        first = summed(samples, self.minimum(samples).outcome)
        if latent_beta < math.inf:  # the other candidate has each output's most probable label
            held = samples.keeping(agreeing(self.propagate(samples, latent_beta).outcome.labels))
            likeliest = summed(held, self.minimum(held).outcome)
            is_better = likeliest.values < first.values
            first.values[is_better], first.labels[is_better] = likeliest.values[is_better], likeliest.labels[is_better]
        starts, value_starts = graph.declared * np.arange(rows + 1), ops.starts(np.tile(counts, rows))
        return ranking.ranks_after(declared(first), runners_up, starts, value_starts, np.tile(is_output, rows), count)

    def bounds(self, samples: Samples, beta: float) -> Outcome:
        """An outcome whose `bounds` and `values` lie below and above the free energies."""
        graph = samples.graph
        if graph.is_forest:
            return self.propagate(samples, beta).outcome
        outcome = Queries(dataclasses.replace(self.options, method="auto"), self.backend).minimum(samples).outcome
        if beta == math.inf:
            return outcome
        outcome.exact &= outcome.values == np.inf
        # No free energy is further below the minimum than the largest entropy takes it.
        outcome.bounds -= np.log(graph.counts[: graph.declared]).sum() / beta
        for sample in np.flatnonzero(~outcome.exact).tolist():
            if (decomposition := self.decomposition(samples, sample, beta)) is None:
                continue
            lower = [decomposition.ascend()]
            while len(lower) < (self.options.iterations or _ASCENT_ITERATIONS) and lower[-1] < np.inf:
                lower.append(decomposition.ascend())
                if len(lower) > _SEARCH_GAP and np.ptp(lower[-_SEARCH_GAP:]) <= _STALLED_SPREAD * np.ptp(lower):
                    break
            upper, indicators = outcome.values[sample], estimates.masses_of(graph, outcome.labels[sample, None])[0]
            # Uniform probabilities can be a saddle point, or break a hard factor.
            for start in (1 / graph.counts.repeat(graph.counts), indicators[: graph.value_starts[-1]]):
                upper = min(upper, decomposition.mean_field(start, loopy.ITERATIONS, loopy.TOLERANCE))
            outcome.values[sample], outcome.bounds[sample] = upper, min(max(outcome.bounds[sample], *lower), upper)
        return outcome


def copy_outcome(source: Outcome, target: Outcome, samples: Array | slice, positions: Array | slice) -> None:
    """Puts an outcome for some samples in their places in a larger one. `positions` indexes that one's labels."""
    for name in ("values", "bounds", "exact", "converged"):
        getattr(target, name)[samples] = getattr(source, name)
    target.labels[positions] = source.labels.reshape(-1) if isinstance(positions, slice) else source.labels
    target.approximations |= source.approximations
