"""Merging the vocabularies of features that separate shards have learned.

A shard is a part of the training data.
"""

import functools
from collections.abc import Iterable
from typing import Any

from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures

Features = dict[str, NamedFeatures | TemplateFeatures]  # by the name of the `features` input or statement


def merged_features(parts: Iterable[Features]) -> Features | None:
    """The features that all the data together would give, or None if there are no parts.

    Parts are merged in pairs of like size, so that few are in memory at once.
    """

    def merge(first: Any, second: Any) -> Features:
        return {name: first[name] | second[name] for name in first}

    stack: list[Features] = []
    for count, part in enumerate(parts, 1):
        stack.append(part)
        for _ in range((count & -count).bit_length() - 1):  # one merge for each carry of a binary counter
            stack.append(merge(stack.pop(), stack.pop()))
    return functools.reduce(merge, reversed(stack)) if stack else None
