"""Reading an item's features in each of the forms that python-crfsuite takes.

An *item* is one position of a sequence, such as a token. A *packer* checks samples against the model, and stores them
as a `Dataset`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.precision import without_loss
from ebmdsl.data.dataset import Coded, Dataset, FeatureRows
from ebmdsl.data.packing import Joined, Packer
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Field

_COLLECTIONS = (Mapping, list, tuple, set, frozenset)


class FeatureDictPacker(Packer):
    """A packer that also takes texts, lists, sets and nested dicts as the values in a dict of features."""

    def finish(self, count: int, joined: Mapping[str, Joined], *rest: Any, **options: Any) -> Dataset:
        """As `Packer.finish`, which sees the features as empty; they are flattened here."""
        items = {f: joined[f.name].values for f in self.schema.with_role("input") if f.kind == "features"}
        blank = {f.name: dataclasses.replace(joined[f.name], values=[()] * len(column)) for f, column in items.items()}
        dataset = super().finish(count, {**joined, **blank}, *rest, **options)
        for field, column in items.items():
            dataset.columns[field.name] = self._rows(dataset, field, column)
        return dataset

    def _rows(self, dataset: Dataset, field: Field, items: Sequence[Any]) -> FeatureRows:
        """The items' features as a sparse matrix, with a row for each item."""
        names: list[str] = []
        values: list[float] = []
        starts = np.zeros(len(items) + 1, np.int64)
        for element, item in enumerate(items):
            try:
                if not isinstance(item, (*_COLLECTIONS, np.ndarray)):
                    raise ValueError(f"is {item!r:.40}: it must be a dict of features, or a list of their names")
                _add_features(item, "", names, values)
            except ValueError as error:
                raise DataError(f"{dataset.where_element(field, element)} {error}") from None
            except RecursionError:
                raise DataError(f"{dataset.where_element(field, element)} is nested too deeply") from None
            starts[element + 1] = len(names)
        scales = without_loss(np.array(values, np.float64), self.dtype)
        if not (is_finite := np.isfinite(scales)).all():
            at = int(is_finite.argmin())
            where = dataset.where_element(field, int(ops.segment_ids(np.diff(starts))[at]))
            raise DataError(f"{where} feature {names[at]!r} is {values[at]}: it must be finite")
        coded = Coded.of(names)
        return FeatureRows(starts, coded.codes, None if (scales == 1).all() else scales, coded.values)


def _add_features(item: Any, prefix: str, names: list[str], values: list[float]) -> None:
    """Append an item's features to `names` and `values`, with nested names joined by colons.

    A feature with the value 0 stays, since it gives a sparse parameter entries, as it does in CRFsuite.
    """
    if type(item) is dict or isinstance(item, Mapping):
        pairs: Any = item.items()
    else:  # a pair in a list is ebmdsl's own way to write a name with a value
        entries = sorted(item, key=repr) if isinstance(item, set | frozenset) else item  # so that sums repeat exactly
        pairs = [entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, 1.0) for entry in entries]
    for key, value in pairs:
        name, kind = prefix + (key if type(key) is str else _text(key, prefix)), type(value)
        if kind is str:
            name, value = f"{name}:{value}", 1.0
        elif kind is not float and kind is not bool:
            if isinstance(value, _COLLECTIONS):
                _add_features(value, f"{name}:", names, values)
                continue
            if isinstance(value, str | bytes):
                name, value = f"{name}:{_text(value, prefix)}", 1.0
            else:
                value = _number(name, value)
        names.append(name)
        values.append(value)


def _text(value: Any, prefix: str) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    where, hint = (f" under {prefix[:-1]!r}", "; write a vector as a dict of numbers") if prefix else ("", "")
    raise ValueError(f"holds {value!r:.40}{where}: a feature's name is text{hint}")


def _number(name: str, value: Any) -> float:
    try:
        if not getattr(value, "ndim", 0):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"feature {name!r} is {value!r:.40}: it must be a number, text, a dict, or a list or set of names")
