"""Between tensors and a back end's arrays, with no copy where both are in the same memory."""

import contextlib
from typing import Any

import numpy as np
import torch

from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.foreign import own_array


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.float64 if dtype == np.float64 else torch.float32


def array_of(tensor: torch.Tensor, kernels: Kernels) -> Array:
    """On the device if both the tensor and the back end are, and otherwise on the host."""
    if tensor.is_cuda and kernels.host is not kernels:
        return own_array(tensor.contiguous(), "a CUDA tensor")  # type: ignore[no-any-return]
    return tensor.contiguous().numpy(force=True)


def tensor_of(array: Array, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    if is_on_device(array) and device.type == "cuda":
        return torch.from_dlpack(array).to(device, dtype)  # type: ignore[attr-defined]
    # NumPy's broadcast views are read-only, which PyTorch cannot honour.
    return torch.from_numpy(np.require(to_host(array), requirements=["C", "W"])).to(device, dtype)


def current_gpu(kernels: Kernels) -> contextlib.AbstractContextManager[object]:
    """Entering it makes this thread's present GPU the current one again, in any thread."""
    return contextlib.nullcontext() if kernels.host is kernels else kernels.arrays.cuda.Device()
