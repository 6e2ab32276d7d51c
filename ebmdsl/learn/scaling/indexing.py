"""Where the entries that an expression reads lie in the flat vector of all parameters.

If `W[2, 3]` starts at index 10 of `ParameterValues.vector()`, then the read `W[y, i + 1]`, for every y and for i in 2,
covers the indices [[11, 12], [14, 15]]. A sparse parameter stores only some of its entries; the others are given as -1.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.runtime.parameters import ParameterValues


class EntryIndexer:
    """Locates entries in `point.vector()`. The vocabulary gives the number of labels and features."""

    def __init__(self, point: ParameterValues, vocabulary: Vocabulary) -> None:
        self._point, self._vocabulary = point, vocabulary

    def length(self, loop: Loop) -> int:
        """The number of iterations of a loop whose extent is the same for all samples."""
        if loop.extent.op == Op.LABEL_COUNT:
            return len(self._vocabulary.labels(loop.extent.data))
        return self._vocabulary.extent(loop.extent.data)

    def grid(self, read: Expr, axes: Sequence[Loop | Expr]) -> Array:
        """The index in the vector of the entry that `read` gives at each combination of `axes`, or -1 if there is none.

        The result has a dimension for each of `axes`. A loop runs through its values. An expression must be one of the
        read's subscripts, and runs along that whole axis of the parameter.
        """
        pattern, span = self._point.patterns[read.data.name], self._point.spans[read.data.name]
        lengths = [
            self.length(axis) if isinstance(axis, Loop) else pattern.shape[read.args.index(axis)] for axis in axes
        ]
        names = [ex.index(axis.index) if isinstance(axis, Loop) else axis for axis in axes]
        values = dict(zip(names, np.indices(lengths, sparse=True), strict=True))
        keys, exists = np.zeros(lengths, np.int64), np.ones(lengths, bool)
        for arg, length in zip(read.args, pattern.shape, strict=True):
            index = _evaluate(arg, values)
            keys, exists = keys * length + index, exists & (index >= 0) & (index < length)
        if pattern.keys is not None:
            keys, exists = np.searchsorted(pattern.keys, keys), exists & np.isin(keys, pattern.keys)
        return np.where(exists, span.start + keys, -1)

    def along(self, name: str, axis: int) -> Array:
        """For each stored entry of the named parameter, its subscript on that axis."""
        pattern = self._point.patterns[name]
        keys = np.arange(math.prod(pattern.shape)) if pattern.keys is None else pattern.keys
        return np.asarray(keys // math.prod(pattern.shape[axis + 1 :]) % max(pattern.shape[axis], 1))


def _evaluate(index: Expr, values: Mapping[Expr, Array]) -> Any:
    """The value of a subscript expression, given arrays for some of its parts."""
    if index in values:
        return values[index]
    if index.op == Op.CONST:
        return index.data
    operands = [_evaluate(arg, values) for arg in index.args]
    return index.data.content[tuple(operands)] if index.op == Op.READ else ex.ELEMENTWISE[index.op](*operands)
