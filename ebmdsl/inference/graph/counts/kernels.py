"""The choice of NumPy, C or CUDA for the kernels on a `CountGraph`. Each is imported when it is first needed."""

from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.graph.counts.interface import Propagate, SequentialKernels


@per_backend
def propagation_kernel(backend: Kernels) -> Propagate:
    """The kernel of a back end, for its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.graph.counts.native import NativePropagation

        return NativePropagation(backend.dtype)
    if backend.name == "cuda":
        from ebmdsl.inference.graph.counts import cuda

        return cuda.propagate
    from ebmdsl.inference.graph.counts import reference

    return reference.propagate


@per_backend
def sequential_kernels(backend: Kernels) -> SequentialKernels:
    """Those of a back end, or of its host."""
    if backend.name == "cuda":
        return sequential_kernels(backend.host)
    if backend.name == "c":
        from ebmdsl.inference.graph.counts.native import NativeSequentialKernels

        return NativeSequentialKernels()
    from ebmdsl.inference.graph.counts.reference_sequential import ReferenceSequentialKernels

    return ReferenceSequentialKernels()
