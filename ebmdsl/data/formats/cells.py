"""Escaping text in the cells of a table, so that spreadsheets neither run nor change it; and cells that hold lists."""

import ast
import json
import re
import warnings
from typing import Any

from ebmdsl.data.columns import PLAIN

PADDING = " \t\u00a0"  # the white space that is stripped from a cell
_INTEGER = re.compile(r"0|-?[1-9]\d{0,10}", re.ASCII)  # which a spreadsheet shows as it is written
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # the start of a formula, also in full-width characters
_CODE = re.compile(r"0\d+|\d{16,}", re.ASCII)  # which would lose digits as a number
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet converts: numbers, money, times, dates, truth values and error codes.
_VALUE = re.compile(
    rf"[$€£(]?[.,]?\d[-\d.,:/ ]*(?:e[-+]?\d+|[%)$€£]|[ap]m)?|true|false|#[a-z][a-z/0]+[!?]|#n/a"
    rf"|{_MONTH}[-/ ]?\d[-\d,/ ]*|\d+[-/ ]?{_MONTH}[-\d/ ]*",
    re.IGNORECASE,
)


def _would_change(text: str) -> bool:
    """Whether the text would change in a spreadsheet, or on being read back."""
    bare = text.lstrip("'")
    if bare == "?" or bare != bare.strip(PADDING) or bare.startswith(("\r", "\n")):
        return True
    return bool((_FORMULA.match(bare) or _VALUE.fullmatch(bare)) and not _INTEGER.fullmatch(bare))


def guarded(text: str) -> str:
    """The text as a cell: with a leading apostrophe if a spreadsheet would take it for a formula, number or date."""
    return f"'{text}" if _would_change(text) else text


def unguarded(cell: str) -> str:
    """The inverse of `guarded`: the text of a cell. Padding is stripped unless the cell is guarded."""
    cell = cell.lstrip(PADDING)
    return cell[1:] if cell.startswith("'") and _would_change(cell[1:]) else cell.rstrip(PADDING)


def defused(cell: str) -> str:
    """Escapes a cell that is only copied through: formulas and long codes get an apostrophe, numbers and dates not."""
    is_formula = _FORMULA.match(cell) and not PLAIN.fullmatch(cell.replace(",", "."))
    return f"'{cell}" if is_formula or _CODE.fullmatch(cell) else cell


def listed(cell: str) -> Any:
    """The list or mapping that a cell spells in JSON or, as pandas writes one, in Python; or else None."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(cell)))  # so that it holds only what JSON can
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
