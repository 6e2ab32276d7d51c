"""`SequentialKernels` in Python, which take the steps of bounds.h, search.h and metropolis.h. Those explain them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_argmin, soft_minimum, uniform
from ebmdsl.inference.graph.counts.diagrams import Diagrams, Layers
from ebmdsl.inference.graph.counts.interface import SEARCH_EFFORT, Chain, Dual, SequentialKernels
from ebmdsl.inference.graph.kernels.interface import Search

_FOCUS, _EXCURSION_WORK = 0.75, 4  # as in metropolis.h


class _Layer(NamedTuple):
    number: int
    nodes: slice
    labels: slice  # in an array with a number for each label of each layer
    targets: Array  # [nodes, labels]
    edges: Array  # their numbers


def _layers_by_variable(g: Layers, d: Diagrams) -> list[list[_Layer]]:
    found: list[list[_Layer]] = [[] for _ in range(g.variable_count)]
    for n, v in enumerate(g.variables.tolist()):
        nodes, labels = slice(*d.node_starts[n : n + 2]), slice(*g.label_starts[n : n + 2])
        edges = np.arange(*d.edge_starts[n : n + 2]).reshape(-1, labels.stop - labels.start)
        found[v].append(_Layer(n, nodes, labels, d.targets[edges], edges))
    return found


def _excess(dual: Dual, layer: _Layer, divisor: float) -> tuple[Array, Array]:
    """For each edge, its regret; and that plus what comes before its node. Both are inf where it cannot be taken."""
    after = dual.after[layer.nodes, None]
    regrets = (
        dual.shares[layer.labels] + dual.after[layer.targets] - np.where(after < np.inf, after, -np.inf)
    ) / divisor
    return regrets, dual.before[layer.nodes, None] + regrets


def _marginals(dual: Dual, layer: _Layer, temperature: float) -> Array:
    divisor, beta = (temperature * dual.weights[layer.number], 1) if temperature else (1, math.inf)
    regrets, joint = _excess(dual, layer, divisor)
    marginals = soft_minimum(np.vstack([joint, np.full(joint.shape[1], np.inf)]), beta, 0)
    total, taken = soft_minimum(marginals, beta, 0), joint < np.inf
    dual.entropies[layer.number] = np.exp(total - joint[taken]) @ regrets[taken] if temperature else 0
    return np.asarray((marginals - np.nan_to_num(total, posinf=0)) * divisor)


class ReferenceSequentialKernels(SequentialKernels):
    """For machines with no C compiler, and for the tests."""

    def ascend(
        self, layers: Layers, diagrams: Diagrams, dual: Dual, temperature: float, is_backward: bool, matches: bool
    ) -> None:
        firsts, lasts = layers.by_factor[layers.slot_starts[:-1]], layers.by_factor[layers.slot_starts[1:] - 1]
        starts, ends = (set(each.tolist()) for each in ((lasts, firsts) if is_backward else (firsts, lasts)))
        if not is_backward:
            dual.before[:], dual.before[diagrams.node_starts[firsts]] = np.inf, 0
        for v, own in list(enumerate(_layers_by_variable(layers, diagrams)))[:: -1 if is_backward else 1]:
            check_cancelled()
            marginals = [_marginals(dual, layer, temperature) for layer in own if matches]
            if marginals:
                dual.beliefs[slice(*layers.value_starts[v : v + 2])] = beliefs = np.sum(marginals, 0)
            onward, inward = (sum(layer.number not in each for layer in own) for each in (ends, starts))
            chains = max(onward, inward, 1)
            for layer, marginal in zip(own, marginals, strict=False):
                part = (1 - onward / chains) / (len(own) - onward) if layer.number in ends else 1 / chains
                part, possible = dual.weights[layer.number] if temperature else part, beliefs < np.inf
                shares = dual.shares[layer.labels]
                shares[possible], shares[~possible] = (
                    shares[possible] + part * beliefs[possible] - marginal[possible],
                    np.inf,
                )
            for layer in own:
                own_temperature = temperature * dual.weights[layer.number]
                if is_backward:
                    paths = dual.shares[layer.labels] + dual.after[layer.targets]
                    dual.after[layer.nodes] = soft_minimum(paths, 1 / own_temperature if temperature else math.inf, 1)
                else:
                    targets, negated = (
                        np.unique(layer.targets, return_inverse=True),
                        -_excess(dual, layer, own_temperature or 1)[1],
                    )
                    sums = np.full(len(targets[0]), -np.inf)
                    (np.logaddexp if temperature else np.maximum).at(sums, targets[1].reshape(-1), negated.reshape(-1))
                    dual.before[targets[0]] = -sums

    def mean_field(
        self, layers: Layers, diagrams: Diagrams, energies: Array, beta: float, probabilities: Array, after: Array
    ) -> None:
        by_variable, reach = _layers_by_variable(layers, diagrams), np.zeros(len(after))
        values = [slice(*ends) for ends in itertools.pairwise(layers.value_starts)]
        reach[diagrams.node_starts[layers.by_factor[layers.slot_starts[:-1]]]] = 1
        for own, at in zip(by_variable, values, strict=True) if beta else ():
            check_cancelled()
            reached = [(reach[each.nodes][mask := reach[each.nodes] > 0], each.targets[mask]) for each in own]
            expected = energies[at] + sum((chances[:, None] * after[targets]).sum(0) for chances, targets in reached)
            if expected.min() < np.inf:
                probabilities[at] = soft_argmin(expected, beta, 0)
            for chances, targets in reached:
                masses = np.maximum(np.outer(chances, probabilities[at]), np.finfo(float).tiny)
                np.add.at(reach, targets, masses * (probabilities[at] > 0))
        for own, at in list(zip(by_variable, values, strict=True))[::-1]:
            for layer in own:
                taken = probabilities[at] > 0
                after[layer.nodes] = (after[layer.targets[:, taken]] * probabilities[at][taken]).sum(1)

    def search(
        self, layers: Layers, diagrams: Diagrams, energies: Array, costs: Array, dual: Dual | None, labels: Array
    ) -> Search:
        return _Backtracking(layers, diagrams, energies).run(costs, dual, labels)

    def metropolis(self, layers: Layers, energies: Array, chain: Chain, seed: int, steps: int, is_tuning: bool) -> None:
        walker, numbers = _Walker(layers, energies, chain), (uniform(seed, counter) for counter in itertools.count())
        for _ in range(steps):
            check_cancelled()
            proposals = walker.step(numbers)
            if is_tuning:
                chain.penalty[0] = max(chain.penalty[0] + 0.5 * (proposals - 1 - _EXCURSION_WORK) / chain.longest, 0)


class _Backtracking:
    """The trail has an edge as its number, and a value as its variable and label."""

    def __init__(self, g: Layers, d: Diagrams, energies: Array) -> None:
        self._layers, self._value_starts = _layers_by_variable(g, d), g.value_starts
        self._domains = [set(range(count)) for count in np.diff(g.value_starts).tolist()]
        self._trail: list[int | tuple[int, int]] = []
        self._is_cut, self._counted, self._emptied, self._effort = np.zeros(len(d.targets), bool), 0, -1, SEARCH_EFFORT
        self._into: list[list[int]] = [[] for _ in range(d.sink + 1)]
        self._out_of: list[list[int]] = [[] for _ in range(d.sink + 1)]
        self._edges: list[tuple[int, int, int, int, int]] = []  # node, target, label of a layer, variable and label
        for v, own in enumerate(self._layers):
            for layer in own:
                for (row, k), target in np.ndenumerate(layer.targets):
                    self._into[target].append(len(self._edges))
                    self._out_of[layer.nodes.start + row].append(len(self._edges))
                    self._edges.append((layer.nodes.start + row, target, layer.labels.start + k, v, k))
        self._outs, self._ins, self._supports = ([0] * n for n in (d.sink, d.sink + 1, len(g.increments)))
        for edge in range(len(self._edges)):
            self._count(edge, 1)
        for v, (first, end) in enumerate(itertools.pairwise(g.value_starts)):
            for k in np.flatnonzero(energies[first:end] == np.inf).tolist():
                self._remove(v, k)
        for node in [*(d.node_starts[-1] + np.flatnonzero(energies[d.entries] == np.inf)), d.sink]:
            self._cut(self._into[node][::-1])

    def _cut(self, edges: list[int]) -> None:
        self._trail += [edge for edge in edges if not self._is_cut[edge]]
        self._is_cut[edges] = True

    def _remove(self, v: int, k: int) -> None:
        if k in self._domains[v]:
            self._domains[v].remove(k)
            self._trail.append((v, k))
            self._emptied = self._emptied if self._domains[v] else v
            for layer in self._layers[v]:
                self._cut(layer.edges[:, k].tolist())

    def _count(self, edge: int, change: int) -> None:
        for counts, place in zip((self._outs, self._ins, self._supports), self._edges[edge], strict=False):
            counts[place] += change

    def _make_consistent(self) -> bool:
        while self._counted < len(self._trail) and self._emptied < 0:
            edge, self._counted, self._effort = self._trail[self._counted], self._counted + 1, self._effort - 1
            if isinstance(edge, int):
                self._count(edge, -1)
                node, target, label, v, k = self._edges[edge]
                if not self._supports[label]:
                    self._remove(v, k)
                if not self._outs[node]:
                    self._cut(self._into[node][::-1])
                if not self._ins[target]:
                    self._cut(self._out_of[target])
        return self._emptied < 0

    def _undo(self, length: int) -> None:
        while len(self._trail) > length:
            if isinstance(gone := self._trail.pop(), tuple):
                self._domains[gone[0]].add(gone[1])
            else:
                self._is_cut[gone] = False
                self._count(gone, int(len(self._trail) < self._counted))
        self._counted, self._emptied = length, -1

    def _preferred(self, v: int, costs: Array, dual: Dual | None) -> int:
        own = costs[slice(*self._value_starts[v : v + 2])].copy()
        for layer in self._layers[v]:
            if dual:
                after = dual.after[layer.nodes, None]
                excess = dual.after[layer.targets] - np.where(after < np.inf, after, -np.inf)
                own += dual.shares[layer.labels] + np.where(self._is_cut[layer.edges], np.inf, excess).min(0)
        return min(sorted(self._domains[v]), key=own.__getitem__)

    def run(self, costs: Array, dual: Dual | None, labels: Array) -> Search:
        choices, dead_ends = list[tuple[int, int, int]](), np.zeros(len(labels), np.int64)
        while self._effort > 0:
            check_cancelled()
            if not self._make_consistent():
                if not choices:
                    return Search.NONE_EXISTS
                v, label, length = choices.pop()
                np.add.at(dead_ends, [self._emptied, v], 1)
                self._undo(length)
                self._remove(v, label)
                continue
            sizes, has_failed = np.array(list(map(len, self._domains))), dead_ends.any()
            self._effort -= len(labels) // 8 if has_failed else 0
            if (sizes == 1).all():
                labels[:] = list(map(min, self._domains))
                return Search.FOUND
            v = int(np.where(sizes > 1, sizes / (1 + dead_ends) if has_failed else 0, np.inf).argmin())
            choices.append((v, label := self._preferred(v, costs, dual), len(self._trail)))
            for k in sorted(self._domains[v] - {label}):
                self._remove(v, k)
        return Search.GAVE_UP


class _Total(NamedTuple):
    plain: int
    remainder: int
    distance: int = 0
    energy: float = 0


class _Walker:
    def __init__(self, g: Layers, energies: Array, chain: Chain) -> None:
        self._g, self._energies, self._chain, self._broken = g, energies, chain, list[int]()
        self._arities, self._largest = np.diff(g.slot_starts), np.ones(g.factor_count, np.int64)
        np.maximum.at(self._largest, g.factors[ops.segment_ids(np.diff(g.label_starts))], g.increments)
        self._totals = [_Total(0, 0)] * g.factor_count
        for layer, increment in enumerate(g.increments[g.label_starts[:-1] + chain.labels[g.variables]]):
            self._totals[g.factors[layer]] = self._added(layer, increment)

    def _added(self, layer: int, change: int) -> _Total:
        g, factor = self._g, self._g.factors[layer]
        (plain, remainder), modulus = self._totals[factor][:2], g.moduli[layer]
        plain, remainder = (plain, (remainder + change) % modulus) if modulus else (plain + change, remainder)
        table, at = self._energies[g.table_at[factor] :][: g.spans[factor]], plain + remainder
        gap = int(abs(np.flatnonzero(table < np.inf) - at).min())
        energy = min(table[place] for place in (at - gap, at + gap) if 0 <= place < len(table))
        return _Total(plain, remainder, -(-gap // self._largest[factor]), energy)

    def _proposed(self, v: int, label: int) -> dict[int, _Total]:
        g, old = self._g, self._chain.labels[v]
        layers = ((layer, g.increments[g.label_starts[layer] :]) for layer in range(*g.starts[v : v + 2]))
        return {g.factors[layer]: self._added(layer, row[label] - row[old]) for layer, row in layers}

    def _accept(self, v: int, label: int) -> None:
        for factor, total in self._proposed(v, label).items():
            if total.distance and not self._totals[factor].distance:
                self._broken.append(factor)
            if self._totals[factor].distance and not total.distance:
                self._broken[self._broken.index(factor)] = self._broken[-1]
                self._broken.pop()
            self._totals[factor] = total
        self._chain.labels[v] = label

    def _log_weight(self, totals: dict[int, _Total]) -> float:
        """Of a state that differs from the present in one variable's factors, times its chance of proposing that."""
        chain, broken = self._chain, [factor for factor, total in totals.items() if total.distance]
        count, chance = len({*self._broken} - totals.keys()) + len(broken), 1 / self._g.variable_count
        chance = (1 - _FOCUS) * chance + _FOCUS * (1 / self._arities[broken]).sum() / count if count else chance
        return math.log(chance) - float(
            sum(chain.beta * t.energy + chain.penalty[0] * t.distance for t in totals.values())
        )

    def step(self, numbers: Iterator[float]) -> int:
        """Returns the number of proposals."""
        g, chain, changes = self._g, self._chain, list[tuple[int, int]]()
        for proposals in range(1, chain.longest + 1):
            v = int(next(numbers) * g.variable_count)
            if self._broken and next(numbers) < _FOCUS:
                factor = self._broken[int(next(numbers) * len(self._broken))]
                v = g.variables[g.by_factor[g.slot_starts[factor] + int(next(numbers) * self._arities[factor])]]
            unary, old = self._energies[slice(*g.value_starts[v : v + 2])], int(chain.labels[v])
            label = (old + 1 + int(next(numbers) * (len(unary) - 1))) % len(unary)
            if label != old and unary[label] < np.inf:
                proposed = self._proposed(v, label)
                gain = self._log_weight(proposed) - self._log_weight({f: self._totals[f] for f in proposed})
                if next(numbers) * (1 + math.exp(min(chain.beta * (unary[label] - unary[old]) - gain, 700))) < 1:
                    changes.append((v, old))
                    self._accept(v, label)
            if not self._broken:
                return proposals
        for v, old in reversed(changes):
            self._accept(v, old)
        return chain.longest
