"""The matrix that joins the elements of two variables, and its products with beliefs.

*Beliefs* are the probabilities of each element's values, which for a configuration are 0 or 1. A *field* is the energy
that a coupling gives each value of each element of one variable, under the beliefs of the other. Both are arrays
[samples, chains, values, elements]. A matrix has a first axis of samples, of length 1 if they share it.

A coupling within one variable holds M + M', with no diagonal, so that one product gives its field. The energy is then
half of the beliefs times the field, and the diagonal of M joins the energies of single elements.
"""

import abc
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, module_of, sent_to, to_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.dense.kernels.reference import DenseKernels
from ebmdsl.inference.dense.wiring import Placement
from ebmdsl.inference.layout import Table

Elements = slice | Array | None  # some of a variable's, as indices on the host; None stands for all


class Coupling(abc.ABC):
    """The product of one array term. *Side* 0 is its first variable, and side 1 its second.

    `values` is the result of `Placement.placed`. Gradients are summed in the layout of `matrix`.
    """

    matrix: Array
    forbids = False  # whether some pair of values has the energy inf

    def __init__(self, placement: Placement, values: Array, kernels: DenseKernels) -> None:
        self.placement, self.variables, self._values, self._kernels = placement, placement.variables, values, kernels
        self.is_symmetric = placement.is_within_a_variable
        self.sides = (1,) if self.is_symmetric else (0, 1)  # those that it has a field for
        self.has_diagonal = placement.has_diagonal

    @property
    def is_shared(self) -> bool:
        """Whether one matrix serves all samples."""
        return not self.placement.term.varies_by_sample

    @abc.abstractmethod
    def field(self, side: int, beliefs: Array, elements: Elements = None) -> Array:
        """The field at these elements of `side`, given the beliefs of the other side."""

    @abc.abstractmethod
    def outer(self, firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
        """The gradient for `matrix` of the sum of each of `seconds` times the field of one of `firsts`."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """The energies [samples or 1, 1, values, elements] of the pairs of an element with itself."""

    @abc.abstractmethod
    def cotangent(self, gradient: Array, of_diagonal: Array | None) -> Array:
        """The gradient for `values`, from those for `matrix` and for `diagonal`."""

    @abc.abstractmethod
    def tables(self) -> Array:
        """The energies of all pairs, as [samples or 1, the elements of each side, the values of each side]."""

    @abc.abstractmethod
    def from_tables(self, cotangent: Array) -> Array:
        """The gradient for `matrix`, from that for `tables`."""

    @abc.abstractmethod
    def table(self, samples: Array, rows: Array, columns: Array) -> Table:
        """The energies of some pairs of elements, which host arrays list."""

    @abc.abstractmethod
    def add_table_gradient(self, gradient: Array, samples: Array, rows: Array, columns: Array, table: Table) -> None:
        """Adds to `gradient`, which is for `matrix`, that for the result of `table`."""

    def _product(self, rows: Array, matrix: Array) -> Array:
        """[samples, rows, n] times the matrix of each sample, or times the one that they share."""
        if len(matrix) > 1:
            return as_array(rows @ matrix)
        flat = self._kernels.product(rows.reshape(-1, rows.shape[2]), matrix[0])
        return flat.reshape(*rows.shape[:2], -1)

    def _outer(self, firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
        """The sum of the outer products of rows [samples, rows, n], over the samples too if they share the matrix."""
        if not self.is_shared:
            return as_array(np.concatenate(firsts, 1).transpose(0, 2, 1) @ np.concatenate(seconds, 1))
        first, second = (_joined([a.reshape(-1, a.shape[2]) for a in arrays]) for arrays in (firsts, seconds))
        return self._kernels.product(first.T, second)[None]

    def _facing(self, matrix: Array, side: int, elements: Elements, width: int = 1) -> Array:
        """The matrix as [samples, the other side, these elements of `side`]; an element has `width` columns."""
        rows = matrix if side == 0 or self.is_symmetric else matrix.transpose(0, 2, 1)
        if elements is None:
            return matrix if self.is_symmetric else rows.transpose(0, 2, 1)
        by_element = rows.reshape(len(rows), -1, width, rows.shape[2])[:, to_device(rows, elements)]
        return by_element.reshape(len(rows), -1, rows.shape[2]).transpose(0, 2, 1)

    def _listed(self, samples: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
        """Pairs as indices on the matrix's device."""
        samples = np.zeros_like(samples) if self.is_shared else samples
        return sent_to(self.matrix, samples), sent_to(self.matrix, rows), sent_to(self.matrix, columns)

    @property
    def _elements(self) -> Array:
        return as_array(module_of(self._values).arange(self._values.shape[1]))


class WeightedCoupling(Coupling):
    """A weight for each pair of elements, times a fixed table over their values.

    The table is factored into a few features of each value, so that bits and spins take one row of a product.
    """

    def __init__(self, placement: Placement, values: Array, kernels: DenseKernels) -> None:
        super().__init__(placement, values, kernels)
        self._label_table, *self._features = (to_device(values, array) for array in placement.factored(values.dtype))
        if self.is_symmetric:
            self.matrix = values + values.transpose(0, 2, 1)
            self.matrix[:, self._elements, self._elements] = 0
        else:
            is_dense = values.flags.c_contiguous or values.transpose(0, 2, 1).flags.c_contiguous
            self.matrix = values if is_dense else values.copy()

    def _features_of(self, side: int, beliefs: Array) -> Array:
        """[samples, chains * features, elements]"""
        return as_array(self._features[side].T @ beliefs).reshape(len(beliefs), -1, beliefs.shape[3])

    def field(self, side: int, beliefs: Array, elements: Elements = None) -> Array:
        sums = self._product(self._features_of(1 - side, beliefs), self._facing(self.matrix, side, elements))
        features = self._features[side]
        sums = sums.reshape(*beliefs.shape[:2], features.shape[1], -1)
        return as_array(features * sums if features.shape[1] == 1 else features @ sums)

    def outer(self, firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
        return self._outer([self._features_of(0, a) for a in firsts], [self._features_of(1, a) for a in seconds])

    @property
    def _label_diagonal(self) -> Array:
        labels = module_of(self._values).arange(len(self._label_table))
        return as_array(self._label_table[labels, labels][:, None])

    def diagonal(self) -> Array:
        return as_array(self._label_diagonal * self._values[:, self._elements, self._elements][:, None, None])

    def cotangent(self, gradient: Array, of_diagonal: Array | None) -> Array:
        if self.is_symmetric:
            gradient = gradient + gradient.transpose(0, 2, 1)
            weights = 0 if of_diagonal is None else (self._label_diagonal * of_diagonal[:, 0]).sum(1)
            gradient[:, self._elements, self._elements] = weights
        return gradient

    def tables(self) -> Array:
        return as_array(self.matrix[..., None, None] * self._label_table)

    def from_tables(self, cotangent: Array) -> Array:
        return as_array((cotangent * self._label_table).sum((3, 4)))

    def table(self, samples: Array, rows: Array, columns: Array) -> Table:
        return Table(self._label_table, self.matrix[self._listed(samples, rows, columns)])

    def add_table_gradient(self, gradient: Array, samples: Array, rows: Array, columns: Array, table: Table) -> None:
        assert table.weights is not None
        gradient += ops.scatter_add(table.weights, gradient.shape, *self._listed(samples, rows, columns))


class FullCoupling(Coupling):
    """A table over the values for each pair of elements. `matrix` has a row for each value of each element."""

    def __init__(self, placement: Placement, values: Array, kernels: DenseKernels, forbids: bool) -> None:
        super().__init__(placement, values, kernels)
        self.forbids, (samples, rows, columns, *self._widths) = forbids, values.shape
        self._shape = samples, rows, self._widths[0], columns, self._widths[1]
        by_element = values.transpose(0, 1, 3, 2, 4)
        if self.is_symmetric:
            by_element = module_of(values).empty(self._shape, values.dtype)
            kernels.add_transpose(values, by_element.transpose(0, 1, 3, 2, 4))
        self.matrix = by_element.reshape(samples, rows * self._widths[0], -1)
        if forbids:  # 0 times inf is NaN, so the forbidden pairs are counted by a product of their own
            is_forbidden = self.matrix == np.inf
            self._forbidden, self.matrix = is_forbidden.astype(values.dtype), np.where(is_forbidden, 0, self.matrix)

    def field(self, side: int, beliefs: Array, elements: Elements = None) -> Array:
        rows, width = _by_element(beliefs), self._widths[side]
        sums = self._product(rows, self._facing(self.matrix, side, elements, width))
        if self.forbids:
            sums = np.where(self._product(rows, self._facing(self._forbidden, side, elements, width)) > 0, np.inf, sums)
        return sums.reshape(*beliefs.shape[:2], -1, width).transpose(0, 1, 3, 2)

    def outer(self, firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
        return self._outer(list(map(_by_element, firsts)), list(map(_by_element, seconds)))

    def _diagonal_index(self) -> tuple[slice | Array, ...]:
        elements, labels = self._elements[None], module_of(self._values).arange(self._widths[0])[:, None]
        return slice(None), elements, elements, labels, labels

    def diagonal(self) -> Array:
        return self._values[self._diagonal_index()][:, None]

    def cotangent(self, gradient: Array, of_diagonal: Array | None) -> Array:
        by_pair = gradient.reshape(self._shape).transpose(0, 1, 3, 2, 4)
        if self.is_symmetric:
            self._kernels.add_transpose(by_pair, by_pair := module_of(gradient).empty(by_pair.shape, gradient.dtype))
            if of_diagonal is not None:
                by_pair[self._diagonal_index()] = of_diagonal[:, 0]
        if self.placement.label_table is None:
            return by_pair
        return as_array((by_pair * sent_to(by_pair, self.placement.label_table.astype(by_pair.dtype))).sum((3, 4)))

    def tables(self) -> Array:
        matrix = np.where(self._forbidden > 0, np.inf, self.matrix) if self.forbids else self.matrix
        return matrix.reshape(self._shape).transpose(0, 1, 3, 2, 4)

    def from_tables(self, cotangent: Array) -> Array:
        return cotangent.transpose(0, 1, 3, 2, 4).reshape(self.matrix.shape)

    def table(self, samples: Array, rows: Array, columns: Array) -> Table:
        return Table(self.tables()[self._listed(samples, rows, columns)])

    def add_table_gradient(self, gradient: Array, samples: Array, rows: Array, columns: Array, table: Table) -> None:
        sums = ops.scatter_add(table.values, self._values.shape, *self._listed(samples, rows, columns))
        gradient += self.from_tables(sums)


def _joined(matrices: Sequence[Array]) -> Array:
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices)


def _by_element(beliefs: Array) -> Array:
    """[samples, chains, elements * values]"""
    return beliefs.transpose(0, 1, 3, 2).reshape(*beliefs.shape[:2], -1)
