"""Finding sums of sparse features' weights that many rows share, so that a gradient computes each only once.

Where all rows have equally many features, the n-th of each is in *slot* n. One slot often decides others: a trigram
decides its bigrams and unigrams, and a word its suffixes. The features of such slots are a *bundle*, and the data has
far fewer distinct bundles than rows. So the matrix of features factors, into rows of bundles and bundles of features.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import FeatureRows

_FEWEST_ROWS, _MOST_SLOTS = 2048, 64  # beyond these, the search would not repay its cost
_SAMPLED_ROWS = 256  # rule most slots out, before all rows confirm the rest
_BUNDLE_COST = 3  # of storing a bundle's sum and its gradient, in uses of a feature


class Factored(NamedTuple):
    """Rows of features, each of which is its row of `rest` together with some `bundles`."""

    rest: FeatureRows
    bundles: FeatureRows  # a row for each
    bundles_of_rows: Array  # int32 [rows, bundles in each]


def factored(features: FeatureRows) -> Factored | None:
    """The same features with fewer uses in all; None if no bundle would save any."""
    count = len(features.starts) - 1
    if features.scales is not None or count < _FEWEST_ROWS:
        return None
    width = len(features.ids) // count
    if not 2 < width <= _MOST_SLOTS or (features.counts != width).any():
        return None
    ids = features.ids.reshape(count, width)
    slots, rows = np.ascontiguousarray(ids.T), np.arange(count, dtype=np.int32)
    sampled, last_row = slice(None, None, count // _SAMPLED_ROWS), np.empty(int(slots.max()) + 1, np.int32)
    # For a slot: the rows that stand for its distinct features, the one that stands for each row, and what it decides.
    candidates: list[tuple[Array, Array, set[int]]] = []
    for slot in slots:
        last_row[slot] = rows
        like = np.asarray(last_row.take(slot))
        if _BUNDLE_COST * len(examples := np.flatnonzero(like == rows)) < count:
            likely = np.flatnonzero((ids[like[sampled]] == ids[sampled]).all(0)).tolist()
            if len(likely) > 2:
                candidates.append((examples, like, {n for n in likely if (slots[n].take(like) == slots[n]).all()}))
    free, bundles, numbers = set(range(width)), list[Array](), list[Array]()

    def saving(candidate: tuple[Array, Array, set[int]]) -> int:
        size = len(candidate[2] & free)
        return (size - 1) * count - (size + _BUNDLE_COST) * len(candidate[0])

    while candidates and saving(best := max(candidates, key=saving)) > count // 2:
        examples, like, decided = best
        number_of_row = np.empty(count, np.int32)
        number_of_row[examples] = sum(map(len, bundles)) + np.arange(len(examples))
        numbers.append(number_of_row.take(like))
        bundles.append(ids[examples].take(sorted(decided & free), 1))
        free -= decided
    if not bundles:
        return None
    rest = ids.take(np.array(sorted(free), np.intp), 1)
    return Factored(_joined([rest]), _joined(bundles), np.stack(numbers, 1))


def _joined(tables: list[Array]) -> FeatureRows:
    """The rows of some arrays [rows, features in each], one after another."""
    counts = np.repeat([table.shape[1] for table in tables], list(map(len, tables)))
    return FeatureRows(ops.starts(counts), np.concatenate([table.reshape(-1) for table in tables]), None)
