"""Which elements a dense model's products join. Constants and sizes decide it, so samples and blocks share it.

An *element* is one scalar of a variable. An *array term* is a part of the energy that generated code gives as one
array, with an axis for each of its loops. Variables go by their number in the batch's `Layout`, where a sample has the
elements of each in turn. An element is *free* in a query that does not hold its label fixed.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.data.batch import Batch
from ebmdsl.program.program import ArrayTerm, Program

# A sweep is a few large matrix products if it has at most this many groups, and otherwise many small ones.
_MOST_LAYERS = 16
# Up to so many entries in one sample's tables, listing the pairs for the methods of any graph is quick enough. They
# keep their lead for longer where a sweep here would go an element at a time.
_MOST_LISTED_IN_LAYERS, _MOST_LISTED = 1 << 17, 1 << 21


class Variable(NamedTuple):
    """A discrete output or latent."""

    name: str
    elements: int
    width: int  # its number of values
    positions: slice  # of its elements, among those of one sample
    is_output: bool


class Group(NamedTuple):
    """Elements of one variable that no product joins, which a sweep therefore updates at once."""

    variable: int
    elements: slice | Array | None  # None stands for all


class Placement:
    """Where the entries of an array term belong in an array with an axis for the elements of each of its variables."""

    def __init__(self, term: ArrayTerm, variables: Sequence[Variable], fixed: Iterator[Array]) -> None:
        """It takes its share of `fixed`, the results of `ArrayTerms.indices`."""
        names = [variable.name for variable in variables]
        self.term, self.variables = term, tuple(map(names.index, term.variables))
        self._shape = tuple(variables[number].elements for number in self.variables)
        mask, elements = next(fixed).reshape(-1), [next(fixed) for _ in self._shape]
        places = np.ravel_multi_index(elements, self._shape, "clip").reshape(-1) if elements else np.zeros(1, np.int64)
        self.label_table = next(fixed).astype(np.float64) if term.is_weighted else None
        self._factored: dict[np.dtype[Any], list[Array]] = {}
        is_whole = len(places) == math.prod(self._shape) and bool((places == np.arange(len(places))).all())
        self.places = None if is_whole else places  # the flat index of each turn of the loops, unless that is the turn
        self.pattern = np.zeros(self._shape, bool)  # marks the elements, or the pairs, that have an instance
        self.pattern.reshape(-1)[mask if is_whole else places[mask]] = True

    @property
    def is_within_a_variable(self) -> bool:
        """Whether it joins elements of one variable."""
        return len(set(self.variables)) < len(self.variables)

    @functools.cached_property
    def is_symmetric(self) -> bool:
        """Whether it joins elements of one variable, and its matrix may be added to its transpose."""
        table = self.label_table
        return self.is_within_a_variable and (table is None or np.array_equal(table, table.T))

    @functools.cached_property
    def has_diagonal(self) -> bool:
        """Whether it pairs some element with itself."""
        return self.is_within_a_variable and bool(self.pattern.diagonal().any())

    @functools.cached_property
    def pairs(self) -> Array:
        """The pattern with each pair of distinct elements once."""
        return np.triu(self.pattern | self.pattern.T, 1) if self.is_within_a_variable else self.pattern

    @functools.cached_property
    def pair_count(self) -> int:
        """The number of `pairs`."""
        return int(np.count_nonzero(self.pairs))

    def factored(self, dtype: np.dtype[Any]) -> list[Array]:
        """The table over the labels, and features A and B of its rows and columns for which it is A B'."""
        if dtype not in self._factored:
            table = self.label_table
            assert table is not None
            row, column = np.unravel_index(np.abs(table).argmax(), table.shape)
            first, second = table[:, [column]] / (table[row, column] or 1), table[[row]].T
            if not np.allclose(first * second.T, table, rtol=1e-15, atol=0):
                rows, columns = table.shape
                first, second = (np.eye(rows), table.T) if rows <= columns else (table, np.eye(columns))
            self._factored[dtype] = [np.array(array, dtype, order="C") for array in (table, first, second)]
        return self._factored[dtype]

    def placed(self, values: Array, samples: int) -> Array:
        """The term's array for so many samples as [samples or 1, the elements of each variable, any axes of labels]."""
        samples = samples if self.term.varies_by_sample else 1
        labels = () if self.term.is_weighted else values.shape[values.ndim - len(self.variables) :]
        if self.places is None:
            return values.reshape(samples, *self._shape, *labels)
        rows = values.reshape(samples, len(self.places), math.prod(labels)).transpose(1, 0, 2)
        sums = ops.scatter_add(rows, (self.pattern.size, *rows.shape[1:]), to_device(values, self.places))
        return sums.transpose(1, 0, 2).reshape(samples, *self._shape, *labels)

    def cotangent(self, gradient: Array, shape: tuple[int, ...]) -> Array:
        """The gradient for the term's array, which has this shape, from that for the result of `placed`."""
        if self.places is not None:
            rows = gradient.reshape(len(gradient), self.pattern.size, -1)
            gradient = rows.take(to_device(rows, self.places), axis=1)
        return gradient.reshape(shape)


class Wiring:
    """The variables of a dense model, and the placement of each of its array terms."""

    def __init__(self, program: Program, batch: Batch, elements: Callable[[str], int]) -> None:
        """`elements` gives a variable's number of them, which all samples of the batch have."""
        stop = 0
        self.variables: list[Variable] = []
        for name, _ in program.order:
            field = program.schema.field(name)
            count = elements(name)
            width = field.values if isinstance(field.values, int) else batch.label_count(str(field.values))
            positions = slice(stop, stop := stop + count)
            self.variables.append(Variable(name, count, width, positions, field.role == "output"))
        self.reads_data = program.energy.reads_data
        self.size = stop  # the number of elements in a sample
        # Rows of marks: all elements are free in a query over all, and these in one over the labels of a whole sample.
        self.everything = np.ones((1, stop), bool)
        self.latents = np.concatenate([np.full(v.elements, not v.is_output) for v in self.variables])[None]
        self.cache: dict[Any, Any] = {}  # for what follows from the wiring alone
        assert program.energy.with_arrays is not None and program.energy.with_arrays.arrays is not None
        arrays = program.energy.with_arrays.arrays
        fixed = map(to_host, arrays.indices((batch[:1] if batch.count > 1 else batch).in_float64())[0])
        self.placements = [Placement(term, self.variables, fixed) for term in arrays.terms]
        self.products = [placement for placement in self.placements if len(placement.variables) == 2]

    @functools.cached_property
    def groups(self) -> list[Group]:
        """The order of a sweep, with the outputs first."""
        numbers = sorted(range(len(self.variables)), key=lambda number: not self.variables[number].is_output)
        return [Group(number, elements) for number in numbers for elements in self._colour_classes(number)]

    def _colour_classes(self, number: int) -> Sequence[slice | Array | None]:
        """A greedy colouring of the variable's elements."""
        within = [product.pairs for product in self.products if product.variables == (number, number)]
        if not within:
            return [None]
        earlier, count = np.any(within, 0).T, self.variables[number].elements
        colours = np.zeros(count, np.int64)
        for element in range(1, count):
            colours[element] = np.bincount(colours[earlier[element]], minlength=count).argmin()
        classes = [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]
        return [slice(int(c[0]), int(c[-1]) + 1) if c[-1] - c[0] < len(c) else c for c in classes]

    @functools.cached_property
    def listed_entries(self) -> int:
        """How many entries one sample's tables would have if its pairs were listed."""
        return sum(p.pair_count * math.prod(self.variables[n].width for n in p.variables) for p in self.products)

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether approximate methods on matrices are far quicker than those on listed pairs."""
        return self.listed_entries > (_MOST_LISTED_IN_LAYERS if len(self.groups) <= _MOST_LAYERS else _MOST_LISTED)

    @functools.cached_property
    def is_large_for_minima(self) -> bool:
        """The same for a minimum, which cuts find far better than sweeps that go an element at a time.

        Cuts keep a weighted term's pairs as one weight each.
        """
        sizes = (
            1 if p.term.is_weighted else math.prod(self.variables[n].width for n in p.variables) for p in self.products
        )
        stored = sum(product.pair_count * size for product, size in zip(self.products, sizes, strict=True))
        return self.is_large and (len(self.groups) <= _MOST_LAYERS or stored > _MOST_LISTED)

    def are_independent(self, is_free: Array) -> Array:
        """For each row of marks [rows, size], whether no product joins two free elements."""
        found, has_free = np.ones(len(is_free), bool), [is_free[:, v.positions].any() for v in self.variables]
        for product in (product for product in self.products if all(has_free[n] for n in product.variables)):
            first, second = (is_free[:, self.variables[number].positions] for number in product.variables)
            found &= ~((_count_neighbours(first, product.pairs) > 0) & second).any(1)
        return found

    def may_be_narrow(self, is_free: Array, most_entries: float) -> Array:
        """For each row of marks [rows, size], whether eliminating the free elements may need so few entries.

        It removes the elements with the fewest neighbours, and adds up their messages as if there were no fill-in.
        """
        for known in (self.everything, self.latents):
            if (is_free == known).all():
                if (key := (known is self.latents, most_entries)) not in self.cache:
                    self.cache[key] = self._may_be_narrow(known, most_entries)
                return np.asarray(self.cache[key].repeat(len(is_free)))
        return self._may_be_narrow(is_free, most_entries)

    def _may_be_narrow(self, is_free: Array, most_entries: float) -> Array:
        is_left, entries = is_free.copy(), np.zeros(len(is_free))
        while len(rows := np.flatnonzero(is_left.any(1) & (entries <= most_entries))):
            check_cancelled()
            bits = np.where(is_left[rows], self._message_bits(is_left[rows]), np.inf)
            is_least, is_done = bits <= bits.min(1, keepdims=True) + 1e-3, np.zeros(len(rows), bool)
            for number, variable in enumerate(self.variables):
                removed = is_least[:, variable.positions] & ~is_done[:, None]
                # Elements of one variable that are joined to each other leave ever smaller messages.
                is_joined = any(product.variables == (number, number) for product in self.products)
                messages = removed.any(1) if is_joined else removed.sum(1)
                entries[rows] += messages * np.exp2(np.minimum(bits.min(1), 100))
                is_left[rows, variable.positions] &= ~removed
                is_done |= removed.any(1)
        return np.asarray(entries <= most_entries)

    def _message_bits(self, is_left: Array) -> Array:
        """For each element, log2 of the number of joint values of its neighbours that are left."""
        bits = np.zeros(is_left.shape)
        for (source, target), joined in self._adjacency.items():
            source_variable, positions = self.variables[source], self.variables[target].positions
            counts = _count_neighbours(is_left[:, source_variable.positions], joined)
            bits[:, positions] += math.log2(max(source_variable.width, 1)) * counts
        return bits

    @functools.cached_property
    def _adjacency(self) -> dict[tuple[int, int], Array]:
        """For each ordered pair of variables, which of their elements some product joins."""
        found: dict[tuple[int, int], Array] = {}
        for product in self.products:
            first, second = product.variables
            for key, pairs in (((first, second), product.pairs), ((second, first), product.pairs.T)):
                found[key] = found[key] | pairs if key in found else pairs
        return found


def _count_neighbours(marks: Array, pairs: Array) -> Array:
    """For each row of `marks` and each column of `pairs`, how many marked rows of `pairs` it is joined to."""
    if pairs.all():
        return np.asarray(marks.sum(1, keepdims=True))
    return np.asarray(marks.astype(np.float32) @ pairs.astype(np.float32))
