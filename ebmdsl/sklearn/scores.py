"""An estimator's own score: accuracy over the elements of discrete outputs, or R² if all are real."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.dataset import MISSING, Dataset
from ebmdsl.errors import DataError
from ebmdsl.model import Model
from ebmdsl.program.schema import Field


def score(model: Model, dataset: Dataset, answers: Sequence[Mapping[str, Any]], surely_wrong: Array) -> float:
    """`surely_wrong` lists the samples that count as wrong whatever their answers."""
    batch, outputs = (
        model.engine.prepare(dataset, uses_labels=False).batch,
        model.engine.program.schema.with_role("output"),
    )
    if discrete := [field for field in outputs if field.kind != "real"]:
        counts = np.sum([_right_and_total(batch, field, answers) for field in discrete], 0)
        counts[0, surely_wrong] = 0
        right, total = counts @ dataset.weight_of_each
        if total:
            return float(right / total)
    elif shares := [own for field in outputs for own in _explained(batch, field, answers)]:
        return float(np.mean(shares))
    raise DataError("there are no labels to score against; give y, with some weight above 0")


def _elements(field: Field, answers: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [own for answer in answers for own in np.array(answer[field.name], object).flat]


def _right_and_total(batch: Batch, field: Field, answers: Sequence[Mapping[str, Any]]) -> Array:
    """[2, samples]. A sequence counts as one, since its labels need not line up with the guess's."""
    given, counts = batch.column(field.name).reshape(-1), batch.data.counts(field.shape)
    place_of: Any = LabelIndex(batch.vocabulary.labels(field.values)).find if field.kind == "label" else int
    if field.is_sequence:
        truths = [own.tolist() for own in np.split(given, np.cumsum(counts))[:-1]]
        guesses = [list(map(place_of, answer[field.name])) for answer in answers]
        return np.array([[a == b for a, b in zip(truths, guesses, strict=True)], [a != [MISSING] for a in truths]], int)
    marks = (given == list(map(place_of, _elements(field, answers))), given != MISSING)
    return np.array([ops.segment_sum(own.astype(np.int64), counts) for own in marks])


def _explained(batch: Batch, field: Field, answers: Sequence[Mapping[str, Any]]) -> Iterator[float]:
    """The R² of each element of a row, as for several targets in scikit-learn."""
    given, width = to_host(batch.column(field.name)), int(np.prod(field.inner))
    weights = np.repeat(batch.data.weight_of_each, batch.data.counts(field.outer))
    columns = (np.asarray(own, float).reshape(-1, width).T for own in (given, _elements(field, answers)))
    for truth, guess in zip(*columns, strict=True):
        if weights[known := ~np.isnan(truth)].any():
            yield r2_score(truth[known], guess[known], sample_weight=weights[known])
