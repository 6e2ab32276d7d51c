"""The marks of a missing label that text formats have by default, and labels that are read with them.

A *mark* is a cell, such as "?", that stands for a missing label. `Coded` holds cells as their distinct values, and a
code for each cell.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ebmdsl.data import label_sets
from ebmdsl.data.dataset import Coded
from ebmdsl.data.formats.numbers import holds_numbers
from ebmdsl.data.missing import Marks
from ebmdsl.data.packing import Packer
from ebmdsl.program.schema import Field

# As R, Excel, pandas and databases write a missing value in a table.
NOT_AVAILABLE = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_NO_NUMBER = {form for mark in (*NOT_AVAILABLE, "None") for form in (mark, mark.lower(), mark.upper(), mark.title())}
_BEYOND_DOUBT = ("", "_")  # marks that a format itself defines, so that reading one needs no warning


def marks_in_text(packer: Packer, field: Field, further: Collection[str] = ()) -> Marks:
    """The marks of a missing label for a field in a text format.

    By default they are the empty cell, "?", the format's `further` marks, and for a number words such as NA.
    """
    is_number = holds_numbers(packer.schema, field) and not field.is_sequence
    marks = packer.marks(field, ["", "?", *further, *(_NO_NUMBER if is_number else ())])
    if not label_sets.takes_sets(field):
        return marks
    domain = packer.schema.domain(field.values) if field.kind == "label" else None
    labels = (domain.values or packer.learned.get(domain.name, ())) if domain and not is_number else ()

    def members_in(cell: str) -> list[str] | None:
        members = label_sets.members_in_text(cell)
        return None if members is None or cell in labels else members

    return dataclasses.replace(marks, members_in=members_in)


def read_labels(
    field: Field, cells: Coded, marks: Marks, where: Callable[[int], str], text_of: Callable[[str], str] | None = None
) -> Coded:
    """The cells as labels: None for each mark of a missing one, and `text_of(cell)` or the set that it spells.

    `where(index)` names the line of an element, for warnings.
    """
    values: Sequence[Any] = cells.values if text_of is None else list(map(text_of, cells.values))
    if label_sets.takes_sets(field):
        values = [label_sets.AnyOf.of(marks.members_in(text) or [text]) for text in values]
    if not marks.values:
        return Coded(cells.codes, values)
    is_mark = [cell.strip(" \t\u00a0") in marks for cell in cells.values]
    for code in np.flatnonzero(is_mark).tolist():
        if marks.on_doubt and (mark := cells.values[code].strip()) not in _BEYOND_DOUBT:
            marks.on_doubt(
                f"{where(int(np.argmax(cells.codes == code)))}: each {mark!r} of {field} is read as a missing label; "
                f"give --missing '' if it is a label, or else --missing {mark!r}"
            )
    return Coded(
        cells.codes, [None if is_missing else value for value, is_missing in zip(values, is_mark, strict=True)]
    )
