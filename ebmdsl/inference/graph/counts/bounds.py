"""Bounds on one sample's soft minimum, and the search that they guide, from the decision diagrams of its factors.

The lower bound is a dual decomposition. Each variable's unary energies are split into *shares*, one for each of its
factors, and each factor is then solved alone. Moving energy among the shares until the factors agree raises the bound
(Lange and Swoboda 2021). For a free energy each variable's temperature is split too, by *weights* that sum to 1, which
keeps it a bound by Hoelder's inequality (Liu and Ihler 2011). The upper bound is mean field.
"""

import math

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.semiring import soft_minimum
from ebmdsl.inference.graph.counts.count_graph import CountGraph
from ebmdsl.inference.graph.counts.diagrams import Diagrams, layers_of
from ebmdsl.inference.graph.counts.interface import Dual, SequentialKernels
from ebmdsl.inference.graph.counts.reference import by_variable
from ebmdsl.inference.graph.kernels.interface import Search

# A weight falls by this many e-folds for each nat of its layer's entropy, but not below a share of an even one.
_WEIGHT_STEP, _LEAST_WEIGHT = 1.0, 0.02


class Decomposition:
    """One sample's factors, each with its shares. For beta = inf it bounds the minimum."""

    def __init__(
        self, graph: CountGraph, diagrams: Diagrams, energies: Array, kernels: SequentialKernels, beta: float
    ) -> None:
        self._graph, self._diagrams, self._kernels, self._beta = graph, diagrams, kernels, beta
        self._layers = layers = layers_of(graph)
        self._energies = energies = energies.astype(np.float64)
        self._roots = diagrams.node_starts[layers.by_factor[layers.slot_starts[:-1]]]
        self._unary, self._constant = energies[: graph.value_starts[-1]], energies[graph.constants].sum()
        degrees, counts = np.diff(layers.starts), np.diff(layers.label_starts)
        self._even = 1 / degrees[layers.variables]
        self._alone = soft_minimum(by_variable(graph, self._unary[:, None])[degrees == 0], beta, 1).sum()
        self._costs = np.where(degrees.repeat(graph.counts) == 0, self._unary, 0)
        shares = self._unary[graph.value_starts[layers.variables].repeat(counts) + ops.ordinals(counts)]
        rows = np.zeros(len(counts)), np.zeros(diagrams.sink + 1), self._terminals(), self._unary.copy()
        self._dual, self._is_fresh = Dual(shares * self._even.repeat(counts), self._even.copy(), *rows), True

    def _terminals(self) -> Array:
        """A number for each node, of which only those of the terminals and the sink are set."""
        return np.concatenate(
            [np.zeros(self._diagrams.node_starts[-1]), self._energies[self._diagrams.entries], [np.inf]]
        )

    @property
    def beliefs(self) -> Array:
        """For each value, roughly how much the least energy rises if it is taken; inf only if it is impossible."""
        return self._dual.beliefs

    def ascend(self) -> float:
        """One iteration. Returns a lower bound, which allows for rounding, and may be below the last."""
        dual, temperature = self._dual, 1 / self._beta
        arguments = self._layers, self._diagrams, dual, temperature
        if self._is_fresh:
            self._kernels.ascend(*arguments, is_backward=True, matches=False)
            self._is_fresh = False
        self._kernels.ascend(*arguments, is_backward=False, matches=True)
        if temperature:
            weights = np.maximum(dual.weights * np.exp(-_WEIGHT_STEP * dual.entropies), _LEAST_WEIGHT * self._even)
            dual.weights[:] = weights / np.bincount(self._layers.variables, weights)[self._layers.variables]
        self._kernels.ascend(*arguments, is_backward=True, matches=not temperature)
        parts = dual.after[self._roots]
        if (bound := parts.sum() + self._alone + self._constant) == np.inf:
            return math.inf
        return float(
            bound - 64 * np.finfo(float).eps * (abs(parts).sum() + abs(dual.shares[dual.shares < np.inf]).sum())
        )

    def search(self, costs: Array | None = None) -> tuple[Search, Array]:
        """Backtracking for allowed labels. It first tries the values of least cost, or those that the shares favour."""
        labels = np.zeros(len(self._graph.counts), np.int32)
        costs, dual = (self._costs, self._dual) if costs is None else (costs.astype(np.float64), None)
        return self._kernels.search(self._layers, self._diagrams, self._energies, costs, dual, labels), labels

    def mean_field(self, probabilities: Array, sweeps: int, tolerance: float) -> float:
        """An upper bound on the free energy, from a start with these probabilities of the values."""
        probabilities, after, best = probabilities.astype(np.float64), self._terminals(), math.inf
        for beta in (0, *[self._beta] * sweeps):
            before = probabilities.copy()
            self._kernels.mean_field(self._layers, self._diagrams, self._energies, beta, probabilities, after)
            masses = probabilities[taken := probabilities > 0]
            of_variables = (masses * (self._unary[taken] + np.log(masses) / self._beta)).sum()
            best = min(best, of_variables + after[self._roots].sum() + self._constant)
            if beta and abs(probabilities - before).max(initial=0) <= tolerance:
                break
        return best
