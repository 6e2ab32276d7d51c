"""Precision, recall and F1 for each label, or each kind of span."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hits:
    """How often each name was guessed rightly, guessed, and given."""

    common: Counter[str] = field(default_factory=Counter)
    guessed: Counter[str] = field(default_factory=Counter)
    true: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(common: Iterable[Any], guessed: Iterable[Any], true: Iterable[Any]) -> "Hits":
        """Each argument holds a name for each occurrence."""
        return Hits(*(Counter(map(str, names)) for names in (common, guessed, true)))

    def __add__(self, other: "Hits") -> "Hits":
        return Hits(self.common + other.common, self.guessed + other.guessed, self.true + other.true)

    def scores(self) -> dict[str, dict[str, Any]]:
        """A share of nothing is None."""
        hits, guesses, truths = self.common, self.guessed, self.true
        return {
            name: {
                "precision": hits[name] / guesses[name] if guesses[name] else None,
                "recall": hits[name] / truths[name] if truths[name] else None,
                "f1": 2 * hits[name] / (guesses[name] + truths[name]),
                "support": truths[name],
            }
            for name in sorted({*truths, *guesses}, key=lambda name: (-truths[name], name))
        }
