"""Finding a table's header and delimiter, and which of its columns fill which input or output.

A *field* is an input or output of the model, and its *key* is the data's name for it. A *size* is a named length, such
as T, that differs by sample. A *place* is a column's index, and an *offset* a line's number from 0. A `Start` holds the
file's name, the user's options (`reading`) and the model's declarations (in `packer`).
"""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl.data.characters import composed
from ebmdsl.data.formats.cells import listed, unguarded
from ebmdsl.data.formats.chunk import Start
from ebmdsl.data.formats.labels import NOT_AVAILABLE
from ebmdsl.data.formats.numbers import holds_numbers
from ebmdsl.data.packing import Packer
from ebmdsl.errors import DataError, did_you_mean
from ebmdsl.program.schema import Extent, Field

MAX_TITLE_LINES = 100  # how many lines are searched for the header
_MAX_HEADER_GAP = 10  # the most lines between a title that happens to hold a name, and the header


@dataclass(frozen=True)
class Header:
    """A table's delimiter and the names of its columns."""

    offset: int  # of its line; -1 if the user named the columns
    delimiter: str
    names: Sequence[str]


@dataclass(frozen=True)
class Layout:
    """Which columns of a table fill which of the model's fields, and whether a sample takes one row or several."""

    header: Header
    places: dict[Field, list[int]]  # each field's columns
    size: Extent | None  # the size that rows count, if a sample takes several
    group: int | None  # the column that tells samples apart
    weight: int | None  # the column of the samples' weights
    stated_sizes: dict[str, int]  # the column of each size that has one

    def counts_rows(self, field: Field) -> bool:
        """Whether the field's first axis runs along a sample's rows."""
        return self.size is not None and field.shape[:1] == (self.size,)

    def row_shape(self, field: Field) -> tuple[Extent, ...]:
        """The shape of the part of the field that one row holds."""
        return field.shape[self.counts_rows(field) :]


def _folded(name: str) -> str:
    """The name in a form that ignores case, and the difference between spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = list(map(unguarded, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
    except csv.Error:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(start: Start, lines: Sequence[str], usual: str) -> Header:
    """The first of the lines that names the most of the model's inputs and outputs. Those above it are a title.

    `usual` is the delimiter to try first.
    """
    reading, packer = start.reading, start.packer
    stated, names = reading.separator, reading.column_names
    delimiters = [stated] if stated else list(dict.fromkeys([usual, *",;\t| "]))
    offsets = [offset for offset, line in enumerate(lines) if line.strip()]
    if reading.header is not None:
        if reading.header - 1 not in offsets:
            raise DataError(f"{start.path}:{reading.header}: there is no header on this line")
        offsets = [reading.header - 1]
    if names is not None:
        delimiter = next((d for d in delimiters if len(_split(lines[offsets[0]], d)) == len(names)), delimiters[0])
        return Header(-1 if reading.header is None else offsets[0], delimiter, names)

    fields, sizes = packer.schema.with_role("input", "output"), packer.schema.sizes

    def named(header: Header) -> int:
        """How many of the model's fields and sizes have a column in this header."""
        found = [_places(field, packer.key(field.name), header.names) for field in fields]
        return sum(map(bool, found + [_named(packer.key(size), header.names) for size in sizes]))

    for tried in ([d for d in delimiters if d != " "], [" "] * (" " in delimiters)):  # a title has spaces too
        best, best_count = None, 0
        for offset, delimiter in itertools.product(offsets, tried):
            if (count := named(header := Header(offset, delimiter, _split(lines[offset], delimiter)))) > best_count:
                best, best_count = header, count
            if best and (best_count >= max(len(fields), 2) or offset > best.offset + _MAX_HEADER_GAP):
                break
        if best:
            above = [n for n in offsets if n < best.offset and len(_split(lines[n], best.delimiter)) == len(best.names)]
            # A single name is weak evidence, if lines above have as many cells. With one column, any title does, so up
            # to three such lines are allowed.
            if best_count == 1 and len(above) > 3 * (len(best.names) == 1):
                raise DataError(
                    f"{start.at(best.offset)}: this may be the header, but line {above[0] + 1} looks like a row; "
                    f"give --header {best.offset + 1}, or --columns if there is no header"
                )
            return best
    headers = [Header(offset, d, _split(lines[offset], d)) for offset in offsets[:10] for d in delimiters]
    return max(headers, key=lambda header: len(header.names) * (header.delimiter != " "))  # for the message


def _named(key: str, names: Sequence[str]) -> list[int]:
    """The columns whose name is `key`: exactly, or failing that when both are `_folded`."""
    exact = [place for place, name in enumerate(names) if name == key]
    wanted = _folded(key)
    return exact or [place for place, name in enumerate(names) if _folded(name) == wanted]


def _places(field: Field, key: str, names: Sequence[str]) -> list[int]:
    """A field's columns: the one named `key`, or for an array those that the key lists or numbers, as x0 and x[1]."""
    if (found := _named(key, names)) or not field.shape:
        return found
    if "," in key or ".." in key:
        for part in key.split(","):
            ends = [_named(end, names) for end in part.split("..", 1)]
            if any(len(end) != 1 for end in ends):
                return []
            found += range(ends[0][0], ends[-1][0] + 1)
        return found
    pattern = re.compile(re.escape(_folded(key)) + r"[_.\[]?(\d{1,9})\]?", re.ASCII)
    numbered = [
        (int(match[1]), place) for place, name in enumerate(names) if (match := pattern.fullmatch(_folded(name)))
    ]
    numbers = sorted(number for number, _ in numbered)
    is_run = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    return [place for _, place in sorted(numbered)] if is_run else []


def find_layout(start: Start, header: Header, first_row: Sequence[str] | None) -> Layout:
    """Matches the header's columns to the model's fields. Raises a DataError if an input has none."""
    packer, names, where = start.packer, header.names, start.at(max(header.offset, 0))

    def single(key: str | None) -> int | None:
        found = _named(key, names) if key else []
        if len(found) > 1:
            raise DataError(f"{where}: columns {found[0] + 1} and {found[1] + 1} are both '{key}'; rename one")
        return found[0] if found else None

    def lacking(key: str, what: str, remedy: str) -> DataError:
        hint = did_you_mean(key, names) or f"it has {', '.join(f'{name!r:.30}' for name in names[:12]) or 'nothing'}"
        return DataError(f"{where}: no column is '{key}', for {what}; {hint} ({remedy})")

    places, keys = {}, {packer.key(field.name) for field in packer.schema.with_role("input", "output")}
    for field in packer.schema.with_role("input", "output"):
        single(key := packer.key(field.name))
        found = _places(field, key, names)
        if found and not (len(found) == 1 and names[found[0]] in keys - {key}):  # as X is not x, if both are fields
            places[field] = found
        elif field.role == "input" or field.name in packer.bind:
            other = "FIRST..LAST or A,B,C" if field.inner else "NAME"
            raise lacking(key, str(field), f"give --bind {field.name}={other}, or --columns if there is no header")
    if (group := single(start.reading.group)) is None and start.reading.group is not None:
        raise lacking(start.reading.group, "the groups", "--group names the column that tells the samples apart")
    sizes = {size: place for size in packer.schema.sizes if (place := single(packer.key(size))) is not None}
    layout = Layout(header, places, _counted_size(packer, places, first_row), group, single(packer.weights), sizes)
    if group is not None and layout.size is None:
        raise DataError(f"{where}: each row is a whole sample of this model, so there is nothing for --group to do")
    for field, found in places.items():
        shape = layout.row_shape(field)
        count = math.prod(extent if isinstance(extent, int) else 0 for extent in shape)
        if len(found) > 1 and (len(found) != count or field.kind == "features"):
            wanted = f"{count}" if count and field.kind != "features" else "one, with a list in each cell"
            raise DataError(f"{where}: {field} has {len(found)} columns, but it takes {wanted}")
    return layout


def holds_strings(packer: Packer, field: Field) -> bool:
    """Whether a cell may hold a row of the field as a string. Digits may not, since they would look like a number."""
    return packer.takes_strings(field) and not holds_numbers(packer.schema, field)


def _counted_size(packer: Packer, places: dict[Field, list[int]], row: Sequence[str] | None) -> Extent | None:
    """The size that a sample's rows count. None if cells hold entire arrays, or if the fields share no such size."""
    ragged = [field for field in places if any(isinstance(e, str) for e in field.shape) and not field.is_sequence]
    if len({field.shape[0] for field in ragged}) != 1 or any(isinstance(e, str) for f in ragged for e in f.shape[1:]):
        return None
    gaps = ("", "?", *NOT_AVAILABLE)
    cells = {field: cell for field in ragged if row and (cell := row[places[field][0]].strip()) not in gaps}
    holds_array = []
    for field, cell in cells.items():
        is_list = _depth(listed(cell)) >= len(field.shape) + (field.kind == "features")
        if is_list or len(field.shape) > 1 or not holds_strings(packer, field):
            holds_array.append(is_list)
        elif packer.schema.domain(field.values).values and len(composed(unguarded(cell))) > 1:
            holds_array.append(True)  # any other text may be a label as well as a string, so the rest decide
    return None if holds_array and all(holds_array) else ragged[0].shape[0]


def _depth(value: Any) -> float:
    """How deeply lists nest, along their first items. A dict counts as one level, and an empty list as any number."""
    depth = 0
    while isinstance(value, list | tuple):
        if not value:
            return math.inf
        depth, value = depth + 1, value[0]
    return depth + isinstance(value, dict)
