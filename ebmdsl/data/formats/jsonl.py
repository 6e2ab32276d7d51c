"""JSON lines: one sample a line.

The file is read as *chunks*, each some consecutive samples. A `Start` holds the file's name, the line and sample at
which a chunk begins, and the packer, which checks samples against the model. An *answer* is a sample's prediction.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats.chunk import LINE_END, Answers, FileChunk, Start, making_way, split_lines
from ebmdsl.errors import DataError


@dataclass(frozen=True)
class Records(FileChunk):
    """A chunk of a JSON lines file, parsed."""

    offsets: Sequence[int]  # each record's line number, counted from 0 at the chunk's first line
    records: Sequence[Any]  # the JSON value of each line that is not blank

    def pack(self) -> Dataset:
        """The chunk's records as samples."""
        return self.start.packer_for(self.offsets).from_samples(self.records)

    def with_answers(self, answers: Answers) -> bytes:
        """Each sample as it came, and then its answer. A value whose name the answer takes becomes given_NAME."""
        # `making_way` maps each of the record's names to itself, or to given_NAME.
        merged = (
            {new_name: record[name] for name, new_name in making_way(record, answer).items()} | dict(answer)
            for record, answer in zip(self.records, answers, strict=True)
        )
        return write(merged).encode()


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file in chunks of about `size` characters, cut between lines."""
    for text in start.texts(LINE_END, size):
        lines = split_lines(text)
        line_numbers = [number for number, line in enumerate(lines) if line and not line.isspace()]
        yield Records(start, line_numbers, [_record(lines[number], start, number) for number in line_numbers])
        start = start.after(len(lines), len(line_numbers))


def _record(line: str, start: Start, offset: int) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise DataError(
            f"{start.at(offset)}: this line is not JSON ({reason}); each line holds one whole sample"
        ) from None


def write(records: Iterable[Any]) -> str:
    """The records as JSON lines."""
    text = "".join(json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist) + "\n" for record in records)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape
