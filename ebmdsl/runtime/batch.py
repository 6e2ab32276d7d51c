"""Samples in a model's own numbering, as generated code reads them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.errors import DataError
from ebmdsl.kernels.arrays import as_array, device_copy, to_host
from ebmdsl.kernels.interface import Array, Kernels
from ebmdsl.runtime.columns import LabelIndex
from ebmdsl.runtime.dataset import MISSING, UNKNOWN, Coded, Dataset, Rows
from ebmdsl.runtime.inference.options import Inference
from ebmdsl.runtime.program import Program, Templates
from ebmdsl.runtime.schema import Field, Label, tags_for
from ebmdsl.runtime.text import UNSEEN, TextPool
from ebmdsl.runtime.threads import run_each
from ebmdsl.runtime.vocabulary import NamedFeatures, TemplateFeatures, Vocabulary

# Of the result, so that the wider arrays on the way to it stay in cache.
_PIECE_ENTRIES, _FEWEST_ROWS_TO_CUT = 1 << 15, 4096


@dataclass(frozen=True, eq=False)
class Batch:
    data: Dataset  # text is numbered by the pool, labels and features by the vocabulary
    vocabulary: Vocabulary
    constants: Mapping[str, Array]
    dtype: np.dtype[Any]
    kernels: Kernels
    inference: Inference
    pool: TextPool
    labels_met: Mapping[str, Array] = dataclasses.field(
        default_factory=dict
    )  # in all the data, for importance sampling
    threads: int = 1  # that may work on this block together

    def __getitem__(self, samples: Rows) -> "Batch":
        return dataclasses.replace(self, data=self.data[samples])

    @property
    def count(self) -> int:
        return len(self.data)

    def size(self, name: str) -> Array:
        return self.data.sizes[name]

    def column(self, name: str) -> Any:
        return self.data.columns[name]

    def reals(self, name: str) -> Array:
        """A real column, placed."""
        column = self.column(name)
        return as_array(device_copy(column) if self.kernels.arrays is not np else column)

    @property
    def is_on_device(self) -> bool:
        return self.kernels.host is not self.kernels

    def place(self, values: Any) -> Array:
        return self.kernels.place(values)

    def fetch(self, values: Any) -> Array:
        return to_host(values)

    def constant(self, name: str) -> Array:
        return self.array(self.constants[name])

    def array(self, values: Any) -> Array:
        array = np.asarray(values)
        if array.dtype.kind == "U":
            return self.pool.numbers(array.reshape(-1).tolist()).reshape(array.shape)
        return array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array.astype(np.int64)

    def real(self, values: Any) -> Array:
        return self.place(as_array(values).astype(self.dtype, copy=False))

    def text(self, string: str) -> Any:
        return self.pool.numbers([string])[0]

    def apply_text(self, function: str, *arguments: Any) -> Array:
        return self.pool.apply(function, *arguments)

    def extent(self, name: str) -> int:
        return self.vocabulary.extent(name)

    def label_count(self, domain: str) -> int:
        return len(self.vocabulary.labels(domain))

    def label_names(self, domain: str) -> Array:
        return np.append(self.pool.numbers(map(str, self.vocabulary.labels(domain))), UNSEEN)

    def label_values(self, domain: str) -> Array:
        labels = self.vocabulary.labels(domain)
        is_auto = self.vocabulary.schema.domain(domain).values is None
        if is_auto and not all(isinstance(label, int) for label in labels):
            raise DataError(
                f"the model computes with the values of {domain}, but the data's labels are not all whole "
                f"numbers (they begin {list(labels[:3])}); declare the domain's values"
            )
        return self.array(labels)

    def label_places(self, domain: str, are_text: bool, values: Any) -> Array:
        """Where each value stands in the domain. One that it lacks gets the spare place, or -1."""
        labels = self.vocabulary.labels(domain)
        index = LabelIndex(labels if are_text else self._as_stored(labels))
        nowhere = len(labels) if self.vocabulary.schema.domain(domain).has_spare else -1
        distinct, codes = np.unique(values, return_inverse=True)
        places = [index.find(self.pool.strings[v] if are_text else v) for v in distinct.tolist()]
        return np.array([nowhere if p is None else p for p in places], np.int64)[codes].reshape(np.shape(values))

    def _as_stored(self, labels: Sequence[Any]) -> list[Any]:
        return [float(self.dtype.type(label)) if isinstance(label, float) else label for label in labels]

    def in_pieces(self, function: Callable[..., Array], cut: Sequence[Array], *whole: Any) -> Array:
        """`function(*cut, *whole)`, where a row of the result needs only that row of each array in `cut`."""
        count = len(cut[0])
        if self.is_on_device or count <= _FEWEST_ROWS_TO_CUT:
            return function(*cut, *whole)
        model = function(*(array[:1] for array in cut), *whole)
        result, step = np.empty((count, *model.shape[1:]), model.dtype), max(1, _PIECE_ENTRIES // max(model.size, 1))

        def fill(start: int) -> None:
            result[start : start + step] = function(*(array[start : start + step] for array in cut), *whole)

        run_each(fill, range(0, count, step), self.threads)
        return result

    def check_range(self, where: str, what: str, index: Any, extent: Any, is_read: Any, sample: Any) -> None:
        wrong = ((index < 0) | (index >= extent)) & is_read
        if np.any(wrong):
            for place, bad, length in self._first(wrong, sample, index, extent):
                raise DataError(
                    f"{place}{where}: {what} is {bad}, outside an axis of length {length}; indices never wrap, "
                    "so guard the read with 'if' or 'where'"
                )

    def check(self, where: str, problem: str, holds: Any, is_read: Any, sample: Any) -> None:
        for (place,) in self._first(np.logical_not(holds) & is_read, sample):
            raise DataError(f"{place}{where}: {problem}")

    def _first(self, wrong: Any, sample: Any, *details: Any) -> list[tuple[Any, ...]]:
        """The first place where `wrong` holds, if any. `sample` is -1 in code that reads no sample."""
        wrong, sample, *arrays = np.broadcast_arrays(wrong, sample, *details)
        return [
            (f"{self.data.where(sample.flat[at])}: " if sample.flat[at] >= 0 else "", *(a.flat[at] for a in arrays))
            for at in np.flatnonzero(wrong)[:1]
        ]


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
        return (column if batch.is_on_device else to_host(column)).astype(batch.dtype, copy=False)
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
