"""Choosing a format by a file's name."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, UsageError
from ebmdsl.formats import jsonl, npz
from ebmdsl.formats.conll import ColumnFile
from ebmdsl.formats.conllu import Treebank
from ebmdsl.runtime.dataset import Dataset
from ebmdsl.runtime.packing import Packer

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".npz": "npz",
    ".txt": "conll",
    ".conll": "conll",
    ".conllu": "conllu",
}


def suffix_of(path: files.PathLike) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def format_of(path: files.PathLike) -> str:
    if suffix_of(path) not in FORMATS:
        raise DataError(
            f"{path}: cannot tell the format; a data file's name ends in {', '.join(FORMATS)}, or that and .gz"
        )
    return FORMATS[suffix_of(path)]


def read_data(path: files.PathLike, packer: Packer, columns: Sequence[str] | None) -> Dataset:
    kind = format_of(path)
    if kind == "conll":
        return ColumnFile.open(path).pack(packer, columns)
    if columns is not None:
        raise UsageError(f"{path}: only a column file has columns to name; use bind for other names")
    if kind == "conllu":
        return Treebank.open(path).pack(packer)
    return (jsonl.read if kind == "jsonl" else npz.read)(path, packer)


def read_constant(path: files.PathLike) -> Any:
    """An .npy array, JSON, or text: a table of numbers, or else one string a line."""
    if suffix_of(path) == ".npy":
        return npz.read_array(files.read_bytes(path), str(path))
    text = files.read_text(path)
    if suffix_of(path) == ".json":
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}: this is not JSON ({error})") from None
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(line.isdecimal() for line in lines) and any(line[0] == "0" and line[1:] for line in lines):
        return lines  # words of digits, whose leading zeros count
    try:
        rows = [[float(cell) for cell in line.split()] for line in lines]
    except ValueError:
        return lines
    if not rows:
        raise DataError(f"{path}: this file is empty")
    if len(set(map(len, rows))) > 1:
        return lines  # as OpenFst's text is
    table = np.array(rows)
    is_whole = all(cell.lstrip("+-").isdigit() and len(cell) < 16 for cell in text.split())
    table = table.astype(np.int64) if is_whole else table
    return table[:, 0] if table.shape[1] == 1 else table
