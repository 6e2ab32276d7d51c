"""What `ebmdsl predict` writes."""

import gzip
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebmdsl.cli.options import labels_of
from ebmdsl.errors import UsageError
from ebmdsl.formats import image, jsonl, npz
from ebmdsl.formats.by_suffix import FORMATS, format_of, suffix_of
from ebmdsl.formats.reading import Reading
from ebmdsl.model import Model
from ebmdsl.runtime.answers import Answer, Marginals
from ebmdsl.runtime.dataset import Dataset

_FORMATS = FORMATS | {".json": "jsonl"} | dict.fromkeys(image.WRITABLE, "image")
_ECHOING = {"conll": "columns can be added only to a column file", "conllu": "CoNLL-U needs CoNLL-U data"}


def output_format(data: Path | None, output: Path | None, needs_json: bool, prefers_json: bool) -> str:
    """The output's name decides. Otherwise columns and CoNLL-U come back as they are, and all else as JSON lines."""
    own, named = format_of(data, Reading()) if data else None, _FORMATS.get(suffix_of(output)) if output else None
    if named is None and output and suffix_of(output) in (".csv", ".tsv", ".jpg", ".jpeg", ".gif", ".webp"):
        raise UsageError(f"{output}: this format cannot be written; use {', '.join(_FORMATS)}")
    if named not in (None, "jsonl") and needs_json:
        raise UsageError(f"{output}: n-best lists and marginals need a .jsonl file")
    if named in _ECHOING and named != own:
        raise UsageError(f"{output}: {_ECHOING[named]}; write .jsonl or .npz")
    return named or (own if own in _ECHOING and not needs_json and not prefers_json else "jsonl")


@dataclass(frozen=True)
class Writer:
    format: str
    model: Model
    data: Path | None
    bind: Mapping[str, str]
    output: Path | None

    def require_fit(self, dataset: Dataset) -> None:
        """Before the work that would be lost."""
        outputs = self.model._program.schema.with_role("output")
        if self.format != "image" or not self.output:
            return
        if len(dataset) != 1 or len(outputs) != 1 or not image.can_hold(outputs[0], suffix_of(self.output)):
            raise UsageError(f"{self.output}: an image holds one sample's answer, for a single output with two axes")

    def as_bytes(
        self,
        dataset: Dataset,
        answers: Sequence[Answer],
        lists: Sequence[Sequence[Answer]] | None,
        marginals: Sequence[Marginals] | None,
    ) -> bytes:
        schema = self.model._program.schema
        outputs = schema.with_role("output")
        if self.format == "npz":
            content = npz.write(schema.with_role("output", "latent"), answers)
        elif self.format == "image" and self.output and outputs[0].kind == "real":
            content = image.write_reals(answers[0][outputs[0].name], suffix_of(self.output))
        elif self.format == "image" and self.output:
            labels = labels_of(self.model, outputs[0]) or range(dataset.counts([outputs[0].values or 1])[0])
            content = image.write(answers[0][outputs[0].name], labels, suffix_of(self.output))
        elif self.format in _ECHOING and self.data:
            inputs = [field.name for field in schema.with_role("input")]
            reading = Reading(self.bind) if self.format == "conllu" else Reading(columns=inputs)
            content = next(self.model._pieces(self.data, reading)).with_answers(answers)
        else:
            records = [_record(answer) for answer in answers]
            for number, record in enumerate(records):
                if lists is not None:
                    _add(record, "nbest", [_record(answer) for answer in lists[number]])
                if marginals is not None:
                    _add(record, "marginals", marginals[number])
                    if not marginals[number].exact:
                        _add(record, "marginals_exact", False)
            content = jsonl.write(records).encode()
        return gzip.compress(content, mtime=0) if self.output and self.output.suffix == ".gz" else content


def figures(answer: Answer) -> dict[str, Any]:
    """JSON has no infinity."""
    found = {"energy": answer.energy if answer.energy < math.inf else None, "exact": answer.exact}
    return found if answer.exact else found | {"converged": answer.converged, "bound": answer.bound}


def caveat(answers: Sequence[Answer]) -> str | None:
    approximate = [answer for answer in answers if not answer.exact]
    if len(answers) > 1 and approximate:
        return f"{len(approximate)} of the {len(answers)} answers are approximate"
    for answer in approximate:
        bound = "" if answer.bound is None else f", and the least is at least {answer.bound:.9g}"
        return f"the answer is approximate: its energy is {answer.energy:.9g}{bound}"
    return None


def _record(answer: Answer) -> dict[str, Any]:
    record = dict(answer)
    for key, value in figures(answer).items():
        _add(record, key, value)
    return record


def _add(record: dict[str, Any], key: str, value: Any) -> None:
    while key in record:  # a variable has this name
        key = f"_{key}"
    record[key] = value
