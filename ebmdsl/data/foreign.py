"""Other libraries' arrays, taken through DLPack where they are, with no copy."""

from typing import Any

import numpy as np

from ebmdsl.backends.arrays import is_on_device, module_of
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.errors import DataError

_CUDA_KINDS = (2, 13)  # DLPack's numbers for device memory and managed memory


def own_array(value: Any, what: str) -> Any:
    """A NumPy or CuPy view of another library's array. Any other value is returned as it is.

    An array on another GPU, or a strided one on ours, is copied. Raises a DataError, which starts with `what`, if the
    array cannot be read.
    """
    array = _viewed(value, what)
    # CuPy cannot bring a strided array from another GPU as it is.
    return module_of(array).asarray(array, order="C") if is_on_device(array) else array


def _viewed(value: Any, what: str) -> Any:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__") or is_on_device(value):
        return value
    value = value.detach() if hasattr(value, "detach") else value  # PyTorch keeps what needs a gradient to itself
    try:
        return (the_device().cupy if value.__dlpack_device__()[0] in _CUDA_KINDS else np).from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if hasattr(value, "__array__") and value.__dlpack_device__()[0] not in _CUDA_KINDS:
            try:
                return np.asarray(value)
            except (RuntimeError, TypeError):
                pass
        raise DataError(f"{what} cannot be read through DLPack ({error}); convert it to float32 or int64") from None
