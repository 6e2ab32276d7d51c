"""A block's energy as arrays, and its gradient.

It is a constant for each sample, plus *unary* energies for each value of each element, plus *couplings*, which each
join two variables by a matrix. Unary energies and *beliefs*, the probabilities of the values, are arrays [samples,
chains, values, elements]; energies that all samples or chains share have the length 1 there. *Array terms* come whole
from generated code. The *listed* terms, such as costs, have a row for each instance, and read at most one variable.
"""

import copy
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.inference.dense.couplings import Coupling, FullCoupling, WeightedCoupling
from ebmdsl.inference.dense.kernels import dense_kernels
from ebmdsl.inference.dense.wiring import Placement, Wiring
from ebmdsl.inference.layout import FactorTables, Instances, Table

_MOST_PENDING_ROWS = 1024  # of beliefs, whose outer products then make one matrix product


class DenseEnergy:
    """The sum of the `listed` terms and of `arrays`, which has the values of each of the wiring's array terms."""

    def __init__(self, wiring: Wiring, listed: FactorTables, arrays: Sequence[Array]) -> None:
        self.wiring, self.listed, self.arrays, self.batch = wiring, listed, arrays, listed.layout.batch
        self.kernels = dense_kernels(self.batch.kernels)
        self.samples, self.offsets = self.batch.count, np.zeros(self.batch.count)
        self.unary = [self.zeros((1, 1, variable.width, variable.elements)) for variable in wiring.variables]
        self.couplings: list[Coupling] = []
        self.is_finite = all(table.is_finite for table in listed.tables)  # whether no energy is inf
        for placement, values in zip(wiring.placements, arrays, strict=True):
            self._add_array(placement, placement.placed(values, self.samples))
        for instances, table in zip(listed.terms, listed.tables, strict=True):
            self._add_listed(instances, table.values)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """An array of the energy's dtype, on its device."""
        return as_array(self.batch.kernels.arrays.zeros(shape, self.batch.dtype))

    @property
    def forbids_pairs(self) -> bool:
        """Whether some pair of values has the energy inf."""
        return any(coupling.forbids for coupling in self.couplings)

    @property
    def is_shared(self) -> bool:
        """Whether all samples have the same energy, up to their constants."""
        return all(len(unary) == 1 for unary in self.unary) and all(coupling.is_shared for coupling in self.couplings)

    def of_one_sample(self) -> "DenseEnergy":
        """An energy that `is_shared`, for the first sample alone and with no constant."""
        single = copy.copy(self)
        single.batch, single.samples, single.offsets = self.batch[:1], 1, np.zeros(1)
        return single

    def _add_array(self, placement: Placement, values: Array) -> None:
        is_finite = self._check(placement, values)
        self.is_finite &= is_finite
        if len(placement.variables) < 2:
            for number in placement.variables:
                self.unary[number] = self.unary[number] + values.transpose(0, 2, 1)[:, None]
            self.offsets += 0 if placement.variables else to_host(values)
            return
        table = placement.label_table
        if table is not None and is_finite and _can_stay_apart(placement, table):
            coupling: Coupling = WeightedCoupling(placement, values, self.kernels)
        else:
            if table is not None:
                values = values[..., None, None] * self.batch.real(table)
                values = np.where(self.batch.place(placement.pattern)[..., None, None], values, 0)
                is_finite = self._check(placement, values)
                self.is_finite &= is_finite
            coupling = FullCoupling(placement, values, self.kernels, not is_finite)
        self.couplings.append(coupling)
        if coupling.has_diagonal:
            self.unary[coupling.variables[0]] = self.unary[coupling.variables[0]] + coupling.diagonal()

    def _check(self, placement: Placement, values: Array) -> bool:
        """Whether all values are finite. Raises a NumericError if they are energies, and one is NaN or -inf."""
        if np.isfinite(to_host(ops.reduce_sum(values.reshape(-1, values.shape[-1]), (0,)))).all():
            return True
        if placement.term.is_weighted and values.ndim == 3:
            return False
        rows = to_host(values).reshape(len(values), -1)
        if (is_faulty := ~(rows > -np.inf)).any():
            sample = int(is_faulty.any(1).argmax())
            problem = "NaN" if np.isnan(rows[sample, is_faulty[sample].argmax()]) else "-inf"
            where = self.batch.data.where(sample)
            raise NumericError(f"{where}: {placement.term.rule} gives {problem}; an energy is a number or inf")
        return bool(np.isfinite(rows).all())

    def _add_listed(self, instances: Instances, values: Array) -> None:
        if not instances.term.variables:
            np.add.at(self.offsets, instances.samples, to_host(values))
        elif instances.count:
            number = self.number_of(instances)
            shape = self.samples, self.wiring.variables[number].elements, values.shape[-1]
            rows = np.broadcast_to(values, (instances.count, shape[2]))
            sums = ops.scatter_add(rows, shape, instances.samples, instances.elements[0])
            self.unary[number] = self.unary[number] + sums.transpose(0, 2, 1)[:, None]

    def number_of(self, instances: Instances) -> int:
        """The number of the variable that a listed term reads."""
        return [variable.name for variable in self.wiring.variables].index(instances.term.variables[0])


def _can_stay_apart(placement: Placement, label_table: Array) -> bool:
    """Whether a product's weights need not be multiplied by its table over the labels."""
    return placement.is_symmetric == placement.is_within_a_variable and bool(np.isfinite(label_table).all())


class DenseGradient:
    """A running sum of gradients for an energy. Without `has_couplings` it serves only to find marginals."""

    def __init__(self, energy: DenseEnergy, has_couplings: bool = True) -> None:
        self._energy, self.has_couplings = energy, has_couplings
        self.offsets = np.zeros(energy.samples)
        self._unary: list[Array | None] = [None] * len(energy.unary)  # a row for each sample; None stands for 0
        self._pending: dict[Coupling, list[tuple[Array, Array]]] = {coupling: [] for coupling in energy.couplings}
        self._sums: dict[Coupling, Array] = {}

    def add_beliefs(self, beliefs: Sequence[Array], weights: Array) -> None:
        """Adds the gradient of the mean energy under independent beliefs, times host `weights` [samples, chains]."""
        scales = self._energy.batch.real(weights)[:, :, None, None]
        for number, array in enumerate(beliefs):
            self.add_unary(number, scales * array)
        for coupling in self._energy.couplings if self.has_couplings else ():
            first, second = (beliefs[number] for number in coupling.variables)
            self._add_pairs(coupling, first, (scales / 2 if coupling.is_symmetric else scales) * second)

    def add_multiples(self, single: "DenseGradient", weights: Array) -> None:
        """Adds the gradient for one sample of an energy that `is_shared` to that of each sample, times its weight."""
        scales = self._energy.batch.real(weights)[:, None, None, None]
        for number in range(len(self._unary)):
            self.add_unary(number, scales * single.of_unary(number))
        for coupling in self._energy.couplings if self.has_couplings else ():
            self.of_matrix(coupling)[...] += float(weights.sum()) * single.of_matrix(coupling)

    def add_unary(self, number: int, cotangent: Array) -> None:
        """Adds a gradient for a variable's unary energies, which may have several chains."""
        total = cotangent if cotangent.shape[1] == 1 else cotangent.sum(1)[:, None]
        known = self._unary[number]
        self._unary[number] = total if known is None else known + total

    def add_local(self, beliefs: Sequence[Array | None], number: int, cotangent: Array) -> None:
        """Adds a gradient for a variable's unary energies plus its fields under `beliefs`, where None is 0."""
        self.add_unary(number, cotangent)
        for coupling in self._energy.couplings if self.has_couplings else ():
            for side in (side for side in coupling.sides if coupling.variables[side] == number):
                if (source := beliefs[coupling.variables[1 - side]]) is not None:
                    self._add_pairs(coupling, *((source, cotangent) if side else (cotangent, source)))

    def _add_pairs(self, coupling: Coupling, first: Array, second: Array) -> None:
        """Adds the gradient of `second` times the coupling's field under `first`. Neither may change afterwards."""
        pending = self._pending[coupling]
        pending.append((first, second))
        if sum(array.shape[0] * array.shape[1] for array, _ in pending) > _MOST_PENDING_ROWS:
            self.of_matrix(coupling)

    def of_matrix(self, coupling: Coupling) -> Array:
        """The sum so far for the coupling's matrix, to add to in place."""
        if pending := self._pending[coupling]:
            sums = coupling.outer(*zip(*pending, strict=True))
            self._sums[coupling] = self._sums[coupling] + sums if coupling in self._sums else sums
            pending.clear()
        if coupling not in self._sums:
            self._sums[coupling] = self._energy.zeros(coupling.matrix.shape)
        return self._sums[coupling]

    def of_unary(self, number: int, is_shared: bool = False) -> Array:
        """The sum for a variable's unary energies, over the samples too if `is_shared`."""
        if (sums := self._unary[number]) is None:
            return self._energy.zeros((1 if is_shared else self._energy.samples, *self._energy.unary[number].shape[1:]))
        return ops.reduce_sum(sums.reshape(len(sums), -1), (0,)).reshape(1, *sums.shape[1:]) if is_shared else sums

    def array_cotangents(self) -> list[Array]:
        """The gradient for each of the energy's `arrays`."""
        energy, found = self._energy, []
        couplings = iter(energy.couplings)
        for placement, values in zip(energy.wiring.placements, energy.arrays, strict=True):
            is_shared = not placement.term.varies_by_sample
            if len(placement.variables) == 2:
                coupling = next(couplings)
                of_diagonal = self.of_unary(coupling.variables[0], is_shared) if coupling.has_diagonal else None
                gradient = coupling.cotangent(self.of_matrix(coupling), of_diagonal)
            elif placement.variables:
                gradient = self.of_unary(placement.variables[0], is_shared)[:, 0].transpose(0, 2, 1)
            else:
                gradient = energy.batch.real(self.offsets.sum(keepdims=True) if is_shared else self.offsets)
            found.append(placement.cotangent(gradient, values.shape))
        return found

    def listed_gradients(self) -> list[Table]:
        """The gradient for each of the energy's listed tables."""
        energy, found = self._energy, []
        for instances in energy.listed.terms:
            if instances.term.variables:
                sums = self.of_unary(energy.number_of(instances))[:, 0].transpose(0, 2, 1)
                rows = sums[sent_to(sums, instances.samples), sent_to(sums, instances.elements[0])]
            else:
                rows = energy.batch.real(self.offsets[instances.samples])
            found.append(Table(as_array(rows.sum(0)) if instances.term.shared else rows))
        return found
