"""How good predictions are. Each shard gives a `Tally`, and the figures come from the sum of those."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.errors import DataError, NumericError
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.learn.edit_distance import sequence_figures, sequence_sums
from ebmdsl.learn.guesses import NO_ANSWER, guesses_of
from ebmdsl.learn.per_label import Hits
from ebmdsl.runtime import ops
from ebmdsl.runtime.dataset import MISSING, Coded
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.prepared import UNKNOWN_LABELS_COUNT, Cases, Census, OnceEach, Prepared
from ebmdsl.runtime.room import each_block
from ebmdsl.runtime.schema import Field

_SPAN_TAG = re.compile(r"([BIOES])(?:[-_](.+))?", re.DOTALL)


def require_labelled(census: Census, prefix: str) -> None:
    if census.lacks_labels:
        raise DataError(f"{prefix}there are no {'labels' if census.samples else 'samples'} to evaluate on")


@dataclass(frozen=True)
class Tally:
    census: Census = dataclasses.field(default_factory=Census)
    sums: Mapping[str, float] = dataclasses.field(default_factory=dict)  # only those that suit the model's outputs
    hits: Mapping[tuple[str, str], Hits] = dataclasses.field(
        default_factory=dict
    )  # by "labels" or "spans", and the output
    forbidden: Cases = dataclasses.field(default_factory=Cases)  # samples that are left out of the loss
    loss_fault: str | None = None
    pathless: Cases = dataclasses.field(default_factory=Cases)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.census + other.census,
            {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in {**self.sums, **other.sums}},
            {key: self.hits.get(key, Hits()) + other.hits.get(key, Hits()) for key in {**self.hits, **other.hits}},
            self.forbidden + other.forbidden,
            self.loss_fault or other.loss_fault,
            self.pathless + other.pathless,
        )

    def figures(self, prefix: str, warn_once: OnceEach) -> dict[str, Any]:
        require_labelled(self.census, prefix)
        if self.census.unknown_labels:
            warn_once(f"{self.census.unknown_labels}; {UNKNOWN_LABELS_COUNT}", "unknown")
        if count := self.pathless.count:
            problem = f"{self.pathless.example}: its lattice has no path"
            warn_once(f"{problem}; such samples ({count} in all) count as wrong", "pathless")
        sums = self.sums
        figures: dict[str, Any] = {"samples": self.census.samples}
        if "labels" in sums:
            figures["accuracy"] = _share(sums["right labels"], sums["labels"])
            figures["exact_match"] = _share(sums["right samples"], sums["samples with labels"])
        if "spans" in sums and sums["labels"]:
            figures["f1"] = 2 * sums["right spans"] / sums["spans"] if sums["spans"] else 1.0
        if "sequences" in sums:
            figures = sequence_figures(sums, figures)
        if "reals" in sums:
            square = _share(sums["squared gaps"], sums["reals"])
            figures |= {"mae": _share(sums["gaps"], sums["reals"]), "rmse": square and math.sqrt(square)}
        if sums["approximate"]:
            figures["approximate"] = sums["approximate"]
        figures["loss"] = self._mean_loss(warn_once)
        for (kind, name), hits in self.hits.items():
            figures.setdefault(kind, {})[name] = hits.scores()
        return figures

    def _mean_loss(self, warn_once: OnceEach) -> float | None:
        if self.loss_fault:  # the other figures still hold
            warn_once(f"{self.loss_fault}, so there is no mean loss", "loss")
            return None
        if count := self.forbidden.count:
            problem = f"{self.forbidden.example}: its labels are forbidden"
            warn_once(f"{problem}; such samples ({count} in all) are left out of the loss", "forbidden")
        return _share(self.sums.get("loss", 0), self.sums.get("weight", 0))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


@dataclass(frozen=True)
class Judge:
    objective: Objective | None
    point: Point
    sums_latents: bool = False
    per_label: bool = False

    def __call__(self, prepared: Prepared, threads: int) -> Tally:
        if not prepared.blocks:
            return Tally()
        sequences = [field for field in prepared.outputs if field.is_sequence]
        arrays = [field for field in prepared.outputs if not field.is_sequence]
        parts = each_block(
            lambda block: guesses_of(block, self.point, prepared.outputs, self.sums_latents), prepared.blocks, threads
        )
        labels, spelled = [part.arrays for part in parts], [own for part in parts for own in part.spelled]
        predicted = dict(zip(arrays, map(np.concatenate, zip(*labels, strict=True)), strict=True))
        reals = {field: predicted.pop(field) for field in prepared.outputs if field.kind == "real"}
        sums: dict[str, float] = {"approximate": sum(part.exactness.approximate for part in parts)}
        sums |= _label_sums(prepared, predicted) if predicted or not (reals or sequences) else {}
        for sequence in sequences:
            sums |= sequence_sums(prepared, sequence, spelled, predicted)
        sums |= _real_sums(prepared, reals) if reals else {}
        hits = _by_label(prepared, predicted) if self.per_label else {}
        tally = Tally(prepared.census, sums, hits, pathless=sum((part.pathless for part in parts), Cases()))
        return tally + _losses(prepared, self.point, self.objective) if self.objective else tally


def _by_label(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[tuple[str, str], Hits]:
    hits = {}
    for output, guesses in predicted.items():
        is_given = prepared.batch.column(output.name).reshape(-1) != MISSING
        guessed, true = (_names(tags)[is_given] for tags in _tags(output, prepared, guesses))
        is_answered = guesses[is_given] != NO_ANSWER
        hits["labels", output.name] = Hits.of(true[is_answered & (true == guessed)], guessed[is_answered], true)
        if (spans := _span_sets(output, prepared, guesses, is_given)) is not None:
            hits["spans", output.name] = Hits.of(*([kind for *_, kind in own] for own in spans))
    return hits


def _tags(field: Field, prepared: Prepared, guesses: Array) -> tuple[Coded, Coded]:
    """The predicted labels and the given ones, among which may be some that training never met."""
    column = prepared.columns[field.name]
    if field.kind == "label":
        names = prepared.batch.vocabulary.labels(field.values)
    else:
        names = range(1 + max(guesses.max(initial=0), column.max(initial=0)))
    guessed = Coded(np.where(guesses == NO_ANSWER, len(names), guesses), [*names, ""])
    return guessed, column if isinstance(column, Coded) else Coded(np.maximum(column, 0), names)


def _names(tags: Coded) -> Array:
    return _column(list(map(str, tags.values)), tags.codes.reshape(-1))


def _losses(prepared: Prepared, point: Point, objective: Objective) -> Tally:
    try:
        losses = objective.losses(prepared.blocks, point, strict=False)
    except NumericError as error:
        return Tally(loss_fault=str(error))
    data, forbidden = prepared.batch.data, np.flatnonzero(np.isnan(losses))
    weights = np.where(np.isnan(losses), 0, data.weight_of_each)
    return Tally(
        sums={"loss": float(weights @ np.nan_to_num(losses)), "weight": float(weights.sum())},
        forbidden=Cases(len(forbidden), data.where(forbidden[0]) if len(forbidden) else ""),
    )


def _real_sums(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, float]:
    """Over all real elements that have a label."""
    gaps = [guesses - to_host(prepared.batch.column(field.name)).reshape(-1) for field, guesses in predicted.items()]
    gap = np.concatenate(gaps, dtype=np.float64)
    gap = gap[~np.isnan(gap)]
    return {"reals": len(gap), "gaps": float(np.abs(gap).sum()), "squared gaps": float(np.square(gap).sum())}


def _label_sums(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, float]:
    """`predicted` holds each output's label numbers, joined across samples. Missing labels are left out."""
    dataset = prepared.batch.data
    mistakes, labels = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.int64)
    sums: dict[str, float] = {}
    for output, guesses in predicted.items():
        given, counts = dataset.columns[output.name].reshape(-1), dataset.counts(output.shape)
        is_given = given != MISSING
        mistakes += ops.segment_sum((is_given & (given != guesses)).astype(np.int64), counts)
        labels += ops.segment_sum(is_given.astype(np.int64), counts)
        if (found := _span_sets(output, prepared, guesses, is_given)) is not None:
            common, guessed, true = map(len, found)
            sums["right spans"] = sums.get("right spans", 0) + common
            sums["spans"] = sums.get("spans", 0) + guessed + true
    return sums | {
        "labels": int(labels.sum()),
        "right labels": int(labels.sum() - mistakes.sum()),
        "samples with labels": int((labels > 0).sum()),
        "right samples": int(((labels > 0) & (mistakes == 0)).sum()),
    }


def _span_sets(field: Field, prepared: Prepared, predicted: Array, is_given: Array) -> list[set[Any]] | None:
    """Spans that are in both, predicted, and given; None unless the labels are BIO tags."""
    names = prepared.batch.vocabulary.labels(field.values) if field.kind == "label" and len(field.shape) == 1 else ()
    prefixes = {match[1] if (match := _SPAN_TAG.fullmatch(str(name))) else None for name in names}
    if None in prefixes or not prefixes & {"B", "I"}:
        return None
    starts = prepared.batch.data.starts(field.shape)
    guessed, true = (_spans(tags, is_given, starts) for tags in _tags(field, prepared, predicted))
    return [guessed & true, guessed, true]


def _spans(tags: Coded, is_given: Array, starts: Array) -> set[tuple[Any, ...]]:
    """As the CoNLL scorer has it, an I tag that continues nothing starts a span."""
    matches = [_SPAN_TAG.fullmatch(str(name)) for name in tags.values]
    codes = tags.codes.reshape(-1)
    prefix = np.where(is_given, _column([match[1] if match else "O" for match in matches], codes), "O")
    kind = _column([(match[2] or "") if match else "" for match in matches], codes)
    continues = np.zeros(len(codes) + 1, bool)
    continues[1:-1] = np.isin(prefix[:-1], ["B", "I"]) & np.isin(prefix[1:], ["I", "E"]) & (kind[:-1] == kind[1:])
    continues[starts] = False
    firsts, lasts = (np.flatnonzero((prefix != "O") & ~link) for link in (continues[:-1], continues[1:]))
    return set(zip(firsts.tolist(), lasts.tolist(), kind[firsts].tolist(), strict=True))


def _column(values: Sequence[str], codes: Array) -> Array:
    return np.asarray(np.array(values, str)[codes])
