"""Precision, recall and F1 for each label, or each kind of span."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LabelCounts:
    """How often each label was predicted correctly, was predicted, and was the true one. Counts add up with `+`."""

    correct: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    true: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(correct: Iterable[Any], predicted: Iterable[Any], true: Iterable[Any]) -> "LabelCounts":
        """Counts three lists, each of which holds a label for each occurrence."""
        return LabelCounts(*(Counter(map(str, names)) for names in (correct, predicted, true)))

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        return LabelCounts(self.correct + other.correct, self.predicted + other.predicted, self.true + other.true)

    def scores(self) -> dict[str, dict[str, Any]]:
        """The precision, recall, F1 and support of each label, most frequent first. A ratio of 0 to 0 is None."""
        correct, predicted, true = self.correct, self.predicted, self.true
        return {
            name: {
                "precision": correct[name] / predicted[name] if predicted[name] else None,
                "recall": correct[name] / true[name] if true[name] else None,
                "f1": 2 * correct[name] / (predicted[name] + true[name]),
                "support": true[name],
            }
            for name in sorted({*true, *predicted}, key=lambda name: (-true[name], name))
        }
