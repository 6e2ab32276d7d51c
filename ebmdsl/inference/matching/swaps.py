"""Approximate draws of a large matching, by a Metropolis chain of swaps."""

from __future__ import annotations  # or they would import numpy.random

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import unnormalised_probabilities

SWEEPS = 100


def chain_draws(energies: Array, start: Array, count: int, sweeps: int, random: np.random.Generator) -> Array:
    """The columns [count, items] after some sweeps of each of `count` chains from the matching `start`, at beta = 1.

    Each item in turn proposes a column by its own energies, and whichever item has that column would get its old one.
    So only the change in the other item's energy decides.
    """
    totals, energy_of, drawn = unnormalised_probabilities(energies, 1, 1).cumsum(1), energies.item, []
    for _ in range(count):
        columns, holders = start.tolist(), {column: item for item, column in enumerate(start.tolist())}
        proposals = np.array([row.searchsorted((1 - random.random(sweeps)) * row[-1]) for row in totals])
        for proposed in proposals.T:
            check_cancelled()
            allowances = random.exponential(size=len(columns)).tolist()
            for item, new in enumerate(proposed.tolist()):
                old, other = columns[item], holders.get(new)
                if other is None:
                    del holders[old]
                elif energy_of(other, old) - energy_of(other, new) < allowances[item]:
                    columns[other], holders[old] = old, other
                else:
                    continue
                columns[item], holders[new] = new, item
        drawn.append(columns)
    return np.array(drawn)
