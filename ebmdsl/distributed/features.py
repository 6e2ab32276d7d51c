"""The features of all shards, from those of each."""

import functools
from collections.abc import Iterable
from typing import Any

from ebmdsl.data.vocabulary import NamedFeatures, TemplateFeatures
from ebmdsl.program.program import Program

Features = dict[str, NamedFeatures | TemplateFeatures]


def merged_features(program: Program, parts: Iterable[Features]) -> Features | None:
    """What all the data together would give. Parts are merged in pairs of like size, so few are held at once."""
    part_counts = {own.name: [count for _, count in own.entries] for own in program.templates}

    def both(name: str, first: Any, second: Any) -> Any:
        return first.merged(second, part_counts[name]) if name in part_counts else first | second

    def merge(first: Features, second: Features) -> Features:
        return {name: both(name, first[name], second[name]) for name in first}

    held: list[Features] = []
    for count, part in enumerate(parts, 1):
        held.append(part)
        for _ in range((count & -count).bit_length() - 1):
            held.append(merge(held.pop(), held.pop()))
    return functools.reduce(merge, reversed(held)) if held else None
