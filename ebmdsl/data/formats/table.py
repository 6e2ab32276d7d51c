"""CSV and TSV: a header, and then a row for each sample, or for each element of one.

The file is read as *chunks*, each some consecutive samples. A `Start` holds the user's options, the number of a chunk's
first sample, and the packer, which checks samples against the model's *fields*, its inputs and outputs. The `Layout`
says which columns fill which field. A *place* is a column's index, and an *offset* a line's number from 0. `mark` is
the decimal mark, while `marks` are the cells that stand for a missing label.
"""

import csv
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.data.characters import composed
from ebmdsl.data.columns import MakeError
from ebmdsl.data.dataset import Coded, Dataset
from ebmdsl.data.formats import cells, numbers
from ebmdsl.data.formats.cells import PADDING
from ebmdsl.data.formats.chunk import Answers, FileChunk, Start, join_lines, split_lines
from ebmdsl.data.formats.decimal_mark import DecimalMark
from ebmdsl.data.formats.labels import NOT_AVAILABLE, marks_in_text, read_labels
from ebmdsl.data.formats.table_layout import MAX_TITLE_LINES, Header, Layout, find_header, find_layout, holds_strings
from ebmdsl.data.formats.totals import Totals
from ebmdsl.data.missing import Marks
from ebmdsl.data.packing import Joined, Lengths, Packer
from ebmdsl.errors import DataError, counted, warn
from ebmdsl.program.schema import Field


@dataclass(frozen=True)
class Table(FileChunk):
    """A chunk of a CSV or TSV file, split into cells. Its line offsets count from the top of the file."""

    layout: Layout
    rows: Sequence[Sequence[str]]
    offsets: Sequence[int]  # of the rows' lines
    firsts: Sequence[int]  # each sample's first row
    mark: str = "."  # the decimal mark

    @property
    def lacks_header(self) -> bool:
        """Whether the user named the columns, and the file has no header."""
        return self.layout.header.offset < 0

    @property
    def _spans(self) -> list[tuple[int, int]]:
        """Each sample's first row, and the row after its last."""
        return list(itertools.pairwise([*self.firsts, len(self.rows)]))

    def without(self, dropped: Sequence[int]) -> "Table":
        """The table without some rows, and without any sample that has no others."""
        if not dropped:
            return self
        kept = np.delete(np.arange(len(self.rows)), dropped).tolist()
        firsts = np.flatnonzero(np.diff(np.searchsorted(self.firsts, kept, "right"), prepend=0)).tolist()
        rows, offsets = [self.rows[row] for row in kept], [self.offsets[row] for row in kept]
        return Table(self.start, self.layout, rows, offsets, firsts, self.mark)

    def pack(self) -> Dataset:
        """The chunk's rows as samples, with their weights if a column has them."""
        layout, count = self.layout, len(self.firsts)
        is_unbroken = all(self.offsets[end - 1] - self.offsets[first] == end - 1 - first for first, end in self._spans)
        packer = self.start.packer_for([self.offsets[row] for row in self.firsts], bool(layout.size) and is_unbroken)
        joined = {field.name: self._joined(packer, field) for field in layout.places}
        sizes = {size: self._numbers(size, place) for size, place in layout.stated_sizes.items()}
        dataset = packer.finish(count, joined, lambda size: sizes.get(size, []))
        read = {layout.group, layout.weight, *layout.stated_sizes.values()}.union(*layout.places.values())
        dataset.unread = tuple(name for place, name in enumerate(layout.header.names) if name and place not in read)
        return dataset if layout.weight is None else dataset.weighted(self._numbers("the weight", layout.weight))

    def _error(self, row: int, place: int, what: str, problem: str) -> DataError:
        sample = self.start.sample + int(np.searchsorted(self.firsts, row, "right")) - 1
        name = self.layout.header.names[place]
        return DataError(f"{self.start.at(self.offsets[row])}: sample {sample}: {what}, in column '{name}', {problem}")

    def _cells(self, places: Sequence[int], of_each_row: bool, what: str) -> tuple[list[str], MakeError]:
        """The cells of some columns, in each row or in each sample's first; and the maker of errors about them.

        A value that belongs to a sample stands in its first row. The other rows repeat it, or leave it out.
        """
        rows = range(len(self.rows)) if of_each_row else self.firsts
        if len(rows) < len(self.rows):
            for (first, end), place in itertools.product(self._spans, places):
                for row in range(first + 1, end):
                    if (cell := self.rows[row][place].strip(PADDING)) not in (
                        "",
                        self.rows[first][place].strip(PADDING),
                    ):
                        problem = f"changes to {cell!r:.40} within the sample; part samples by blank rows, or --group"
                        raise self._error(row, place, what, problem)

        def make_error(element: int, problem: str) -> DataError:
            return self._error(rows[element // len(places)], places[element % len(places)], what, problem)

        return [self.rows[row][place] for row in rows for place in places], make_error

    def _numbers(self, what: str, place: int) -> list[Any]:
        """Each sample's number in one column, such as its weight. Messages call it `what`."""
        found, make_error = self._cells([place], False, what)
        return list(self._read_numbers(Field(what, "input", "int", ()), found, make_error))

    def _read_numbers(self, field: Field, found: Sequence[str], make_error: MakeError) -> Any:
        bare = [cell.strip(PADDING) for cell in found]
        is_stated = bool(self.start.reading.decimal)
        return numbers.read_numbers(field, bare, self.mark, is_stated, self._marks(field), make_error)

    def _marks(self, field: Field) -> Marks:
        """The marks of a missing label. For a sequence they exclude words such as NA, which may well spell one."""
        return marks_in_text(self.start.packer, field, () if field.is_sequence else NOT_AVAILABLE)

    def _joined(self, packer: Packer, field: Field) -> Joined:
        """A field's values in all samples, end to end, from a column for each element or from cells with lists."""
        places, shape, counts_rows = (
            self.layout.places[field],
            self.layout.row_shape(field),
            self.layout.counts_rows(field),
        )
        found, make_error = self._cells(places, counts_rows, str(field))
        is_listed = field.kind == "features" or field.is_sequence or (len(places) == 1 and shape not in ((), (1,)))
        if is_listed or (shape == (1,) and found and cells.listed(found[0])):
            marks = self._marks(field)
            is_spelled = len(shape) == 1 and holds_strings(packer, field)
            values = [
                _array(field, cell, marks, is_spelled, functools.partial(make_error, at))
                for at, cell in enumerate(found)
            ]
            return packer.join_samples(field, [values[a:b] for a, b in self._spans] if counts_rows else values)
        count = len(self.firsts)
        lengths: tuple[Lengths, ...] = tuple(map(int, shape))
        if counts_rows:
            lengths = (np.diff(np.asarray(self.firsts, np.int64), append=len(self.rows)), *lengths)
        if numbers.holds_numbers(packer.schema, field):
            return Joined(self._read_numbers(field, found, make_error), count, lengths)
        rows = range(len(self.rows)) if counts_rows else self.firsts

        def where(element: int) -> str:
            return self.start.at(self.offsets[rows[element // len(places)]])

        return Joined(read_labels(field, Coded.of(found), self._marks(field), where, cells.unguarded), count, lengths)

    def with_answers(self, answers: Answers, delimiter: str | None = None) -> bytes:
        """The header and the rows, with further columns predicted_NAME. A title is left out."""
        layout, schema, names = self.layout, self.start.packer.schema, list(self.layout.header.names)
        texts = {
            place
            for field, columns in layout.places.items()
            if not numbers.holds_numbers(schema, field) and not field.is_sequence
            for place in columns
        }
        marks = dict.fromkeys(range(len(names)), Marks())
        for field, places in layout.places.items():
            marks |= dict.fromkeys(places, self._marks(field))
        rows = [[_passed_on(cell, place in texts, marks[place]) for place, cell in enumerate(row)] for row in self.rows]
        for field in schema.with_role("output"):
            name = f"predicted_{field.name}"
            while any(other == name or other.startswith(f"{name}[") for other in names):
                name = f"_{name}"
            names += _column_names(name, layout.row_shape(field))
            for (first, end), answer in zip(self._spans, answers, strict=True):
                values = answer[field.name] if layout.counts_rows(field) else [answer[field.name]] * (end - first)
                for row, value in zip(rows[first:end], values, strict=True):
                    row += _answer_cells(value, layout.row_shape(field), self.mark)
        if layout.size and layout.group is None:
            rows = [row for first, end in self._spans for row in (*rows[first:end], [])]
        has_header = self.start.sample == 0 and layout.header.offset >= 0
        header = [list(map(cells.guarded, names))] if has_header else []
        return _encoded(header + rows, delimiter or layout.header.delimiter)


def _array(field: Field, cell: str, marks: Marks, is_spelled: bool, make_error: Callable[[str], DataError]) -> Any:
    """One cell's array, features or sequence; None for a missing label. If it `is_spelled`, it may be a string."""
    text = cells.unguarded(cell)
    if (value := cells.listed(text)) is not None:
        return value
    if cell.strip(PADDING) in marks:
        return None
    if field.is_sequence or field.kind == "features":
        return text if field.is_sequence else text.split()
    if is_spelled:
        has_gaps = not marks.values.isdisjoint(text)
        return [None if label in marks else label for label in composed(text)] if has_gaps else text
    raise make_error(f"is {cell!r:.40}: it must be a list such as [1, 2], or else have a column for each element")


def _passed_on(cell: str, is_text: bool, marks: Marks) -> str:
    """A cell that is copied to the output.

    The mark of a missing label gets no apostrophe, which would make it a label.
    """
    if (bare := cell.strip(PADDING)) in marks:
        return bare
    return cells.guarded(cells.unguarded(cell)) if is_text and bare != "?" else cells.defused(bare)


def _column_names(name: str, shape: Sequence[Any]) -> list[str]:
    return [f"{name}[{n}]" for n in range(math.prod(shape))] if _is_spread(shape) else [name]


def _is_spread(shape: Sequence[Any]) -> bool:
    """Whether an array of this shape is written with a column for each element, rather than as a list in one cell."""
    return bool(shape) and all(isinstance(extent, int) for extent in shape)


def _answer_cells(value: Any, shape: Sequence[Any], mark: str) -> list[str]:
    if shape and not _is_spread(shape):
        return [json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist)]
    items = np.array(value, object).reshape(-1).tolist()
    return [cells.guarded(item) if isinstance(item, str) else str(item).replace(".", mark) for item in items]


def _encoded(rows: Iterable[Sequence[str]], delimiter: str) -> bytes:
    # A spreadsheet may take another mark for the delimiter, and so start a formula in mid-text.
    special = re.compile(rf'["\r\n{re.escape(delimiter)}]|[,;\t]\s*[-=+@]')
    quoted = (
        ['"{}"'.format(cell.replace('"', '""')) if special.search(cell) else cell for cell in row] for row in rows
    )
    return join_lines([delimiter.join(row) for row in quoted])


def write(outputs: Sequence[Field], answers: Answers, delimiter: str, with_header: bool) -> bytes:
    """The bytes of a table of the answers alone, with a row for each sample."""
    names = [name for field in outputs for name in _column_names(field.name, field.shape)]
    rows = [[cell for f in outputs for cell in _answer_cells(answer[f.name], f.shape, ".")] for answer in answers]
    return _encoded([names, *rows] if with_header else rows, delimiter)


def read_chunks(usual_delimiter: str, start: Start, size: int | None) -> Iterator[FileChunk]:
    """Finds the header, and reads the rows in chunks of about `size` characters, cut between samples."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold an array
    lines = (line for chunk in start.chunks() for line in split_lines(chunk))
    top = list(itertools.islice(lines, max(MAX_TITLE_LINES, start.reading.header or 0)))
    if not any(map(str.strip, top)) and (line := next(filter(str.strip, lines), None)) is not None:
        raise DataError(f"{start.path}: the first {len(top)} lines are blank, up to {line!r:.20}; give --header LINE")
    if not any(map(str.strip, top)):
        yield Table(start, Layout(Header(-1, usual_delimiter, []), {}, None, None, None, {}), [], [], [])
        return
    header = find_header(start, top, usual_delimiter)
    records = _records(start, header, itertools.islice(enumerate(itertools.chain(top, lines)), header.offset + 1, None))
    first = next((record for record in records if record[1]), None)
    layout = find_layout(start, header, first[1] if first else None)
    yield from _cut(start, layout, itertools.chain([first] if first else [], records), size)


def _records(start: Start, header: Header, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    """Each row and its line. A blank row has no cells, and a header that is repeated, as in joined files, is blank."""
    delimiter, width, names = header.delimiter, len(header.names), [name.casefold() for name in header.names]
    for offset, line in lines:
        row = line.split(delimiter)
        if delimiter == "\t" and len(row) == width:  # where many files quote nothing, so that " is a word
            row = list(map(_unquoted, row)) if '"' in line else row
        elif '"' in line or delimiter == " ":
            rest = (f"{text}\n" for text in itertools.chain([line.strip(" ")], (text for _, text in lines)))
            try:
                row = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                problem = 'a quote is not closed at the end of its cell; within a quoted cell, write " as ""'
                raise DataError(f"{start.at(offset)}: {problem}") from None
        if not "".join(row).strip(PADDING):
            yield offset, []
            continue
        if len(row) < width or "".join(row[width:]).strip(PADDING):
            named = f"the header on line {header.offset + 1} has" if header.offset >= 0 else "--columns names"
            raise DataError(
                f"{start.at(offset)}: this row has {counted(len(row), 'cell')}, but {named} {width}; "
                f"quote any cell that holds {delimiter!r}, or give the right --delimiter or --header"
            )
        is_header = width > 1 and all(map(str.__eq__, (cell.strip(PADDING).casefold() for cell in row), names))
        yield offset, [] if is_header else row[:width]


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _cut(start: Start, layout: Layout, records: Iterable[tuple[int, list[str]]], size: int | None) -> Iterator[Table]:
    """Groups the rows into samples, and the samples into chunks of about `size` characters, without rows of totals."""
    rows: list[list[str]] = []
    offsets: list[int] = []
    firsts: list[int] = []
    groups: dict[str, int] = {}  # the line on which each began
    length, is_parted = 0, True  # the chunk's characters so far, and whether the next row starts a sample
    decimal_mark, totals = DecimalMark(start, layout), Totals(start, layout)

    def finished(ends: bool) -> Table:
        mark = decimal_mark.of_chunk(rows, offsets, ends)
        return Table(start, layout, rows, offsets, firsts, mark).without(totals.rows_to_drop(rows, offsets, mark, ends))

    for offset, row in records:
        if not row:
            is_parted = True
            continue
        group = "" if layout.group is None else row[layout.group].strip(PADDING)
        if layout.group is not None:
            is_parted = not rows or group not in ("", rows[firsts[-1]][layout.group].strip(PADDING))
        if is_parted or layout.size is None:
            if size is not None and length >= size:
                yield (table := finished(ends=False))
                start, rows, offsets, firsts, groups, length = start.after(0, len(table.firsts)), [], [], [], {}, 0
            if group and groups.setdefault(group, offset) != offset:
                problem = f"the rows of {group!r:.40} began on line {groups[group] + 1}; sort the rows by their group"
                raise DataError(f"{start.at(offset)}: {problem}")
            firsts.append(len(rows))
        rows.append(row)
        offsets.append(offset)
        length, is_parted = length + sum(map(len, row)) + len(row), False
    last = finished(ends=True)
    _warn_of_single_sample(last)
    yield last


def _warn_of_single_sample(last: Table) -> None:
    """Warns if all rows made one sample, though a column that is not read might tell samples apart."""
    start, layout, rows = last.start, last.layout, last.rows
    unused = set(range(len(layout.header.names))).difference(*layout.places.values())
    if unused and layout.group is None and start.sample == 0 and len(last.firsts) == 1 < len(rows):
        warn(
            f"{start.path}: all {len(rows)} rows are read as one sample; if a column tells samples apart, "
            f"name it, as in --group '{layout.header.names[min(unused)]}'"
        )
