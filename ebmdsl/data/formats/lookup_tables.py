"""Text files that give a look-up table: a key on each line, and then its value.

That is the form of GloVe's, word2vec's and fastText's vectors, and of most lexicons. A set has only keys.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.data.columns import PLAIN
from ebmdsl.data.formats import constants
from ebmdsl.data.lookups import LookupTable
from ebmdsl.errors import DataError, warn

_COUNTS = re.compile(r"(\d+) (\d+)", re.ASCII)  # word2vec's first line: how many words, and how wide
_BROWN_PATH = re.compile(r"([01]+)\t([^\t]+)\t\d+", re.ASCII)  # a cluster, a word and its count
_SEPARATOR_HINT = re.compile(r"sep=.")  # a first line that tells Excel the delimiter
_TOP_LINES = 10  # which show the delimiter, and may start with a title
_KEY_HEADINGS = ("word", "key", "token", "text", "term", "name", "form")
_DTYPES = {"int": np.int64, "real": np.float64, "vector": np.float32}  # float32 is what vectors are trained in

Row = tuple[int, str, list[str]]  # a line's number, its key, and the cells of its value


def read_table(path: files.PathLike, kind: str, is_csv: bool) -> LookupTable:
    """The table in a file, whose values are of this `kind`: text, int, real or vector.

    Raises a DataError that names a faulty line. A key that is given again keeps its first value, with a warning.
    """
    lines = _csv_lines(path) if is_csv else _lines(path)
    top = list(itertools.islice(lines, _TOP_LINES))
    if not top:
        raise DataError(f"{path}: this file is empty")
    stated = _stated_count(top) if kind == "vector" else None
    top = top[1:] if stated is not None else top
    shown = [next((mark for mark in ("\t;," if is_csv else "\t") if mark in text), " ") for _, text in top]
    delimiter = max(shown, key=lambda mark: (shown.count(mark), mark != " "))
    top = top if delimiter == " " else _without_title(path, top, delimiter, is_csv)
    rows = _rows(path, itertools.chain(top, lines), kind, delimiter, is_csv)
    entries: dict[str, Any] = {}
    count, conflicts = 0, []
    for line, key, cells in _without_header(path, rows, kind, is_csv):
        value = cells[0] if kind == "text" else _numbers(cells, kind, f"{path}:{line}")
        if entries.setdefault(key, value) is not value and not np.array_equal(entries[key], value):
            conflicts.append(f"{path}:{line}: {key!r:.40} has had another value above")
        count += 1
    if not entries:
        raise DataError(f"{path}: this file has only a header")
    if stated is not None and count != stated:
        raise DataError(f"{path}: the first line promises {stated:,} words, but {count:,} follow; correct or remove it")
    if conflicts:
        others = f", as have {len(conflicts) - 1:,} more keys" if conflicts[1:] else ""
        warn(f"{conflicts[0]}{others}; the first value is kept")
    return LookupTable.of(list(entries), list(entries.values()))


def read_set(path: files.PathLike, suffix: str, is_text: bool) -> Any:
    """The entries of a set: a list of strings, or unless it `is_text`, an array if they are all numbers.

    Raises a DataError for a line with several cells, since either could be the entry.
    """
    is_table, is_csv = suffix in (".csv", ".tsv"), suffix == ".csv"
    lines = list(_csv_lines(path) if is_csv else _lines(path))
    if not lines:
        raise DataError(f"{path}: this file is empty")
    with contextlib.suppress(DataError):  # then it is no table of numbers
        table = None if is_text else constants.read_lines(path, is_table)
        # Words above a column of numbers are entries, though that reader skips them as a title.
        if isinstance(table, np.ndarray) and (table.ndim == 2 or len(table) >= len(lines) - 1):
            return table
    delimiter = next((mark for mark in "\t;," if mark in lines[0][1]), ",")
    entries = []
    for line, text in lines:
        cells = _csv_cells(text, delimiter, f"{path}:{line}") if is_csv else text.split("\t")
        cells = [cell.strip() for cell in cells if cell.strip()]
        if len(cells) > 1:
            raise DataError(
                f"{path}:{line}: a set has one entry a line, but this line has {len(cells)} cells; keep one column, "
                "or declare a map such as 'const m[text] : text', whose keys 'in' searches"
            )
        entries += cells
    if is_table and entries and entries[0].lower() in _KEY_HEADINGS:
        del entries[0]
    if not entries:
        raise DataError(f"{path}: this file has no entries")
    return entries


def _lines(path: files.PathLike) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only ASCII spaces are cut, since others occur within words."""
    lines = (line for chunk in files.text_chunks(path) for line in chunk.removesuffix("\n").split("\n") if chunk)
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip(" \t")))


def _csv_lines(path: files.PathLike) -> Iterator[tuple[int, str]]:
    """The lines of a CSV file, without the rows of empty cells and the `sep=` line that spreadsheets add."""
    for number, text in _lines(path):
        if text.strip(",; \t") and not (number == 1 and _SEPARATOR_HINT.fullmatch(text)):
            yield number, text


def _csv_cells(text: str, delimiter: str, where: str) -> list[str]:
    try:
        return [cell.strip(" ") for cell in next(csv.reader([text], delimiter=delimiter))]
    except csv.Error as error:
        raise DataError(f"{where}: {error}") from None


def _stated_count(top: list[tuple[int, str]]) -> int | None:
    """The number of words, if the first of these lines is word2vec's header."""
    counts = _COUNTS.fullmatch(top[0][1])
    return int(counts[1]) if counts and top[1:] and len(top[1][1].split(" ")) > int(counts[2]) > 1 else None


def _without_title(
    path: files.PathLike, top: list[tuple[int, str]], delimiter: str, is_csv: bool
) -> list[tuple[int, str]]:
    """The lines without a title: those above the first value, unless each may be a word whose value is empty."""
    rows = (_csv_cells(text, delimiter, f"{path}:{line}") if is_csv else text.split(delimiter) for line, text in top)
    place, key = next(((place, row[0]) for place, row in enumerate(rows) if any(row[1:])), (0, ""))
    are_entries = all(delimiter in text and " " not in text for _, text in top[:place])
    if not place or (are_entries and key.lower() not in _KEY_HEADINGS):
        return top
    warn(f"{path}:{top[0][0]}: what stands above line {top[place][0]} has no value, so it is skipped as a title")
    return top[place:]


def _rows(
    path: files.PathLike, lines: Iterator[tuple[int, str]], kind: str, delimiter: str, is_csv: bool
) -> Iterator[Row]:
    """Cuts the lines up. Where spaces part the cells, a key may have spaces too, so the value counts from the end."""
    width = None if kind == "vector" else 1
    for line, text in lines:
        if kind == "text" and (brown := _BROWN_PATH.fullmatch(text)):
            key, cells = brown[2], [brown[1]]
        elif delimiter == " ":
            key, *cells = re.split(" +", text) if "  " in text else text.split(" ")
            if width and kind != "text" and len(cells) > width and not PLAIN.fullmatch(cells[-width - 1]):
                key, cells = " ".join([key, *cells[:-width]]), cells[-width:]
        elif is_csv:
            key, *cells = _csv_cells(text, delimiter, f"{path}:{line}")
            while len(cells) > (width or 1) and not cells[-1]:
                cells.pop()
            cells = [cell.replace(",", ".") for cell in cells] if delimiter == ";" and kind != "text" else cells
        else:
            key, *cells = (cell.strip(" ") for cell in text.split("\t"))
            cells = cells[0].split(" ") if kind == "vector" and len(cells) == 1 else cells
        width = width or max(len(cells), 1)
        if len(cells) != width:
            wanted = "one value" if width == 1 else f"{width} numbers"
            hint = "; put a tab between a key and a value that have spaces" if delimiter == " " and cells else ""
            raise DataError(f"{path}:{line}: expected a key and {wanted}, but {len(cells)} follow the key{hint}")
        yield line, key, cells


def _without_header(path: files.PathLike, rows: Iterator[Row], kind: str, is_csv: bool) -> Iterator[Row]:
    """A first row is a header if its key is a usual heading, and its value is no number and is no other row's.

    The column numbers that pandas writes above vectors in CSV are a header too.
    """
    first = next(rows)
    line, key, cells = first
    if is_csv and key.lower() in ("", *_KEY_HEADINGS) and cells[1:] and cells == list(map(str, range(len(cells)))):
        return rows
    if key.lower() not in _KEY_HEADINGS and cells[-1].lower() in ("word", "token"):
        rest = list(rows)
        if not any(other == cells for _, _, other in rest):
            warn(f"{path}:{line}: this looks like a header with {cells[-1]!r} last, but the first column is the key")
        return iter([first, *rest])
    if key.lower() in _KEY_HEADINGS and not PLAIN.fullmatch(cells[0]):
        if kind != "text":
            return rows
        rest = list(rows)
        return iter([first, *rest] if any(other == cells for _, _, other in rest) else rest)
    return itertools.chain([first], rows)


def _numbers(cells: list[str], kind: str, where: str) -> Any:
    try:
        with np.errstate(over="ignore"):
            values = np.array(cells, _DTYPES[kind])
    except (ValueError, OverflowError):
        values = np.array([np.nan])
    if not np.isfinite(values).all() or (kind == "int" and abs(int(values[0])) >= 2**62):
        wanted = {"int": "a whole number", "real": "a finite number", "vector": "finite numbers"}[kind]
        raise DataError(f"{where}: expected {wanted} after the key, but found {' '.join(cells)!r:.60}")
    return values if kind == "vector" else values[0]
