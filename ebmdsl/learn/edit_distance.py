"""How far predicted sequences are from the given ones."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.dataset import MISSING
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.schema import Field

_AT_ONCE = 256


def edit_distances(firsts: Sequence[Any], seconds: Sequence[Any]) -> Array:
    """For each pair of sequences of whole numbers, the fewest insertions, deletions and substitutions between them."""
    distances, order = np.zeros(len(firsts), np.int64), np.argsort([len(own) for own in firsts], kind="stable")
    for start in range(0, len(order), _AT_ONCE):
        chosen = order[start : start + _AT_ONCE]
        (a, heights), (b, widths) = (_padded([side[n] for n in chosen]) for side in (firsts, seconds))
        columns = np.arange(b.shape[1] + 1)
        row, distances[chosen] = np.tile(columns, (len(chosen), 1)), widths
        for i in range(a.shape[1]):
            row[:, 1:], row[:, 0] = np.minimum(row[:, 1:] + 1, row[:, :-1] + (a[:, i, None] != b)), i + 1
            row = np.minimum.accumulate(row - columns, axis=1) + columns
            distances[chosen[heights == i + 1]] = row[heights == i + 1, widths[heights == i + 1]]
    return distances


def _padded(sequences: Sequence[Any]) -> tuple[Array, Array]:
    lengths = np.array([len(own) for own in sequences])
    table = np.zeros((len(sequences), lengths.max()), np.int64)
    table[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return table, lengths


def _rate(errors: Array, given: Sequence[Any]) -> float:
    return float(errors.sum() / max(1, sum(map(len, given))))


def sequence_figures(
    prepared: Prepared, field: Field, guesses: Sequence[Array], others: Mapping[Field, Array], figures: dict[str, Any]
) -> dict[str, Any]:
    """`figures`, which are of the `others`, with those of the sequence; which is left out where it is not given."""
    data = prepared.batch.data
    given = np.split(data.columns[field.name], data.starts(field.shape)[1:-1])
    chosen = [n for n, own in enumerate(given) if MISSING not in own]
    if not chosen:
        return figures
    given, guesses = [given[n] for n in chosen], [guesses[n] for n in chosen]
    errors = edit_distances(given, guesses)
    is_right = errors == 0
    for other, guessed in others.items():
        labels = data.columns[other.name]
        is_right &= ((labels == MISSING) | (labels == guessed))[chosen]
    figures = figures | {
        "accuracy": figures.get("accuracy", max(0.0, 1 - _rate(errors, given))),
        "exact_match": float(is_right.mean()),
        "edit_distance": float(errors.mean()),
        "label_error_rate": _rate(errors, given),
        "sequence_error_rate": float((errors > 0).mean()),
    }
    if (separator := _separator(prepared, field)) is not None:
        numbers: dict[tuple[int, ...], int] = {}

        def words(labels: Array) -> list[int]:
            runs = itertools.groupby(labels.tolist(), lambda label: label == separator)
            return [numbers.setdefault(tuple(run), len(numbers)) for is_gap, run in runs if not is_gap]

        given_words = list(map(words, given))
        figures["word_error_rate"] = _rate(edit_distances(given_words, list(map(words, guesses))), given_words)
    return figures


def _separator(prepared: Prepared, field: Field) -> int | None:
    """The label between words: that of a lexicon, or a space."""
    lattice = prepared.blocks[0].program.lattice
    assert lattice is not None
    names = [own.separator for own in lattice.machines if own.separator and own.writes == field.values] + [" "]
    labels = prepared.batch.vocabulary.labels(field.values) if field.kind == "label" else range(int(field.values or 0))
    return next((place for name in names for place, label in enumerate(labels) if str(label) == name), None)
