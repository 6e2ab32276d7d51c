"""The array operations of dense models, and the choice of NumPy, CuPy or C for them."""

from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.dense.kernels.reference import DenseKernels


@per_backend
def dense_kernels(backend: Kernels) -> DenseKernels:
    """The operations for this back end and its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.dense.kernels.native import NativeDenseKernels

        return NativeDenseKernels(backend)
    return DenseKernels(backend)
