"""The kernels for banded matrices on a GPU: the launches of band.cu, which kernels/interface.py documents."""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.continuous.kernels.interface import BandKernels, Systems

# A matrix's rows must be taken in turn, so the parallel work is across matrices or vectors. Fewer stay on the CPU.
FEWEST_THREADS = 4 * WARP


@functools.cache
def cuda_source() -> str:
    """The CUDA of all the kernels."""
    return specialised(FLOAT64, "inference/continuous/cuda/band.cu")


class CudaBandKernels(BandKernels):
    """`host` takes the work that has too few threads."""

    def __init__(self, host: BandKernels) -> None:
        self._host = host

    def factorise(self, band: Array, starts: Array) -> tuple[Array, Array]:
        if (count := len(starts) - 1) < FEWEST_THREADS:
            return self._host.factorise(band, starts)
        device = the_device()
        factor, has_failed = device.put(band, FLOAT64), device.cupy.empty(count, bool)
        _launch("factorise_bands", count, (count, band.shape[1]), [starts], factor, has_failed)
        return factor.get(), has_failed.get()  # type: ignore[attr-defined]

    def solve(self, factor: Array, starts: Array, systems: Systems, vectors: Array, is_half: bool = False) -> Array:
        count, columns = len(systems.firsts), vectors.shape[1]
        if count * columns < FEWEST_THREADS:
            return self._host.solve(factor, starts, systems, vectors, is_half)
        sizes, device = (count, factor.shape[1], columns, is_half), the_device()
        solved = device.cupy.zeros(vectors.shape, FLOAT64)
        _launch("solve_bands", count * columns, sizes, [starts, factor, *systems], device.put(vectors, FLOAT64), solved)
        return np.asarray(solved.get())

    def invert(self, factor: Array, starts: Array) -> Array:
        if (count := len(starts) - 1) < FEWEST_THREADS:
            return self._host.invert(factor, starts)
        inverse = the_device().cupy.zeros(factor.shape, FLOAT64)
        _launch("invert_bands", count, (count, factor.shape[1]), [starts, factor], inverse)
        return np.asarray(inverse.get())


def _launch(name: str, threads: int, sizes: tuple[int, ...], constants: list[Array], *placed: Any) -> None:
    """The `constants` are host arrays that never change, and so are copied only once."""
    device = the_device()
    copies = [device.fixed(array, array.dtype) for array in constants]
    device.launch_each(cuda_source(), name, threads, *map(np.int64, sizes), *copies, *placed, threads=WARP)
