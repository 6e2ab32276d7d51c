"""Precision, recall and F1 for each label, or each kind of span."""

import collections
from collections.abc import Iterable
from typing import Any


def scores(common: Iterable[Any], guessed: Iterable[Any], true: Iterable[Any]) -> dict[str, dict[str, Any]]:
    """Each argument holds a name for each occurrence. A share of nothing is None."""
    hits, guesses, truths = (collections.Counter(map(str, names)) for names in (common, guessed, true))
    return {
        name: {
            "precision": hits[name] / guesses[name] if guesses[name] else None,
            "recall": hits[name] / truths[name] if truths[name] else None,
            "f1": 2 * hits[name] / (guesses[name] + truths[name]),
            "support": truths[name],
        }
        for name in sorted({*truths, *guesses}, key=lambda name: (-truths[name], name))
    }
