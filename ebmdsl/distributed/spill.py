"""Spilling objects to a temporary file, which has no name and so vanishes with its process."""

import contextlib
import io
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import aligned_empty
from ebmdsl.errors import FileError

_ALIGNMENT = 64  # in bytes, of each pickle and array in the file
_LEAST_MAPPED_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Slot:
    """Where one object lies in a spill's file, in bytes."""

    start: int
    size: int
    lengths: tuple[int, ...]  # of the pickle, and then of each array's bytes


class Spill:
    """An append-only file of pickles, whose arrays are stored out of band and aligned.

    No other process can open the file, so what is unpickled is what this one wrote.
    """

    def __init__(self, shared: tuple[type, ...] = ()) -> None:
        """Objects of the `shared` types stay in memory, and come back as themselves."""
        self._shared_types = shared
        self._shared: dict[int, Any] = {}
        self._end = 0
        with _as_file_errors():
            self._file = tempfile.TemporaryFile(prefix="ebmdsl-")  # noqa: SIM115
        self.close = weakref.finalize(self, _close, self._file)

    def put(self, value: Any) -> Slot:
        """Write the value, and return where it is. Raises FileError if the disk is full."""
        arrays: list[pickle.PickleBuffer] = []
        # Protocol 5 hands arrays to the callback instead of copying them into the pickle.
        pickler = _Pickler(text := io.BytesIO(), 5, buffer_callback=arrays.append)
        pickler.types, pickler.shared = self._shared_types, self._shared
        pickler.dump(value)
        parts, start = [text.getbuffer(), *(array.raw() for array in arrays)], self._end
        with _as_file_errors():
            self._file.seek(start)
            for part in parts:
                self._end += self._file.write(part) + self._file.write(bytes(-len(part) % _ALIGNMENT))
            self._file.flush()
        return Slot(start, self._end - start, tuple(map(len, parts)))

    def get(self, slot: Slot, briefly: bool = False) -> Any:
        """Read a value back.

        A large one that is used only `briefly` is memory-mapped, which reads just the pages that are touched but
        holds a file descriptor.
        """
        with _as_file_errors():
            if briefly and slot.size >= _LEAST_MAPPED_BYTES:
                lead = slot.start % mmap.ALLOCATIONGRANULARITY
                pages = mmap.mmap(
                    self._file.fileno(), lead + slot.size, access=mmap.ACCESS_COPY, offset=slot.start - lead
                )
                rest = memoryview(pages)[lead:]
            else:
                rest = aligned_empty((slot.size,), np.dtype(np.uint8)).data
                self._file.seek(slot.start)
                self._file.readinto(rest)
        parts = []
        for length in slot.lengths:
            parts.append(rest[:length])
            rest = rest[length + -length % _ALIGNMENT :]
        unpickler = _Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
        unpickler.shared = self._shared
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Writes an object of one of `types` as its id, and keeps the object itself in `shared`."""

    types: tuple[type, ...]
    shared: dict[int, Any]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self.types):
            return None
        self.shared[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    shared: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.shared[key]


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # on a full disk, what is still buffered cannot be written
        file.close()


@contextlib.contextmanager
def _as_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
        raise FileError(
            f"cannot keep the packed data{where}: {error.strerror}; set TMPDIR to a folder with more room"
        ) from None
