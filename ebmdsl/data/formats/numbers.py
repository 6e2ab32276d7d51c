"""Numbers as people and spreadsheets write them."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import PLAIN, MakeError, parsed_number
from ebmdsl.data.label_sets import AnyOf
from ebmdsl.data.missing import Marks
from ebmdsl.program.schema import Field, Schema

_NOT_PLAIN = re.compile(r"[^-+.\deE]", re.ASCII)
# Typographic minus signs, spaces and apostrophes, to ASCII.
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # its mark may be decimal, or may group thousands
# A number with grouped thousands. Group 1 is their separator, and group 2 the decimal mark, if any.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?", re.ASCII)
_TRUTHS = {"true": 1, "false": 0}


def holds_numbers(schema: Schema, field: Field) -> bool:
    """Whether the field's values are numbers, which includes labels from a declared domain of numbers."""
    if field.kind != "label":
        return field.kind in ("real", "int", "index")
    values = schema.domain(field.values).values
    return isinstance(values, range) or (values is not None and not any(isinstance(v, str) for v in values))


def is_ambiguous(cell: str) -> bool:
    """Whether the mark in a number such as 1.234 may be decimal, or may group thousands."""
    return bool(_AMBIGUOUS.fullmatch(cell.translate(_TYPOGRAPHY)))


def shown_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can be read in only one way."""
    for cell in cells:
        if ("," in cell or "." in cell) and not _AMBIGUOUS.fullmatch(text := cell.translate(_TYPOGRAPHY)):
            if grouped := _GROUPED.fullmatch(text):
                if mark := grouped[2] or {".": ",", ",": "."}.get(grouped[1]):
                    return mark
            elif PLAIN.fullmatch(text.replace(",", ".")):
                return "," if "," in text else "."
    return None


def read_numbers(
    field: Field, cells: Sequence[str], mark: str, is_stated: bool, missing: Marks, make_error: MakeError
) -> Array | list[Any]:
    """Parses a field's cells. A missing label becomes None, or NaN in an array of reals.

    `mark` is the decimal mark. The other mark groups thousands in 1,234 or 1.234 only if the user stated it.
    """
    joined = "".join(cells)
    is_plain = (mark == "." or "." not in joined) and not _NOT_PLAIN.search(joined.replace(mark, "."))
    if field.kind == "real" and is_plain:
        with contextlib.suppress(ValueError):
            plain = np.array(cells if mark == "." else [cell.replace(",", ".") for cell in cells], np.float64)
            return missing.blanked(field, plain)  # type: ignore[no-any-return]
    numbers: dict[str, int | float | AnyOf | None] = {}
    for cell in dict.fromkeys(cells):
        try:
            if cell.startswith("{") and (members := missing.members_in(cell)):
                numbers[cell] = AnyOf.of(number(member, mark, is_stated) for member in members)
                continue
            is_missing = cell in missing or (value := number(cell, mark, is_stated)) in missing
            numbers[cell] = None if is_missing else value
        except ValueError as error:
            raise make_error(cells.index(cell), f"is {cell!r:.40}: {error}") from None
    return [numbers[cell] for cell in cells]


def numbers_or_zeros(cells: Sequence[str], mark: str) -> Array:
    """A lenient reading, in which any cell that is no finite number counts as 0."""
    with contextlib.suppress(ValueError):
        if mark == ".":
            return np.nan_to_num(np.array(cells, np.float64), posinf=0, neginf=0)
    numbers = dict.fromkeys(cells, 0.0)
    for cell in numbers:
        with contextlib.suppress(ValueError):
            numbers[cell] = float(number(cell.strip(), mark, is_stated=True))
    return np.nan_to_num(np.array([numbers[cell] for cell in cells], np.float64), posinf=0, neginf=0)


def number(cell: str, mark: str, is_stated: bool) -> int | float:
    """Parses one cell with the decimal mark `mark`. Raises a ValueError with advice if it is bad or ambiguous.

    Unless the user stated the mark (`is_stated`), a number such as 1,234 that has only the other mark is ambiguous.
    """
    text = cell.translate(_TYPOGRAPHY)
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if _AMBIGUOUS.fullmatch(text) and mark not in text and not is_stated:
        raise ValueError(
            "its mark may be a decimal one, or group thousands; say which, with --decimal . or --decimal ,"
        )
    if (grouped := _GROUPED.fullmatch(text)) and grouped[1] != mark and grouped[2] in (mark, None):
        text = text.replace(grouped[1], "")
    if mark == "," and "." in text and PLAIN.fullmatch(text):
        raise ValueError(
            "it has a point, where the decimal mark is a comma; write all numbers alike, or give --decimal"
        )
    if not PLAIN.fullmatch(plain := text.replace(",", ".") if mark == "," else text):
        has_comma = PLAIN.fullmatch(text.replace(",", "."))
        hint = "; if the decimal mark is a comma, give --decimal ," if has_comma else ""
        raise ValueError(f"it must be a number{hint}")
    return parsed_number(plain)  # type: ignore[no-any-return]
