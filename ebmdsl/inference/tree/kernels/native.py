"""The C kernels for trees whose arcs may cross: the entry points in chu_liu_edmonds.h and matrix_tree.h."""

import functools

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.arc_factored.native import NativeTreeKernels, declare_best

_BEST = declare_best("ebm_tree_best")


@functools.cache
def tree_source() -> str:
    """The C of all the kernels."""
    return specialised(FLOAT64, "inference/tree/kernels/chu_liu_edmonds.h", "inference/tree/kernels/matrix_tree.h")


def native_kernels() -> NativeTreeKernels:
    """The kernels, none of which is built yet."""
    return NativeTreeKernels(tree_source, _BEST)
