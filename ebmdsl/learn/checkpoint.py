"""Checkpoints: trained files that also hold the state of an unfinished run, so that it can resume.

A *trained file* is a safetensors file with a model's source, vocabulary and parameters. The state goes into further
tensors, whose names start with `PREFIX`.
"""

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

# The pause between writes is a tenth of the run so far, within these bounds, and at least this many times as long as a
# write takes.
_MIN_SECONDS, _MAX_SECONDS, _PAUSE_IN_WRITES = 1.0, 60.0, 50
_CHECKSUM = f"{PREFIX}checksum"


class Checkpoint:
    """The checkpoint file of one run. `stored` is the state to resume from, or None.

    Args:
        path: The file, which need not exist.
        resume: Whether to continue the run in the file. If not, an unfinished run there is kept as a backup.
        describe: Gives, by name, all that determines the run: its source, data, options and so on.
        to_bytes: Gives the model's trained file, with some further tensors.

    Raises:
        UsageError: The run to resume has another description.
        DamagedFileError: The file to resume from is damaged.
    """

    def __init__(
        self,
        path: files.PathLike,
        resume: bool,
        describe: Callable[[], Mapping[str, Any]],
        to_bytes: Callable[[Mapping[str, Array]], bytes],
    ) -> None:
        self.path, self._describe, self._to_bytes = Path(path), describe, to_bytes
        self._began = time.monotonic()
        self._due = self._began + _MIN_SECONDS
        # Whether the file holds this run, and whether the last write failed.
        self._is_ours = self._has_failed = False
        self._backup_path: Path | None = None  # where another run's checkpoint is moved before the first write
        self.stored = self._state_to_resume() if resume else None
        if not resume:
            self._plan_backup()

    @functools.cached_property
    def _run_description(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self._describe(), default=lambda value: np.asarray(value).tolist())))

    def _state_to_resume(self) -> State | None:
        if not self.path.exists() or (state := self._read()) is None:
            warn(f"there is no checkpoint in {self.path} to resume from, so training starts from the beginning")
            return None
        with self.checking():
            if self._run_description.get("may_try_dual"):  # older versions tried that in fewer cases
                state["run"]["may_try_dual"] = True
            changed = [
                name.replace("_", " ")
                for name, value in self._run_description.items()
                if state["run"].get(name) != value
            ]
        if changed:
            raise UsageError(
                f"{self.path} is the checkpoint of a run that differs from this one in its {' and '.join(changed)}; "
                "resume with what that run had, or start afresh"
            )
        self._is_ours = True
        return state

    def _plan_backup(self) -> None:
        """If the file holds an unfinished run, warns and notes where the first write should move it."""
        with contextlib.suppress(EbmError):
            if (state := self._read()) and not state.get("is_finished"):
                self._backup_path = self.path.with_name(f"{self.path.stem}.old{self.path.suffix}")
                warn(
                    f"{self.path} holds an unfinished run, which --resume or resume=True would continue; "
                    f"this run starts afresh, and will move that file to {self._backup_path}"
                )

    def _read(self) -> State | None:
        with self.checking():
            tensors = TrainedFile.parse(files.read_bytes(self.path), str(self.path)).tensors
            if (state := from_tensors(tensors)) is not None:
                require(np.array_equal(tensors[_CHECKSUM], _checksum(tensors)))
            return state

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """A context for reading a stored state, which turns the errors of a malformed one into a DamagedFileError."""
        try:
            yield
        except (DamagedFileError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DamagedFileError(
                f"{self.path}: this checkpoint is damaged; remove it, and train from the start"
            ) from None

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed for another write."""
        return time.monotonic() >= self._due

    def write(self, state: State | None) -> None:
        """Writes the model and the state atomically. A failure is only a warning, since the run may still end well."""
        began = time.monotonic()
        tensors = {} if state is None else to_tensors(state | {"run": self._run_description})
        try:
            if self._backup_path:
                files.write_atomically(self._backup_path, files.read_bytes(self.path))
                self._backup_path = None
            files.write_atomically(self.path, self._to_bytes(tensors and tensors | {_CHECKSUM: _checksum(tensors)}))
            self._is_ours, self._has_failed = True, False
        except FileError as error:
            if not self._has_failed:
                warn(f"{error}; so this checkpoint is skipped, and any earlier one stands")
            self._has_failed = True
        now = time.monotonic()
        pause = min(max((now - self._began) / 10, _MIN_SECONDS), _MAX_SECONDS)
        self._due = now + max(pause, _PAUSE_IN_WRITES * (now - began))

    def write_parameters(self, epoch: int) -> None:
        """Saves the parameters of a run that was cut off in mid-epoch, with a warning that says so.

        The optimiser's state is then half updated, so the file keeps the state that was last written.
        """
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
    """The vocabulary and parameters in a checkpoint of this source.

    Returns None if the file holds no such run, which `Checkpoint` then reports.
    """
    with contextlib.suppress(FileError):
        stored = TrainedFile.parse(files.read_bytes(path), str(path))
        if stored.source.text == source.text and _CHECKSUM in stored.tensors:
            return stored.restore(program, dtype)
    return None


def _checksum(tensors: Mapping[str, Array]) -> Array:
    """The CRC-32 of each of the state's tensors, in the order of their names."""
    names = sorted(name for name in tensors if name.startswith(PREFIX) and name != _CHECKSUM)
    return np.array([zlib.crc32(np.ascontiguousarray(tensors[name]).data) for name in names], np.int64)
