"""The kernels for paths through lattices: their interface, and the choice of NumPy, C or CUDA.

Each back end's module is imported when it is first asked for, since a run needs only one.
"""

from ebmdsl.backends.build import build
from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.lattice.kernels.interface import LatticeKernels


@per_backend
def lattice_kernels(backend: Kernels) -> LatticeKernels:
    """The lattice kernels of a back end, for its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.lattice.kernels.native import NativeLatticeKernels

        return NativeLatticeKernels(backend.dtype, build)
    if backend.name == "cuda":
        from ebmdsl.inference.lattice.cuda.lattice import CudaLatticeKernels

        return CudaLatticeKernels(backend.dtype, lattice_kernels(backend.host))
    from ebmdsl.inference.lattice.kernels.reference import ReferenceLatticeKernels

    return ReferenceLatticeKernels()
