"""scikit-learn's conventions for X as a table of columns, for a y of single values, and for errors.

A `Field` is an input of the model. Its `outer` axes are empty if its shape is fixed, and `inner` is then that shape.
The *packer* is what later checks X against the model.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import validate_data

from ebmdsl.errors import DataError, warn
from ebmdsl.program.schema import Field


class InvalidData(DataError, ValueError):
    """A DataError that is also a ValueError, as from any other estimator."""


class InvalidType(InvalidData, TypeError):
    """A DataError that is also a TypeError, as from any other estimator."""


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    """Raise a plain DataError again as `InvalidData`. It serves as a decorator too."""
    try:
        yield
    except DataError as error:
        if type(error) is not DataError:
            raise
        raise InvalidData(*error.args) from None


def is_frame(values: Any) -> bool:
    """Whether this is a data frame, of pandas or of a library like it."""
    return hasattr(values, "columns") and hasattr(values, "to_numpy")


def is_by_name(x: Any, inputs: Sequence[Field]) -> bool:
    """Whether X's keys or columns are the model's own names, so that their order does not matter."""
    if is_frame(x):
        if len(inputs) != 1:
            return True
        # A column of single numbers cannot hold an array for each sample, so its name is a coincidence.
        dtypes = [np.asarray(x[name]).dtype for name in x.columns if name == inputs[0].name]
        return bool(dtypes) and not (inputs[0].shape and dtypes[0].kind in "biuf")
    if isinstance(x, Mapping):
        return not scipy.sparse.issparse(x)  # one sparse format is a dict
    return isinstance(x, list | tuple) and any(isinstance(row, Mapping) for row in x[:1])


def checked(estimator: Any, x: Any, inputs: Sequence[Field], is_fitting: bool, has_free_width: bool = False) -> Any:
    """X, validated against the columns that `fit` saw. With `is_fitting`, its columns are noted on the estimator.

    For one real input of a fixed shape, it comes back as a matrix of numbers.

    `has_free_width` says that X is to set the model's number of columns.
    """
    is_table, field = len(getattr(x, "shape", ())) == 2, inputs[0] if len(inputs) == 1 else None
    try:
        if field is None or is_by_name(x, inputs) or (field.outer and not is_frame(x)):
            return validate_data(estimator, x, skip_check_array=True) if is_fitting and is_table else x
        if field.kind != "real" or field.outer:
            return validate_data(estimator, x, reset=is_fitting, skip_check_array=True) if is_table else x
        if not (is_frame(x) or scipy.sparse.issparse(x)):
            if not (hasattr(x, "__array__") or isinstance(x, list | tuple)):
                return x
            x, width = np.asanyarray(x), math.prod(field.inner)
            if x.ndim > 2 and x.shape[1:] != field.inner:
                return x  # for the packer to refuse
            if x.ndim > 2 or (x.ndim == 1 and (not len(x) or (width == 1 and not has_free_width))):
                x = x.reshape(len(x), width)
            x = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else x
        # The packer refuses NaN and infinities, and says where they are.
        options = {"accept_sparse": "csr", "ensure_all_finite": False, "ensure_min_samples": int(is_fitting)}
        return validate_data(estimator, x, reset=is_fitting, **options)
    except (TypeError, ValueError) as error:
        raise (InvalidType if isinstance(error, TypeError) else InvalidData)(str(error)) from None


def single_values(y: Any) -> Any:
    """y as an array or a list with one axis. A column comes with scikit-learn's warning."""
    if hasattr(y, "isna") and (is_missing := np.asarray(y.isna())).any():
        y = np.where(is_missing, np.array(None), np.asarray(y, object))
    if np.ma.isMaskedArray(y) or isinstance(y, Iterator):
        y = list(y) if isinstance(y, Iterator) else y.tolist()
    y = np.asarray(y) if hasattr(y, "__array__") else y
    if isinstance(y, np.ndarray) and y.ndim == 2 and y.shape[1] == 1:
        # scikit-learn's checks look for these words.
        warn("A column-vector y was passed when a 1d array was expected; give y.ravel()", DataConversionWarning)
        return y[:, 0]
    return y
