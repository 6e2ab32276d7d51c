"""Beliefs about a dense model's variables, with the fields that follow from them.

*Beliefs* are the probabilities of each element's values, which for a configuration are 0 or 1. A *field* is the energy
that a coupling gives each value of each element, under the beliefs of its other variable. An element's *local* energies
are its unary ones plus its fields. All are arrays [samples, chains, values, elements]. A *group* is some elements that
no coupling joins.
"""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.arrays import module_of, to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.dense.couplings import Coupling
from ebmdsl.inference.dense.energy import DenseEnergy
from ebmdsl.inference.dense.wiring import Group


class State:
    """Beliefs for each variable. None stands for zeros, which leave a variable out of the energy and the fields."""

    def __init__(self, energy: DenseEnergy, beliefs: Sequence[Array | None]) -> None:
        self.energy, self.beliefs = energy, list(beliefs)
        self._fields: dict[tuple[Coupling, int], Array] = {}  # by coupling and side
        self._owned: set[int] = set()  # the variables whose beliefs nothing else refers to

    @staticmethod
    def of(energy: DenseEnergy, labels: Array) -> "State":
        """One chain for each sample, at the host's `labels` [samples, elements]. A negative label gives zeros."""
        beliefs: list[Array | None] = []
        for variable in energy.wiring.variables:
            own = labels[:, None, variable.positions]
            beliefs.append(energy.kernels.one_hot(energy.batch.place(own), variable.width) if own.max() >= 0 else None)
        return State(energy, beliefs)

    def copy(self) -> "State":
        """A state that can change without changing this one."""
        other = State(self.energy, self.complete(allows_none=True))
        other._fields = dict(self._fields)
        return other

    def complete(self, allows_none: bool = False) -> list[Array]:
        """The beliefs of all variables, in arrays that later updates leave alone."""
        assert allows_none or all(array is not None for array in self.beliefs)
        self._owned.clear()
        return list(self.beliefs)  # type: ignore[arg-type]

    def update(self, group: Group, beliefs: Array) -> None:
        """Replaces the beliefs of a group."""
        number, whole = group.variable, self.beliefs[group.variable]
        if group.elements is None:
            self.beliefs[number] = beliefs
            self._owned.discard(number)
        else:
            assert whole is not None
            if number not in self._owned:
                whole = self.beliefs[number] = whole.astype(whole.dtype)  # unlike `copy`, it keeps the layout
                self._owned.add(number)
            whole[..., to_device(whole, group.elements)] = beliefs
        self._fields = {key: f for key, f in self._fields.items() if key[0].variables[1 - key[1]] != number}

    def local(self, group: Group, unary: Array) -> Array:
        """The group's local energies, given the unary ones of its whole variable."""
        total = part_of(unary, group)
        for coupling in self.energy.couplings:
            for side in coupling.sides:
                source = self.beliefs[coupling.variables[1 - side]]
                if coupling.variables[side] != group.variable or source is None:
                    continue
                if coupling.is_symmetric and group.elements is not None:
                    total = coupling.field(side, source, group.elements) + total
                else:
                    total = part_of(self._field(coupling, side, source), group) + total
        return total

    def _field(self, coupling: Coupling, side: int, source: Array) -> Array:
        if (coupling, side) not in self._fields:
            self._fields[coupling, side] = coupling.field(side, source)
        return self._fields[coupling, side]

    def energies(self) -> Array:
        """The mean energy of each chain, without the constant: float64 [samples, chains] on the host."""
        pairs = zip(self.beliefs, self.energy.unary, strict=True)
        means = [self.energy.kernels.means(unary, beliefs) for beliefs, unary in pairs if beliefs is not None]
        for coupling in self.energy.couplings:
            side = 0 if (coupling, 0) in self._fields else 1
            target, source = (self.beliefs[coupling.variables[n]] for n in (side, 1 - side))
            if target is not None and source is not None:
                means.append(
                    self.energy.kernels.means(self._field(coupling, side, source), target) / (1 + coupling.is_symmetric)
                )
        return sum(means, np.zeros((self.energy.samples, 1)))

    def labels(self) -> Array:
        """The labels of a configuration, as int32 [samples, chains, elements] on the host."""
        complete = self.complete()
        labels = np.empty((*complete[0].shape[:2], self.energy.wiring.size), np.int32)
        for variable, beliefs in zip(self.energy.wiring.variables, complete, strict=True):
            values = module_of(beliefs).arange(variable.width).astype(beliefs.dtype)
            labels[..., variable.positions] = to_host(beliefs[:, :, 1] if variable.width == 2 else values @ beliefs)
        return labels


def part_of(array: Array, group: Group) -> Array:
    """The group's part of an array whose last axis has the elements of its variable."""
    return array if group.elements is None else array[..., to_device(array, group.elements)]
