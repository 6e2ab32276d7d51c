"""The ground (unrolled) factor graph of one sample, cropped to the part that fits in a diagram.

A *field* is an array of the model: an input, features, an output or a latent. The last two are *variables*. A *rule* is
a `factor` or `forbid` statement, which the compiler splits into *terms* of one scope each. An *instance* of either is
one iteration of its loops. The *answer* is the model's prediction.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.compiler.semantics.stencils import split_into_stencils
from ebmdsl.draw.instances import Listing, Read, guarded_reads, listing
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import printable
from ebmdsl.explain.breakdown import instance_energies
from ebmdsl.program.schema import Field

# A field's name, and the indices.
Element = tuple[str, tuple[int, ...]]
# The most fields to draw, the most instances of a term, and the most reads outside the windows to follow for each read
# in its source.
_MAX_ARRAYS, _MAX_INSTANCES, _MAX_READS = 24, 4000, 40_000
_MAX_IN_GRID = 20  # the most elements along an axis of a grid, whatever limit the user gives
_SLICES, _IN_SLICE = 3, 4  # the most 2-D slices to draw of a volume, and by default the most along an axis of each


@dataclass(frozen=True)
class Window:
    """The block of a field's elements that is drawn.

    `lengths` and `ranges` cover the axes that have a node for each index. Any further axes lie inside one node, as a
    vector's components do.
    """

    field: Field
    lengths: tuple[int, ...]  # of the whole field
    ranges: tuple[range, ...]  # the indices that are drawn

    @property
    def is_variable(self) -> bool:
        """Whether the field is an output or a latent."""
        return self.field.role in ("output", "latent")

    @property
    def elements(self) -> list[Element]:
        """The elements that are drawn, in row-major order."""
        return [(self.field.name, index) for index in itertools.product(*self.ranges)]

    @property
    def is_whole(self) -> bool:
        """Whether nothing of the field is cropped."""
        return tuple(map(len, self.ranges)) == self.lengths

    @property
    def whole(self) -> "Window":
        """The window on all of the field."""
        return Window(self.field, self.lengths, tuple(map(range, self.lengths)))

    def elements_read(self, read: Read, at: int) -> list[Element]:
        """The elements that the read touches in its instance number `at`. An unknown index covers the window's axis."""
        axes = (
            part if index is None else [int(index[at])] for index, part in zip(read.indices, self.ranges, strict=False)
        )
        return [(read.name, index) for index in itertools.product(*axes)]

    def flat(self, index: tuple[int, ...]) -> int:
        """The row-major position of `index` in the whole field."""
        return int(np.ravel_multi_index(index, self.lengths)) if index else 0

    def shows(self, read: Read) -> Array:
        """For each instance that makes the read, whether it reads an element of this window."""
        inside = np.ones(len(read.instances), bool)
        for index, part in zip(read.indices, self.ranges, strict=False):
            inside &= bool(part) if index is None else (index >= part.start) & (index < part.stop)
        return inside


@dataclass(eq=False)
class Factor:
    """One instance of a rule, with the elements that it reads and its energy in the answer."""

    rule: Rule
    variables: list[Element]  # those that are drawn
    hidden: list[Element]  # the variables of its scope that lie outside the windows
    inputs: list[Element]
    energy: float | None  # None if no answer is drawn
    index: tuple[int, ...] = ()  # the values of the rule's loops


def element_name(element: Element) -> str:
    """A name such as `y[2,0]`, for messages and pins."""
    name, index = element
    return printable(name, 200) + (f"[{','.join(map(str, index))}]" if index else "")


def in_arrays(elements: Sequence[Element]) -> list[Element]:
    """The elements that have indices, which leaves out the scalars."""
    return [element for element in elements if element[1]]


class Ground:
    """A window for each field, and the factors that touch those windows.

    `omissions` lists what was cropped, for the caption. `is_grid` says that a variable is drawn with two or more axes.
    """

    def __init__(
        self, sample: Sample, in_row: int, in_grid: int, has_energies: bool = False, most_fields: int = _MAX_ARRAYS
    ) -> None:
        """`in_row` limits the elements along an axis if all arrays are rows, and `in_grid` otherwise."""
        self.sample, self.omissions = sample, list[str]()
        self.windows = self._windows(in_row, in_grid, max(most_fields, in_row))
        self.is_grid = any(window.is_variable and len(window.ranges) > 1 for window in self.windows.values())
        energies = self._energies() if has_energies else {}
        term_factors: dict[tuple[Rule, tuple[int, ...]], list[Factor]] = collections.defaultdict(list)
        checked = list(sample.graph.terms)
        if any(term.stencil_loops for term in sample.block.program.energy.terms):  # the tables are those of the parts
            checked = [part for term in checked for part in split_into_stencils(term)]
        listings = [listing(term, sample.batch) for term in checked]
        for number, listed in enumerate(listings):
            for row, term_factor in self._term_factors(listed):
                term_factor.energy = float(energies[number][row]) if number in energies else None
                term_factor.index = tuple(listed.loops[row].tolist())
                term_factors[listed.term.rule, term_factor.index].append(term_factor)
        self.factors = [factor for terms in term_factors.values() for factor in _merged(terms)]
        self.factors = [factor for factor in self.factors if factor.variables or not factor.hidden]

    @property
    def variables(self) -> list[Element]:
        """The elements of outputs and latents that are drawn."""
        return [element for window in self.windows.values() if window.is_variable for element in window.elements]

    def is_variable(self, element: Element) -> bool:
        """Whether the element belongs to an output or a latent."""
        return self.windows[element[0]].is_variable

    def _rank(self, field: Field) -> int:
        """How many of a field's leading axes get a node for each index."""
        if field.kind != "real" and field.role != "input":
            return len(field.shape)
        reads = [indices for read, _, indices in self._reads if read.data.name == field.name]
        rank = len(field.outer)
        while rank < len(field.shape) and field.shape[rank] != 1 and reads:
            places = [index for indices in reads if (index := indices[rank]) is not None]
            if len(places) < len(reads) or (field.role == "input" and not any(index.free for index in places)):
                break
            rank += 1
        return rank

    @functools.cached_property
    def _reads(self) -> list[tuple[Expr, Expr, list[Expr | None]]]:
        """Each read of a field in any term: the read, the condition that guards it, and its indices."""
        terms = self.sample.graph.terms
        summands = [summand for term in terms for total in term.totals for summand in total.summands]
        return [read for term in (*terms, *summands) for read in guarded_reads(term)]

    def _windows(self, in_row: int, in_grid: int, most: int) -> dict[str, Window]:
        """The window of each variable, and of each input that a term reads, by name."""
        sample, used = self.sample, {read.data.name for read, *_ in self._reads}
        fields = [field for field in sample.schema.fields if field.role in ("output", "latent") or field.name in used]
        if len(fields) > most:
            self.omissions.append(f"{most} of {len(fields)} variables and inputs are drawn")
            kept = sorted(fields, key=lambda field: field.role not in ("output", "latent"))[:most]
            fields = [field for field in fields if field in kept]
        ranks = {field.name: self._rank(field) for field in fields}
        is_grid = any(rank > 1 for rank in ranks.values())
        limit = _IN_SLICE if any(rank > 2 for rank in ranks.values()) else in_grid if is_grid else in_row
        windows = {}
        for field in fields:
            lengths = sample.shape(field)[: ranks[field.name]]
            ranges = [sample.window(extent, n, limit) for extent, n in zip(field.shape, lengths, strict=False)]
            ranges = [part[:_MAX_IN_GRID] for part in ranges] if is_grid else ranges
            ranges[:-2] = [part[: _SLICES if axis == len(ranges) - 3 else 1] for axis, part in enumerate(ranges[:-2])]
            windows[field.name] = Window(field, lengths, tuple(ranges))
        partial = [array for array in windows.values() if not array.is_whole and all(array.lengths)]
        described = []
        for window in [array for array in partial if array.is_variable][:2] or partial[:1]:
            parts = ", ".join(f"{part.start}:{part.stop}" for part in window.ranges)
            described.append(f"{printable(window.field.name)}[{parts}] of {' × '.join(map(str, window.lengths))}")
        if described:
            self.omissions.append(f"{' and '.join(described)} {'are' if described[1:] else 'is'} drawn")
        return windows

    def _energies(self) -> dict[int, Array]:
        """Each instance's energy in the answer, by the number of its term."""
        numbers = {id(term): number for number, term in enumerate(self.sample.block.program.energy.terms)}
        found: dict[int, Array] = {}
        for instances, energies in instance_energies(*self.sample.solved):
            if (number := numbers.get(id(instances.term))) is not None:
                found[number] = found.get(number, 0) + energies
        return found

    def _term_factors(self, listed: Listing) -> Iterator[tuple[int, Factor]]:
        """A factor for each instance of a term that reads a visible element, or no array at all; with its row."""
        reads = [(read, self.windows.get(read.name)) for read in listed.reads]
        arrays = [(read, window) for read, window in reads if window and window.ranges]
        arrays = [pair for pair in arrays if pair[1].is_variable] or arrays
        is_wanted = np.full(len(listed.loops), not arrays)
        for read, part in arrays:
            is_wanted[read.instances[part.shows(read)]] = True
        if len(rows := np.flatnonzero(is_wanted)) > _MAX_INSTANCES:
            rows = self._most_visible(rows, arrays, len(listed.loops))
        term_factors = {row: Factor(listed.term.rule, [], [], [], None) for row in rows.tolist()}
        for read, window in reads:
            is_variable = self.sample.schema.field(read.name).role in ("output", "latent")
            shows = window.shows(read) if window else np.zeros(len(read.instances), bool)
            chosen = np.isin(read.instances, rows)
            for at in np.concatenate([np.flatnonzero(chosen & shows), np.flatnonzero(chosen & ~shows)[:_MAX_READS]]):
                term_factor = term_factors[int(read.instances[at])]
                elements = window.elements_read(read, int(at)) if window else [(read.name, ())]
                if is_variable:
                    (term_factor.variables if shows[at] else term_factor.hidden).extend(elements)
                elif shows[at]:
                    term_factor.inputs.extend(elements)
        return iter(term_factors.items())

    def _most_visible(self, rows: Array, arrays: Sequence[tuple[Read, Window]], count: int) -> Array:
        """The instances with the fewest reads outside the windows, up to the limit."""
        hidden = np.zeros(count, np.int64)
        for read, window in arrays:
            np.add.at(hidden, read.instances[~window.shows(read)], 1)
        if (hidden[rows] == 0).sum() > _MAX_INSTANCES:
            self.omissions.append(f"at most {_MAX_INSTANCES} instances of each factor are looked at")
        return np.sort(rows[np.argsort(hidden[rows], kind="stable")[:_MAX_INSTANCES]])


def _merged(term_factors: Sequence[Factor]) -> list[Factor]:
    """Merge the terms of one instance of a rule, wherever the scope of one contains that of another."""
    factors: list[Factor] = []
    by_variable: Mapping[Element | None, list[tuple[Factor, set[Element]]]] = collections.defaultdict(list)
    for term_factor in sorted(term_factors, key=lambda term: -len({*term.variables, *term.hidden})):
        scope = {*term_factor.variables, *term_factor.hidden}
        merged_into = next(
            (other for other, other_scope in by_variable[min(scope, default=None)] if scope <= other_scope), None
        )
        if merged_into is None:
            factors.append(term_factor)
            for key in (None, *scope):
                by_variable[key].append((term_factor, scope))
        else:
            merged_into.inputs += term_factor.inputs
            merged_into.energy = (
                None
                if merged_into.energy is None or term_factor.energy is None
                else merged_into.energy + term_factor.energy
            )
    for factor in factors:
        factor.variables, factor.inputs = sorted({*factor.variables}), list(dict.fromkeys(factor.inputs))
    return factors
