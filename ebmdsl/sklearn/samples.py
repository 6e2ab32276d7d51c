"""From scikit-learn's X and y to a `Dataset`.

A *field* is an input or output of the model, and a *column* here is one field's values, with an entry for each sample.
The *packer* checks columns against the model, and builds the `Dataset`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.errors import DataError
from ebmdsl.model import Model
from ebmdsl.program.schema import Field, Schema
from ebmdsl.sklearn.feature_dicts import FeatureDictPacker
from ebmdsl.sklearn.tables import is_by_name, is_frame


def read(model: Model, x: Any, y: Any = None) -> Dataset:
    """Check and pack X, and y if it is given, for this model."""
    schema = model.engine.program.schema
    columns, count = input_columns(schema, x)
    if y is not None:
        columns |= output_columns(schema, y, count)
    packer = FeatureDictPacker(schema, model.engine.dtype, Origin(), {})
    if columns and all(isinstance(column, np.ndarray) and column.dtype.kind in "biuf" for column in columns.values()):
        return packer.from_arrays(columns)
    return packer.from_samples([{name: column[n] for name, column in columns.items()} for n in range(count)])


def input_columns(schema: Schema, x: Any) -> tuple[dict[str, Any], int]:
    """The values of each name, by sample; and the number of samples. Outputs that X names are among them."""
    inputs = schema.with_role("input")
    names = [*(field.name for field in schema.with_role("input", "output")), *schema.sizes]
    lone_input = inputs[0] if len(inputs) == 1 else None
    if is_frame(x) and is_by_name(x, inputs):
        x = {name: x[name] for name in x.columns}
    if scipy.sparse.issparse(x):
        x = _feature_lists(x) if lone_input and lone_input.kind == "features" and not lone_input.shape else x.toarray()
    if isinstance(x, Mapping):
        columns = {name: _by_sample(x[name], f"X[{name!r}]") for name in names if name in x}
        if len({len(column) for column in columns.values()}) != 1:
            found = (
                ", ".join(f"'{name}' has {len(column)}" for name, column in columns.items()) or "no name is the model's"
            )
            raise DataError(f"cannot tell how many samples X has: {found}")
        count = len(next(iter(columns.values())))
    else:
        rows = _by_sample(x, "X")
        count, is_named = len(rows), _all_dicts(rows)
        if lone_input and (not is_named or (lone_input.kind == "features" and not lone_input.shape)):
            columns = {lone_input.name: rows}
        elif is_named:
            columns = _by_name(rows, names)
        elif inputs and count:
            wanted = ", ".join(field.name for field in inputs)
            raise DataError(f"the model has several inputs, so X is a list of dicts with the keys {wanted}")
        else:
            columns = {}
    for field in inputs:
        if count and field.name not in columns:
            hint = "; if X is one sequence, put it in a list" if field.kind == "features" and field.shape else ""
            raise DataError(f"X names its values, but has no '{field.name}' for {field}{hint}")
    return columns | {f.name: _in_declared_form(f, columns[f.name]) for f in inputs if f.name in columns}, count


def output_columns(schema: Schema, y: Any, count: int) -> dict[str, Any]:
    """The values of each output in y, by sample. `count` is the number of samples in X."""
    outputs = schema.with_role("output")
    if len(outputs) > 1 and is_frame(y):
        y = y.to_dict("records")
    rows = _by_sample(y, "y")
    if len(rows) != count:
        raise DataError(f"X has {count} samples, but y has {len(rows)}")
    if not count or _all_dicts(rows):
        columns = _by_name(rows, [field.name for field in outputs])
    elif len(outputs) == 1:
        columns = {outputs[0].name: rows}
    else:
        wanted = ", ".join(field.name for field in outputs)
        raise DataError(f"y is a list of dicts with the keys {wanted}" if outputs else "the model has no output for y")
    return {field.name: _in_declared_form(field, columns[field.name]) for field in outputs if field.name in columns}


def _by_sample(values: Any, what: str) -> Any:
    """The values as an array or a list with an entry for each sample. Messages call them `what`."""
    if hasattr(values, "__array__") and not isinstance(values, np.generic) and (array := np.asarray(values)).ndim:
        return array
    if isinstance(values, str | bytes | Mapping | np.ndarray) or not isinstance(values, Iterable):
        raise DataError(f"{what} is an array or a list, with an entry for each sample; not {values!r:.40}")
    return list(values)


def _all_dicts(rows: Any) -> bool:
    return len(rows) > 0 and all(isinstance(row, Mapping) for row in rows)


def _by_name(rows: Any, names: Iterable[str]) -> dict[str, Any]:
    """Columns from a dict for each sample, for those of the names that any sample has."""
    return {name: [row.get(name) for row in rows] for name in names if any(name in row for row in rows)}


def _in_declared_form(field: Field, rows: Any) -> Any:
    """The samples' values as the packer takes them for this field."""
    if field.kind == "features" and field.shape:  # an ItemSequence lists its features only when asked
        return [row.items() if hasattr(row, "items") and not isinstance(row, Mapping) else row for row in rows]
    # Transformers give flat rows, whatever shape the model declares.
    is_flat = isinstance(rows, np.ndarray) and (rows.ndim == 2 or (rows.ndim == 1 and rows.dtype.kind != "O"))
    if is_flat and field.kind != "features" and not field.outer and math.prod(rows.shape[1:]) == math.prod(field.inner):
        return rows.reshape(len(rows), *field.inner)
    return rows


def _feature_lists(matrix: Any) -> list[list[tuple[str, float]]]:
    """Each column is a feature, named by its number."""
    matrix = matrix.tocsr()
    pairs = list(zip(map(str, matrix.indices.tolist()), matrix.data.tolist(), strict=True))
    return [pairs[start:stop] for start, stop in itertools.pairwise(matrix.indptr.tolist())]
