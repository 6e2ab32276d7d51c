"""NumPy archives: one array a name. Nothing is ever unpickled."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.dataset import Dataset, Origin
from ebmdsl.runtime.packing import Packer
from ebmdsl.runtime.schema import Field

_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    RuntimeError,
    SyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_array(content: bytes, where: str) -> Array:
    """One array in the .npy format."""
    try:
        array: Array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        return array
    except (*_DAMAGE, MemoryError) as error:
        if "pickle" in str(error):
            raise DataError(f"{where} holds Python objects, which are never unpickled; save plain arrays") from None
        raise DataError(f"{where} is damaged, or is not a NumPy array") from None


class _Archive(Mapping[str, Array]):
    """Reads an array only when it is asked for, so that those which the model ignores do no harm."""

    def __init__(self, path: files.PathLike) -> None:
        self._path = path
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(files.read_bytes(path)))
        except _DAMAGE:
            raise DataError(f"{path}: this is not an .npz archive, or it is cut short") from None
        self._members = {name.removesuffix(".npy"): name for name in self._zip.namelist()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Array:
        try:
            content = self._zip.read(self._members[name])
        except _DAMAGE:
            raise DataError(f"{self._path}: the array '{name}' is damaged") from None
        return read_array(content, f"{self._path}: the array '{name}'")


def read(path: files.PathLike, packer: Packer) -> Dataset:
    return packer.at(Origin(str(path))).from_arrays(_Archive(path))


def write(variables: Sequence[Field], answers: Sequence[Mapping[str, Any]]) -> bytes:
    """An array for each variable, laid out as `read` takes it."""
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
