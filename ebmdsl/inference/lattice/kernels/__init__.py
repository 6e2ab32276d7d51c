"""The kernels for paths through lattices: their interface, and the choice of NumPy, C or CUDA.

Each back end's module is imported when it is first asked for, since a run needs only one.
"""

from typing import Any

import numpy as np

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


def kernel_sources(backend: str, dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the CUDA (for "cuda") or else the C that serves variables of at most `labels` values."""
    if backend == "cuda":
        from ebmdsl.inference.lattice.cuda.lattice import sources

        return sources(dtype, labels)
    from ebmdsl.backends.native import fused_source
    from ebmdsl.inference.lattice.kernels.native import lattice_source

    return {"lattice.c": lattice_source(dtype), "fused.c": fused_source(dtype)}
