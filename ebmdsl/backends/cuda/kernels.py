"""The CUDA back end's `Kernels`."""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.convolution.arrays import ArrayConvolutions
from ebmdsl.backends.cuda import products
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array, EntryProduct, Kernels, SparseProduct
from ebmdsl.inference.chain.cuda import chains
from ebmdsl.inference.graph.cuda import elimination, sweeper
from ebmdsl.inference.graph.cuda.graphs import CudaGraphKernels
from ebmdsl.inference.graph.kernels.interface import GraphKernels
from ebmdsl.inference.lattice.cuda import lattice
from ebmdsl.inference.lattice.kernels.interface import LatticeKernels


class CudaKernels(chains.CudaChains, products.CudaProducts):
    """`host` runs the methods that are sequential by nature."""

    name = "cuda"
    windows = ArrayConvolutions()

    def __init__(self, dtype: np.dtype[Any], host: Kernels) -> None:
        self.dtype, self.host = dtype, host
        self.graphs: GraphKernels = CudaGraphKernels(dtype, host.graphs)
        self.lattices: LatticeKernels = lattice.CudaLatticeKernels(dtype, host.lattices)

    @property
    def arrays(self) -> Any:
        return the_device().cupy

    @functools.cached_property
    def in_float64(self) -> Kernels:
        return self if self.dtype == np.float64 else CudaKernels(np.dtype(np.float64), self.host.in_float64)

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        return self.host.split_product(whole, form_of, columns)

    def place(self, array: Any) -> Array:
        return the_device().cupy.asarray(array)  # type: ignore[no-any-return]


def sources(dtype: np.dtype[Any], labels: int, is_chain: bool, has_lattice: bool = False) -> dict[str, str]:
    """By file name, the CUDA source that a model with at most that many labels runs on. It needs no device."""
    of_factors = [chains.sources] if is_chain else [elimination.sources, sweeper.sources]
    makers = [lattice.sources] if has_lattice else of_factors
    return {name: text for make in (products.sources, *makers) for name, text in make(dtype, labels).items()}
