"""What one configuration's energy is made of: factors, their instances, and the parameters' entries."""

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


class Anatomy:
    """A minimum's gradient for a table marks the entries that its configuration reads, whatever the plan."""

    def __init__(self, problem: Problem, outcome: Outcome) -> None:
        """`outcome` is a minimum of the problem, which has had no backward pass yet."""
        self._layout, self._labels = problem.layout, outcome.labels
        problem.backward(outcome, np.ones(len(outcome.values)))
        self._seeds = list(problem.table_gradients())

    def _terms(self) -> list[tuple[Instances, Table, Table]]:
        """Each term with its table and the marks."""
        found = []
        for part, seeds in self._seeds:
            marks = map(to_host, seeds)
            for instances, table in zip(part.terms, part.tables, strict=True):
                weights = None if table.weights is None else to_host(table.weights)
                own = Table(next(marks), None if weights is None else next(marks))
                found.append((instances, Table(to_host(table.values), weights), own))
        return found

    def by_rule(self) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for instances, table, marks in self._terms():
            totals[instances.term.rule] += float(ops.times(marks.values, table.values).sum(dtype=np.float64))
        return dict(totals)

    def by_instance(self) -> list[tuple[Instances, Array]]:
        """Instances that share a table over a long sum get their mean."""
        found = []
        for instances, table, marks in self._terms():
            count, energies = len(instances.samples), ops.times(marks.values, table.values)
            if not instances.term.shared:
                energies = energies.sum(tuple(range(1, energies.ndim)))
            elif table.weights is not None:
                energies = ops.times(table.weights, marks.weights)
            elif instances.sums or not instances.elements:
                energies = np.full(count, energies.sum() / max(count, 1))
            else:
                slots = range(len(instances.elements))
                energies = table.values[tuple(self._labels[self._layout.positions_of(instances, n)] for n in slots)]
            found.append((instances, energies))
        return found

    def by_entry(self, point: ParameterValues) -> Array:
        """Each entry of the parameters times the energy's slope along it: its share, where the energy is linear."""
        gradient = Gradient(point)
        for part, seeds in self._seeds:
            part.backward(gradient, *seeds)
        return to_host(ops.times(gradient.vector(), point.vector()))


def labelled_with(block: Block, outcome: Outcome) -> Block:
    """The block with the outcome's outputs as its labels. Its minimum over truth has the best latents for them."""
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
    data = dataclasses.replace(data, columns=columns, sizes=sizes, _starts={})
    return Block(block.program, dataclasses.replace(block.batch, data=data))


def instance_energies(problem: Problem, outcome: Outcome) -> Sequence[tuple[Instances, Array]]:
    return Anatomy(problem, outcome).by_instance()
