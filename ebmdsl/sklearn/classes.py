"""A classifier's classes in y, and the model's labels that stand for them.

scikit-learn's tools recode y: one-vs-rest trains on 0 and 1, and others on the numbers of the sorted classes.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ebmdsl.data.columns import LabelIndex
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Label


def distinct(values: Iterable[Any]) -> list[Label]:
    """The classes among the values, without the missing ones. Anything that is no label is left for the packer."""
    plain = (own.item() if isinstance(own, np.generic) else own for own in values)
    return in_order(dict.fromkeys(own for own in plain if isinstance(own, str | int | float) and own == own != ""))


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Sorted, as scikit-learn takes the columns of `predict_proba` to be; a mix of text and numbers stays as it is."""
    labels = list(labels)
    return labels if _is_mixed(labels) else sorted(labels)


def as_array(labels: Sequence[Label]) -> Any:
    return np.array(labels, object if _is_mixed(labels) else None)


def require_discrete(classes: Sequence[Label]) -> None:
    for own in (own for own in classes if isinstance(own, float) and not own.is_integer()):
        raise DataError(f"y holds {own}, so it looks continuous; a classifier needs classes, as text or whole numbers")


def stand_ins(classes: Sequence[Label], declared: Sequence[Label]) -> dict[Label, Label]:
    """The declared label for each class, in sorted order. Empty where y holds the labels themselves, or fits no rule.

    Labels with names stand only for their numbers, so that a misspelt name stays an error.
    """
    index, labels = LabelIndex(declared), in_order(declared)
    if all(index.find(own) is not None for own in classes):
        return {}
    require_discrete(classes)
    if all(_is_whole(own) and 0 <= int(own) < len(labels) for own in classes):
        as_written = {int(own): own for own in classes}  # such as False for 0
        return {as_written.get(place, place): label for place, label in enumerate(labels)}
    if len(classes) == len(labels) and not any(isinstance(own, str) for own in labels):
        return dict(zip(classes, labels, strict=True))
    return {}


def _is_whole(label: Label) -> bool:
    return isinstance(label, numbers.Real) and float(label).is_integer()


def _is_mixed(labels: Sequence[Label]) -> bool:
    return len({isinstance(label, str) for label in labels}) > 1
