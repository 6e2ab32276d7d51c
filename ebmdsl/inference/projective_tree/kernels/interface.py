"""The protocol that the kernels for projective trees follow on each back end."""

from typing import Protocol

from ebmdsl.backends.interface import Array
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.trees import TreeKernels


class EisnerKernels(TreeKernels, Protocol):
    """The kernels of any tree, and one for draws."""

    def draw(self, matrices: Matrices, is_multiroot: bool, seeds: Array) -> Array:
        """The heads [count, rows] of random trees at beta = 1, for the uint64 `seeds` [samples, count].

        Each sample must have a tree. All back ends draw the same ones, but for rounding.
        """
