"""What all formats share. A data file is read as a stream of chunks, each some consecutive samples.

A chunk can *pack* itself, which checks its samples against the model and stores them as a `Dataset`. It can also write
itself back with *answers*, the model's predictions. An *offset* is a line's number, counted from 0 at `Start.line`.
"""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl import files
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.formats.reading import Reading
from ebmdsl.data.packing import Packer
from ebmdsl.errors import DataError, UsageError
from ebmdsl.program.schema import Field

Answers = Sequence[Mapping[str, Any]]  # for each sample, the predicted value of each variable, by name

LINE_END = re.compile(r"\n")
BLANK_LINE = re.compile(r"^[ \t]*\n", re.MULTILINE)


@dataclass(frozen=True)
class Start:
    """Where in which file a chunk starts, and how to read it."""

    path: str
    packer: Packer  # checks the samples against the model
    reading: Reading  # the user's options
    line: int = 1  # counted from 1
    sample: int = 0  # the number of its first sample in the file

    def after(self, lines: int, samples: int) -> "Start":
        """The start of the chunk that comes so many lines and samples later."""
        return dataclasses.replace(self, line=self.line + lines, sample=self.sample + samples)

    def at(self, offset: int) -> str:
        """Names the line `offset` lines after the first, as "path:line"."""
        return f"{self.path}:{self.line + offset}"

    def packer_for(self, offsets: Sequence[int], line_per_row: bool = False) -> Packer:
        """The packer for samples that begin on the lines at these offsets."""
        lines = [self.line + offset for offset in offsets]
        return self.packer.at(Origin(self.path, lines, line_per_row, self.sample))

    def chunks(self) -> Iterator[str]:
        """The file's decoded text, a block of lines at a time."""
        return files.text_chunks(self.path, self.reading.encoding, ", or name its encoding, as in --encoding cp1252")

    def texts(self, boundary: re.Pattern[str], size: int | None) -> Iterator[str]:
        """The file's text, cut at the first boundary after each `size` characters. There is always one text."""
        held: list[str] = []
        length, is_first = 0, True
        for chunk in self.chunks():
            begin = 0
            while size is not None and (cut := boundary.search(chunk, begin + max(size - length - 1, 0))):
                yield "".join([*held, chunk[begin : cut.end()]])
                held, length, begin, is_first = [], 0, cut.end(), False
            held.append(chunk[begin:])
            length += len(chunk) - begin
        if length or is_first:
            yield "".join(held)


@dataclass(frozen=True)
class FileChunk(ABC):
    """Some consecutive samples of a file, read but not yet packed. It can be pickled, and so sent to a worker."""

    start: Start

    @property
    def lacks_header(self) -> bool:
        """Whether it is part of a table with no header."""
        return False

    @abstractmethod
    def pack(self) -> Dataset:
        """The chunk's samples, perhaps none, numbered as they are in the file."""

    @abstractmethod
    def with_answers(self, answers: Answers) -> bytes:
        """The chunk in its format, with an answer for each sample. Those of all chunks concatenate to a file."""


def split_lines(text: str) -> list[str]:
    """The lines of a text. Unlike `str.splitlines`, only a line feed ends one."""
    return text.removesuffix("\n").split("\n") if text else []


def join_lines(lines: Sequence[str]) -> bytes:
    """The lines as UTF-8, each with a line feed."""
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def making_way(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Maps each of the data's `names` to its name in the output: with "given_" in front if an answer has `taken` it."""
    renamed = {}
    for name in names:
        new_name = name
        while new_name in taken or (new_name != name and new_name in names):
            new_name = f"given_{new_name}"
        renamed[name] = new_name
    return renamed


def token_labels(field: Field, answers: Answers, tokens: int) -> list[str]:
    """An output's answers, for a format that has one line for each token and tabs between its columns."""
    labels = [str(label) for answer in answers for label in answer[field.name]] if len(field.shape) == 1 else None
    if labels is None or len(labels) != tokens:
        raise UsageError(f"{field} has not one value for each token, so this format cannot hold it; write .jsonl")
    for label in set(labels):
        if not label.strip(" ") or re.search("[\t\r\n]", label):
            raise DataError(f"this format cannot hold the label {label!r} of {field}; write .jsonl")
    return labels
