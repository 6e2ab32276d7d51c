"""A model's program, which comes from the user's cache if this compiler has made it before.

Only the compiler writes to the cache. A trained file gives source and constants, which name an entry, and never code.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import marshal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl import own_code
from ebmdsl.backends import cache
from ebmdsl.compiler.semantics.given import given_constants
from ebmdsl.errors import Diagnostic, Source, Span
from ebmdsl.program.program import Loss, Program

if TYPE_CHECKING:
    from ebmdsl.compiler.semantics.graph import Graph
    from ebmdsl.inference.recognition import Recognition


class Compilation:
    """The compiler is imported, and the source checked, only when the cache cannot answer.

    With `candidates`, losses draw that many values of each variable that has more.
    """

    def __init__(self, origin: Source, constants: Mapping[str, Any], candidates: int, is_kept: bool) -> None:
        self.origin, self.constants, self._candidates = origin, given_constants(constants), candidates
        self.source, code, warnings = marshal.loads(cache.kept(self._entry() if is_kept else None, self._compile))
        self.program: Program = _run(self.source, code, {})["PROGRAM"]
        self.warnings = [
            Diagnostic(message, place and Span(Source(*place[:2]), *place[2:]), hint, "warning")
            for message, place, hint in warnings
        ]

    @property
    def graph(self) -> Graph:
        return self._checked[0]

    def other_loss(self, text: str | None, inputs: Sequence[str]) -> Loss:
        """A loss that the module lacks, or one that also has the gradients of some inputs."""
        from ebmdsl.compiler.codegen.module import write_loss

        source = write_loss(*self._checked, self._candidates, text, inputs)
        loss: Loss = _run(source, _as_code(source), {"ENERGY": self.program.energy})["LOSS"]
        return loss

    @functools.cached_property
    def _checked(self) -> tuple[Graph, Recognition]:
        from ebmdsl.compiler.codegen.module import refusing_depth
        from ebmdsl.compiler.semantics.checker import check_model
        from ebmdsl.inference.structures import recognise

        graph = check_model(self.origin, self.constants)
        with refusing_depth(graph):
            return graph, recognise(graph)

    def _compile(self) -> bytes:
        from ebmdsl.compiler.codegen.module import refusing_depth, write_program

        with refusing_depth(self.graph):
            source = write_program(*self._checked, self._candidates)
            code = _as_code(source)
        warnings = [
            (
                own.message,
                own.span and (own.span.source.name, own.span.source.text, own.span.start, own.span.end),
                own.hint,
            )
            for own in self.graph.warnings
        ]
        return marshal.dumps((source, code, warnings))

    def _entry(self) -> Path | None:
        if (compiler := own_code.identity()) is None:
            return None
        constants = [
            (name, value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
            for name, value in self.constants.items()
        ]
        model = self.origin.name, self.origin.text, constants, self._candidates
        tools = sys.version, sys.flags.optimize, np.__version__
        return cache.entry(".program", compiler, ascii(tools), ascii(model))


def _as_code(source: str) -> CodeType:
    name = f"<ebmdsl {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    return compile(source, name, "exec", dont_inherit=True)


def _run(source: str, code: CodeType, names: dict[str, Any]) -> dict[str, Any]:
    name = code.co_filename
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for profilers
    exec(code, names)
    return names
