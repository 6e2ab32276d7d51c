"""The CUDA back end's `Kernels`."""

from typing import Any

import numpy as np

from ebmdsl.kernels.cuda import chains, products
from ebmdsl.kernels.cuda.device import the_device
from ebmdsl.kernels.cuda.graphs import CudaGraphKernels
from ebmdsl.kernels.graphs import GraphKernels
from ebmdsl.kernels.interface import Array, Kernels


class CudaKernels(chains.CudaChains, products.CudaProducts):
    """`host` runs the methods that are sequential by nature."""

    name = "cuda"

    def __init__(self, dtype: np.dtype[Any], host: Kernels) -> None:
        self.dtype, self.host = dtype, host
        self.graphs: GraphKernels = CudaGraphKernels(dtype, host.graphs)

    def place(self, array: Array) -> Array:
        return the_device().cupy.asarray(array)  # type: ignore[no-any-return]
