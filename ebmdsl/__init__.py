"""A language and compiler for energy-based models."""

import importlib
from typing import TYPE_CHECKING, Any

from ebmdsl.errors import (
    BackendError,
    DamagedFileError,
    DataError,
    EbmError,
    EbmWarning,
    FileError,
    ImpossibleError,
    ModelError,
    NewerFileError,
    NumericError,
    PlanError,
    UsageError,
)

if TYPE_CHECKING:
    from ebmdsl.model import Answer, Arcs, Dataset, Inference, Model, compile, load
    from ebmdsl.network import Network, Solution, load_network

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Arcs",
    "BackendError",
    "DamagedFileError",
    "DataError",
    "Dataset",
    "EbmError",
    "EbmWarning",
    "FileError",
    "ImpossibleError",
    "Inference",
    "Model",
    "ModelError",
    "Network",
    "NewerFileError",
    "NumericError",
    "PlanError",
    "Solution",
    "UsageError",
    "compile",
    "load",
    "load_network",
]


def __getattr__(name: str) -> Any:
    # The compiler loads on first use, because compiled packages import this module and must not need it.
    if name in __all__:
        module = "network" if name in ("Network", "Solution", "load_network") else "model"
        return getattr(importlib.import_module(f"ebmdsl.{module}"), name)
    if name in ("torch", "sklearn"):  # which need their extras
        return importlib.import_module(f"ebmdsl.{name}")
    raise AttributeError(f"module 'ebmdsl' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("ebmdsl.notebook").register(shell)


def __dir__() -> list[str]:
    return list(__all__)
