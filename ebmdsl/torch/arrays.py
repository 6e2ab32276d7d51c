"""Converting between tensors and a back end's arrays, with no copy where both are in the same memory."""

import contextlib
from typing import Any

import numpy as np
import torch

from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.foreign import own_array

_CPU = torch.device("cpu")


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """PyTorch's dtype for NumPy's float32 or float64."""
    return torch.float64 if dtype == np.float64 else torch.float32


def array_of(tensor: torch.Tensor, kernels: Kernels) -> Array:
    """The tensor as an array: on the GPU if both it and the back end are there, and otherwise on the host."""
    if tensor.is_cuda and kernels.host is not kernels:
        return own_array(tensor.contiguous(), "a CUDA tensor")  # type: ignore[no-any-return]
    return (tensor if tensor.is_contiguous() else tensor.contiguous()).numpy(force=True)


def tensor_of(array: Array, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The array as a tensor on `device`, by default with the array's dtype."""
    if type(array) is not np.ndarray:
        if is_on_device(array) and device.type == "cuda":
            return torch.from_dlpack(array).to(device, dtype)  # type: ignore[attr-defined]
        array = to_host(array)
    # NumPy's broadcast views are read-only, which PyTorch cannot honour.
    tensor = torch.from_numpy(array if array.flags.carray else array.copy())
    return tensor if device == _CPU and dtype in (None, tensor.dtype) else tensor.to(device, dtype)


def current_gpu(kernels: Kernels) -> contextlib.AbstractContextManager[object]:
    """A context manager that selects, in any thread, the GPU that is current in this one. On the CPU it does
    nothing."""
    return contextlib.nullcontext() if kernels.host is kernels else kernels.arrays.cuda.Device()
