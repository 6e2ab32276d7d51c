"""The CUDA back end's `GraphKernels`."""

from typing import Any

import numpy as np

from ebmdsl.kernels.cuda.elimination import CudaElimination
from ebmdsl.kernels.cuda.sweeper import CudaSweeper
from ebmdsl.kernels.graph.interface import GraphKernels, Graphs, Sweeper
from ebmdsl.kernels.interface import Array


class CudaGraphKernels(CudaElimination):
    name = "cuda"

    def __init__(self, dtype: np.dtype[Any], host: GraphKernels) -> None:
        self.dtype, self.host = dtype, host

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        return CudaSweeper(graphs, fixed, chosen, self.host)
