"""The C kernels for projective trees: the entry points in eisner.h."""

import functools

import numpy as np

from ebmdsl.backends.c_calls import INT64, Function, In, Out
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.native import SENTENCES, NativeTreeKernels, declare_best
from ebmdsl.inference.projective_tree.kernels.interface import EisnerKernels

_BEST = declare_best("ebm_eisner_best")
_DRAWS = Function("ebm_eisner_draws", sentences=SENTENCES, count=INT64, seeds=In(np.uint64), heads=Out(np.int64))


@functools.cache
def eisner_source() -> str:
    """The C of all the kernels."""
    return specialised(FLOAT64, "inference/projective_tree/kernels/eisner.h")


class NativeEisnerKernels(NativeTreeKernels, EisnerKernels):
    """One sentence in each SIMD lane."""

    def __init__(self) -> None:
        super().__init__(eisner_source, _BEST)

    def draw(self, matrices: Matrices, is_multiroot: bool, seeds: Array) -> Array:
        heads = np.zeros((seeds.shape[1], len(matrices.energies)), np.int64)
        self.library.call(_DRAWS, self.packed(matrices, is_multiroot), len(heads), seeds, heads)
        return heads
