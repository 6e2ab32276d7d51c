"""CoNLL columns: one token a line, and a blank line between samples.

The file is read as *chunks*, each some consecutive sentences. A `Start` holds a chunk's place in the file, the user's
options, and the packer, which checks samples against the model's *fields*, its inputs and outputs.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats.chunk import BLANK_LINE, Answers, FileChunk, Start, join_lines, split_lines, token_labels
from ebmdsl.data.formats.comments import without_comments
from ebmdsl.data.formats.labels import marks_in_text, read_labels
from ebmdsl.data.formats.numbers import read_numbers
from ebmdsl.data.packing import Joined
from ebmdsl.data.spans import Spans
from ebmdsl.errors import DataError, UsageError, counted, unknown_choice, warn
from ebmdsl.program.schema import Field

_MARK = "-DOCSTART-"  # starts a line that parts documents, and is no token
_MARK_LINE = re.compile(rf"^[ \t]*{_MARK}(?:[ \t].*)?$", re.MULTILINE)
# Only spaces and tabs separate columns: other white space, such as a no-break space, is part of a word.
_CELL = re.compile(r"[^ \t\n]+")


@dataclass(frozen=True)
class _Layout:
    """The file's columns, as its first token shows them. All other tokens must have as many."""

    line: int  # of that token, counted from 1
    width: int  # the number of columns
    fields: dict[int, Field]  # by column


@dataclass(frozen=True)
class Tokens(FileChunk):
    """A chunk of a column file."""

    text: str
    token_lines: Array  # each token's line in `text`, counted from 0
    cells: Spans  # of all tokens, row by row
    layout: _Layout | None  # None until the file has had a token

    @functools.cached_property
    def firsts(self) -> Array:
        """Each sample's first token."""
        return np.flatnonzero(np.diff(self.token_lines, prepend=-2) > 1)

    def pack(self) -> Dataset:
        """The chunk's sentences as samples."""
        lengths = np.diff(self.firsts, append=len(self.token_lines))
        fields = self.layout.fields if self.layout else {}
        joined = {
            field.name: Joined(self._values(place, field), len(lengths), (lengths,)) for place, field in fields.items()
        }
        packer = self.start.packer_for(self.token_lines[self.firsts].tolist(), line_per_row=True)
        return packer.finish(len(self.firsts), joined)

    def _values(self, place: int, field: Field) -> Any:
        """The field's values, from column number `place`."""
        assert self.layout
        cells, stated = self.cells[place :: self.layout.width], self.start.reading.decimal
        marks = marks_in_text(self.start.packer, field)
        if field.kind in ("real", "int", "index"):
            make_error = functools.partial(self._error, field)
            return read_numbers(field, cells.strings(), stated or ".", bool(stated), marks, make_error)
        coded = cells.coded(self.start.packer.strings_for_c)
        return read_labels(field, coded, marks, lambda token: self.start.at(self.token_lines[token]))

    def _error(self, field: Field, token: int, problem: str) -> DataError:
        sample = int(np.searchsorted(self.firsts, token, "right")) - 1
        where = f"{self.start.at(self.token_lines[token])}: sample {self.start.sample + sample}"
        return DataError(f"{where}: {field.role} {field.name}[{token - self.firsts[sample]}] {problem}")

    def with_answers(self, answers: Answers) -> bytes:
        """The lines as they came, with a further column for each output."""
        lines, numbers = split_lines(self.text), self.token_lines.tolist()
        outputs, stated = self.start.packer.schema.with_role("output"), self.start.reading.separator
        columns = [token_labels(field, answers, len(numbers)) for field in outputs]
        width = self.layout.width if self.layout else 1
        last_cells = self.cells[width - 1 :: width].strings() if "\t" in self.text and stated in (None, "\t") else []
        ending_empty = {number for number, cell in zip(numbers, last_cells, strict=False) if not cell}
        for number, *labels in zip(numbers, *columns, strict=True):
            line = lines[number].rstrip(" \t")
            if number in ending_empty:
                line += "\t" * (width - 1 - line.lstrip(" \t").count("\t"))
            separator = stated or ("\t" if "\t" in line or " " in "".join(labels) else " ")
            lines[number] = separator.join([*([line] if stated or separator in line else _CELL.findall(line)), *labels])
        if _MARK in self.text:
            for number, line in enumerate(lines):
                if _MARK_LINE.match(line):
                    lines[number] = ("\t" if "\t" in line else " ").join([line.rstrip(), *["O"] * len(outputs)])
        return join_lines(lines)


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file in chunks of about `size` characters, cut between sentences."""
    names, layout, chunk = _names(start), None, None
    for text in start.texts(BLANK_LINE, size):
        if chunk:
            start = start.after(chunk.text.count("\n"), len(chunk.firsts))
        numbers, width, cells = _tokens(start, text, layout, names)
        if layout is None and len(numbers):
            layout = _layout(start, names, int(numbers[0]), width)
            first_cells = text.split("\n", int(numbers[0]) + 1)[numbers[0]].casefold().split()
            if width > 1 and first_cells == [name.casefold() for name in names[:width]]:
                warn(f"{start.at(numbers[0])}: this is read as a token; if it is a header, give --format tsv")
        yield (chunk := Tokens(start, text, numbers, cells, layout))


def _tokens(start: Start, text: str, layout: _Layout | None, names: Sequence[str]) -> tuple[Array, int, Spans]:
    """The lines that are tokens, how many cells each has, and all the cells."""
    text, stated = _MARK_LINE.sub("", text) if _MARK in text else text, start.reading.separator
    wanted = layout.width if layout else len(names)
    text = without_comments(start, text, wanted)
    cells, widths = Spans.between_blanks(text)
    numbers = np.flatnonzero(widths)
    if not len(numbers):
        return numbers, 0, cells
    widths = widths[numbers]
    if stated not in (None, " ") or (not stated and "\t" in text and (widths != wanted).any()):
        # Perhaps tabs separate the columns, and a word holds a space.
        lines = split_lines(text)
        rows = [[cell.strip(" ") for cell in lines[n].strip(" \t").split(stated or "\t")] for n in numbers.tolist()]
        inputs = {place for place, name in enumerate(names) if name != "_" and _fields(start)[name].role == "input"}
        full = layout.width if layout else max(map(len, rows))
        if stated in (None, "\t"):
            for row, number in zip(rows, numbers.tolist(), strict=True):
                if max(inputs, default=0) < len(row) < full <= lines[number].lstrip(" \t").count("\t") + 1:
                    row += [""] * (full - len(row))  # its last cells are empty
        row_widths = np.array(list(map(len, rows)))
        is_ragged = (widths != (layout.width if layout else widths[0])).any()
        empty = {place for row in rows if not all(row) for place, cell in enumerate(row) if not cell}
        are_labels = not empty or (is_ragged and empty.isdisjoint(inputs))  # or else tabs only line the columns up
        if stated or (row_widths.min() > 1 and are_labels and (is_ragged or (row_widths == wanted).all())):
            widths, cells = row_widths, Spans.of([cell for row in rows for cell in row])
    first, width = (layout.line, layout.width) if layout else (start.line + numbers[0], int(widths[0]))
    if (differs := widths != width).any():
        odd = int(differs.argmax())
        remedy = "if a word holds a space, part the columns by tabs (--delimiter tab)"
        if split_lines(text)[numbers[odd]].startswith("#"):
            remedy = "a comment must stand above its sentence, and --comments reads every such line as one"
        raise DataError(
            f"{start.at(numbers[odd])}: this line has {counted(widths[odd], 'column')}, "
            f"but line {first} has {width}; {remedy}"
        )
    return numbers, width, cells


def _fields(start: Start) -> dict[str, Field]:
    """The model's inputs and outputs, by the data's names for them."""
    return {start.packer.key(field.name): field for field in start.packer.schema.with_role("input", "output")}


def _names(start: Start) -> list[str]:
    """The name of each column: as the user gave them, or else the inputs and then the outputs. "_" skips one."""
    fields, columns = _fields(start), start.reading.column_names
    for field in fields.values():
        if len(field.shape) != 1 or field.kind == "features" or field.is_sequence:
            raise DataError(
                f"{start.path}: a column file has one value a token, which does not suit {field}; "
                "for a table with a header, give --format tsv or csv, or else use .jsonl"
            )
    if start.packer.bind and columns is None:
        raise UsageError(f"{start.path}: a column file has no names to bind; name its columns instead")
    names = list(fields if columns is None else columns)
    for name in names:
        if name != "_" and name not in fields:
            raise UsageError(f"in the columns: {unknown_choice('input or output', name, fields)} (_ skips one)")
        if name != "_" and names.count(name) > 1:
            raise UsageError(f"the columns name '{name}' twice")
    return names


def _layout(start: Start, names: Sequence[str], offset: int, width: int) -> _Layout:
    """The layout for a first token of `width` cells, `offset` lines into the chunk."""
    fields, where = _fields(start), start.at(offset)
    placed = {place: fields[name] for place, name in enumerate(names[:width]) if name != "_"}
    for field in fields.values():
        if field.role == "input" and field not in placed.values():
            raise DataError(f"{where}: none of the {width} columns is {field}; they are read as {', '.join(names)}")
    if start.reading.columns is None and width > len(names):
        warn(
            f"{where}: there are {width} columns, and the first {len(names)} are read as {', '.join(names)}; "
            "name the columns, with _ for one to skip, to choose others"
        )
    return _Layout(start.line + offset, width, placed)
