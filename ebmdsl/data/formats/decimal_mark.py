"""Finding the decimal mark of a table.

A table is read in *chunks* of rows. A *place* is a column's index, and an *offset* a line's number, counted from 0.
"""

from collections.abc import Iterator, Sequence

from ebmdsl.data.formats import numbers
from ebmdsl.data.formats.cells import PADDING
from ebmdsl.data.formats.chunk import Start
from ebmdsl.data.formats.table_layout import Layout
from ebmdsl.errors import DataError, warn

_REMEDY = "say which is the decimal mark, with --decimal . or --decimal ,"


class DecimalMark:
    """Decides whether a table's decimal mark is a point or a comma.

    It takes the mark that the user stated, or else the one that a number shows in the columns that are read, or else
    the usual one for the delimiter. It sees the table's chunks in order, so that all are read alike.
    """

    def __init__(self, start: Start, layout: Layout) -> None:
        self._start, self._known, schema = start, start.reading.decimal, start.packer.schema
        # The columns that are read as numbers.
        self._read = [
            p for field, places in layout.places.items() if numbers.holds_numbers(schema, field) for p in places
        ]
        self._read += [] if layout.weight is None else [layout.weight]
        self._usual = "," if layout.header.delimiter == ";" else "."
        unread = set(range(len(layout.header.names))).difference(self._read, *layout.places.values())
        self._unread = [] if layout.header.delimiter == "," else sorted(unread)  # they only cause a warning
        self._unread_mark: str | None = None  # the mark that the other columns show
        self._guess: str | None = None  # describes the first ambiguous number, read with the usual mark

    def of_chunk(self, rows: Sequence[Sequence[str]], offsets: Sequence[int], ends: bool) -> str:
        """The mark for the next chunk, whose rows are on the lines `offsets`. `ends` says that it is the last.

        Raises a DataError if the chunk contradicts the mark that was assumed for an earlier one.
        """
        if self._known is None:
            self._known = numbers.shown_mark(_cells(rows, self._read))
            if self._guess and self._known not in (None, self._usual):
                raise DataError(f"{self._guess}, but later numbers have the mark '{self._known}'; {_REMEDY}")
        if self._known is not None:
            return self._known
        self._guess = self._guess or self._first_guess(rows, offsets)
        self._unread_mark = self._unread_mark or numbers.shown_mark(_cells(rows, self._unread))
        if ends and self._guess and self._unread_mark not in (None, self._usual):
            warn(f"{self._guess}, though a column that is not read has the mark '{self._unread_mark}'; {_REMEDY}")
        return self._usual

    def _first_guess(self, rows: Sequence[Sequence[str]], offsets: Sequence[int]) -> str | None:
        for number, cell in enumerate(_cells(rows, self._read)):
            if self._usual in cell and numbers.is_ambiguous(cell):
                return f"{self._start.at(offsets[number // len(self._read)])}: {cell!r} is taken to have a decimal mark"
        return None


def _cells(rows: Sequence[Sequence[str]], places: Sequence[int]) -> Iterator[str]:
    """The cells of some columns, row by row; or none if no cell has a mark, which is quick to check for all at once."""
    cells = [row[place] for row in rows for place in places]
    joined = "".join(cells)
    return (cell.strip(PADDING) for cell in (cells if "." in joined or "," in joined else ()))
