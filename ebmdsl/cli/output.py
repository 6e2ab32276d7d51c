"""Joining what `ebmdsl predict` makes of each piece into one file, without holding it all."""

import codecs
import gzip
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ebmdsl.data.formats.by_suffix import TABLE_DELIMITERS
from ebmdsl.errors import DataError, warn

_BLANK_LINE_PARTS_SAMPLES = ("conll", "conllu", "crfsuite")


class Part(NamedTuple):
    content: bytes
    file: str | None = None  # that of the data, if this is its first part
    has_header: bool = False


def write_parts(parts: Iterable[Part], format: str, name: str | None, write: Callable[[bytes], Any]) -> None:
    """`name` is the output's, if it is a file."""

    def write_packed(content: bytes) -> None:
        write(gzip.compress(content, mtime=0))  # members of a gzip file add up

    emit = write_packed if name and name.lower().endswith(".gz") else write
    if format == "npz":
        return _write_archives((part.content for part in parts), emit)
    contents = _with_one_header(parts) if format in TABLE_DELIMITERS else _kept_apart(parts, format)
    for number, content in enumerate(contents):
        is_for_excel = format in TABLE_DELIMITERS and name and not number and not content.isascii()
        emit(codecs.BOM_UTF8 + content if is_for_excel else content)  # or it would assume the system's own encoding


def _kept_apart(parts: Iterable[Part], format: str) -> Iterator[bytes]:
    """A file need not end in a blank line, and its last sample would then run into the next file's first."""
    is_open, first = False, None
    for part in parts:
        if format == "conll" and part.file and (count := _column_count(part.content)):
            first = first or (part.file, count)
            if count != first[1]:
                warn(f"the answers for {part.file} have {count} columns, and those for {first[0]} have {first[1]}")
        yield b"\n" + part.content if part.file and is_open and part.content else part.content
        if part.content and format in _BLANK_LINE_PARTS_SAMPLES:
            is_open = bool(part.content[:-1].rpartition(b"\n")[2].strip())


def _column_count(content: bytes) -> int:
    line = next((own for own in io.BytesIO(content) if own.strip() and not own.startswith((b"-DOCSTART-", b"#"))), b"")
    return len(line.split(b"\t" if b"\t" in line else None))


def _with_one_header(parts: Iterable[Part]) -> Iterator[bytes]:
    first: tuple[bytes, str | None] | None = None
    for part in parts:
        content = part.content
        if part.has_header and content:
            header, _, rows = content.partition(b"\n")
            if first and header != first[0]:
                raise DataError(f"{part.file}: its columns are not those of {first[1]}; write .jsonl, or a file each")
            first, content = (first, rows) if first else ((header, part.file), content)
        yield content


def _write_archives(contents: Iterator[bytes], write: Callable[[bytes], Any]) -> None:
    """An array's header comes first and states its length, so the parts wait on disk until all are known."""
    first, second = next(contents), next(contents, None)
    if second is None:
        write(first)
        return
    import zipfile

    import numpy as np

    from ebmdsl.distributed.spill import Slot, Spill

    spill, arrays = Spill(), dict[str, list[tuple[Slot, tuple[int, ...], Any]]]()
    for content in itertools.chain([first, second], contents):
        with np.load(io.BytesIO(content)) as archive:
            for name, array in archive.items():
                arrays.setdefault(name, []).append((spill.put(array), array.shape, array.dtype))
    with zipfile.ZipFile(_Sink(write), "w", zipfile.ZIP_DEFLATED) as target:
        for name, parts in arrays.items():
            slots, shapes, dtypes = zip(*([part for part in parts if part[1][0]] or parts[:1]), strict=True)
            if len({shape[1:] for shape in shapes}) > 1:
                raise DataError(f"'{name}' differs in shape by sample, which .npz cannot hold; write .jsonl")
            dtype, shape = np.result_type(*set(dtypes)), (sum(own[0] for own in shapes), *shapes[0][1:])
            with target.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": dtype.str, "fortran_order": False, "shape": shape}
                )
                for slot in slots:
                    member.write(spill.get(slot).astype(dtype).tobytes())


class _Sink(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], Any]) -> None:
        self._write = write

    def write(self, content: Any) -> int:
        self._write(bytes(content))
        return len(content)
