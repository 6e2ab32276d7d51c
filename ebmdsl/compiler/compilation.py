"""A model's program, which comes from the user's cache if this compiler has made it before.

Only the compiler writes to the cache. A trained file gives source and constants, which name an entry, and never code.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import marshal
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl import own_code
from ebmdsl.backends import cache
from ebmdsl.compiler.semantics.given import given_constants
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.errors import Diagnostic, Source, Span
from ebmdsl.program.program import Loss, Program

if TYPE_CHECKING:
    from ebmdsl.compiler.codegen.summary import Summary
    from ebmdsl.compiler.driver import Job, OtherLoss, Recognised
    from ebmdsl.compiler.semantics.graph import Graph


class Compilation:
    """A compiled model: its `program`, the generated Python as `source`, and the checker's `warnings`.

    The compiler is imported, and the source checked, only when the cache cannot answer. `origin` is the .ebm text, and
    `is_kept` says whether to use the cache. With `candidates`, losses use importance sampling, and draw that many
    values of each variable that has more.
    """

    def __init__(self, origin: Source, constants: Mapping[str, Any], candidates: int, is_kept: bool) -> None:
        self.origin, self.constants, self._candidates = origin, given_constants(constants, origin), candidates
        self._compiler = own_code.identity() if is_kept else None
        self.source, code, warnings = marshal.loads(self.kept(self._compile, ".program"))
        self.program: Program = self._module(self.source, code, {}, None)["PROGRAM"]
        self.warnings = [
            Diagnostic(message, place and Span(Source(*place[:2]), *place[2:]), hint, "warning")
            for message, place, hint in warnings
        ]

    @property
    def graph(self) -> Graph:
        """The checked factor graph. After a hit in the cache, the first use checks the source."""
        return self._recognised.graph

    def other_loss(self, text: str | None, inputs: Sequence[str]) -> Loss:
        """A loss that the module lacks, or one that also has the gradients of some inputs."""
        from ebmdsl.compiler import driver

        source = driver.loss_source(self._job, self._recognised, which := (text, tuple(inputs)))
        loss: Loss = self._module(source, _as_code(source), {"ENERGY": self.program.energy}, which)["LOSS"]
        return loss

    def fused_sources(self, language: str, loss: OtherLoss | None = None) -> dict[str, str]:
        """By file name, the fused form of the program or of another loss: fused.py, and its loops in "c" or "cu"."""

        def generate() -> bytes:
            from ebmdsl.compiler import driver

            return marshal.dumps(driver.fused_sources(self._job, self._recognised, loss, language))

        return dict(marshal.loads(self.kept(generate, ".fused", language, ascii(loss))))

    def all_sources(self) -> dict[str, str]:
        """By file name, all the code that is generated for the program, for every back end."""
        found = {"program.py": self.source}
        for language in ("c", "cu", "native", "recurrence"):
            found |= self.fused_sources(language)
        return found

    def summaries(self, loss: OtherLoss | None = None) -> list[Summary]:
        """What is generated for each function of the program, or of another loss."""
        from ebmdsl.compiler import driver

        return driver.summaries(self._job, self._recognised, loss)

    def _module(self, source: str, code: CodeType, names: dict[str, Any], loss: OtherLoss | None) -> dict[str, Any]:
        """Runs a generated module, and tells it how to get its fused form."""
        sources = functools.cache(lambda language: self.fused_sources(language, loss))

        def load(language: str) -> dict[str, Any]:
            text = sources(language)["fused.py"]
            return _run(text, _as_code(text), {"read": lambda name: sources(name.rpartition(".")[2])[name]})

        def load_native() -> dict[str, Any]:
            text = sources("native")["native.py"]
            return _run(text, _as_code(text), {"read": sources("native").__getitem__})

        fused = _run(source, code, names)["FUSED"]
        fused.load, fused.load_native = load, load_native
        fused.read = lambda name: sources(name)[name]
        return names

    @property
    def _job(self) -> Job:
        from ebmdsl.compiler import driver

        return driver.Job(self.origin, self.constants, self._candidates)

    @functools.cached_property
    def _recognised(self) -> Recognised:
        from ebmdsl.compiler import driver

        return driver.front_end(self._job)

    @functools.cached_property
    def _digests(self) -> list[Any]:
        return [(name, _digest(value)) for name, value in self.constants.items()]

    def _compile(self) -> bytes:
        from ebmdsl.compiler import driver

        source = driver.program_source(self._job, self._recognised)
        with driver.refusing_depth(self.origin):
            code = _as_code(source)
        warnings = [(w.message, w.span and _plain_span(w.span), w.hint) for w in self.graph.warnings]
        return marshal.dumps((source, code, warnings))

    def kept(self, make: Callable[[], bytes], suffix: str, *details: str) -> bytes:
        """The result of `make`, through the cache. Only this model, this compiler and the `details` may decide it."""
        if self._compiler is None:
            return make()
        model = self.origin.name, self.origin.text, self._digests, self._candidates
        tools = sys.version, sys.flags.optimize, np.__version__
        path = cache.entry(suffix, self._compiler, ascii(tools), ascii(model), *details)
        if (content := cache.read_whole(path)) is not None:
            return content
        # If a source file has changed meanwhile, `make` may import code of another version than the key names.
        return cache.kept(path if own_code.identity() == self._compiler else None, make)


def _digest(value: Constant) -> Any:
    if isinstance(value, LookupTable):  # the program depends on its type alone
        return value.value_type
    return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()


def _plain_span(span: Span) -> tuple[str, str, int, int]:
    """In a form that `marshal` can store."""
    return span.source.name, span.source.text, span.start, span.end


def _as_code(source: str) -> CodeType:
    name = f"<ebmdsl {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    return compile(source, name, "exec", dont_inherit=True)


def _run(source: str, code: CodeType, names: dict[str, Any]) -> dict[str, Any]:
    """Executes a generated module with `names` as its globals, and returns them."""
    name = code.co_filename
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for profilers
    exec(code, names)
    return names
