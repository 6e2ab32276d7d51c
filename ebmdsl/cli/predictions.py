"""What `ebmdsl predict` writes."""

import gzip
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ebmdsl.errors import UsageError
from ebmdsl.formats import jsonl, npz
from ebmdsl.formats.by_suffix import format_of, suffix_of
from ebmdsl.formats.conll import ColumnFile
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.answers import Answer
from ebmdsl.runtime.schema import Schema

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".npz": "npz", ".txt": "conll", ".conll": "conll"}


def output_format(data: Path, output: Path | None, needs_json: bool, prefers_json: bool) -> str:
    """The output's name decides. Otherwise columns give columns, and all else JSON lines."""
    has_columns = format_of(data) == "conll"
    named = _FORMATS.get(suffix_of(output)) if output else None
    if named is None and output and suffix_of(output) in (".csv", ".tsv", ".conllu", ".png"):
        raise UsageError(f"{output}: this format cannot be written yet; use .jsonl, .npz, .txt or .conll")
    if named not in (None, "jsonl") and needs_json:
        raise UsageError(f"{output}: n-best lists and marginals need a .jsonl file")
    if named == "conll" and not has_columns:
        raise UsageError(f"{output}: columns can be added only to a column file; write .jsonl or .npz")
    return named or ("conll" if has_columns and not needs_json and not prefers_json else "jsonl")


def as_bytes(
    format: str,
    schema: Schema,
    data: Path,
    output: Path | None,
    answers: Sequence[Answer],
    lists: Sequence[Sequence[Answer]] | None,
    marginals: Sequence[Mapping[str, Array]] | None,
) -> bytes:
    if format == "npz":
        content = npz.write(schema.with_role("output", "latent"), answers)
    elif format == "conll":
        content = ColumnFile.open(data).with_answers(schema.with_role("output"), answers).encode()
    else:
        records = [_record(answer) for answer in answers]
        for number, record in enumerate(records):
            if lists is not None:
                _add(record, "nbest", [_record(answer) for answer in lists[number]])
            if marginals is not None:
                _add(record, "marginals", marginals[number])
        content = jsonl.write(records).encode()
    return gzip.compress(content, mtime=0) if output and output.suffix == ".gz" else content


def _record(answer: Answer) -> dict[str, Any]:
    record = dict(answer)
    for key in ("energy", "exact"):
        _add(record, key, getattr(answer, key))
    return record


def _add(record: dict[str, Any], key: str, value: Any) -> None:
    while key in record:  # a variable has this name
        key = f"_{key}"
    record[key] = value
