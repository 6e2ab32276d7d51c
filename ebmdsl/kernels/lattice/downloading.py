"""A host's lattice kernels, for tables that are on a device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.kernels.lattice.interface import LatticeKernels, LatticePass, Lattices, Paths


def _fetched(lattices: Lattices) -> Lattices:
    return dataclasses.replace(lattices, energies=to_host(lattices.energies))


def _each_fetched(*arrays: Array | None) -> list[Any]:
    return [None if array is None else to_host(array) for array in arrays]


class DownloadingLatticeKernels:
    def __init__(self, host: LatticeKernels, place: Callable[[Any], Array]) -> None:
        self._host, self._place = host, place
        self.compose, self.order = host.compose, host.order

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        found = self._host.forward(_fetched(lattices), beta, differentiable)

        def backward(weights: Array, gradient: Array) -> None:
            found.backward(weights, own := np.zeros(gradient.shape, gradient.dtype))
            gradient += self._place(own)

        return dataclasses.replace(found, backward=backward)

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        return self._host.best(_fetched(lattices), count, marks, groups, marks_have_steps)

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        return self._host.sample(_fetched(lattices), beta, count, seeds)

    def distances(self, rows: Array, columns: Array, scales: Array | None, blocks: Array) -> Array:
        rows, columns, scales = _each_fetched(rows, columns, scales)
        return self._place(self._host.distances(rows, columns, scales, blocks))

    def distances_backward(
        self, seed: Array, rows: Array, columns: Array, scales: Array | None, blocks: Array, operand: int
    ) -> Array:
        seed, rows, columns, scales = _each_fetched(seed, rows, columns, scales)
        return self._place(self._host.distances_backward(seed, rows, columns, scales, blocks, operand))
