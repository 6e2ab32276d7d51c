"""CoNLL-U, the format of Universal Dependencies: ten named fields a word."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.runtime.dataset import Dataset, Origin
from ebmdsl.runtime.packing import Joined, Packer
from ebmdsl.runtime.schema import Field

FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token, or an empty node


@dataclass(frozen=True)
class Treebank:
    path: str
    lines: Sequence[str]
    word_lines: Sequence[int]  # counted from 0
    words: Sequence[Sequence[str]]

    @staticmethod
    def open(path: files.PathLike) -> "Treebank":
        lines, numbers, words, expected = files.read_text(path).removesuffix("\n").split("\n"), [], [], 1
        for number, line in enumerate(lines):
            cells = line.split("\t")
            if not line.strip():
                expected = 1
            elif not line.startswith("#") and not _NOT_A_WORD.fullmatch(cells[0]):
                if len(cells) != len(FIELDS):
                    raise DataError(f"{path}:{number + 1}: a word has 10 fields between tabs, not {len(cells)}")
                if cells[0] != str(expected):
                    problem = f"expected word {expected}, not {cells[0]!r:.20}; a blank line ends each sentence"
                    raise DataError(f"{path}:{number + 1}: {problem}")
                numbers.append(number)
                words.append(cells)
                expected += 1
        return Treebank(str(path), lines, numbers, words)

    def pack(self, packer: Packer) -> Dataset:
        firsts = np.flatnonzero([word[0] == "1" for word in self.words])
        shapes = np.column_stack([np.diff(firsts, append=len(self.words)), np.ones_like(firsts)])
        joined = {}
        for field in packer.schema.with_role("input", "output"):
            key = packer.key(field.name).lower()
            if key in FIELDS or field.role == "input" or field.name in packer.bind:
                place = self._place(field, key)
                gaps = () if field.role == "input" else ("_",) if key in ("form", "lemma") else ("_", "?")
                joined[field.name] = Joined([None if w[place] in gaps else w[place] for w in self.words], shapes)
        origin = Origin(self.path, [self.word_lines[first] + 1 for first in firsts.tolist()])
        return packer.at(origin).finish(len(firsts), joined, from_text=True)

    def _place(self, field: Field, key: str) -> int:
        if key not in FIELDS:
            problem = unknown_choice("CoNLL-U field", key, FIELDS)
            raise DataError(f"{self.path}: for {field}: {problem} (bind {field.name}=NAME to use another name)")
        if len(field.shape) != 1 or field.kind == "features":
            raise DataError(f"{self.path}: CoNLL-U has one value a word, which does not suit {field}; use .jsonl")
        if key in ("id", "head") and field.kind == "index" and isinstance(field.values, str):
            problem = f"{key} counts words from 1, so it is no index of {field.values}"
            raise DataError(f"{self.path}: {problem}; declare {field} as an int input, and read y[{field.name}[t] - 1]")
        return FIELDS.index(key)

    def with_answers(
        self, outputs: Sequence[Field], bind: Mapping[str, str], answers: Sequence[Mapping[str, Any]]
    ) -> str:
        """The file as it came, with the answers in their fields."""
        words, lines = list(map(list, self.words)), list(self.lines)
        for field in outputs:
            if (key := bind.get(field.name, field.name).lower()) not in FIELDS:
                raise UsageError(f"CoNLL-U has no field for {field}; bind it to one, or write .jsonl")
            for word, label in zip(words, (label for answer in answers for label in answer[field.name]), strict=True):
                word[FIELDS.index(key)] = str(label)
        for number, word in zip(self.word_lines, words, strict=True):
            lines[number] = "\t".join(word)
        return "".join(f"{line}\n" for line in lines) if any(lines) else ""
