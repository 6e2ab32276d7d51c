"""Text files that give a constant its value."""

import csv
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import PLAIN
from ebmdsl.data.formats import numbers
from ebmdsl.errors import DataError

_NOT_FINITE = re.compile(r"[-+]?(?:inf|infinity|nan)", re.IGNORECASE | re.ASCII)


def read_lines(path: files.PathLike, is_table: bool) -> Any:
    """A table of numbers, or else one string a line. In CSV or TSV, rows with no number may stand above the table."""
    lines = {number: line.strip() for number, line in enumerate(files.read_text(path).split("\n"), 1) if line.strip()}
    texts = list(lines.values())
    if not texts:
        raise DataError(f"{path}: this file is empty")
    if all(text.isdecimal() for text in texts) and any(text[0] == "0" and text[1:] for text in texts):
        return texts  # words of digits, whose leading zeros count
    table = _delimited(path, lines) if is_table else None
    table = _spaced(texts) if table is None else table
    return texts if table is None else table[:, 0] if table.shape[1] == 1 else table


def _spaced(lines: Sequence[str]) -> Array | None:
    """The table whose numbers are parted by white space; None if the lines are no such table."""
    rows = [line.replace("\u2212", "-").split() for line in lines]
    if len(set(map(len, rows))) > 1:  # as in OpenFst's text
        return None
    cells = [cell for row in rows for cell in row]
    if not all(PLAIN.fullmatch(cell) or _NOT_FINITE.fullmatch(cell) for cell in cells):
        return None
    table = np.array(rows, np.float64)
    return table.astype(np.int64) if all(cell.lstrip("+-").isdigit() and len(cell) < 16 for cell in cells) else table


def _delimited(path: files.PathLike, lines: dict[int, str]) -> Array | None:
    """The table of numbers in CSV or TSV, from its lines by their numbers; None if the lines are no such table."""
    texts = list(lines.values())
    # The middle line counts too, or a note below a table would turn it into a list of strings.
    shown = (mark for text in (texts[-1], texts[len(texts) // 2]) for mark in ";\t," if mark in text)
    if (delimiter := next(shown, None)) is None:
        return None
    rows: dict[int, list[str]] = {}
    for line, text in lines.items():
        try:
            cells = [cell.strip() for cell in next(csv.reader([text.rstrip(f"{delimiter} ")], delimiter=delimiter), [])]
        except csv.Error:
            return None
        if cells and (rows or any(_value(cell, ".") is not None or _value(cell, ",") is not None for cell in cells)):
            rows[line] = cells
    if not rows:
        return None
    mark = numbers.shown_mark(cell for row in rows.values() for cell in row) or ("," if delimiter == ";" else ".")
    (first, top), values = next(iter(rows.items())), list[float]()
    for line, row in rows.items():
        if len(row) != len(top):
            raise DataError(f"{path}:{line}: this row has {len(row)} cells, but line {first} has {len(top)}")
        for cell in row:
            if (value := _value(cell, mark)) is None:
                problem = f"{cell!r:.40} is not plainly a number, where the decimal mark is '{mark}'"
                raise DataError(f"{path}:{line}: {problem}; save the numbers alone, with no marks for thousands")
            values.append(value)
    is_integer = all(isinstance(value, int) and abs(value) < 10**15 for value in values)
    return np.array(values, np.int64 if is_integer else np.float64).reshape(len(rows), len(top))


def _value(cell: str, mark: str) -> int | float | None:
    """The cell's number, with the decimal mark `mark`; None if it holds none."""
    try:
        return float(cell) if _NOT_FINITE.fullmatch(cell) else numbers.number(cell, mark, is_stated=False)
    except ValueError:
        return None
