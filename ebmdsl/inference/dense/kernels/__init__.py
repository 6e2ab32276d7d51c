"""The array operations of dense models, and the choice of NumPy, CuPy or C for them."""

from typing import Any

import numpy as np

from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.dense.kernels.reference import DenseKernels


@per_backend
def dense_kernels(backend: Kernels) -> DenseKernels:
    """The operations for this back end and its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.dense.kernels.native import NativeDenseKernels

        return NativeDenseKernels(backend)
    return DenseKernels(backend)


def kernel_sources(backend: str, dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the C of the kernels, for any number of labels. There is no CUDA, since CuPy's operations serve."""
    from ebmdsl.inference.dense.kernels.native import dense_source

    return {} if backend == "cuda" else {"dense.c": dense_source(dtype)}
