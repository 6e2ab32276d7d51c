"""The CUDA back end's kernels for general factor graphs: variable elimination, and the iterative methods."""

from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.elimination import CudaElimination
from ebmdsl.inference.graph.cuda.sweeper import CudaSweeper
from ebmdsl.inference.graph.kernels.interface import GraphKernels, Graphs, Sweeper


class CudaGraphKernels(CudaElimination, GraphKernels):
    """`GraphKernels` on the device. `host` runs what is sequential by nature."""

    name = "cuda"

    def __init__(self, dtype: np.dtype[Any], host: GraphKernels) -> None:
        self.dtype, self.host = dtype, host

    def expand(self, graphs: Graphs, fixed: Array, active: Array, alpha: int, only_exact: bool, labels: Array) -> Array:
        return self.host.expand(graphs.on_host, fixed, active, alpha, only_exact, labels)

    def build_ahead(self, labels: int, threads: int, only_trws: bool = False) -> None:
        if not only_trws:  # which runs on the device
            self.host.build_ahead(labels, threads)

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        return CudaSweeper(graphs, fixed, chosen, self.host)
