"""How good predictions are."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops
from ebmdsl.runtime.dataset import MISSING, Coded, Dataset
from ebmdsl.runtime.schema import Field
from ebmdsl.runtime.vocabulary import Vocabulary

_SPAN_TAG = re.compile(r"([BIOES])(?:[-_](.+))?", re.DOTALL)


def score(
    dataset: Dataset, encoded: Dataset, vocabulary: Vocabulary, predicted: dict[str, Array]
) -> dict[str, float | None]:
    """`predicted` holds each output's label numbers, joined across samples. Missing labels are left out."""
    right = labelled = 0
    mistakes, labels = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.int64)
    spans = []
    for field in vocabulary.schema.with_role("output"):
        given, counts = encoded.columns[field.name].reshape(-1), encoded.counts(field.shape)
        is_given, is_right = given != MISSING, given == predicted[field.name]
        right, labelled = right + int(is_right.sum()), labelled + int(is_given.sum())
        mistakes += ops.segment_sum((is_given & ~is_right).astype(np.int64), counts)
        labels += ops.segment_sum(is_given.astype(np.int64), counts)
        if (found := _span_counts(field, dataset, vocabulary, predicted[field.name], is_given)) is not None:
            spans.append(found)
    figures: dict[str, float | None] = {
        "accuracy": right / labelled if labelled else None,
        "exact_match": float((mistakes[labels > 0] == 0).mean()) if labelled else None,
    }
    if spans and labelled:
        common, guessed, true = np.sum(spans, axis=0).tolist()
        figures["f1"] = 2 * common / (guessed + true) if guessed + true else 1.0
    return figures


def _span_counts(
    field: Field, dataset: Dataset, vocabulary: Vocabulary, predicted: Array, is_given: Array
) -> tuple[int, int, int] | None:
    """Spans that are in both, predicted, and given; None unless the labels are BIO tags."""
    names = vocabulary.labels(field.values) if field.kind == "label" and len(field.shape) == 1 else ()
    prefixes = {match[1] if (match := _SPAN_TAG.fullmatch(str(name))) else None for name in names}
    if None in prefixes or not prefixes & {"B", "I"}:
        return None
    column = dataset.columns[field.name]
    given = column if isinstance(column, Coded) else Coded(np.maximum(column, 0), names)
    starts = dataset.starts(field.shape)
    guessed, true = (_spans(tags, is_given, starts) for tags in (Coded(predicted, names), given))
    return len(guessed & true), len(guessed), len(true)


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
