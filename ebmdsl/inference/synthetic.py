"""Samples that fit a model's declarations, for looking at a model without its data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.program.schema import Field, Label, Schema, length_of, tags_for


def synthetic_labels(schema: Schema, count: int) -> dict[str, Sequence[Label]]:
    """Labels for each `auto` domain, whose real ones come from data: `count` numbers, or the span tags for those."""

    def labels(domain: str) -> Sequence[Label]:
        defaults = schema.auto_defaults(domain)  # which take the places of the last numbers
        return list(dict.fromkeys([*range(count - len(defaults)), *defaults])) if defaults else range(count)

    return {d.name: tags_for(range(count)) if d.tags_of else labels(d.name) for d in schema.domains if d.values is None}


def synthetic_sample(
    schema: Schema, size: int, vocabulary: Vocabulary, random: np.random.Generator | None = None
) -> dict[str, Any]:
    """A sample whose variable sizes all equal `size` where they can, with every input and output given.

    Without `random`, each real number is 1 or the nearest bound, and anything else takes its first choice.
    """
    sizes = {name: max(size, least + 1) if (least := schema.least_size(name)) else size for name in schema.sizes}
    sample: dict[str, Any] = dict(sizes)
    for field in schema.with_role("input", "output"):
        shape = [size] if field.is_sequence else [length_of(extent, sizes) for extent in field.shape]
        if field.kind == "real":
            sample[field.name] = np.clip(np.ones(shape) if random is None else random.normal(size=shape), *field.bounds)
        else:
            sample[field.name] = _nested(shape, _choices(field, sizes, vocabulary), random)
    return sample


def _choices(field: Field, sizes: Mapping[str, int], vocabulary: Vocabulary) -> Sequence[Any]:
    if field.kind == "label":
        return vocabulary.labels(field.values)
    if field.kind == "index":
        return range(length_of(field.values or 0, sizes))
    words = ["a", "B", "cd"]
    return {"text": words, "features": [[word] for word in words]}.get(field.kind, [0])  # type: ignore[return-value]


def _nested(shape: Sequence[int], choices: Sequence[Any], random: np.random.Generator | None) -> Any:
    if shape:
        return [_nested(shape[1:], choices, random) for _ in range(shape[0])]
    return choices[0 if random is None else int(random.integers(len(choices)))]
