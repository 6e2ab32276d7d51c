"""How good predictions are."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.errors import DataError, NumericError
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.learn.edit_distance import sequence_figures
from ebmdsl.learn.per_label import scores
from ebmdsl.runtime import ops
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.dataset import MISSING, Coded
from ebmdsl.runtime.inference.outcome import Exactness
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.room import each_block
from ebmdsl.runtime.schema import Field

_SPAN_TAG = re.compile(r"([BIOES])(?:[-_](.+))?", re.DOTALL)


def evaluate(
    prepared: Prepared,
    point: Point,
    objective: Objective | None,
    threads: int,
    sums_latents: bool,
    per_label: bool = False,
) -> dict[str, Any]:
    batch = prepared.batch
    if not batch.count or prepared.lacks_labels:
        raise DataError(
            f"{batch.data.origin.prefix}there are no {'labels' if batch.count else 'samples'} to evaluate on"
        )

    sequences = [field for field in prepared.outputs if field.is_sequence]
    arrays = [field for field in prepared.outputs if not field.is_sequence]

    def best_labels(block: Block) -> tuple[list[Array], list[Array], Exactness]:
        sums = sums_latents and block.program.has_latents
        outcome = block.energy(point).predict("all", 1 if sums else math.inf)
        found = outcome.reals | {name: outcome.labels.take(at) for name, at in block.layout.positions.items()}
        spelled = [own[:, 0] for field in sequences for own in outcome.lists[field.name].split()]
        return [found[field.name] for field in arrays], spelled, Exactness.of(outcome)

    labels, spelled, parts = zip(*each_block(best_labels, prepared.blocks, threads), strict=True)
    predicted = dict(zip(arrays, map(np.concatenate, zip(*labels, strict=True)), strict=True))
    reals = {field: predicted.pop(field) for field in prepared.outputs if field.kind == "real"}
    figures: dict[str, Any] = {
        "samples": batch.count,
        **(_score(prepared, predicted) if predicted or not (reals or sequences) else {}),
    }
    for field in sequences:
        figures = sequence_figures(prepared, field, [own for part in spelled for own in part], predicted, figures)
    figures |= _errors(prepared, reals) if reals else {}
    if approximate := sum(parts, Exactness()).approximate:
        figures["approximate"] = approximate
    figures["loss"] = _mean_loss(prepared, point, objective) if objective else None
    return figures | (_by_label(prepared, predicted) if per_label and predicted else {})


def _by_label(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, Any]:
    figures: dict[str, Any] = {"labels": {}}
    for field, guesses in predicted.items():
        is_given = prepared.batch.column(field.name).reshape(-1) != MISSING
        guessed, true = (_names(tags)[is_given] for tags in _tags(field, prepared, guesses))
        figures["labels"][field.name] = scores(true[true == guessed], guessed, true)
        if (spans := _span_sets(field, prepared, guesses, is_given)) is not None:
            figures.setdefault("spans", {})[field.name] = scores(*([kind for *_, kind in own] for own in spans))
    return figures


def _tags(field: Field, prepared: Prepared, guesses: Array) -> tuple[Coded, Coded]:
    """The predicted labels and the given ones, among which may be some that training never met."""
    column = prepared.columns[field.name]
    if field.kind == "label":
        names = prepared.batch.vocabulary.labels(field.values)
    else:
        names = range(1 + max(guesses.max(initial=0), column.max(initial=0)))
    return Coded(guesses, names), column if isinstance(column, Coded) else Coded(np.maximum(column, 0), names)


def _names(tags: Coded) -> Array:
    return _column(list(map(str, tags.values)), tags.codes.reshape(-1))


def _mean_loss(prepared: Prepared, point: Point, objective: Objective) -> float | None:
    try:
        losses = objective.losses(prepared.blocks, point, strict=False)
    except NumericError as error:  # the other figures still hold
        prepared.warn_once(f"{error}, so there is no mean loss", "loss")
        return None
    forbidden = np.flatnonzero(np.isnan(losses))
    if len(forbidden):
        problem = f"{prepared.batch.data.where(forbidden[0])}: its labels are forbidden"
        prepared.warn_once(f"{problem}; such samples ({len(forbidden)} in all) are left out of the loss", "forbidden")
    weights = np.where(np.isnan(losses), 0, prepared.batch.data.weight_of_each)
    return float(weights @ np.nan_to_num(losses) / weights.sum()) if weights.any() else None


def _errors(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, float | None]:
    """Over all real elements that have a label."""
    gaps = [guesses - to_host(prepared.batch.column(field.name)).reshape(-1) for field, guesses in predicted.items()]
    gap = np.concatenate(gaps, dtype=np.float64)
    if not len(gap := gap[~np.isnan(gap)]):
        return {"mae": None, "rmse": None}
    return {"mae": float(np.abs(gap).mean()), "rmse": math.sqrt(np.square(gap).mean())}


def _score(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, float | None]:
    """`predicted` holds each output's label numbers, joined across samples. Missing labels are left out."""
    dataset = prepared.batch.data
    right = labelled = 0
    mistakes, labels = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.int64)
    spans = []
    for field, guesses in predicted.items():
        given, counts = dataset.columns[field.name].reshape(-1), dataset.counts(field.shape)
        is_given, is_right = given != MISSING, given == guesses
        right, labelled = right + int(is_right.sum()), labelled + int(is_given.sum())
        mistakes += ops.segment_sum((is_given & ~is_right).astype(np.int64), counts)
        labels += ops.segment_sum(is_given.astype(np.int64), counts)
        if (found := _span_sets(field, prepared, guesses, is_given)) is not None:
            spans.append(list(map(len, found)))
    figures: dict[str, float | None] = {
        "accuracy": right / labelled if labelled else None,
        "exact_match": float((mistakes[labels > 0] == 0).mean()) if labelled else None,
    }
    if spans and labelled:
        common, guessed, true = np.sum(spans, axis=0).tolist()
        figures["f1"] = 2 * common / (guessed + true) if guessed + true else 1.0
    return figures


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
