"""The kernels for graphs of any shape: their interface, and the choice of NumPy, C or CUDA.

Each back end's module is imported when it is first asked for, since a run needs only one.
"""

from ebmdsl.backends.build import build
from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.graph.kernels.interface import GraphKernels


@per_backend
def graph_kernels(backend: Kernels) -> GraphKernels:
    """The graph kernels of a back end, for its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.graph.kernels.native import NativeGraphKernels

        return NativeGraphKernels(backend.dtype, build)
    if backend.name == "cuda":
        from ebmdsl.inference.graph.cuda.graphs import CudaGraphKernels

        return CudaGraphKernels(backend.dtype, graph_kernels(backend.host))
    from ebmdsl.inference.graph.kernels.reference import ReferenceGraphKernels

    return ReferenceGraphKernels()
