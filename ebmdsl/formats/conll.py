"""CoNLL columns: one token a line, and a blank line between samples."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, UsageError, unknown_choice, warn
from ebmdsl.runtime.dataset import Dataset, Origin
from ebmdsl.runtime.packing import Joined, Packer
from ebmdsl.runtime.schema import Field

_DOCUMENT_MARK = "-DOCSTART-"
# Only spaces and tabs separate columns: other white space, such as a no-break space, is part of a word.
_CELL = re.compile(r"[^ \t]+")


@dataclass(frozen=True)
class ColumnFile:
    path: str
    lines: Sequence[str]
    token_lines: Sequence[int]  # counted from 0
    tokens: Sequence[Sequence[str]]

    @staticmethod
    def open(path: files.PathLike) -> "ColumnFile":
        text = files.read_text(path)
        lines = text.removesuffix("\n").split("\n")
        is_plain = text.isascii() and not re.search("[\v\f\x1c-\x1f]", text)
        rows = list(map(str.split if is_plain else _CELL.findall, lines))
        numbers = [number for number, row in enumerate(rows) if row and row[0] != _DOCUMENT_MARK]
        tokens = [rows[number] for number in numbers]
        if len(set(map(len, tokens))) > 1:  # perhaps tabs separate the columns, and a word holds a space
            split_at_tabs = [[cell.strip(" ") for cell in lines[number].rstrip().split("\t")] for number in numbers]
            if len(set(map(len, split_at_tabs))) == 1 and len(split_at_tabs[0]) > 1 and all(map(all, split_at_tabs)):
                return ColumnFile(str(path), lines, numbers, split_at_tabs)
            odd = next(n for n, row in enumerate(tokens) if len(row) != len(tokens[0]))
            raise DataError(
                f"{path}:{numbers[odd] + 1}: this line has {len(tokens[odd])} column{'s' * (len(tokens[odd]) > 1)}, "
                f"but line {numbers[0] + 1} has {len(tokens[0])}"
            )
        return ColumnFile(str(path), lines, numbers, tokens)

    def pack(self, packer: Packer, columns: Sequence[str] | None) -> Dataset:
        numbers = np.array(self.token_lines, np.int64)
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) > 1)
        lengths = np.diff(firsts, append=len(numbers))
        shapes = np.stack([lengths, np.ones_like(lengths)], axis=1)
        joined = {}
        for place, field in self._layout(packer, columns).items():
            cells: list[Any] = [row[place] for row in self.tokens]
            if field.role == "output" and "?" in cells:
                cells = [None if cell == "?" else cell for cell in cells]
            joined[field.name] = Joined(cells, shapes)
        origin = Origin(self.path, (numbers[firsts] + 1).tolist(), line_per_row=True)
        return packer.at(origin).finish(len(firsts), joined, from_text=True)

    def _layout(self, packer: Packer, columns: Sequence[str] | None) -> dict[int, Field]:
        fields = {packer.key(field.name): field for field in packer.schema.with_role("input", "output")}
        for field in fields.values():
            if len(field.shape) != 1 or field.kind == "features" or field.is_sequence:
                raise DataError(
                    f"{self.path}: a column file has one value a token, which does not suit {field}; use .jsonl"
                )
        if packer.bind and columns is None:
            raise UsageError(f"{self.path}: a column file has no names to bind; name its columns instead")
        names = list(fields if columns is None else columns)
        for name in names:
            if name != "_" and name not in fields:
                raise UsageError(f"in the columns: {unknown_choice('input or output', name, fields)} (_ skips one)")
            if name != "_" and names.count(name) > 1:
                raise UsageError(f"the columns name '{name}' twice")
        if not self.tokens:
            return {}
        width, where = len(self.tokens[0]), f"{self.path}:{self.token_lines[0] + 1}"
        layout = {place: fields[name] for place, name in enumerate(names[:width]) if name != "_"}
        for field in fields.values():
            if field.role == "input" and field not in layout.values():
                raise DataError(f"{where}: none of the {width} columns is {field}; they are read as {', '.join(names)}")
        if columns is None and width > len(names):
            warn(
                f"{where}: there are {width} columns, and the first {len(names)} are read as {', '.join(names)}; "
                "name the columns, with _ for one to skip, to choose others"
            )
        return layout

    def with_answers(self, outputs: Sequence[Field], answers: Sequence[Mapping[str, Any]]) -> str:
        """The file as it came, with a further column for each output."""
        lines = list(self.lines)
        for number, labels in zip(self.token_lines, _token_labels(outputs, answers), strict=True):
            separator = "\t" if "\t" in lines[number] or any(" " in label for label in labels) else " "
            cells = [lines[number].rstrip(" \t")] if separator in lines[number] else _CELL.findall(lines[number])
            lines[number] = separator.join([*cells, *labels])
        for number, line in enumerate(lines):
            if line.startswith(_DOCUMENT_MARK) and _CELL.findall(line)[0] == _DOCUMENT_MARK:
                lines[number] = ("\t" if "\t" in line else " ").join([line.rstrip(), *["O"] * len(outputs)])
        return "".join(f"{line}\n" for line in lines) if any(lines) else ""


def _token_labels(outputs: Sequence[Field], answers: Sequence[Mapping[str, Any]]) -> Iterator[Sequence[str]]:
    columns = [itertools.chain.from_iterable([answer[field.name] for answer in answers]) for field in outputs]
    return zip(*(map(str, column) for column in columns), strict=True)
