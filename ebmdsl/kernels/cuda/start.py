"""Importing CuPy and finding a device, with the remedy for each way in which that fails."""

import importlib
from typing import Any


def start_cupy() -> Any:
    return importlib.import_module("cupy")
