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
    from ebmdsl.model import Answer, Dataset, Model, compile, load

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "BackendError",
    "DamagedFileError",
    "DataError",
    "Dataset",
    "EbmError",
    "EbmWarning",
    "FileError",
    "ImpossibleError",
    "Model",
    "ModelError",
    "NewerFileError",
    "NumericError",
    "PlanError",
    "UsageError",
    "compile",
    "load",
]


def __getattr__(name: str) -> Any:
    # The compiler loads on first use, because compiled packages import this module and must not need it.
    if name in __all__:
        return getattr(importlib.import_module("ebmdsl.model"), name)
    raise AttributeError(f"module 'ebmdsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
