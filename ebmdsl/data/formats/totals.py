"""Noticing the rows of totals that spreadsheets put among and below the data.

A row is a total if it says so, or if it *adds up*: its numbers are the sums of all rows above, or of the *run* of rows
since the last total. A table is read in *chunks* of rows. A *place* is a column's index.
"""

import re
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.formats import numbers
from ebmdsl.data.formats.cells import PADDING
from ebmdsl.data.formats.chunk import Start
from ebmdsl.data.formats.table_layout import Layout
from ebmdsl.errors import warn

_WORDS = (
    *("total", "totals", "subtotal", "subtotals", "totale", "totaal", "totaux"),
    *("sum", "summe", "suma", "summa", "somme"),
    *("gesamt", "gesamtsumme", "gesamtergebnis", "ergebnis", "razem", "итого", "всего", "합계"),
    *("合计", "总计", "小计", "合計", "總計", "総計", "小計"),
)
_WORD = re.compile(rf"\b(?:{'|'.join(_WORDS)})\b", re.IGNORECASE)
# Only the first few columns of each kind are looked at, which keeps wide tables quick to read.
_MAX_SUMMED_COLUMNS, _MAX_NAMING_COLUMNS = 6, 3
_ROUNDING = 1e-3  # the relative error that a sum may have
# With no word for it, a row counts as totals only if so many additions come out right; with an empty cell, one will do.
_MIN_ADDITIONS = 3


def _may_hold_word(cells: Sequence[str]) -> bool:
    """Whether any cell contains one of `_WORDS`. It is many times quicker than a search with `_WORD` in each."""
    text = "\n".join(cells).lower()
    return any(word in text for word in _WORDS)


class _Sums:
    """The running sum of each column over some rows."""

    def __init__(self, columns: int) -> None:
        # For each column: the sum, the largest magnitude, and the number of terms that are not 0.
        self._sums, self._largest, self._terms = np.zeros((3, columns))

    def add(self, values: Array) -> None:
        self._sums += values.sum(0)
        self._largest = np.maximum(self._largest, abs(values).max(0, initial=0))
        self._terms += (values != 0).sum(0)

    def additions_behind(self, row: Array) -> Array:
        """For each column, how many additions make the row's value; 0 where it is not the sum."""
        is_sum = (abs(row - self._sums) <= _ROUNDING * abs(row)) & (abs(row) > self._largest)
        return np.where(is_sum, self._terms - 1, 0)

    def is_repeated_by(self, row: Array) -> bool:
        """Whether the row holds all the sums, as the subtotal of a single row does."""
        return bool(row.any() and (row == self._sums).all())


class Totals:
    """Finds the rows of totals in one table.

    It sees the chunks in order, since a total adds up rows from all of them.
    """

    def __init__(self, start: Start, layout: Layout) -> None:
        self._start, self._choice, self._has_warned, self._is_first = start, start.reading.totals, False, True
        summed = [p for field, places in layout.places.items() if field.kind in ("real", "int") for p in places]
        others = sorted(set(range(len(layout.header.names))).difference(summed))
        labels = [p for field, places in layout.places.items() if field.role == "output" for p in places]
        # The columns of numbers that are added up, and the columns that are searched for a word such as "total".
        self._summed, self._naming = summed[:_MAX_SUMMED_COLUMNS], others[:_MAX_NAMING_COLUMNS]
        self._unread = set(others).difference(*layout.places.values())
        # The columns in which an empty cell suggests a total.
        self._usually_filled = [p for p in self._naming if p not in labels and p != layout.group]
        self._of_all, self._of_run = _Sums(len(self._summed)), _Sums(len(self._summed))

    def rows_to_drop(self, rows: Sequence[Sequence[str]], offsets: Sequence[int], mark: str, ends: bool) -> list[int]:
        """The indices of the rows to leave out of the next chunk.

        A row that says "total" and adds up is dropped. A doubtful one stays, unless the user has chosen otherwise.
        `offsets` are the rows' lines, `mark` is the decimal mark, and `ends` says that the chunk is the last.
        """
        if self._choice == "keep" or not rows:
            return []
        with np.errstate(all="ignore"):
            certain, doubtful = self._find(rows, self._values(rows, mark), ends)
        self._is_first = False
        if self._choice == "drop":
            return certain + doubtful
        if certain and not self._has_warned:
            self._warn(offsets[certain[0]], "and it adds up, so it and any others like it are left out")
            self._has_warned = True
        for row in doubtful:
            self._warn(offsets[row], "but is read as data")
        return certain

    def _warn(self, offset: int, consequence: str) -> None:
        remedy = "choose with --totals drop or --totals keep"
        warn(f"{self._start.at(offset)}: this looks like a row of totals, {consequence}; {remedy}")

    def _values(self, rows: Sequence[Sequence[str]], mark: str) -> Array:
        columns = [numbers.numbers_or_zeros([row[place] for row in rows], mark) for place in self._summed]
        return np.array(columns).reshape(len(columns), len(rows)).T

    def _find(self, rows: Sequence[Sequence[str]], values: Array, ends: bool) -> tuple[list[int], list[int]]:
        """The rows that are certainly totals, and the first and last rows if they may be."""
        places = [place for place in self._naming if _may_hold_word([row[place] for row in rows])]
        named = {number for place in places for number, row in enumerate(rows) if _WORD.search(row[place])}
        last, done = len(rows) - 1, 0
        certain, doubtful = [], []
        for number in sorted(named | ({last} if ends else set())):
            self._add(values[done:number])
            done, row = number, values[number]
            additions = np.maximum(self._of_all.additions_behind(row), self._of_run.additions_behind(row))
            is_called_so = self._is_called_total(rows[number])
            if number in named and (additions.any() or (is_called_so and self._of_run.is_repeated_by(row))):
                certain.append(number)
                done, self._of_run = number + 1, _Sums(len(self._summed))
            elif ends and number == last:
                has_gap = any(not rows[number][place].strip(PADDING) for place in self._usually_filled)
                adds_up = 2 * np.count_nonzero(additions) >= len(additions)
                if is_called_so or (adds_up and additions.sum() >= (1 if has_gap else _MIN_ADDITIONS)):
                    doubtful.append(number)
            elif self._is_first and number == 0 and is_called_so:
                doubtful.append(number)
        self._add(values[done:])
        return certain, doubtful

    def _add(self, values: Array) -> None:
        self._of_all.add(values)
        self._of_run.add(values)

    def _is_called_total(self, row: Sequence[str]) -> bool:
        """Whether a short cell that the model does not read says "total". In one that it reads, that may be data."""
        return any(len(row[place].split()) <= 2 and _WORD.search(row[place]) for place in self._unread)
