"""CoNLL-U, the format of Universal Dependencies: ten named fields a word.

The file is read as *chunks*, each some consecutive sentences. A `Start` holds a chunk's place in the file, and the
packer, which checks samples against the model. A `Field` is an input or output of the model; `FIELDS` are CoNLL-U's.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.data.dataset import Coded, Dataset
from ebmdsl.data.formats.chunk import BLANK_LINE, Answers, FileChunk, Start, join_lines, split_lines, token_labels
from ebmdsl.data.formats.labels import marks_in_text, read_labels
from ebmdsl.data.packing import Joined
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Field

FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LISTS = ("feats", "deps", "misc")  # in which _ is the empty list, and so an ordinary value
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node


@dataclass(frozen=True)
class Treebank(FileChunk):
    """A chunk of a CoNLL-U file: its lines, and the ten fields of each word."""

    lines: Sequence[str]
    word_lines: Sequence[int]  # each word's index in `lines`
    words: Sequence[Sequence[str]]

    def pack(self) -> Dataset:
        """The chunk's sentences as samples. Each input and output reads the CoNLL-U field of its name."""
        packer, firsts = self.start.packer, np.flatnonzero([word[0] == "1" for word in self.words])
        shape = (np.diff(firsts, append=len(self.words)),)
        joined = {}
        for field in packer.schema.with_role("input", "output"):
            key = packer.key(field.name).lower()
            if key in FIELDS or field.role == "input" or field.name in packer.bind:
                joined[field.name] = Joined(self._values(field, key), len(firsts), shape)
        packer = self.start.packer_for([self.word_lines[first] for first in firsts.tolist()])
        return packer.finish(len(firsts), joined, from_text=True)

    def _values(self, field: Field, key: str) -> Any:
        packer, place = self.start.packer, self._place(field, key)
        if key in ("form", "lemma"):  # where ? is a word
            marks = packer.marks(field, ["_"])
        else:
            marks = marks_in_text(packer, field, [] if key in _LISTS else ["_"])
        cells = Coded.of([word[place] for word in self.words])
        labels = read_labels(field, cells, marks, lambda word: self.start.at(self.word_lines[word]))
        return [labels.values[code] for code in labels.codes.tolist()] if field.kind == "real" else labels

    def _place(self, field: Field, key: str) -> int:
        """The index of the CoNLL-U field `key`. Raises a DataError if it cannot fill the model's `field`."""
        path = self.start.path
        if key not in FIELDS:
            problem = unknown_choice("CoNLL-U field", key, FIELDS)
            raise DataError(f"{path}: for {field}: {problem} (bind {field.name}=NAME to use another name)")
        if len(field.shape) != 1 or field.kind == "features":
            raise DataError(f"{path}: CoNLL-U has one value a word, which does not suit {field}; use .jsonl")
        if key in ("id", "head") and field.kind == "index" and field.values in self.start.packer.schema.sizes:
            problem = f"{key} counts words from 1, so it is no index of {field.values}"
            if field.role == "output":
                raise DataError(f"{path}: {problem}; give {field} the type 'tree'")
            raise DataError(f"{path}: {problem}; declare {field} as an int input, and read y[{field.name}[t] - 1]")
        return FIELDS.index(key)

    def with_answers(self, answers: Answers) -> bytes:
        """The lines as they came, with the answers in their fields."""
        words, lines = list(map(list, self.words)), list(self.lines)
        for field in self.start.packer.schema.with_role("output"):
            if (key := self.start.packer.key(field.name).lower()) not in FIELDS:
                raise UsageError(f"CoNLL-U has no field for {field}; bind it to one, or write .jsonl")
            for word, label in zip(words, token_labels(field, answers, len(words)), strict=True):
                word[FIELDS.index(key)] = label
        for number, word in zip(self.word_lines, words, strict=True):
            lines[number] = "\t".join(word)
        return join_lines(lines)


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file in chunks of about `size` characters, cut between sentences."""
    for text in start.texts(BLANK_LINE, size):
        lines, numbers, words, expected, sentences = split_lines(text), [], [], 1, 0
        for number, line in enumerate(lines):
            cells = line.split("\t")
            if not line.strip(" \t"):
                expected = 1
            elif not line.startswith("#"):
                if len(cells) != len(FIELDS) or line.endswith(" "):  # an editor has padded it, or made spaces of tabs
                    cells = line.rstrip(" \t").split("\t") if "\t" in line else re.findall("[^ ]+", line)
                if _NOT_A_WORD.fullmatch(cells[0]):
                    continue
                if len(cells) != len(FIELDS):
                    raise DataError(f"{start.at(number)}: a word has 10 fields between tabs, not {len(cells)}")
                if cells[0] != str(expected):
                    problem = f"expected word {expected}, not {cells[0]!r:.20}; a blank line ends each sentence"
                    raise DataError(f"{start.at(number)}: {problem}")
                numbers.append(number)
                words.append(cells)
                sentences += expected == 1
                expected += 1
        yield Treebank(start, lines, numbers, words)
        start = start.after(len(lines), sentences)
