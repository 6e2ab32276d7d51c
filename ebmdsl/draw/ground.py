"""The part of one sample's factor graph that a view has room for."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.draw.instances import Listing, Read, guarded_reads, listing
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import shown
from ebmdsl.explain.anatomy import instance_energies
from ebmdsl.program.schema import Field

# A field's name, and the indices.
Element = tuple[str, tuple[int, ...]]
_MOST_ARRAYS, _MOST_INSTANCES, _MOST_READS = 24, 4000, 40_000
_MOST_IN_GRID = 20  # whatever the limit
_MOST_LAYERS = 2  # of an array with more than two axes


@dataclass(frozen=True)
class Window:
    """A field's elements that are drawn. Its further axes belong to one element, as a vector's does."""

    field: Field
    lengths: tuple[int, ...]
    ranges: tuple[range, ...]

    @property
    def is_variable(self) -> bool:
        return self.field.role in ("output", "latent")

    @property
    def elements(self) -> list[Element]:
        return [(self.field.name, index) for index in itertools.product(*self.ranges)]

    @property
    def is_whole(self) -> bool:
        return tuple(map(len, self.ranges)) == self.lengths

    def flat(self, index: tuple[int, ...]) -> int:
        return int(np.ravel_multi_index(index, self.lengths)) if index else 0

    def shows(self, read: Read) -> Array:
        inside = np.ones(len(read.instances), bool)
        for own, part in zip(read.indices, self.ranges, strict=False):
            inside &= bool(part) if own is None else (own >= part.start) & (own < part.stop)
        return inside


@dataclass(eq=False)
class Factor:
    rule: Rule
    variables: list[Element]
    hidden: list[Element]  # its variables outside the window
    inputs: list[Element]
    energy: float | None


def element_name(element: Element) -> str:
    name, index = element
    return shown(name, 14) + (f"[{','.join(map(str, index))}]" if index else "")


def in_arrays(elements: Sequence[Element]) -> list[Element]:
    return [element for element in elements if element[1]]


class Ground:
    def __init__(self, sample: Sample, in_row: int, in_grid: int, has_energies: bool = False) -> None:
        """The two limits are on the elements along an axis."""
        self.sample, self.cuts = sample, list[str]()
        self.windows = self._windows(in_row, in_grid)
        self.is_grid = any(own.is_variable and len(own.ranges) > 1 for own in self.windows.values())
        energies = self._energies() if has_energies else {}
        pieces: dict[tuple[Rule, tuple[int, ...]], list[Factor]] = collections.defaultdict(list)
        listings = [listing(term, sample.batch) for term in sample.graph.terms]
        for number, own in enumerate(listings):
            for row, piece in self._pieces(own):
                piece.energy = float(energies[number][row]) if number in energies else None
                pieces[own.term.rule, tuple(own.loops[row].tolist())].append(piece)
        self.factors = [factor for own in pieces.values() for factor in _merged(own)]
        self.factors = [factor for factor in self.factors if factor.variables or not factor.hidden]

    @property
    def variables(self) -> list[Element]:
        return [element for own in self.windows.values() if own.is_variable for element in own.elements]

    def _rank(self, own: Field) -> int:
        if own.kind != "real" and own.role != "input":
            return len(own.shape)
        reads = [indices for read, _, indices in self._reads if read.data.name == own.name]
        rank = len(own.outer)
        while rank < len(own.shape) and own.shape[rank] != 1 and reads:
            places = [index for indices in reads if (index := indices[rank]) is not None]
            if len(places) < len(reads) or (own.role == "input" and not any(index.free for index in places)):
                break
            rank += 1
        return rank

    @functools.cached_property
    def _reads(self) -> list[tuple[Expr, Expr, list[Expr | None]]]:
        terms = self.sample.graph.terms
        summands = [summand for term in terms for total in term.totals for summand in total.summands]
        return [read for term in (*terms, *summands) for read in guarded_reads(term)]

    def _windows(self, in_row: int, in_grid: int) -> dict[str, Window]:
        sample, used = self.sample, {read.data.name for read, *_ in self._reads}
        fields = [own for own in sample.schema.fields if own.role in ("output", "latent") or own.name in used]
        most = max(_MOST_ARRAYS, in_row)
        if len(fields) > most:
            self.cuts.append(f"{most} of {len(fields)} variables and inputs are drawn")
            kept = sorted(fields, key=lambda own: own.role not in ("output", "latent"))[:most]
            fields = [own for own in fields if own in kept]
        ranks = {own.name: self._rank(own) for own in fields}
        is_grid = any(rank > 1 for rank in ranks.values())
        limit = in_grid if is_grid else in_row
        windows = {}
        for own in fields:
            lengths = sample.shape(own)[: ranks[own.name]]
            ranges = [sample.window(extent, n, limit) for extent, n in zip(own.shape, lengths, strict=False)]
            ranges = [part[:_MOST_IN_GRID] for part in ranges] if is_grid else ranges
            ranges[:-2] = [
                part[: _MOST_LAYERS if axis == len(ranges) - 3 else 1] for axis, part in enumerate(ranges[:-2])
            ]
            windows[own.name] = Window(own, lengths, tuple(ranges))
        partial = [own for own in windows.values() if not own.is_whole and all(own.lengths)]
        described = []
        for window in [own for own in partial if own.is_variable][:2] or partial[:1]:
            parts = ", ".join(f"{part.start}:{part.stop}" for part in window.ranges)
            described.append(f"{shown(window.field.name)}[{parts}] of {' × '.join(map(str, window.lengths))}")
        if described:
            self.cuts.append(f"{' and '.join(described)} {'are' if described[1:] else 'is'} drawn")
        return windows

    def _energies(self) -> dict[int, Array]:
        """By the number of the term."""
        numbers = {id(term): number for number, term in enumerate(self.sample.block.program.energy.terms)}
        found: dict[int, Array] = {}
        for instances, energies in instance_energies(*self.sample.solved):
            if (number := numbers.get(id(instances.term))) is not None:
                found[number] = found.get(number, 0) + energies
        return found

    def _pieces(self, own: Listing) -> Iterator[tuple[int, Factor]]:
        """The instances that read an element which is drawn, or no array at all."""
        reads = [(read, self.windows.get(read.name)) for read in own.reads]
        arrays = [(read, window) for read, window in reads if window and window.ranges]
        arrays = [pair for pair in arrays if pair[1].is_variable] or arrays
        is_wanted = np.full(len(own.loops), not arrays)
        for read, part in arrays:
            is_wanted[read.instances[part.shows(read)]] = True
        if len(rows := np.flatnonzero(is_wanted)) > _MOST_INSTANCES:
            rows = self._most_visible(rows, arrays, len(own.loops))
        pieces = {row: Factor(own.term.rule, [], [], [], None) for row in rows.tolist()}
        for read, window in reads:
            is_variable = self.sample.schema.field(read.name).role in ("output", "latent")
            shows = window.shows(read) if window else np.zeros(len(read.instances), bool)
            chosen = np.isin(read.instances, rows)
            for at in np.concatenate([np.flatnonzero(chosen & shows), np.flatnonzero(chosen & ~shows)[:_MOST_READS]]):
                piece, elements = pieces[int(read.instances[at])], _elements(read, int(at), window)
                if is_variable:
                    (piece.variables if shows[at] else piece.hidden).extend(elements)
                elif shows[at]:
                    piece.inputs.extend(elements)
        return iter(pieces.items())

    def _most_visible(self, rows: Array, arrays: Sequence[tuple[Read, Window]], count: int) -> Array:
        hidden = np.zeros(count, np.int64)
        for read, window in arrays:
            np.add.at(hidden, read.instances[~window.shows(read)], 1)
        if (hidden[rows] == 0).sum() > _MOST_INSTANCES:
            self.cuts.append(f"at most {_MOST_INSTANCES} instances of each factor are looked at")
        return np.sort(rows[np.argsort(hidden[rows], kind="stable")[:_MOST_INSTANCES]])


def _elements(read: Read, at: int, window: Window | None) -> list[Element]:
    axes = zip(read.indices, window.ranges if window else (), strict=False)
    return [(read.name, i) for i in itertools.product(*(part if own is None else [int(own[at])] for own, part in axes))]


def _merged(pieces: Sequence[Factor]) -> list[Factor]:
    """The terms of one instance of a rule are one factor, as far as one's variables include the other's."""
    factors: list[Factor] = []
    holders: Mapping[Element | None, list[tuple[Factor, set[Element]]]] = collections.defaultdict(list)
    for piece in sorted(pieces, key=lambda own: -len({*own.variables, *own.hidden})):
        scope = {*piece.variables, *piece.hidden}
        host = next((other for other, its in holders[min(scope, default=None)] if scope <= its), None)
        if host is None:
            factors.append(piece)
            for key in (None, *scope):
                holders[key].append((piece, scope))
        else:
            host.inputs += piece.inputs
            host.energy = None if host.energy is None or piece.energy is None else host.energy + piece.energy
    for factor in factors:
        factor.variables, factor.inputs = sorted({*factor.variables}), list(dict.fromkeys(factor.inputs))
    return factors
