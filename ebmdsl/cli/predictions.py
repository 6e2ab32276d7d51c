"""Choosing the format that `ebmdsl predict` writes, and encoding answers in it.

An *answer* is one sample's prediction. A large data file is read in *chunks*, and the answers for each become one
`Part` of the output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebmdsl.cli.options import labels_of
from ebmdsl.cli.output import Part
from ebmdsl.cli.samples import Samples
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats import jsonl
from ebmdsl.data.formats.by_suffix import FORMATS, IMAGE_FORMATS, TABLE_DELIMITERS, format_of, suffix_of
from ebmdsl.data.formats.chunk import Answers, FileChunk
from ebmdsl.errors import UsageError, warn
from ebmdsl.inference.answers import Answer, Marginals
from ebmdsl.model import Model

# The output format for each file suffix.
_FORMATS = FORMATS | {".json": "jsonl"} | dict.fromkeys(IMAGE_FORMATS, "image")
_UNWRITABLE = (".jpg", ".jpeg", ".gif", ".webp", ".xlsx", ".xls", ".ods", ".parquet")
# Output formats that need data of certain formats, each with the reason to give otherwise.
_SOURCES = {
    "conll": (("conll", "crfsuite"), "columns can be added only to a column file"),
    "conllu": (("conllu",), "CoNLL-U needs CoNLL-U data"),
    "crfsuite": (("crfsuite",), "CRFsuite's format needs data in that format"),
}


@dataclass(frozen=True)
class Writer:
    """Encodes answers in one output format."""

    format: str
    model: Model
    output: Path | None
    keeps_data: bool  # whether the answers are written into a copy of the data
    masks: str  # how an image's pixels stand for labels, as `--masks` gives it

    @staticmethod
    def of(model: Model, samples: Samples, output: Path | None, needs_json: bool, prefers_json: bool) -> "Writer":
        """Choose the format by the output's name; failing that, a text format stays, and others become JSON lines.

        `needs_json` says that there are n-best lists, marginals or spans to write; `prefers_json` stands for `--json`.
        """
        formats = {format_of(path, samples.reading, model.engine.program.schema) for path in samples.paths}
        data_format = formats.pop() if len(formats) == 1 else None
        named = _FORMATS.get(suffix_of(output)) if output else None
        if output and named is None and suffix_of(output) in _UNWRITABLE:
            raise UsageError(f"{output}: this format cannot be written; use {', '.join(_FORMATS)}")
        if output and suffix_of(output) == ".txt" and data_format in ("crfsuite", *TABLE_DELIMITERS):
            named = data_format
        if named not in (None, "jsonl") and needs_json:
            raise UsageError(f"{output}: n-best lists, marginals and spans need a .jsonl file")
        if named in _SOURCES and data_format not in _SOURCES[named][0]:
            why = "the data files differ in format" if len(formats) > 1 else _SOURCES[named][1]
            raise UsageError(f"{output}: {why}; write .jsonl, .csv or .npz")
        format = named or ("jsonl" if data_format in (None, "npz") or needs_json or prefers_json else str(data_format))
        leaves_data = (format == "jsonl" and prefers_json) or (format == "npz" and len(samples.paths) > 1)
        return Writer(format, model, output, format == data_format and not leaves_data, samples.masks or "greys")

    def require_fit(self, dataset: Dataset) -> None:
        """Raise UsageError, before any inference, if an image cannot hold the answers for this data."""
        outputs = self.model.engine.program.schema.with_role("output")
        if self.format != "image" or not self.output:
            return
        from ebmdsl.data.formats import image

        if len(dataset) != 1 or len(outputs) != 1 or not image.can_hold(outputs[0], suffix_of(self.output)):
            raise UsageError(f"{self.output}: an image holds one sample's answer, for a single output with two axes")

    def as_part(
        self,
        piece: FileChunk | None,
        dataset: Dataset,
        answers: Sequence[Answer],
        nbest_lists: Sequence[Sequence[Answer]] | None,
        marginals: Sequence[Marginals] | None,
    ) -> Part:
        """Encode the answers for one chunk of the data. `piece` is None if the data is not from a file."""
        if self.format == "crfsuite" and (
            unknown := self.model.engine.prepare(dataset, uses_labels=False).unknown_labels
        ):
            warn(f"{unknown}. The answer takes its place, so start each line with a label or ?, and not with a feature")
        records = _records(answers, nbest_lists, marginals) if self.format == "jsonl" else answers
        content = piece.with_answers(records) if piece and self.keeps_data else self._converted(piece, dataset, records)
        # A chunk that is not the first of its file has no header.
        if dataset.origin.first:
            return Part(content)
        return Part(content, dataset.origin.file, not (piece and piece.lacks_header))

    def _converted(self, piece: FileChunk | None, dataset: Dataset, answers: Answers) -> bytes:
        """The answers in the output format, where they are not written into a copy of the data."""
        schema = self.model.engine.program.schema
        outputs = schema.with_role("output")
        if self.format == "npz":
            from ebmdsl.data.formats import npz

            return npz.write(schema.with_role("output", "latent"), answers)
        if self.format == "image" and self.output:
            from ebmdsl.data.formats import image

            if outputs[0].kind == "real":
                return image.write_reals(answers[0][outputs[0].name], suffix_of(self.output))
            labels = labels_of(self.model, outputs[0]) or range(dataset.counts([outputs[0].values or 1])[0])
            return image.write(answers[0][outputs[0].name], labels, suffix_of(self.output), self.masks)
        if self.format == "conll":
            from ebmdsl.data.formats import crfsuite

            if isinstance(piece, crfsuite.Items):
                return piece.as_columns(answers)
        if delimiter := TABLE_DELIMITERS.get(self.format):
            from ebmdsl.data.formats import table

            if isinstance(piece, table.Table):
                return piece.with_answers(answers, delimiter)
            return table.write(outputs, answers, delimiter, with_header=dataset.origin.first == 0)
        return jsonl.write(answers).encode()


def _energy_fields(answer: Answer) -> dict[str, Any]:
    """An answer's energy and exactness for JSON, which has no infinity: that becomes null."""
    found = {"energy": answer.energy if answer.energy < math.inf else None, "exact": answer.exact}
    return found if answer.exact else found | {"converged": answer.converged, "bound": answer.bound}


@dataclass
class Summary:
    """A count of the answers so far, and of those that are approximate."""

    count: int = 0
    approximate: int = 0
    first: dict[str, Any] | None = None  # the first answer's energy and exactness

    def add(self, other: "Summary") -> None:
        """Add the summary of a later chunk."""
        self.count, self.approximate = self.count + other.count, self.approximate + other.approximate
        self.first = self.first or other.first

    @staticmethod
    def of(answers: Sequence[Answer]) -> "Summary":
        """The summary of one chunk's answers."""
        return Summary(
            len(answers), sum(not answer.exact for answer in answers), _energy_fields(answers[0]) if answers else None
        )

    @property
    def caveat(self) -> str | None:
        """The warning to give if any answer is approximate."""
        if not self.approximate or not self.first:
            return None
        if self.count > 1:
            return f"{self.approximate} of the {self.count} answers are approximate"
        energy, bound = self.first["energy"], self.first["bound"]
        least = "" if bound is None else f", and the least is at least {bound:.9g}"
        return f"the answer is approximate: its energy is {math.inf if energy is None else energy:.9g}{least}"


def _records(
    answers: Sequence[Answer], nbest_lists: Sequence[Sequence[Answer]] | None, marginals: Sequence[Marginals] | None
) -> Answers:
    """A JSON record for each sample: its answer and energy, with any n-best list and marginals."""
    records = [_record(answer) for answer in answers]
    for number, record in enumerate(records):
        if nbest_lists is not None:
            _add(record, "nbest", [_record(answer) for answer in nbest_lists[number]])
        if marginals is not None:
            _add(record, "marginals", marginals[number])
            if not marginals[number].exact:
                _add(record, "marginals_exact", False)
    return records


def _record(answer: Answer) -> dict[str, Any]:
    record = dict(answer)
    for key, value in _energy_fields(answer).items():
        _add(record, key, value)
    if hasattr(answer, "spans"):
        _add(record, "spans", [span._asdict() for span in answer.spans])
    return record


def _add(record: dict[str, Any], key: str, value: Any) -> None:
    while key in record:  # a variable has this name
        key = f"_{key}"
    record[key] = value
