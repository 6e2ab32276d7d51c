"""A language and compiler for energy-based models."""

import importlib
from typing import TYPE_CHECKING, Any

from ebmdsl import own_code as own_code  # which notes the time
from ebmdsl import pickles as pickles  # which lets the pickles of 0.1.0 find modules that have moved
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
    OutOfMemoryError,
    PlanError,
    UsageError,
)

if TYPE_CHECKING:
    from ebmdsl.data.dataset import Dataset
    from ebmdsl.distributed.shards import Shards
    from ebmdsl.inference.answers import Answer
    from ebmdsl.inference.arcs import Arcs
    from ebmdsl.inference.result_arrays import ResultArrays
    from ebmdsl.model import Model, compile, load
    from ebmdsl.network import Network, Solution, load_network
    from ebmdsl.program.options import Inference
    from ebmdsl.runtime.fingerprint import fingerprint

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
    "OutOfMemoryError",
    "PlanError",
    "ResultArrays",
    "Shards",
    "Solution",
    "UsageError",
    "compile",
    "fingerprint",
    "load",
    "load_network",
]

_HOMES = {
    **dict.fromkeys(("Model", "compile", "load"), "model"),
    **dict.fromkeys(("Network", "Solution", "load_network"), "network"),
    "Answer": "inference.answers",
    "Arcs": "inference.arcs",
    "Dataset": "data.dataset",
    "Inference": "program.options",
    "ResultArrays": "inference.result_arrays",
    "Shards": "distributed.shards",
    "fingerprint": "runtime.fingerprint",
}


def __getattr__(name: str) -> Any:
    # The compiler loads on first use, because compiled packages import this module and must not need it.
    if name in _HOMES:
        return getattr(importlib.import_module(f"ebmdsl.{_HOMES[name]}"), name)
    if name in ("torch", "sklearn"):  # which need their extras
        return importlib.import_module(f"ebmdsl.{name}")
    raise AttributeError(f"module 'ebmdsl' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("ebmdsl.notebook").register(shell)


def __dir__() -> list[str]:
    return list(__all__)
