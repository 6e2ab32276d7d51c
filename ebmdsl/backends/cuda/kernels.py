"""The CUDA back end's `Kernels`: the array operations that generated code calls, as interface.py documents them."""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.cuda.products import CudaProducts
from ebmdsl.backends.interface import Array, EntryProduct, Kernels, SparseProduct


class CudaKernels(CudaProducts, Kernels):
    """`Kernels` on a GPU. `host` is the CPU's back end, which runs the methods that are sequential by nature."""

    name = "cuda"

    def __init__(self, dtype: np.dtype[Any], host: Kernels) -> None:
        self.dtype, self._host = dtype, host

    @property
    def host(self) -> Kernels:
        return self._host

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
