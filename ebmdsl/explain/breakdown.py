"""Splitting one configuration's energy by factor, by instance and by parameter entry.

A *rule* is a `factor` or `forbid` statement, which the compiler splits into *terms* of one scope each. An *instance* is
one iteration of a term's loops. A term's *table* holds its energy for all values of its variables: either for each
instance, or once for all to share, perhaps with a weight for each. A *block* is a batch of samples that are solved
together.
"""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.layout import Instances, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import Gradient, ParameterValues


class EnergyBreakdown:
    """The contributions to the energy of a minimum.

    The gradient of a minimum with respect to a table is the indicator of the entries that its configuration reads. So
    one backward pass finds the contributions, whatever the algorithm.
    """

    def __init__(self, problem: Problem, outcome: Outcome) -> None:
        """`outcome` is a minimum of the problem, which has had no backward pass yet."""
        self._layout, self._labels = problem.layout, outcome.labels
        problem.backward(outcome, np.ones(len(outcome.values)))
        self._cotangents = list(problem.table_gradients())  # each set of tables, with the minimum's gradients for them

    def _terms(self) -> list[tuple[Instances, Table, Table]]:
        """Each term's instances, with its table and the indicator of the entries that were read."""
        found = []
        for part, cotangents in self._cotangents:
            indicators = map(to_host, cotangents)
            for instances, table in zip(part.terms, part.tables, strict=True):
                weights = None if table.weights is None else to_host(table.weights)
                indicator = Table(next(indicators), None if weights is None else next(indicators))
                found.append((instances, Table(to_host(table.values), weights), indicator))
        return found

    def by_rule(self) -> dict[str, float]:
        """The total energy of each rule."""
        totals: dict[str, float] = collections.defaultdict(float)
        for instances, table, indicators in self._terms():
            totals[instances.term.rule] += float(ops.times(indicators.values, table.values).sum(dtype=np.float64))
        return dict(totals)

    def by_instance(self) -> list[tuple[Instances, Array]]:
        """The energy of each instance of each term. Instances that share a table over a long sum get their mean."""
        found = []
        for instances, table, indicators in self._terms():
            count, energies = len(instances.samples), ops.times(indicators.values, table.values)
            if not instances.term.shared:
                energies = energies.sum(tuple(range(1, energies.ndim)))
            elif table.weights is not None:
                energies = ops.times(table.weights, indicators.weights)
            elif instances.sums or not instances.elements:
                energies = np.full(count, energies.sum() / max(count, 1))
            else:
                slots = range(len(instances.elements))
                energies = table.values[tuple(self._labels[self._layout.positions_of(instances, n)] for n in slots)]
            found.append((instances, energies))
        return found

    def by_entry(self, point: ParameterValues) -> Array:
        """Each parameter entry times its gradient, which is its contribution where the energy is linear in it."""
        gradient = Gradient(point)
        for part, cotangents in self._cotangents:
            part.backward(gradient, *cotangents)
        return to_host(ops.times(gradient.vector(), point.vector()))


def labelled_with(block: Block, outcome: Outcome) -> Block:
    """The block with the outcome's outputs as its labels, so that a clamped minimum gives their best latents."""
    data = block.batch.data
    columns, sizes = dict(data.columns), dict(data.sizes)
    for field in block.program.schema.with_role("output"):
        if field.is_sequence:
            listed = outcome.lists[field.name]
            columns[field.name], sizes[str(field.shape[0])] = listed.items[:, 0].astype(np.int64), listed.counts
        elif field.kind == "real":
            columns[field.name] = to_host(outcome.reals[field.name]).reshape(columns[field.name].shape)
        else:
            labels = outcome.labels.take(block.layout.positions[field.name])
            columns[field.name] = labels.astype(np.int64).reshape(columns[field.name].shape)
    data = data.resized(columns, sizes, {})
    return Block(block.plan, dataclasses.replace(block.batch, data=data))


def instance_energies(problem: Problem, outcome: Outcome) -> Sequence[tuple[Instances, Array]]:
    """The energy of each instance of each term, in the configuration of a minimum."""
    return EnergyBreakdown(problem, outcome).by_instance()
