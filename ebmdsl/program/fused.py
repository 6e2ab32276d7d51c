"""How a generated function finds its *fused* form, which computes the same with generated loops in C or CUDA.

The NumPy form is always there. The fused one costs a build, so it is generated only when a batch asks for it.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ebmdsl import files
from ebmdsl.errors import FileError, UnbuiltError
from ebmdsl.program.program import Stage

_loading = threading.Lock()


class CheckFailedError(Exception):
    """Raised by a fused function for data that fails a check. The NumPy form then says where and why."""


def require_none(failures: Any) -> None:
    """Raises `CheckFailedError` unless the count is 0."""
    if failures:
        raise CheckFailedError


def files_beside(module_file: str) -> Callable[[str], str]:
    """A function that reads a file of the compiled package in which a module lies, or raises a FileError."""

    def read(name: str) -> str:
        try:
            return files.read_bytes(Path(module_file).with_name(name)).decode(errors="replace")
        except FileError as error:  # tools that build wheels leave out all but Python files by default
            remedy = "a compiled package needs all of its files, so ship its .c and .cu files too, or compile it again"
            raise FileError(f"{error}; {remedy}") from None

    return read


class Fused:
    """The fused forms of one generated module's functions.

    `load` returns them by name, given the language ("c" or "cu") whose loops will be needed first. In a compiled
    package they are the module `fused`, and elsewhere the compiler sets `load`. `load_native` and the module `native`
    likewise have the forms that run wholly in C; see native.py.
    """

    def __init__(self, package: str | None) -> None:
        self.load: Callable[[str], Mapping[str, Any]] = lambda _: vars(importlib.import_module(".fused", package))
        self.load_native: Callable[[], Mapping[str, Any]] = lambda: vars(importlib.import_module(".native", package))
        self.read: Callable[[str], str] = lambda name: files_beside(str(sys.modules[str(package)].__file__))(name)
        self._loaded: dict[str, Mapping[str, Any]] = {}

    def _globals(self, module: str, load: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        """The module's names. Only one thread loads it, since that may run the compiler."""
        if module not in self._loaded:
            with _loading:
                if module not in self._loaded:
                    self._loaded[module] = load()
        return self._loaded[module]

    def source(self, name: str) -> str:
        """The text of a generated file, from `read`. Outside a compiled package, the compiler sets that too."""
        return self.read(name)

    def native(self, stage: Stage) -> Stage:
        """Decorates a function that may have a form wholly in C, so that `c_form` finds that."""
        vars(stage)["in_c"] = lambda: self._globals("native", self.load_native)[stage.__name__]
        return stage

    def alternative(self, reference: Stage) -> Stage:
        """Decorates the NumPy form of a function, so that a batch which `is_fused` gets the other."""

        @functools.wraps(reference)
        def stage(batch: Any) -> Any:
            if not batch.is_fused:
                return reference(batch)
            names = self._globals("fused", lambda: self.load("cu" if batch.is_on_device else "c"))
            if fused := names.get(reference.__name__):
                with contextlib.suppress(CheckFailedError, UnbuiltError):
                    if not batch.is_on_device:
                        names[f"{reference.__name__.upper()}_UNIT"].prepare(batch.dtype)
                    return fused(batch)
            return reference(batch)

        return stage
