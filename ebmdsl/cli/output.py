"""Joining the output of `ebmdsl predict`, chunk by chunk, into one file without holding it all in memory."""

import codecs
import gzip
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ebmdsl.data.formats.by_suffix import TABLE_DELIMITERS
from ebmdsl.errors import DataError, warn

_BLANK_LINE_FORMATS = ("conll", "conllu", "crfsuite")  # in which a blank line ends a sample


class Part(NamedTuple):
    """The encoded answers for one chunk of the data."""

    content: bytes
    file: str | None = None  # the data file's name, set only on the first part of that file
    has_header: bool = False  # whether it starts with a header line, if the format is a table


def write_parts(parts: Iterable[Part], format: str, name: str | None, write: Callable[[bytes], Any]) -> None:
    """Pass the `parts` to `write` as one valid file of the `format`. `name` is None for standard output."""

    def write_compressed(content: bytes) -> None:
        write(gzip.compress(content, mtime=0))  # concatenated gzip members are a valid gzip file

    emit = write_compressed if name and name.lower().endswith(".gz") else write
    if format == "npz":
        return _merge_archives((part.content for part in parts), emit)
    contents = _with_one_header(parts) if format in TABLE_DELIMITERS else _with_separators(parts, format)
    for number, content in enumerate(contents):
        is_for_excel = format in TABLE_DELIMITERS and name and not number and not content.isascii()
        emit(codecs.BOM_UTF8 + content if is_for_excel else content)  # Excel needs a BOM to detect UTF-8


def _with_separators(parts: Iterable[Part], format: str) -> Iterator[bytes]:
    """The parts' contents, with a blank line added after a file that lacks one, so that samples do not merge."""
    needs_blank_line, first = False, None
    for part in parts:
        if format == "conll" and part.file and (count := _column_count(part.content)):
            first = first or (part.file, count)
            if count != first[1]:
                warn(f"the answers for {part.file} have {count} columns, and those for {first[0]} have {first[1]}")
        yield b"\n" + part.content if part.file and needs_blank_line and part.content else part.content
        if part.content and format in _BLANK_LINE_FORMATS:
            needs_blank_line = bool(part.content[:-1].rpartition(b"\n")[2].strip())


def _column_count(content: bytes) -> int:
    """The number of columns in the first line of CoNLL text that holds a token; 0 if there is none."""
    line = next((row for row in io.BytesIO(content) if row.strip() and not row.startswith((b"-DOCSTART-", b"#"))), b"")
    return len(line.split(b"\t" if b"\t" in line else None))


def _with_one_header(parts: Iterable[Part]) -> Iterator[bytes]:
    """The parts of a table, with every header after the first checked and dropped."""
    first: tuple[bytes, str | None] | None = None
    for part in parts:
        content = part.content
        if part.has_header and content:
            header, _, rows = content.partition(b"\n")
            if first and header != first[0]:
                raise DataError(f"{part.file}: its columns are not those of {first[1]}; write .jsonl, or a file each")
            first, content = (first, rows) if first else ((header, part.file), content)
        yield content


def _merge_archives(contents: Iterator[bytes], write: Callable[[bytes], Any]) -> None:
    """Concatenate the arrays of .npz archives. A .npy header states the length, so parts are spilled to disk first."""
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
            dtype, shape = np.result_type(*set(dtypes)), (sum(rows for rows, *_ in shapes), *shapes[0][1:])
            with target.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": dtype.str, "fortran_order": False, "shape": shape}
                )
                for slot in slots:
                    member.write(spill.get(slot).astype(dtype).tobytes())


class _Sink(io.RawIOBase):
    """A write-only file object that forwards to a function."""

    def __init__(self, write: Callable[[bytes], Any]) -> None:
        self._write = write

    def write(self, content: Any) -> int:
        self._write(bytes(content))
        return len(content)
