"""Edit distances between predicted and true sequences, and the label, word and sequence error rates."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING
from ebmdsl.program.schema import Field
from ebmdsl.runtime.prepared import Prepared

_PAIRS_AT_ONCE = 256


def edit_distances(firsts: Sequence[Any], seconds: Sequence[Any]) -> Array:
    """The Levenshtein distance between each pair of integer sequences, as an array [pairs].

    Pairs of similar length go through the dynamic program together, a row at a time.
    """
    distances = np.zeros(len(firsts), np.int64)
    order = np.argsort([len(sequence) for sequence in firsts], kind="stable")
    for start in range(0, len(order), _PAIRS_AT_ONCE):
        chosen = order[start : start + _PAIRS_AT_ONCE]
        (a, heights), (b, widths) = (_padded([side[n] for n in chosen]) for side in (firsts, seconds))
        columns = np.arange(b.shape[1] + 1)
        row, distances[chosen] = np.tile(columns, (len(chosen), 1)), widths
        for i in range(a.shape[1]):
            # Deletions and substitutions come from the last row; a running minimum then adds the insertions.
            row[:, 1:], row[:, 0] = np.minimum(row[:, 1:] + 1, row[:, :-1] + (a[:, i, None] != b)), i + 1
            row = np.minimum.accumulate(row - columns, axis=1) + columns
            distances[chosen[heights == i + 1]] = row[heights == i + 1, widths[heights == i + 1]]
    return distances


def _padded(sequences: Sequence[Any]) -> tuple[Array, Array]:
    """The sequences as the rows of a matrix padded with 0, and their lengths."""
    lengths = np.array([len(sequence) for sequence in sequences])
    table = np.zeros((len(sequences), lengths.max()), np.int64)
    table[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return table, lengths


def sequence_sums(
    prepared: Prepared, field: Field, predicted: Sequence[Array], others: Mapping[Field, Array]
) -> dict[str, float]:
    """The counts behind `sequence_metrics` for one shard, given the `predicted` sequence of each sample.

    `others` holds the predictions of other outputs, which an exact match must get right too. A sample without a true
    sequence is left out.
    """
    data = prepared.batch.data
    given = np.split(data.columns[field.name], data.starts(field.shape)[1:-1])
    chosen = [n for n, sequence in enumerate(given) if MISSING not in sequence]
    if not chosen:
        return {}
    given, predicted = [given[n] for n in chosen], [predicted[n] for n in chosen]
    errors = edit_distances(given, predicted)
    is_right = errors == 0
    for other, other_predicted in others.items():
        labels = data.columns[other.name]
        is_right &= ((labels == MISSING) | (labels == other_predicted))[chosen]
    sums: dict[str, float] = {
        "sequences": len(chosen),
        "symbols": sum(map(len, given)),
        "edits": int(errors.sum()),
        "wrong sequences": int((errors > 0).sum()),
        "right samples with sequences": int(is_right.sum()),
    }
    if (separator := _separator(prepared, field)) is not None:
        numbers: dict[tuple[int, ...], int] = {}

        def words(labels: Array) -> list[int]:
            runs = itertools.groupby(labels.tolist(), lambda label: label == separator)
            return [numbers.setdefault(tuple(run), len(numbers)) for is_gap, run in runs if not is_gap]

        given_words = list(map(words, given))
        sums["words"] = sum(map(len, given_words))
        sums["word edits"] = int(edit_distances(given_words, list(map(words, predicted))).sum())
    return sums


def sequence_metrics(sums: Mapping[str, float], metrics: dict[str, Any]) -> dict[str, Any]:
    """The `metrics` of the other outputs, with those added that come from the totals of `sequence_sums`."""
    count, rate = sums["sequences"], sums["edits"] / max(1, sums["symbols"])
    metrics = metrics | {
        "accuracy": metrics.get("accuracy", max(0.0, 1 - rate)),
        "exact_match": sums["right samples with sequences"] / count,
        "edit_distance": sums["edits"] / count,
        "label_error_rate": rate,
        "sequence_error_rate": sums["wrong sequences"] / count,
    }
    return metrics | ({"word_error_rate": sums["word edits"] / max(1, sums["words"])} if "words" in sums else {})


def _separator(prepared: Prepared, field: Field) -> int | None:
    """The label between words: that of a lexicon, or a space."""
    names = [*prepared.blocks[0].plan.word_separators(field), " "]
    labels = prepared.batch.vocabulary.labels(field.values) if field.kind == "label" else range(int(field.values or 0))
    return next((label_id for name in names for label_id, label in enumerate(labels) if str(label) == name), None)
