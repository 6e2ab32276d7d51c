"""The checkpoint: a trained file that also holds the state of an unfinished run."""

import contextlib
import functools
import json
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DamagedFileError, EbmError, FileError, Source, UsageError, warn
from ebmdsl.learn.state import PREFIX, State, from_tensors, require, to_tensors
from ebmdsl.program.program import Program
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.trained_file import TrainedFile

# Between writes lie a tenth of the run so far, within these bounds; and at least so many times a write's own time.
_LEAST_SECONDS, _MOST_SECONDS, _PAUSE_IN_WRITES = 1.0, 60.0, 50
_CHECKSUM = f"{PREFIX}checksum"


class Checkpoint:
    def __init__(
        self,
        path: files.PathLike,
        resume: bool,
        describe: Callable[[], Mapping[str, Any]],
        to_bytes: Callable[[Mapping[str, Array]], bytes],
    ) -> None:
        """`describe` gives all that decides the run, by name. `to_bytes` gives the model's file, with more tensors."""
        self.path, self._describe, self._to_bytes = Path(path), describe, to_bytes
        self._began = time.monotonic()
        self._due = self._began + _LEAST_SECONDS
        self._is_ours = self._has_failed = False
        self._earlier: Path | None = None  # where another run's checkpoint goes, before this one writes over it
        self.stored = self._to_resume() if resume else None
        if not resume:
            self._spare_an_earlier_run()

    @functools.cached_property
    def _run(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self._describe(), default=lambda value: np.asarray(value).tolist())))

    def _to_resume(self) -> State | None:
        if not self.path.exists() or (state := self._read()) is None:
            warn(f"there is no checkpoint in {self.path} to resume from, so training starts from the beginning")
            return None
        with self.checking():
            changed = [name.replace("_", " ") for name, value in self._run.items() if state["run"].get(name) != value]
        if changed:
            raise UsageError(
                f"{self.path} is the checkpoint of a run that differs from this one in its {' and '.join(changed)}; "
                "resume with what that run had, or start afresh"
            )
        self._is_ours = True
        return state

    def _spare_an_earlier_run(self) -> None:
        with contextlib.suppress(EbmError):
            if (state := self._read()) and not state.get("is_finished"):
                self._earlier = self.path.with_name(f"{self.path.stem}.old{self.path.suffix}")
                warn(
                    f"{self.path} holds an unfinished run, which --resume or resume=True would continue; "
                    f"this run starts afresh, and will move that file to {self._earlier}"
                )

    def _read(self) -> State | None:
        with self.checking():
            tensors = TrainedFile.parse(files.read_bytes(self.path), str(self.path)).tensors
            if (state := from_tensors(tensors)) is not None:
                require(np.array_equal(tensors[_CHECKSUM], _checksum(tensors)))
            return state

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Around code that takes a stored state apart."""
        try:
            yield
        except (DamagedFileError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DamagedFileError(
                f"{self.path}: this checkpoint is damaged; remove it, and train from the start"
            ) from None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, state: State | None) -> None:
        """A failure is only a warning, since the run may still end well."""
        began = time.monotonic()
        tensors = {} if state is None else to_tensors(state | {"run": self._run})
        try:
            if self._earlier:
                files.write_atomically(self._earlier, files.read_bytes(self.path))
                self._earlier = None
            files.write_atomically(self.path, self._to_bytes(tensors and tensors | {_CHECKSUM: _checksum(tensors)}))
            self._is_ours, self._has_failed = True, False
        except FileError as error:
            if not self._has_failed:
                warn(f"{error}; so this checkpoint is skipped, and any earlier one stands")
            self._has_failed = True
        now = time.monotonic()
        pause = min(max((now - self._began) / 10, _LEAST_SECONDS), _MOST_SECONDS)
        self._due = now + max(pause, _PAUSE_IN_WRITES * (now - began))

    def write_parameters(self, epoch: int) -> None:
        """For a run cut off in mid-epoch, whose state is half changed: the state that was last written stays."""
        self.write(state := self._read() if self._is_ours and self.path.exists() else None)
        if not self._has_failed:
            resumes = f"; a resumed run goes on after epoch {len(state['history'])}" if state else ""
            warn(f"saved the parameters of epoch {epoch} in {self.path}{resumes}")


def stored_dtype(path: files.PathLike) -> str | None:
    """The dtype of the run in a checkpoint; None if there is no such file, or it is damaged."""
    with contextlib.suppress(FileError):
        return TrainedFile.parse(files.read_bytes(path), str(path)).dtype
    return None


def is_plain_model(path: files.PathLike) -> bool:
    """Whether the file is a sound trained model that holds no run."""
    with contextlib.suppress(FileError):
        return _CHECKSUM not in TrainedFile.parse(files.read_bytes(path), str(path)).tensors
    return False


def stored_model(
    path: files.PathLike, source: Source, program: Program, dtype: np.dtype[Any]
) -> tuple[Vocabulary, Parameters] | None:
    """What a run of this source had learned; None if the file holds no such run, which `Checkpoint` then reports."""
    with contextlib.suppress(FileError):
        stored = TrainedFile.parse(files.read_bytes(path), str(path))
        if stored.source.text == source.text and _CHECKSUM in stored.tensors:
            return stored.restore(program, dtype)
    return None


def _checksum(tensors: Mapping[str, Array]) -> Array:
    names = sorted(name for name in tensors if name.startswith(PREFIX) and name != _CHECKSUM)
    return np.array([zlib.crc32(np.ascontiguousarray(tensors[name]).data) for name in names], np.int64)
