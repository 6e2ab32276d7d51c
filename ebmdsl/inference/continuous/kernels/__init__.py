"""The kernels for banded Hessians, and the choice of NumPy, C or CUDA. All compute in float64."""

from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.continuous.kernels.interface import BandKernels


@per_backend
def band_kernels(backend: Kernels) -> BandKernels:
    """The kernels of a back end."""
    if backend.name == "cuda":
        from ebmdsl.inference.continuous.cuda.band import CudaBandKernels

        return CudaBandKernels(band_kernels(backend.host))
    if backend.name == "c":
        from ebmdsl.inference.continuous.kernels.native import NativeBandKernels

        return NativeBandKernels()
    from ebmdsl.inference.continuous.kernels.reference import ReferenceBandKernels

    return ReferenceBandKernels()
