"""A checksum that tells whether data is the same as before."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.runtime.dataset import Dataset


def digest_of_samples(dataset: Dataset) -> int:
    return digest({"columns": dataset.columns, "sizes": dataset.sizes, "weights": dataset.weights})


def digest(value: Any, so_far: int = 0) -> int:
    """Of arrays and plain values, in mappings and dataclasses."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
    if isinstance(value, Mapping):
        for name in sorted(value):
            so_far = digest(value[name], digest(name, so_far))
        return so_far
    if hasattr(value, "dtype") and value.dtype != object:
        return zlib.crc32(np.ascontiguousarray(to_host(value)).data, digest(value.shape, so_far))
    return zlib.crc32(ascii(value.tolist() if hasattr(value, "tolist") else value).encode(), so_far)
