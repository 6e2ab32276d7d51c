"""JSON lines: one sample a line."""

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

    offsets: Sequence[int]  # of their lines
    records: Sequence[Any]

    def pack(self) -> Dataset:
        """The chunk's records as samples."""
        return self.start.packer_for(self.offsets).from_samples(self.records)

    def with_answers(self, answers: Answers) -> bytes:
        """Each sample as it came, and then its answer. A value whose name the answer takes becomes given_NAME."""
        merged = (
            {new_name: record[name] for name, new_name in making_way(record, answer).items()} | dict(answer)
            for record, answer in zip(self.records, answers, strict=True)
        )
        return write(merged).encode()


def read_chunks(start: Start, size: int | None) -> Iterator[FileChunk]:
    """Reads the file in chunks of about `size` characters, cut between lines."""
    for text in start.texts(LINE_END, size):
        lines = split_lines(text)
        offsets = [offset for offset, line in enumerate(lines) if line and not line.isspace()]
        yield Records(start, offsets, [_record(lines[offset], start, offset) for offset in offsets])
        start = start.after(len(lines), len(offsets))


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
