"""The kernels for trees whose arcs may cross, and the choice of NumPy or C. The CUDA back end uses its host's."""

import functools
from typing import Any

import numpy as np

from ebmdsl.inference.arc_factored.trees import TreeKernels


@functools.cache
def tree_kernels(backend: str) -> TreeKernels:
    """The kernels of the back end "c" or "numpy"."""
    if backend == "c":
        from ebmdsl.inference.tree.kernels.native import native_kernels

        return native_kernels()
    from ebmdsl.inference.tree.kernels.reference import ReferenceTreeKernels

    return ReferenceTreeKernels()


def kernel_sources(backend: str, dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the C of the kernels, which is the same for any dtype and size. There is no CUDA."""
    from ebmdsl.inference.tree.kernels.native import tree_source

    return {} if backend == "cuda" else {"tree.c": tree_source()}
