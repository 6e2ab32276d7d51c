"""The exceptions and warnings that users see, and diagnostics that point into `.ebm` source."""

import contextlib
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType


@dataclass(frozen=True)
class Source:
    """The text of a model, and the name that messages give it, which is usually its file's path."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        """The line on which it starts, counted from 1."""
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        """The column at which it starts, counted from 1."""
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        """Its characters, with each run of whitespace as one space."""
        return " ".join(self.source.text[self.start : self.end].split())

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"


@dataclass(frozen=True)
class Diagnostic:
    """An error or a warning about a model. It prints with its file, its line of source, a caret and its hint."""

    message: str
    span: Span | None = None
    hint: str | None = None
    severity: str = "error"

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message}"]
        if span := self.span:
            text = span.source.text.split("\n")[span.line - 1].replace("\t", " ")
            before, marked = text[: span.column - 1], text[span.column - 1 :][: span.end - span.start]
            margin = " " * len(str(span.line))
            lines = [
                f"{span}:{span.column}: {lines[0]}",
                f"  {span.line} | {text}",
                f"  {margin} | {' ' * _display_width(before)}{'^' * max(1, _display_width(marked))}",
            ]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


def _display_width(text: str) -> int:
    """How many terminal cells the text takes."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


class EbmError(Exception):
    """The base class of all errors in the user's model, data, files or arguments."""


class ModelError(EbmError):
    """One or more errors in `.ebm` source, which `diagnostics` lists."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = tuple(diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class PlanError(ModelError):
    """A valid model, or a query on it, for which there is no algorithm."""


class DataError(EbmError):
    """Data that cannot be read, or does not fit the model."""


class ImpossibleError(DataError):
    """A sample whose labels, or all of whose configurations, are forbidden: they have infinite energy."""


class NumericError(EbmError):
    """An energy or a loss that is not a number."""


class UsageError(EbmError):
    """A wrong argument, or a call in the wrong order."""


class BackendError(EbmError):
    """A back end that is missing or failed to build."""


class MissingLibraryError(BackendError, ImportError):
    """An optional library is not installed. It is an ImportError too, for programs that fall back on something else."""

    @classmethod
    def replacing(cls, error: ImportError, extra: str, library: str) -> ImportError:
        """What to raise for a failed import of `ebmdsl.EXTRA`: this error if the extra's own package is the cause."""
        if (error.name or "").partition(".")[0] != extra:
            return error
        return cls(f'ebmdsl.{extra} needs {library} ({error}); in a clone of ebmdsl, run: pip install ".[{extra}]"')


class DeclinedError(Exception):
    """The native call on the short path has declined some samples. The engine catches it, and takes the usual path."""


class UnbuiltError(BackendError):
    """The C compiler has failed on generated code. The user has had a warning, and the caller is to do without it."""


class OutOfMemoryError(EbmError, MemoryError):
    """Work that needs more memory than the machine will give."""


class FileError(EbmError):
    """A file that cannot be opened or written."""


class DamagedFileError(FileError):
    """A trained file that is cut short, altered or of another kind."""


class NewerFileError(FileError):
    """A trained file in a format that a later ebmdsl wrote."""


class EbmWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def fault(message: str, span: Span | None, hint: str | None = None) -> ModelError:
    """A `ModelError` with a single diagnostic, for the caller to raise."""
    return ModelError([Diagnostic(message, span, hint)])


_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """A context in which this thread's calls of `warn` append to the list that it gives, and show nothing."""
    token = _collected.set(found := list[str]())
    try:
        yield found
    finally:
        _collected.reset(token)


# The packages whose frames may lie between the user's call and a warning.
_LIBRARIES = {"ebmdsl", "joblib", "sklearn", "torch", *sys.stdlib_module_names}


def _is_library(frame: FrameType) -> bool:
    """Whether the frame is not the user's. Code that belongs to no module was generated, as PyTorch's graphs are."""
    module = frame.f_globals.get("__name__")
    return module is None or module.partition(".")[0] in _LIBRARIES


def warn(message: str | Diagnostic, category: type[Warning] = EbmWarning) -> None:
    """Issue a warning that points at the nearest line of the user's own code."""
    if isinstance(message, Diagnostic):
        message = str(message).replace("warning: ", "", 1)  # whoever shows it says so
    if (found := _collected.get()) is not None:
        found.append(message)
        return
    frame, level = sys._getframe(), 1  # noqa: SLF001 (Python documents it, despite its name)
    while frame.f_back and _is_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def counted(count: int, noun: str) -> str:
    """Text such as "1 file" or "3 files"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    """A hint that names the closest of the known names, ignoring case; None if none has a likeness of `cutoff`."""
    import difflib  # which a run with no error never needs

    folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return f"did you mean '{folded[close[0]]}'?" if close else None


def unknown_choice(what: str, name: object, known: Iterable[str]) -> str:
    """A message for an unknown name, such as "unknown optimizer 'adan'; did you mean 'adam'?".

    If none of the known names is close, it lists them all.
    """
    names = list(known)
    choices = f"choose from {', '.join(names)}" if names else "there are none"
    return f"unknown {what} {name!r}; {did_you_mean(str(name), names) or choices}"
