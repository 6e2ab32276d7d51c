"""Each output element's energies given the labels of all the others, which pseudo-likelihood needs.

An element's *local* energies are its unary ones plus the *fields* of its couplings, one matrix product each. Latents
must be independent given the outputs, and are summed out anew for each value of each element. Such arrays are
[samples, chains, values, elements]. A *cotangent* is a gradient for one.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.dense.couplings import Coupling
from ebmdsl.inference.dense.energy import DenseGradient
from ebmdsl.inference.dense.task import Task
from ebmdsl.inference.dense.wiring import Group

_CHUNK_ENTRIES = 1 << 18  # of the latents' energies, under each change of one element of some samples


def has_conditionals(task: Task) -> bool:
    """Whether `Conditioned` serves a task that holds the labels fixed."""
    energy, outputs = task.energy, [variable for variable in task.wiring.variables if variable.is_output]
    if any(task.is_free[:, variable.positions].any() for variable in outputs) or (energy.offsets == np.inf).any():
        return False
    if not task.unary:
        return True
    return bool(task.is_independent.all() and not energy.forbids_pairs and not task.is_impossible.any())


class Conditioned:
    """`energies` holds, for each output, [elements of all samples, values]."""

    def __init__(self, task: Task, beta: float) -> None:
        self._task, variables = task, task.wiring.variables
        self._outputs = {number: variable for number, variable in enumerate(variables) if variable.is_output}
        sums = (_LatentSum(task, output, latent, beta) for output in self._outputs for latent in task.unary)
        self._sums = [each for each in sums if each.couplings]
        self.energies = {}
        for number, variable in self._outputs.items():
            local = task.clamped.local(Group(number, None), task.energy.unary[number])
            local = sum((each.energies() for each in self._sums if each.output == number), local)
            rows = np.broadcast_to(local[:, 0].transpose(0, 2, 1), (task.energy.samples, *local.shape[:1:-1]))
            self.energies[variable.name] = rows.reshape(-1, variable.width)

    def add_gradient(self, cotangents: Mapping[str, Array], gradient: DenseGradient) -> None:
        """Adds the gradient, given one for each of `energies` whose rows add up to 0."""
        for number, variable in self._outputs.items():
            cotangent = (
                cotangents[variable.name].reshape(-1, 1, variable.elements, variable.width).transpose(0, 1, 3, 2)
            )
            gradient.add_local(self._task.clamped.beliefs, number, cotangent)
            for each in (each for each in self._sums if each.output == number):
                each.add_gradient(cotangent, gradient)


class _LatentSum:
    """The free energy of one latent variable, with one element of one output at each of its values."""

    def __init__(self, task: Task, output: int, latent: int, beta: float) -> None:
        self._task, self.output, self._latent, self._beta = task, output, latent, beta
        self.couplings = [each for each in task.energy.couplings if {*each.variables} == {output, latent}]

    def _axes(self, coupling: Coupling) -> tuple[int, ...]:
        """From a coupling's tables to [samples, the output's value, its element, the latent's value, its element]."""
        return (0, 3, 1, 4, 2) if coupling.variables[0] == self.output else (0, 4, 2, 3, 1)

    def _tables(self) -> Array:
        first, *others = (coupling.tables().transpose(self._axes(coupling)) for coupling in self.couplings)
        return as_array(sum(others, first).copy())

    def _chunks(self, tables: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Some samples, their tables and labels, and the latent's energies with each element of the output left out.

        Those have the output's elements in place of chains.
        """
        task, size = self._task, max(_CHUNK_ENTRIES // tables[0, 0].size, 1)
        local = task.clamped.local(Group(self._latent, None), task.unary[self._latent])
        for start in range(0, task.energy.samples, size):
            check_cancelled()
            rows = slice(start, start + size)
            own, labels = tables[rows] if len(tables) > 1 else tables, task.clamped.complete(True)[self.output][rows]
            labels = labels[:, 0, :, :, None, None]
            yield rows, own, labels, local[rows] - sum(labels[:, n] * own[:, n] for n in range(own.shape[1]))

    def energies(self) -> Array:
        """The result as the output's local energies, less a constant for each element."""
        tables, energy = self._tables(), self._task.energy
        found = energy.zeros((energy.samples, 1, *tables.shape[1:3]))
        for rows, own, _, without in self._chunks(tables):
            minima = [energy.kernels.soft_minima(without + own[:, n], self._beta)[0] for n in range(own.shape[1])]
            for value in range(1, len(minima)):
                found[rows, 0, value] = (minima[value] - minima[0]).sum((2, 3))
        return found

    def add_gradient(self, cotangent: Array, gradient: DenseGradient) -> None:
        """Adds the gradient, given one for the result of `energies`."""
        tables, energy = self._tables(), self._task.energy
        of_tables, of_local = ops.zeros(tables, tables.shape), energy.zeros((energy.samples, 1, *tables.shape[3:]))
        for rows, own, labels, without in self._chunks(tables):
            values = range(own.shape[1])
            shares = [energy.kernels.soft_minima(without + own[:, n], self._beta)[1] for n in values]
            for value, share in enumerate(shares):
                share *= cotangent[rows, 0, value, :, None, None]
            of_without = sum(shares[1:], shares[0])
            of_local[rows, 0] = of_without.sum(1)
            for value, share in enumerate(shares):
                share = share - labels[:, value] * of_without
                of_tables[rows if len(tables) > 1 else slice(None), value] += share if len(tables) > 1 else share.sum(0)
        gradient.add_local(self._task.clamped.beliefs, self._latent, of_local)
        for coupling in self.couplings:
            in_order = of_tables.transpose(tuple(np.argsort(self._axes(coupling)).tolist()))
            gradient.of_matrix(coupling)[...] += coupling.from_tables(
                in_order.sum(0)[None] if coupling.is_shared else in_order
            )
