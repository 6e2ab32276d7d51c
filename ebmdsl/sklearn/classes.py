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
    plain = (value.item() if isinstance(value, np.generic) else value for value in values)
    labels = (value for value in plain if isinstance(value, str | int | float))
    # NaN, which differs from itself, and "" are missing.
    return in_order(dict.fromkeys(label for label in labels if label == label and label != ""))


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Sorted, as scikit-learn takes the columns of `predict_proba` to be; a mix of text and numbers stays as it is."""
    labels = list(labels)
    return labels if _is_mixed(labels) else sorted(labels)


def as_array(labels: Sequence[Label]) -> Any:
    """The labels as an array for `classes_`; of objects, if they mix text and numbers."""
    return np.array(labels, object if _is_mixed(labels) else None)


def require_discrete(classes: Sequence[Label]) -> None:
    """Raise DataError if a class is a fraction, as for a regression target."""
    for value in classes:
        if isinstance(value, float) and not value.is_integer():
            advice = "a classifier needs classes, as text or whole numbers"
            raise DataError(f"y holds {value}, so it looks continuous; {advice}")


def labels_for(classes: Sequence[Label], declared: Sequence[Label]) -> dict[Label, Label]:
    """The declared label for each class, in sorted order. Empty where y holds the labels themselves, or fits no rule.

    Labels with names stand only for their numbers, so that a misspelt name stays an error.
    """
    index, labels = LabelIndex(declared), in_order(declared)
    if all(index.find(value) is not None for value in classes):
        return {}
    require_discrete(classes)
    if all(_is_integer(value) and 0 <= int(value) < len(labels) for value in classes):
        as_written = {int(value): value for value in classes}  # such as False for 0
        return {as_written.get(number, number): label for number, label in enumerate(labels)}
    if len(classes) == len(labels) and not any(isinstance(value, str) for value in labels):
        return dict(zip(classes, labels, strict=True))
    return {}


def _is_integer(label: Label) -> bool:
    return isinstance(label, numbers.Real) and float(label).is_integer()


def _is_mixed(labels: Sequence[Label]) -> bool:
    return len({isinstance(label, str) for label in labels}) > 1
