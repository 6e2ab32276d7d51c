"""Bucket elimination in NumPy and float64, a sample at a time.

A bucket combines its *inputs* (unary energies, factors and its children's messages) and eliminates its variable. That
leaves a message over its *separator*. Tables hold energies, so a *product* adds them. A variable that is split into
mini-buckets has several *pieces*. A *mass* is a marginal probability times the sample's weight.

Every table has a first axis of *layers*. There is one, or two if the question has `avoided` labels: layer 0 for the
configurations that agree with those labels so far, and layer 1 for those that have differed. The answer is in the last.
"""

import math
import time
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import random_label, soft_argmin, soft_minimum, uniform
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Question
from ebmdsl.inference.graph.kernels.reference_order import Bucket


def add_masses(graphs: Graphs, gradient: GraphGradient, factor: int, masses: Array) -> None:
    """Adds `masses`, the weighted marginals of a factor's entries, to the gradients of its table and its weight."""
    if gradient.has_tables:
        entries, masses = graphs.entries(factor), masses.reshape(-1)
        gradient.energies[entries] += masses * (1 if graphs.weights is None else graphs.weights[factor])
        if gradient.weights is not None:
            gradient.weights[factor] += masses[masses != 0] @ graphs.energies[entries][masses != 0]


class JunctionTree:
    """One sample's messages, from the leaves to the root. `value` is the soft minimum, or NaN past the deadline.

    Variables and factors are numbered from the sample's first.
    """

    def __init__(self, graphs: Graphs, question: Question, sample: int, beta: float, deadline: float) -> None:
        structure, plan = graphs.structure, question.plans[sample]
        assert plan is not None
        self._graphs, self._question, self._beta = graphs, question, beta
        self._first, self._first_factor = int(structure.starts[sample]), int(structure.factor_starts[sample])
        self.variables = slice(self._first, structure.starts[sample + 1])
        self._fixed, self._counts = question.fixed[self.variables], structure.counts[self.variables]
        self._buckets: Sequence[Bucket] = plan.buckets
        self._messages: list[Array] = []
        self._found_inputs: dict[int, list[tuple[Sequence[int | None], Array]]] = {}
        self.value = math.nan
        for bucket in self._buckets:
            check_cancelled()
            if time.monotonic() > deadline:
                return
            self._messages.append(soft_minimum(self._products(bucket)[-1], self._beta_of(bucket), 1))
        self.value = self._messages[-1][-1] + graphs.energies[self._fixed_entries()].sum(dtype=np.float64)

    def _fixed_entries(self) -> Array:
        """The indices in the graphs' energies of the clamped variables' unary energies."""
        held = np.flatnonzero(self._fixed >= 0)
        return np.asarray(self._graphs.structure.value_starts[self._first + held] + self._fixed[held])

    def _beta_of(self, bucket: Bucket) -> float:
        """A variable in n pieces is summed n times at n times beta, which by Hoelder's inequality gives a bound."""
        minimised = self._question.minimised
        is_minimised = minimised is not None and (bucket.variable is None or minimised[self._first + bucket.variable])
        return math.inf if is_minimised else self._beta * bucket.pieces

    def _scope(self, factor: int) -> tuple[list[int], tuple[int | slice, ...]]:
        """A factor's free variables, and the index of the part of its table that agrees with the fixed ones."""
        scope = [v - self._first for v in self._graphs.structure.scope(self._first_factor + factor)]
        part = tuple(slice(None) if self._fixed[v] < 0 else int(self._fixed[v]) for v in scope)
        return [v for v in scope if self._fixed[v] < 0], part

    def _inputs(self, bucket: Bucket) -> list[tuple[Sequence[int | None], Array]]:
        """The variable's unary energies, the factors and the messages, each with its axes."""
        if id(bucket) not in self._found_inputs:
            self._found_inputs[id(bucket)] = self._find_inputs(bucket)
        return self._found_inputs[id(bucket)]

    def _find_inputs(self, bucket: Bucket) -> list[tuple[Sequence[int | None], Array]]:
        layers, unary, differs = self._question.layers, np.zeros(1), np.zeros(1, bool)
        if bucket.variable is not None:
            entries, avoided = self._graphs.unary_entries(self._first + bucket.variable), self._question.avoided
            unary = self._graphs.energies[entries].astype(float) / bucket.pieces
            differs = np.zeros(len(unary), bool) if avoided is None else ~avoided[entries]
        inputs: list[tuple[Sequence[int | None], Array]] = [
            ([bucket.variable], np.where([differs, ~differs], np.inf, unary)[:layers])
        ]
        for factor in bucket.factors:
            scope, part = self._scope(factor)
            table = self._graphs.table(self._first_factor + factor)[part]
            inputs.append((scope, table[None] if layers == 1 else np.stack([table, np.full_like(table, np.inf)])))
        return inputs + [(self._buckets[child].separator, self._messages[child]) for child in bucket.children]

    def _products(self, bucket: Bucket) -> list[Array]:
        """The product up to each input, over [layer, the variable, the separator]."""
        first, *rest = (_lined_up(bucket, *each) for each in self._inputs(bucket))
        products = [np.broadcast_to(first, (*first.shape[:2], *self._counts[list(bucket.separator)]))]
        for table in rest:
            product = np.add(products[-1], table, order="C")
            if len(table) == 2:
                product[1] = soft_minimum(_ways_to_differ(products[-1], table), self._beta_of(bucket), 0)
            products.append(product)
        return products

    def add_marginals(self, weight: float, gradient: GraphGradient) -> None:
        """The pass from the root to the leaves: adds all marginals, times `weight`, to the gradient."""
        gradient.energies[self._fixed_entries()] += weight
        masses = {len(self._buckets) - 1: weight * np.eye(self._question.layers)[-1]}
        for number, bucket in reversed(list(enumerate(self._buckets))):
            check_cancelled()
            (unary, *found) = self._share_among_inputs(bucket, masses.pop(number))
            if bucket.variable is not None:
                gradient.energies[self._graphs.unary_entries(self._first + bucket.variable)] += (
                    unary.sum(0) / bucket.pieces
                )
            for factor, mass in zip(bucket.factors, found, strict=False):
                table_mass = np.zeros_like(self._graphs.table(self._first_factor + factor))
                table_mass[self._scope(factor)[1]] = mass[0]
                add_masses(self._graphs, gradient, self._first_factor + factor, table_mass)
            masses |= zip(bucket.children, found[len(bucket.factors) :], strict=True)

    def _share_among_inputs(self, bucket: Bucket, mass: Array) -> list[Array]:
        """The masses of each input's entries, given `mass` [layer, the separator] for those of the message."""
        inputs, products = self._inputs(bucket), self._products(bucket)
        mass = mass[:, None] * soft_argmin(products.pop(), self._beta_of(bucket), 1)
        found = []
        for scope, table in inputs[:0:-1]:
            input_mass, before = mass, products.pop()
            if len(table) == 2:
                ways = mass[1] * soft_argmin(
                    _ways_to_differ(before, _lined_up(bucket, scope, table)), self._beta_of(bucket), 0
                )
                input_mass = np.stack([mass[0] + ways[1], ways[0] + ways[2]])
                mass = np.stack([mass[0] + ways[0], ways[1] + ways[2]])
            found.append(_summed_to(bucket, scope, input_mass))
        return [_summed_to(bucket, inputs[0][0], mass), *reversed(found)]

    def trace_back(self, seed: int | None = None) -> Array:
        """Each variable's best label given those eliminated after it; or, with a seed, a random one."""
        labels = np.maximum(self._fixed, 0)
        if self._question.layers == 2:  # the marginals of a minimum mark one configuration
            marks = GraphGradient.zeros(self._graphs, has_tables=False)
            self.add_marginals(1, marks)
            return np.array(
                [marks.energies[self._graphs.unary_entries(self._first + v)].argmax() for v in range(len(labels))]
            )
        number = len(self._buckets) - 1
        while number:
            check_cancelled()
            variable, pieces = self._buckets[number - 1].variable, self._buckets[number - 1].pieces
            assert variable is not None
            energies = np.zeros(self._counts[variable])
            for piece in self._buckets[number - pieces : number]:
                for scope, table in self._inputs(piece):
                    energies += table[0][tuple(slice(None) if v == variable else labels[v] for v in scope)]
            is_random = seed is not None
            labels[variable] = (
                random_label(energies, self._beta, uniform(seed or 0, variable)) if is_random else energies.argmin()
            )
            number -= pieces
        return np.asarray(labels)


def _ways_to_differ(a: Array, b: Array) -> Array:
    """The energies of the three ways for a product to have differed: in `b` alone, in `a` alone, and in both."""
    return np.stack([a[0] + b[1], a[1] + b[0], a[1] + b[1]])


def _places(bucket: Bucket, scope: Sequence[int | None]) -> list[int]:
    """Where the axes of a table over [layer, scope] lie among the bucket's: [layer, the variable, the separator]."""
    return [0, *(1 + [bucket.variable, *bucket.separator].index(v) for v in scope)]


def _lined_up(bucket: Bucket, scope: Sequence[int | None], table: Array) -> Array:
    """The table, transposed and reshaped to broadcast along the bucket's axes."""
    places = _places(bucket, scope)
    shape = [1] * (2 + len(bucket.separator))
    for place, length in zip(places, table.shape, strict=True):
        shape[place] = length
    return table.transpose(sorted(range(table.ndim), key=places.__getitem__)).reshape(shape)


def _summed_to(bucket: Bucket, scope: Sequence[int | None], mass: Array) -> Array:
    """The reverse of `_lined_up`: sums masses over the bucket's axes down to [layer, scope]."""
    places = _places(bucket, scope)
    for axis in range(mass.ndim):  # the outermost first, since NumPy is slow along short inner axes
        if axis not in places:
            mass = mass.sum(axis, keepdims=True)
    others = [axis for axis in range(mass.ndim) if axis not in places]
    return mass.transpose(places + others).reshape([mass.shape[place] for place in places])
