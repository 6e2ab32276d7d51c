"""How large each sample's lattice is, and what the numbers of its states mean.

A lattice has a state for each setting and each point of its axes. A *setting* gives a value to each of the model's
variables, which keep it all along a path. A lattice has *steps* if its arcs are the same at each position of the first
axis. That axis is then left out of the states' numbers, which start at FIRST_STATE and are row-major over the variables
and the other axes.
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.errors import DataError
from ebmdsl.program.lattice import FIRST_STATE, Lattice

# Roughly what a state costs, with its arcs, where there are no steps to share them.
_BYTES_WITHOUT_STEPS = 16


def unravelled(numbers: Array, lengths: Sequence[Array]) -> list[Array]:
    """`np.unravel_index`, where each number has a shape of its own: `lengths` has an array like `numbers` for each
    axis.
    """
    places = []
    for length in reversed(lengths):
        numbers, place = np.divmod(numbers, np.maximum(length, 1))
        places.append(place)
    return places[::-1]


class Measure:
    """The sizes of a batch's lattices. Each attribute has a number for each sample, or is a list of such arrays."""

    def __init__(self, lattice: Lattice, batch: Batch) -> None:
        self._lattice, self._batch, ones = lattice, batch, np.ones(batch.count, np.int64)
        lengths, cut = lattice.measure(batch)[0], len(lattice.variables)
        self.variables, self.axes = lengths[:cut], lengths[cut : cut + len(lattice.axes)]  # the length of each
        self.widths = lengths[cut + len(lattice.axes) :]  # of each table: its entries, at one step if it `moves`
        self.steps = ones * self.axes[0] if lattice.has_steps else ones
        self.settings = math.prod(self.variables, start=ones)  # how many there are
        self.places = math.prod(self.axes[lattice.has_steps :], start=ones)  # the states for each setting, at one step
        # The entries of each table. One that `moves` has a row for each step.
        self.sizes = [
            width * self.steps if table.moves else width
            for table, width in zip(lattice.tables, self.widths, strict=True)
        ]
        states = math.prod([*self.variables, *self.axes[lattice.has_steps :]], start=ones.astype(float))
        if (is_too_large := np.max([states, sum(self.widths, ones)], 0) >= 2**31 - 64).any():
            sample = int(is_too_large.argmax())
            raise DataError(f"{batch.data.where(sample)}: lattice '{lattice.name}' has too many states or arcs to hold")

    def bytes(self, machine_states: int = 1) -> Array:
        """Each sample's memory for tables and a pass, as if every state met so many states of the machines."""
        lattice, itemsize = self._lattice, self._batch.dtype.itemsize
        cells = self.steps * self.settings * self.places * float(machine_states)
        entries = sum(size for size, table in zip(self.sizes, lattice.tables, strict=True) if not table.shared)
        return np.asarray(entries * itemsize + cells * (itemsize if lattice.has_steps else _BYTES_WITHOUT_STEPS))

    def firsts(self, table: int) -> Array:
        """[samples]: where each one's entries start in this table."""
        return np.zeros_like(self.steps) if self._lattice.tables[table].shared else ops.firsts(self.sizes[table])

    def setting_of(self, samples: Array, states: Array) -> Array:
        """The setting of the variables that each of these states belongs to."""
        return np.asarray((states - FIRST_STATE) // np.maximum(self.places[samples], 1))

    def values_of(self, samples: Array, settings: Array) -> list[Array]:
        """The value of each variable in these settings."""
        return unravelled(settings, [length[samples] for length in self.variables])

    def coordinates(self, samples: Array, states: Array, steps: Array) -> Array:
        """[states, axes]; all -1 for the start and the end, which are none of the lattice's own."""
        has_steps = self._lattice.has_steps
        places = unravelled(states - FIRST_STATE, [length[samples] for length in self.axes[has_steps:]])
        return np.where(states[:, None] < FIRST_STATE, -1, np.column_stack([*[steps] * has_steps, *places]))
