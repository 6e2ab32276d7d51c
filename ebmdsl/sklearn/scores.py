"""An estimator's own score: accuracy over the elements of discrete outputs, or R² if all are real.

An *answer* maps the outputs' names to one sample's predicted values. A *sequence* is an output whose length the model
chooses.
"""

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
from ebmdsl.data.label_sets import resolved
from ebmdsl.errors import DataError
from ebmdsl.model import Model
from ebmdsl.program.schema import Field


def score(model: Model, dataset: Dataset, answers: Sequence[Mapping[str, Any]], surely_wrong: Array) -> float:
    """The weighted accuracy of the answers, or their mean R² if every output is real.

    `surely_wrong` lists the samples that count as wrong whatever their answers.
    """
    batch = model.engine.prepare(dataset, uses_labels=False).batch
    outputs = model.engine.program.schema.with_role("output")
    if discrete := [field for field in outputs if field.kind != "real"]:
        counts = np.sum([_right_and_total(batch, field, answers) for field in discrete], 0)
        counts[0, surely_wrong] = 0
        right, total = counts @ dataset.weight_of_each
        if total:
            return float(right / total)
    elif r2_scores := [r2 for field in outputs for r2 in _r2_scores(batch, field, answers)]:
        return float(np.mean(r2_scores))
    raise DataError("there are no labels to score against; give y, with some weight above 0")


def _elements(field: Field, answers: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [element for answer in answers for element in np.array(answer[field.name], object).flat]


def _right_and_total(batch: Batch, field: Field, answers: Sequence[Mapping[str, Any]]) -> Array:
    """Each sample's numbers of right elements and of labelled ones, as [2, samples].

    A sequence counts as one element, since its labels need not line up with those of the prediction.
    """
    given, counts = batch.column(field.name).reshape(-1), batch.data.counts(field.shape)
    index_of: Any = LabelIndex(batch.vocabulary.labels(field.values)).find if field.kind == "label" else int
    if field.is_sequence:
        truths = [labels.tolist() for labels in np.split(given, np.cumsum(counts))[:-1]]
        guesses = [list(map(index_of, answer[field.name])) for answer in answers]
        return np.array([[a == b for a, b in zip(truths, guesses, strict=True)], [a != [MISSING] for a in truths]], int)
    predictions = np.array(list(map(index_of, _elements(field, answers))))
    masks = (resolved(given, batch.data.label_sets.get(field.name), predictions) == predictions, given != MISSING)
    return np.array([ops.segment_sum(mask.astype(np.int64), counts) for mask in masks])


def _r2_scores(batch: Batch, field: Field, answers: Sequence[Mapping[str, Any]]) -> Iterator[float]:
    """The R² of each element of a row, as for several targets in scikit-learn."""
    given, width = to_host(batch.column(field.name)), int(np.prod(field.inner))
    weights = np.repeat(batch.data.weight_of_each, batch.data.counts(field.outer))
    columns = (np.asarray(values, float).reshape(-1, width).T for values in (given, _elements(field, answers)))
    for truth, guess in zip(*columns, strict=True):
        if weights[known := ~np.isnan(truth)].any():
            yield r2_score(truth[known], guess[known], sample_weight=weights[known])
