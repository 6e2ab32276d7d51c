"""Changing one sample's labels, in plain Python: single moves, expansion by a minimum cut, and backtracking."""

import collections
import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import random_label, uniform_by_byte
from ebmdsl.inference.graph.kernels.interface import Search
from ebmdsl.inference.graph.kernels.reference_sample import PENALTY, Sample

_SOURCE, _SINK = -1, -2
_MOST_DESCENT_SWEEPS = 100
# What checking one factor takes from a search's effort: about the steps that C makes in the same time.
_SLOWNESS = 1000

_Capacities = dict[int, dict[int, float]]  # the residual capacity of each arc, by its tail and its head


def _local_energies(sample: Sample, v: int, labels: Array, penalty: float) -> Array:
    """The energy of each label of `v`, given the others. A factor's inf is `penalty` above its worst finite entry."""
    rows = (np.minimum(factor.row(v, labels), factor.finite.max() + penalty) for factor in sample.factors_of[v])
    return sum(rows, sample.unary[v])


def gibbs_sweep(sample: Sample, beta: float, penalty: float, seed: int, sweep: int, labels: Array) -> float:
    """Draws each label again, in place, with the same random numbers as the C. Returns the change of the energy."""
    change = 0.0
    for v, rank in sample.rank.items():
        check_cancelled()
        energies, old = _local_energies(sample, v, labels, penalty), labels[v]
        if energies.min() < np.inf:
            labels[v] = random_label(energies, beta, uniform_by_byte(seed, sweep * len(sample.rank) + rank))
            change += float(energies[labels[v]] - energies[old])
    return change


def descend(sample: Sample, labels: Array) -> None:
    """Iterated conditional modes: gives each variable its best label, in place, until none moves."""
    for _ in range(_MOST_DESCENT_SWEEPS):
        has_moved = False
        for v in sample.rank:
            check_cancelled()
            energies = _local_energies(sample, v, labels, PENALTY)
            if energies.min() < energies[labels[v]]:
                labels[v], has_moved = energies.argmin(), True
        if not has_moved:
            return


def expand(sample: Sample, alpha: int, only_exact: bool, labels: Array) -> bool:
    """One alpha-expansion move, in place. Returns whether all pairs were submodular, so that the move is optimal.

    A variable on the sink's side of the minimum cut takes alpha. With `only_exact`, only an optimal move is made.
    """
    choices = {v: [labels[v], alpha if alpha < len(unary) else labels[v]] for v, unary in sample.unary.items()}
    unaries = {v: unary - (unary.min() if unary.min() < np.inf else 0) for v, unary in sample.unary.items()}
    ranges = [*(unary[unary < np.inf].sum() for unary in unaries.values()), *(np.ptp(f.finite) for f in sample.factors)]
    huge = 2 * (1 + sum(ranges))  # it stands for inf
    # For each variable, the cost of taking alpha less that of keeping its label.
    excess = {v: float(np.diff(np.minimum(unaries[v][choices[v]], huge))[0]) for v in unaries}
    capacities: _Capacities = collections.defaultdict(lambda: collections.defaultdict(float))
    is_exact = True
    for factor in sample.factors:
        check_cancelled()
        a, b = factor.scope
        e = np.minimum(factor.table[np.ix_(choices[a], choices[b])], factor.finite.min() + huge)
        slack = (e[0, 1] - e[0, 0]) + (e[1, 0] - e[1, 1])  # `e` is the pair's energy; 0 keeps, and 1 takes alpha
        is_exact &= slack >= 0
        excess[a] += (e[1, 0] - e[0, 0] + e[1, 1] - e[0, 1]) / 2
        excess[b] += (e[0, 1] - e[0, 0] + e[1, 1] - e[1, 0]) / 2
        # Raising the mixed choices makes a pair submodular, and still never makes a move worse.
        capacities[a][b] += max(slack, 0) / 2
        capacities[b][a] += max(slack, 0) / 2
    if is_exact or not only_exact:
        for v, amount in excess.items():
            capacities[_SOURCE][v], capacities[v][_SINK] = max(amount, 0), max(-amount, 0)
            capacities[v][_SOURCE] = capacities[_SINK][v] = 0
        for v in _sink_side(capacities) - {_SINK}:
            labels[v] = choices[v][1]
    return bool(is_exact)


def _sink_side(capacities: _Capacities) -> set[int]:
    """The sink's side of a minimum cut, by Edmonds and Karp's shortest augmenting paths."""
    while True:
        check_cancelled()
        towards_sink, queue = {_SINK: _SINK}, [_SINK]
        for v in queue:
            found = [other for other in capacities[v] if other not in towards_sink and capacities[other][v] > 0]
            towards_sink |= dict.fromkeys(found, v)
            queue += found
        if _SOURCE not in towards_sink:
            return set(towards_sink)
        path, v = [], _SOURCE
        while v != _SINK:
            path.append((v, v := towards_sink[v]))
        amount = min(capacities[a][b] for a, b in path)
        for a, b in path:
            capacities[a][b] -= amount
            capacities[b][a] += amount


def satisfy(sample: Sample, effort: int, labels: Array) -> Search:
    """Backtracking search for labels of finite energy, with arc consistency. It branches on the smallest domain."""
    # Each node of the search has every variable's allowed values, and the variables whose values have just changed.
    stack = [({v: unary < np.inf for v, unary in sample.unary.items()}, list(sample.unary))]
    while stack and effort > 0:
        check_cancelled()
        allowed, changed = stack.pop()
        while changed and allowed[changed[-1]].any():
            check_cancelled()
            for factor in sample.factors_of[changed.pop()]:
                effort -= _SLOWNESS
                possible = math.prod((factor.along(v, allowed[v]) for v in factor.scope), start=factor.table < np.inf)
                for v in factor.scope:
                    if ((supported := np.any(possible, factor.other_axes(v))) != allowed[v]).any():
                        allowed[v] = np.asarray(supported)
                        changed.append(v)
        if changed:
            continue
        undecided = [v for v, values in allowed.items() if values.sum() > 1]
        if not undecided:
            labels[list(allowed)] = [values.argmax() for values in allowed.values()]
            return Search.FOUND
        v = min(undecided, key=lambda v: int(allowed[v].sum()))
        value = labels[v] if allowed[v][labels[v]] else np.where(allowed[v], sample.unary[v], np.inf).argmin()
        only = np.arange(len(allowed[v])) == value
        stack += [(allowed | {v: allowed[v] & ~only}, [v]), (allowed | {v: only}, [v])]
    return Search.GAVE_UP if stack else Search.NONE_EXISTS
