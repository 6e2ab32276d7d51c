"""CRFsuite's training format: on each line a label and its item's features, and a blank line between samples.

An *attribute* is a feature as it is written, `name` or `name:value`. The file is read as *chunks*, each some
consecutive samples. A `Start` holds a chunk's place in the file, and the packer, which checks samples against the
model.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.precision import without_loss
from ebmdsl.data.columns import PLAIN
from ebmdsl.data.dataset import Coded, Dataset, FeatureRows
from ebmdsl.data.formats.chunk import BLANK_LINE, Answers, FileChunk, Start, join_lines, split_lines, token_labels
from ebmdsl.data.formats.labels import marks_in_text, read_labels
from ebmdsl.data.packing import Joined
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Field

_NAME = re.compile(r"(?:\\[:\\]|[^:])*+")
_ESCAPE = re.compile(r"\\([:\\])")


@dataclass(frozen=True)
class Items(FileChunk):
    """A chunk of a CRFsuite file. An item is one line: a position of a sample."""

    input: Field
    output: Field
    lines: Sequence[str]
    item_lines: Sequence[int]  # each item's index in `lines`
    firsts: Sequence[int]  # each sample's first item
    delimiter: str

    @property
    def _labels(self) -> list[str]:
        return [self.lines[number].partition(self.delimiter)[0].strip(" ") for number in self.item_lines]

    def pack(self) -> Dataset:
        """The chunk's sequences as samples."""
        lengths = np.diff(np.array(self.firsts, np.int64), append=len(self.item_lines))
        cells, marks = Coded.of(self._labels), marks_in_text(self.start.packer, self.output)
        labels = read_labels(self.output, cells, marks, lambda item: self.start.at(self.item_lines[item]), _unescaped)
        values = {self.input.name: [()] * len(cells.codes), self.output.name: labels}
        joined = {name: Joined(column, len(lengths), (lengths,)) for name, column in values.items()}
        packer = self.start.packer_for([self.item_lines[first] for first in self.firsts], line_per_row=True)
        dataset = packer.finish(len(self.firsts), joined)
        dataset.columns[self.input.name] = self._features()
        return dataset

    def _features(self) -> FeatureRows:
        """The items' features. Each distinct attribute is parsed once."""
        rows = [list(filter(None, self.lines[n].rstrip(" ").split(self.delimiter)[1:])) for n in self.item_lines]
        starts, dtype = ops.starts(np.array(list(map(len, rows)), np.int64)), self.start.packer.dtype
        attributes = Coded.of(list(itertools.chain.from_iterable(rows)))
        names, scales = list(attributes.values), np.ones(len(attributes.values))
        for code, attribute in enumerate(attributes.values):
            if ":" in attribute or "\\" in attribute:
                names[code], scale = _parsed(attribute)
                if not math.isfinite(scale):
                    item = int(np.searchsorted(starts, np.argmax(attributes.codes == code), "right")) - 1
                    sample = self.start.sample + int(np.searchsorted(self.firsts, item, "right")) - 1
                    raise DataError(
                        f"{self.start.at(self.item_lines[item])}: sample {sample}: {self.input} holds "
                        rf"{attribute!r:.60}: a finite number must follow the colon; in a name, write a colon as \:"
                    )
                scales[code] = scale
        named = Coded.of(names)
        values = None if (scales == 1).all() else without_loss(scales, dtype)[attributes.codes]
        return FeatureRows(starts, named.codes[attributes.codes], values, named.values)

    def with_answers(self, answers: Answers) -> bytes:
        """The lines as they came, each with its answer for its label."""
        lines = list(self.lines)
        for number, label in zip(
            self.item_lines, token_labels(self.output, answers, len(self.item_lines)), strict=True
        ):
            attributes = filter(None, lines[number].rstrip(" ").split(self.delimiter)[1:])
            lines[number] = "\t".join([re.sub(r"[:\\]", r"\\\g<0>", label), *attributes])
        return join_lines(lines)

    def as_columns(self, answers: Answers) -> bytes:
        """For conlleval: each item's line, its given label and its answer."""
        lines, labels = [""] * len(self.lines), token_labels(self.output, answers, len(self.item_lines))
        for number, given, label in zip(self.item_lines, self._labels, labels, strict=True):
            cells = [str(self.start.line + number), _unescaped(given) or "?", label]
            lines[number] = ("\t" if " " in "".join(cells) else " ").join(cells)
        return join_lines(lines)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _parsed(attribute: str) -> tuple[str, float]:
    """An attribute's name and its value, which is NaN if it is not a number."""
    name = _NAME.match(attribute)[0]  # type: ignore[index]
    value = attribute[len(name) + 1 :] or "1"
    return _unescaped(name), float(value) if PLAIN.fullmatch(value) else math.nan


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file in chunks of about `size` characters, cut between samples."""
    inputs, outputs = (start.packer.schema.with_role(role) for role in ("input", "output"))
    kinds, ranks = [field.kind for field in inputs], [len(field.shape) for field in inputs + outputs]
    if kinds != ["features"] or ranks != [1, 1] or outputs[0].is_sequence or outputs[0].kind == "real":
        problem = "CRFsuite's format fills one input x[T] : features, and one output of labels y[T]"
        raise DataError(f"{start.path}: {problem}; for this model, use .jsonl")
    delimiter = None
    for text in start.texts(BLANK_LINE, size):
        lines = split_lines(text)
        numbers = [number for number, line in enumerate(lines) if line.strip(" \t")]
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) > 1).tolist()
        if declaration := re.search(r"^@weight:", text, re.MULTILINE):
            line = text.count("\n", 0, declaration.start())
            raise DataError(f"{start.at(line)}: @weight is not read; remove these lines, and give --weights @FILE")
        if delimiter is None and ("\t" in text or any(" " in line.strip(" ") for line in lines)):
            delimiter = "\t" if "\t" in text else " "
        yield Items(start, inputs[0], outputs[0], lines, numbers, firsts, delimiter or "\t")
        start = start.after(len(lines), len(firsts))
