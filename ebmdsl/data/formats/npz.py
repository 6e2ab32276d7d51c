"""NumPy archives: one array a name. Nothing is ever unpickled."""

import contextlib
import io
import math
import shutil
import sys
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.formats.chunk import Answers, FileChunk, Start, making_way
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Field

ALLOWANCE = 2 << 30  # an archive may unpack to this many bytes, however small it is; see `files.is_bomb`
_LONGEST_EMPTY = 1 << 24  # the limit on the product of an empty array's other axes
# What zipfile and NumPy raise for a damaged file.
_DAMAGE = (
    ValueError,
    OSError,
    OverflowError,
    EOFError,
    RuntimeError,
    SyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_array(stream: IO[bytes], where: str) -> Array:
    """Reads one array in the .npy format, decoding bytes to text. Raises a DataError that starts with `where`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about the spelling of its header
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
        if not _is_sound(array):
            raise ValueError
    except (*_DAMAGE, TypeError, IndexError, MemoryError) as error:
        if "allow_pickle=False" in str(error):
            raise DataError(f"{where} holds Python objects, which are never unpickled; save plain arrays") from None
        raise DataError(f"{where} is damaged, or is not a NumPy array") from None
    if array.dtype.kind not in "biufUS":
        raise DataError(f"{where} has the type {array.dtype.name}; save real numbers or text")
    try:
        return np.strings.decode(array, "utf-8").astype(str) if array.dtype.kind == "S" else array
    except UnicodeDecodeError:
        raise DataError(f"{where} holds bytes that are not UTF-8 text; decode them, and save the text") from None


def _is_sound(array: Array) -> bool:
    """Checks what NumPy does not: that characters are valid, and that an empty array's axes are not huge."""
    if not array.nbytes:
        return math.prod(filter(None, array.shape)) <= _LONGEST_EMPTY
    return array.dtype.kind != "U" or bool(array.ravel("K").view(f"{array.dtype.str[0]}u4").max() <= sys.maxunicode)


class _Archive(Mapping[str, Array]):
    """Reads an array only when it is asked for, so that those which the model ignores do no harm."""

    def __init__(self, path: str, content: bytes) -> None:
        self._path = path
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except _DAMAGE:
            raise DataError(f"{path}: this is not an .npz archive, or it is cut short") from None
        self._members = {member.filename.removesuffix(".npy"): member for member in self._zip.infolist()}
        if files.is_bomb(sum(member.file_size for member in self._members.values()), len(content), ALLOWANCE):
            raise DataError(
                f"{path}: this unpacks to over {ALLOWANCE >> 30} GiB and over {files.MOST_GROWTH} times its size, "
                "which is the limit; if it is sound, save it with np.savez"
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Array:
        with self.open(name) as stream:
            return read_array(stream, f"{self._path}: the array '{name}'")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        member = self._members[name]
        # With the other methods, zipfile does not stop at the size that the archive states.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{self._path}: the array '{name}' is not packed as NumPy packs it; save it with np.savez")
        try:
            with self._zip.open(member) as stream:
                yield stream
        except _DAMAGE:
            raise DataError(f"{self._path}: the array '{name}' is damaged") from None


def read_constant(path: str, content: bytes) -> Any:
    """The matrix that `scipy.sparse.save_npz` wrote, or else the archive's only array. Raises a DataError otherwise."""
    archive = _Archive(path, content)
    if {"format", "shape", "data"} <= archive.keys():
        return _sparse_matrix(path, archive)
    if len(archive) != 1:
        raise DataError(f"{path}: this holds {len(archive)} arrays, and a constant is one; save it with np.save")
    return archive[next(iter(archive))]


def _sparse_matrix(path: str, archive: _Archive) -> Any:
    """Checks every index first. SciPy's own reader leaves that out, and its C code then trusts them."""
    from scipy import sparse  # slow to import

    layout, values = archive["format"].tolist(), archive["data"]
    if layout not in ("csr", "csc", "coo"):
        raise DataError(f"{path}: a sparse matrix must be in the format csr, csc or coo; save matrix.tocsr()")
    try:
        names = ("indices", "indptr") if layout != "coo" else ("coords",) if "coords" in archive else ("row", "col")
        shape, *indices = (archive[name].astype(np.int64, casting="same_kind") for name in ("shape", *names))
        if layout == "coo":
            return sparse.coo_array((values, tuple(np.vstack(indices))), shape=tuple(shape))
        inner, starts = indices
        count = shape[1] if layout == "csc" else math.prod(shape[:-1])
        if len(starts) - 1 != count or starts[0] != 0 or starts[-1] != len(inner) or (starts[1:] < starts[:-1]).any():
            raise ValueError
        outer = np.arange(count).repeat(np.diff(starts))
        coordinates = (inner, outer) if layout == "csc" else (outer, inner)[-len(shape) :]
        return sparse.coo_array((values, coordinates), shape=tuple(shape))
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise DataError(f"{path}: this sparse matrix is damaged") from None


@dataclass(frozen=True)
class Arrays(FileChunk):
    """An entire .npz file, which is never cut into chunks."""

    content: bytes

    def pack(self) -> Dataset:
        """The archive's arrays as samples; see `Packer.from_arrays`."""
        return self.start.packer.at(Origin(self.start.path)).from_arrays(_Archive(self.start.path, self.content))

    def with_answers(self, answers: Answers) -> bytes:
        """The arrays as they came, and one for each variable. One whose name an answer takes becomes given_NAME."""
        archive, buffer = _Archive(self.start.path, self.content), io.BytesIO()
        buffer.write(write(self.start.packer.schema.with_role("output", "latent"), answers))
        with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
            taken = [name.removesuffix(".npy") for name in target.namelist()]
            for name, new_name in making_way(archive, taken).items():
                with archive.open(name) as source, target.open(f"{new_name}.npy", "w", force_zip64=True) as copy:
                    shutil.copyfileobj(source, copy)
        return buffer.getvalue()


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file as one chunk, whatever `size` is."""
    yield Arrays(start, files.read_bytes(start.path))


def write(variables: Sequence[Field], answers: Sequence[Mapping[str, Any]]) -> bytes:
    """The bytes of an .npz file with the answers: an array for each variable, laid out as it would be read."""
    arrays: dict[str, Array] = {}
    for field in variables:
        values = [answer[field.name] for answer in answers]
        if field.shape and isinstance(field.shape[0], str):
            arrays[f"{field.name}_lengths"] = np.array([len(value) for value in values], np.int64)
            values = [row for value in values for row in value]
        try:
            arrays[field.name] = np.array(values)
        except ValueError:
            raise DataError(f"{field} differs in shape by sample, which .npz cannot hold; write .jsonl") from None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()
