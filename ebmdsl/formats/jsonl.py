"""JSON lines: one sample a line."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError
from ebmdsl.runtime.dataset import Dataset, Origin
from ebmdsl.runtime.packing import Packer


def read_records(path: files.PathLike) -> tuple[list[Any], list[int]]:
    """Each record, and its line."""
    records, numbers = [], []
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise DataError(
                f"{path}:{number}: this line is not JSON ({reason}); each line holds one whole sample"
            ) from None
        numbers.append(number)
    return records, numbers


def read(path: files.PathLike, packer: Packer) -> Dataset:
    records, numbers = read_records(path)
    return packer.at(Origin(str(path), numbers)).from_samples(records)


def write(records: Iterable[Any]) -> str:
    text = "".join(json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist) + "\n" for record in records)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape
