"""Numbering a dataset's text, labels and features by a vocabulary, which can learn from it."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ebmdsl.errors import DataError
from ebmdsl.kernels.arrays import to_host
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.columns import LabelIndex
from ebmdsl.runtime.dataset import MISSING, UNKNOWN, Coded, Dataset
from ebmdsl.runtime.program import Program, Templates
from ebmdsl.runtime.schema import Field, Label, tags_for
from ebmdsl.runtime.vocabulary import NamedFeatures, TemplateFeatures, Vocabulary


def labels_in(dataset: Dataset) -> set[tuple[Any, Label]]:
    """Each label that an open domain takes in the data, after the domain's name."""
    fields = [f for f in dataset.fields if f.kind == "label" and isinstance(dataset.columns[f.name], Coded)]
    return {(f.values, label) for f in fields for label in dataset.columns[f.name].met() if label is not None}


def learn_labels(vocabulary: Vocabulary, labels: set[tuple[Any, Label]], prefix: str) -> None:
    def met_of(domain: str) -> set[Any]:
        return {label for name, label in labels if name == domain}

    tags = {domain.tags_of: domain.name for domain in vocabulary.schema.domains if domain.tags_of}
    for domain in vocabulary.schema.domains:
        if domain.values is None and domain.name not in vocabulary.learned_labels and not domain.tags_of:
            met = met_of(domain.name) | {tag[2:] for tag in met_of(tags.get(domain.name, "")) if tag != "O"}
            if not met:
                raise DataError(f"{prefix}the training data has no value for the domain {domain.name}")
            vocabulary.learned_labels[domain.name] = sorted(met, key=lambda label: (isinstance(label, str), label))
            if domain.name in tags:
                vocabulary.learned_labels[tags[domain.name]] = list(tags_for(vocabulary.learned_labels[domain.name]))


def encode(program: Program, raw: Batch) -> Batch:
    """Number the data's text, labels and features. A vocabulary that is not yet learned learns from it."""
    dataset, vocabulary = raw.data, raw.vocabulary
    if not vocabulary.is_learned:
        learn_labels(vocabulary, labels_in(dataset), dataset.origin.prefix)
    columns = {f.name: _encoded(f, dataset.columns[f.name], raw) for f in dataset.fields}
    batch = dataclasses.replace(raw, data=dataset.with_columns(dataset.fields, columns))
    for templates in program.templates:
        columns[templates.name] = _extract(templates, batch)
    vocabulary.is_learned = True
    fields = program.schema.with_role("input", "output", "features")
    outputs = [f.name for f in program.schema.discrete if f.role == "output" and raw.inference.candidates]
    met = {name: columns[name][columns[name] >= 0] for name in outputs}
    return dataclasses.replace(batch, data=dataset.with_columns(fields, columns), labels_met=met)


def _encoded(field: Field, column: Any, batch: Batch) -> Any:
    vocabulary, pool = batch.vocabulary, batch.pool
    if field.kind == "real":
        return column if batch.is_on_device else to_host(column)
    if field.kind == "text":
        return pool.numbers(column.values)[column.codes]
    if field.kind == "features":
        if not vocabulary.is_learned:
            vocabulary.features[field.name] = NamedFeatures.learn(column)
        features = vocabulary.features[field.name]
        assert isinstance(features, NamedFeatures)
        return features.encode(column)
    if isinstance(column, Coded):
        labels = vocabulary.labels(field.values)
        index, unseen = LabelIndex(labels), len(labels) if field.role == "input" else UNKNOWN
        places = [MISSING if label is None else index.find(label) for label in column.values]
        return np.array([unseen if place is None else place for place in places], np.int64)[column.codes]
    return column


def _extract(templates: Templates, batch: Batch) -> Any:
    with np.errstate(all="ignore"):
        parts = iter(templates.stage(batch)[0])
    entries = [list(itertools.islice(parts, count)) for _, count in templates.entries]
    known = batch.vocabulary.features
    if not batch.vocabulary.is_learned:
        known[templates.name], rows = TemplateFeatures.learn(batch.pool.strings, entries)
        return rows
    features = known[templates.name]
    assert isinstance(features, TemplateFeatures)
    return features.encode(batch.pool.strings, entries)
