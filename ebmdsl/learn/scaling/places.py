"""Which entries of `ParameterValues.vector` a read of a parameter stands for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.runtime.parameters import ParameterValues


class Places:
    def __init__(self, point: ParameterValues, vocabulary: Vocabulary) -> None:
        self._point, self._vocabulary = point, vocabulary

    def length(self, loop: Loop) -> int:
        """Of a loop whose length no sample decides."""
        if loop.extent.op == "label_count":
            return len(self._vocabulary.labels(loop.extent.data))
        return self._vocabulary.extent(loop.extent.data)

    def grid(self, read: Expr, axes: Sequence[Loop | Expr]) -> Array:
        """An array with these axes, which holds -1 where there is no entry.

        A loop runs through its values. An expression is one of the read's indices, and runs along all of its axis.
        """
        pattern, span = self._point.patterns[read.data.name], self._point.spans[read.data.name]
        lengths = [self.length(own) if isinstance(own, Loop) else pattern.shape[read.args.index(own)] for own in axes]
        names = [ex.index(own.index) if isinstance(own, Loop) else own for own in axes]
        values = dict(zip(names, np.indices(lengths, sparse=True), strict=True))
        keys, exists = np.zeros(lengths, np.int64), np.ones(lengths, bool)
        for arg, length in zip(read.args, pattern.shape, strict=True):
            index = _evaluate(arg, values)
            keys, exists = keys * length + index, exists & (index >= 0) & (index < length)
        if pattern.keys is not None:
            keys, exists = np.searchsorted(pattern.keys, keys), exists & np.isin(keys, pattern.keys)
        return np.where(exists, span.start + keys, -1)

    def along(self, name: str, axis: int) -> Array:
        """For each entry of the parameter, its index on that axis."""
        pattern = self._point.patterns[name]
        keys = np.arange(math.prod(pattern.shape)) if pattern.keys is None else pattern.keys
        return np.asarray(keys // math.prod(pattern.shape[axis + 1 :]) % max(pattern.shape[axis], 1))


def _evaluate(index: Expr, values: Mapping[Expr, Array]) -> Any:
    if index in values:
        return values[index]
    if index.op == "const":
        return index.data
    operands = [_evaluate(arg, values) for arg in index.args]
    return index.data.content[tuple(operands)] if index.op == "read" else ex.ELEMENTWISE[index.op](*operands)
