"""Convolution and pooling on the C back end."""

from typing import Any

import numpy as np

from ebmdsl.kernels.c_calls import Build
from ebmdsl.kernels.windows import ArrayWindows


class NativeWindows(ArrayWindows):
    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build
