"""Numbering a dataset's text, labels and features by a vocabulary, which can learn from it.

The *vocabulary* holds a model's features, and the labels of its `auto` domains, which are those that training learns
from the data. A `features` statement lists *templates*, such as `(pos[t-1], pos[t])`; each *part* of a
template gives a string for each row.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.data import label_sets
from ebmdsl.data.batch import Batch
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.dataset import MISSING, UNKNOWN, Coded, Dataset, FeatureRows, replaced
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError
from ebmdsl.program.program import Program, Templates
from ebmdsl.program.schema import Field, Label, tags_for


def labels_in(dataset: Dataset) -> set[tuple[Any, Label]]:
    """The pairs (domain, label) that the data has for the `auto` domains."""
    fields = [f for f in dataset.fields if f.kind == "label" and isinstance(dataset.columns[f.name], Coded)]
    met = ((f.values, label_sets.flattened(dataset.columns[f.name].met())) for f in fields)
    return {(domain, label) for domain, labels in met for label in labels if label is not None}


def add_labels(vocabulary: Vocabulary, domain: str, labels: Iterable[Label]) -> None:
    """Adds to an `auto` domain the labels that it lacks. It stays sorted, and the tags of its spans follow it."""
    known = vocabulary.learned_labels.get(domain, ())
    index = LabelIndex(known)
    if not (new := {label for label in labels if index.find(label) is None}):
        return
    merged = vocabulary.learned_labels[domain] = sorted([*known, *new], key=lambda x: (isinstance(x, str), x))
    for tags in vocabulary.schema.domains:
        if tags.tags_of == domain:
            vocabulary.learned_labels[tags.name] = list(tags_for(merged))


def learn_labels(vocabulary: Vocabulary, labels: set[tuple[Any, Label]], prefix: str) -> None:
    """Adds the result of `labels_in`. Raises a DataError, which starts with `prefix`, if a domain stays empty."""

    def met_of(domain: str) -> set[Any]:
        return {label for name, label in labels if name == domain}

    tags = {domain.tags_of: domain.name for domain in vocabulary.schema.domains if domain.tags_of}
    for domain in vocabulary.schema.domains:
        if domain.values is None and not domain.tags_of:
            kinds = {tag[2:] for tag in met_of(tags.get(domain.name, "")) if tag != "O"}
            add_labels(vocabulary, domain.name, met_of(domain.name) | kinds)
            if domain.name not in vocabulary.learned_labels:
                raise DataError(f"{prefix}the training data has no value for the domain {domain.name}")
            add_labels(vocabulary, domain.name, vocabulary.schema.auto_defaults(domain.name))


def add_features(vocabulary: Vocabulary, name: str, new: Any) -> None:
    """Adds `new` to the vocabulary's features `name`. Both are `NamedFeatures`, or both `TemplateFeatures`."""
    vocabulary.features[name] = vocabulary.features[name] | new if name in vocabulary.features else new


def names_on(vocabulary: Vocabulary, axis: str) -> Sequence[Label]:
    """A domain's labels, or the names of some features, in the order of the axes that they index."""
    vocabulary.extent(axis)  # refuses while it is unknown
    return vocabulary.features[axis].names if axis in vocabulary.features else vocabulary.labels(axis)


def encode(program: Program, raw: Batch) -> Batch:
    """The batch with its text, labels and features as integers, and its feature templates applied.

    A vocabulary that is not yet learned adds the labels and features that it lacks, and then counts as learned.
    """
    dataset, vocabulary = raw.data, raw.vocabulary
    if not vocabulary.is_learned:
        learn_labels(vocabulary, labels_in(dataset), dataset.origin.prefix)
        for field in (field for field in dataset.fields if field.kind == "features"):
            add_features(vocabulary, field.name, NamedFeatures.learn(dataset.columns[field.name]))
    sets = dict(dataset.label_sets)
    columns = {f.name: _encoded(f, dataset.columns[f.name], raw, sets) for f in dataset.fields}
    batch = replaced(raw, data=replaced(dataset, columns=columns, label_sets=sets, prepared=None))
    for templates in program.templates:
        columns[templates.name] = _extract(templates, batch)
    vocabulary.is_learned = True
    batch.data.fields = tuple(program.schema.with_role("input", "output", "features"))
    if not raw.inference.candidates:
        return batch
    outputs = [field.name for field in program.schema.discrete if field.role == "output"]
    return replaced(batch, labels_met={name: columns[name][columns[name] >= 0] for name in outputs})


def _encoded(field: Field, column: Any, batch: Batch, sets: dict[str, FeatureRows]) -> Any:
    """One field's column as generated code reads it, with integers for text, labels and features.

    If some of its labels are sets, it adds them to `sets`.
    """
    vocabulary, pool = batch.vocabulary, batch.pool
    if field.kind == "real":
        return column if batch.is_on_device else to_host(column)
    if field.kind == "text":
        return pool.numbers(column.values).take(column.codes)
    if field.kind == "features":
        features = vocabulary.features[field.name]
        assert isinstance(features, NamedFeatures)
        return features.encode(column, batch.strings_for_c)
    if isinstance(column, Coded):
        labels = vocabulary.labels(field.values)
        index, unseen = LabelIndex(labels), len(labels) if field.role == "input" else UNKNOWN
        places = [MISSING if label is None else _find(index, label) for label in column.values]
        column, found = label_sets.split([unseen if place is None else place for place in places], column.codes)
        if found is not None:
            sets[field.name] = found
    return column


def _find(index: LabelIndex, label: Any) -> int | label_sets.AnyOf | None:
    """A label's index, or for a set those of its members that the vocabulary has; None if there is none."""
    if type(label) is not label_sets.AnyOf:
        return index.find(label)
    places = {place for place in map(index.find, label.members) if place is not None}
    return label_sets.AnyOf(tuple(sorted(places))) if places else None


def _extract(templates: Templates, batch: Batch) -> Any:
    """The `FeatureRows` of a `features` statement on the batch. A vocabulary that is not learned gains them."""
    with np.errstate(all="ignore"):
        # Generated code gives an array of strings' numbers for each part of each template.
        parts = templates.stage(batch)[0]
    known = batch.vocabulary.features
    if not batch.vocabulary.is_learned:
        found, rows = TemplateFeatures.learn(templates.entries, batch.pool.strings, parts)
        add_features(batch.vocabulary, templates.name, found)
        if len(known[templates.name]) == len(found):  # then both number them alike
            return rows
    features = known[templates.name]
    assert isinstance(features, TemplateFeatures)
    return features.encode(batch.pool.strings, parts, batch.strings_for_c)
