"""A block's tables in one array, as the kernels read them, and the gradient of each.

A lattice is an automaton repeated for some steps, such as the frames of a recording.
- A table *moves* if it has a row for each step. Its *width* is the length of a row, or else of a sample's whole table.
- A *read* names a table and an index, or *place*, in its row. An arc's energy is the sum of its reads.
- A *setting* gives a value to each of the model's variables, which keep it all along a path.
- The *prior* is the sum of the factors and costs for each setting. The arcs from the start read it.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.inference import diagnostics
from ebmdsl.inference.lattice.assembly import Assembly
from ebmdsl.inference.lattice.folding import Folding
from ebmdsl.inference.lattice.kernels.interface import PLACE_MASK, TABLE_SHIFT, Lattices
from ebmdsl.inference.lattice.structure import Structure
from ebmdsl.inference.layout import Instances
from ebmdsl.inference.tables import Cotangents, Evaluated
from ebmdsl.program.lattice import EXTRA_TABLES, FOLDED, PRIOR


@dataclass(frozen=True)
class Extra:
    """A table that the runtime adds to the lattice's own."""

    entries: Array  # on the device
    widths: Array  # [samples]
    moves: bool  # it has a row for each step


@dataclass(frozen=True)
class Pool:
    """The kernels' input, and where each table lies in its one array of energies."""

    lattices: Lattices
    parts: Mapping[int, slice]  # of the extra tables, such as PRIOR
    lattice_parts: Sequence[slice]  # of the lattice's own


class Energies:
    """A weighted sum of the energy and costs, and its gradient. `parts` has each one's tables, with its weight.

    `prior` and `prior_gradient` have an entry for each setting of each sample.
    """

    def __init__(self, assembly: Assembly, parts: Sequence[tuple[Evaluated, float]]) -> None:
        self._assembly, self._parts, self._batch = assembly, parts, assembly.batch
        self.terms = [instances for part, _ in parts for instances in part.terms]
        self.factors = [table.scaled(scale) for part, scale in parts for table in part.tables]
        diagnostics.require_energies(assembly.layout, self.terms, self.factors)
        # The cost of each wrong tag, where the output is spans.
        self.mistake_cost = sum(scale for part, scale in parts if part.source.counts_tags)
        measure, records = assembly.measure, assembly.lattice.tables
        given = [
            [values if scale == 1 else scale * values for values in part.extra_tables]
            for part, scale in parts
            if part.extra_tables
        ]
        sizes = [size[0] if record.shared else size.sum() for size, record in zip(measure.sizes, records, strict=True)]
        tables = given[0] if given else [self._zeros(size) for size in sizes]
        # the lattice's own, each flat
        self._tables = [self._checked(number, table.reshape(-1)) for number, table in enumerate(tables)]
        self._gradients: list[Array | None] = [None] * len(records)
        self.prior, self.prior_gradient = (self._zeros(measure.settings.sum()) for _ in range(2))
        for instances, table in zip(self.terms, self.factors, strict=True):
            places, entries = self._spread(instances, table.values.shape)
            ops.add_at(self.prior, places, table.values.take(entries).astype(self.prior.dtype, copy=False))

    def _zeros(self, count: int) -> Array:
        return self._batch.kernels.arrays.zeros(int(count), self._batch.dtype)  # type: ignore[no-any-return]

    def _spread(self, instances: Instances, shape: tuple[int, ...]) -> list[Array]:
        """For each instance and each setting of its sample: the place in the prior, and that in the term's table."""
        assembly = self._assembly

        def find() -> tuple[Instances, Array, Array]:
            if not assembly.lattice.variables:  # each sample has one setting
                return instances, instances.samples, np.arange(instances.count) * (not instances.term.shared)
            counts = assembly.measure.settings[instances.samples]
            places = np.repeat(ops.firsts(assembly.measure.settings)[instances.samples], counts) + ops.ordinals(counts)
            values = dict(zip(assembly.lattice.variables, assembly.settings[1], strict=True))
            entries = ops.segment_ids(counts) * (not instances.term.shared)
            for name, length in zip(instances.term.variables, shape[not instances.term.shared :], strict=True):
                entries = entries * length + values[name][places]
            return instances, places, entries

        return [to_device(self.prior, indices) for indices in assembly.keep(id(instances), find)[1:]]

    def _checked(self, number: int, table: Array) -> Array:
        """The table with 0 for NaN and -inf, which the kernels cannot take. Raises NumericError if one is read."""
        if not table.size or table.min() > -np.inf:
            return table
        assembly, record, entries = self._assembly, self._assembly.lattice.tables[number], to_host(table)
        structure, measure, firsts = assembly.all, assembly.measure, assembly.measure.firsts(number)
        for sample, automaton in enumerate(structure.automaton_of):
            of_sample = entries[firsts[sample] : firsts[sample] + measure.sizes[number][sample]]
            if (bad := np.flatnonzero(~(of_sample > -np.inf))).size:
                steps, places = np.divmod(bad, measure.widths[number][sample])
                earliest = _earliest_reads(structure, automaton, number, measure.widths[number][sample])[places]
                if (is_read := earliest <= (steps if record.moves else measure.steps[sample] - 1)).any():
                    entry = bad[is_read.argmax()]
                    problem = f"{record.rule} gives {'NaN' if np.isnan(of_sample[entry]) else '-inf'}"
                    raise NumericError(f"{self._batch.data.where(sample)}: {problem}; an energy is a number or inf")
        return np.where(table > -np.inf, table, 0)

    def folded(self, folding: Folding) -> Extra:
        """The table of a lattice whose states have become steps: each original arc's energy, and inf elsewhere."""
        entries = self._batch.real(np.where(folding.arcs < 0, np.float32(np.inf), np.float32(0)))
        for table, (targets, places) in zip(self._tables, folding.reads, strict=True):
            ops.add_at(entries, to_device(table, targets), table[to_device(table, places)])
        return Extra(entries, np.full(self._batch.count, folding.width), True)

    def pool(self, structure: Structure, steps: Array, extras: Mapping[int, Extra], beam: float) -> Pool:
        """Joins the lattice's tables and the `extras` into the kernels' input for these automata."""
        measure, records = self._assembly.measure, self._assembly.lattice.tables
        arrays = [*self._tables, *(extra.entries for extra in extras.values())]
        starts = ops.starts(np.array([len(array) for array in arrays], np.int64)).tolist()
        firsts, widths = np.zeros((2, self._batch.count, len(records) + EXTRA_TABLES), np.int64)
        for number, record in enumerate(records):
            firsts[:, number] = starts[number] + measure.firsts(number)
            widths[:, number] = measure.widths[number] * record.moves
        for start, (number, extra) in zip(starts[len(records) :], extras.items(), strict=False):
            sizes = extra.widths * steps if extra.moves else extra.widths
            firsts[:, len(records) + number] = start + ops.firsts(sizes)
            widths[:, len(records) + number] = extra.widths * extra.moves
        # The kernels want an entry to point at, even where nothing reads one.
        entries = arrays[0] if len(arrays) == 1 and starts[-1] else np.concatenate([*arrays, self._zeros(1)])
        entries = self._batch.kernels.arrays.ascontiguousarray(entries, self._batch.dtype)
        lattices = Lattices(structure.automata, structure.automaton_of, steps, entries, firsts, widths, beam)
        parts = [slice(*pair) for pair in itertools.pairwise(starts)]
        return Pool(lattices, dict(zip(extras, parts[len(records) :], strict=True)), parts[: len(records)])

    def add_gradient(self, pool: Pool, gradient: Array) -> None:
        """Adds the gradient of a pool's array to those of the prior and of the lattice's tables."""
        if PRIOR in pool.parts:
            self.prior_gradient += gradient[pool.parts[PRIOR]]
        if FOLDED in pool.parts and (folding := self._assembly.folding):
            for part, (columns, places) in zip(pool.lattice_parts, folding.reads, strict=True):
                ops.add_at(
                    gradient[part],
                    to_device(gradient, places),
                    gradient[pool.parts[FOLDED]][to_device(gradient, columns)],
                )
        for number, (part, known) in enumerate(zip(pool.lattice_parts, self._gradients, strict=True)):
            self._gradients[number] = gradient[part] if known is None else known + gradient[part]

    def lattice_gradients(self) -> list[Array]:
        """The gradient of each of the lattice's tables so far, as one row."""
        pairs = zip(self._gradients, self._tables, strict=True)
        return [np.zeros_like(table) if gradient is None else gradient for gradient, table in pairs]

    def cotangents(self) -> Cotangents:
        """The energy and each cost, with the cotangents of its tables."""
        results = []
        for part, scale in self._parts:
            cotangents = []
            for instances, table in zip(part.terms, part.tables, strict=True):
                places, entries = self._spread(instances, table.values.shape)
                ops.add_at(flat := self._zeros(table.values.size), entries, self.prior_gradient.take(places))
                cotangents.append(flat.reshape(table.values.shape))
            if part.extra_tables:
                cotangents += [
                    flat.reshape(t.shape) for flat, t in zip(self.lattice_gradients(), part.extra_tables, strict=True)
                ]
            results.append((part, cotangents if scale == 1 else [scale * cotangent for cotangent in cotangents]))
        return results


def _earliest_reads(structure: Structure, automaton: int, table: int, width: int) -> Array:
    """The first step at which each place of a table may be read."""
    automata, arcs, earliest = structure.automata, structure.arcs_of(automaton), np.full(width, np.inf)
    state_reads = automata.state_reads[slice(*automata.state_starts[automaton : automaton + 2])]
    for reads, steps in ((automata.arc_reads[arcs], automata.backs[arcs, None]), (state_reads, np.zeros(1))):
        is_ours = reads >> TABLE_SHIFT == table
        np.minimum.at(earliest, reads[is_ours] & PLACE_MASK, np.broadcast_to(steps, reads.shape)[is_ours])
    return earliest
