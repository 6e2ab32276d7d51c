"""What the first `fit` learns from the data before any parameter: labels and features."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.errors import UsageError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops, sparse
from ebmdsl.runtime.dataset import FeatureRows
from ebmdsl.runtime.schema import Extent, Label, Schema
from ebmdsl.runtime.text import MARKS

_ATOM_BITS = 32


def _present(ids: Array, counts: Array, scales: Array | None) -> FeatureRows:
    """Rows of features without those that are unknown, which have negative ids."""
    known = ids >= 0
    if known.all():
        return FeatureRows(ops.starts(counts), ids.astype(np.int32), scales)
    starts = ops.starts(known)[ops.starts(counts)]
    return FeatureRows(starts, ids[known].astype(np.int32), None if scales is None else scales[known])


def _sorted_union(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(sorted([*first, *second])))


@dataclass(frozen=True)
class NamedFeatures:
    """The features of a `features` input."""

    names: Sequence[str]

    @staticmethod
    def learn(rows: FeatureRows) -> "NamedFeatures":
        return NamedFeatures(sorted(rows.names[number] for number in np.unique(rows.ids)))

    def __or__(self, other: "NamedFeatures") -> "NamedFeatures":
        return NamedFeatures(_sorted_union(self.names, other.names))

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    def encode(self, rows: FeatureRows) -> FeatureRows:
        table = np.array([self._numbers.get(name, -1) for name in rows.names], np.int64)
        return _present(table[rows.ids], rows.counts, rows.scales)


@dataclass(frozen=True)
class TemplateFeatures:
    """The features of a `features` statement, numbered entry by entry.

    Each part of an entry is an atom: a mark, or one of `atoms`. An entry has a sorted table of keys for each
    part after its first, or one if it has no more. A key holds the place of the parts before in the table
    before (at first, the first atom) in its high half, and the part's atom in its low half.
    """

    atoms: Sequence[str]
    tables: Sequence[Sequence[Array]]

    @staticmethod
    def learn(strings: Sequence[str], entries: Sequence[Sequence[Array]]) -> tuple["TemplateFeatures", FeatureRows]:
        """`entries` holds each part of each entry, as numbers of `strings`."""
        used = np.arange(len(strings)) < len(MARKS)
        for parts in entries:
            for part in parts:
                used[part] = True
        # Sorted, so that the numbering does not depend on how the data is ordered or cut into shards.
        order = sorted(np.flatnonzero(used)[len(MARKS) :].tolist(), key=strings.__getitem__)
        atom_of = np.arange(len(strings))
        atom_of[order] = np.arange(len(order)) + len(MARKS)
        tables: list[list[Array]] = []
        places = []
        for parts in entries:
            tables.append([])
            place, rest = TemplateFeatures._begin(atom_of, parts)
            for atoms in rest:
                table, place = np.unique(place << _ATOM_BITS | atoms, return_inverse=True)
                tables[-1].append(table)
            places.append(place)
        features = TemplateFeatures([strings[n] for n in order], tables)
        return features, features._rows(places)

    def merged(self, other: "TemplateFeatures", part_counts: Sequence[int]) -> "TemplateFeatures":
        """What `learn` gives for the data of both."""
        tables: list[list[Array]] = []
        union = TemplateFeatures(_sorted_union(self.atoms, other.atoms), tables)
        moves = [union._atoms_of([*MARKS, *own.atoms]) for own in (self, other)]
        for parts, *pair in zip(part_counts, self.tables, other.tables, strict=True):
            tables.append([])
            places = moves if parts > 1 else [np.zeros(1, np.int64)] * 2
            for level in zip(*pair, strict=True):
                keys = [
                    place[table >> _ATOM_BITS] << _ATOM_BITS | move[table & (1 << _ATOM_BITS) - 1]
                    for table, place, move in zip(level, places, moves, strict=True)
                ]
                tables[-1].append(sparse.union(keys))
                places = [np.searchsorted(tables[-1][-1], own) for own in keys]
        return union

    def __len__(self) -> int:
        return sum(len(tables[-1]) for tables in self.tables)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {atom: number for number, atom in enumerate(self.atoms, len(MARKS))}

    def _atoms_of(self, strings: Sequence[str]) -> Array:
        """For the strings of a pool; -1 where one is no atom."""
        numbers = self._numbers
        return np.array([*range(len(MARKS)), *(numbers.get(text, -1) for text in strings[len(MARKS) :])])

    def encode(self, strings: Sequence[str], entries: Sequence[Sequence[Array]]) -> FeatureRows:
        atom_of, places = self._atoms_of(strings), []
        for parts, tables in zip(entries, self.tables, strict=True):
            place, rest = self._begin(atom_of, parts)
            for atoms, table in zip(rest, tables, strict=True):
                keys = place << _ATOM_BITS | atoms  # negative if either is unknown, and so in no table
                place = np.searchsorted(table, keys)
                place[(place == len(table)) | (ops.gather(table, place) != keys)] = -1
            places.append(place)
        return self._rows(places)

    def describe(self, entries: Sequence[tuple[str, int]]) -> list[str]:
        """Each feature's name, such as "(pos[t-1], pos[t])=DT|NN"."""
        atoms, names = [*MARKS, *self.atoms], []
        for (source, parts), tables in zip(entries, self.tables, strict=True):
            texts = [f"{atom}|" for atom in atoms] if parts > 1 else [""]
            for table in tables:
                high, low = np.divmod(table, 1 << _ATOM_BITS)
                texts = [f"{texts[h]}{atoms[a]}|" for h, a in zip(high.tolist(), low.tolist(), strict=True)]
            names += [f"{source}={text[:-1]}" for text in texts]
        return names

    @staticmethod
    def _begin(atom_of: Array, parts: Sequence[Array]) -> tuple[Array, list[Array]]:
        atoms = [atom_of[part] for part in parts]
        return (atoms[0], atoms[1:]) if len(atoms) > 1 else (np.zeros_like(atoms[0]), atoms)

    def _rows(self, places: Sequence[Array]) -> FeatureRows:
        firsts = ops.starts(np.array([len(tables[-1]) for tables in self.tables]))
        ids = np.empty((len(places[0]), len(places)), np.int32)
        for entry, place in enumerate(places):
            ids[:, entry] = np.where(place < 0, -1, place + firsts[entry])
        return _present(ids.reshape(-1), np.full(len(ids), len(places)), None)


@dataclass(eq=False)
class Vocabulary:
    schema: Schema
    learned_labels: dict[str, Sequence[Label]] = field(default_factory=dict)
    features: dict[str, NamedFeatures | TemplateFeatures] = field(default_factory=dict)
    is_learned: bool = False

    def require_learned(self) -> None:
        if self.schema.is_open and not self.is_learned:
            raise UsageError(
                "this model takes its labels or features from training data, and has seen none; "
                "train it first (0 epochs are enough to read them)"
            )

    def labels(self, domain: Extent | None) -> Sequence[Label]:
        values = self.schema.domain(domain).values
        if values is None and domain not in self.learned_labels:
            self.require_learned()
        return self.learned_labels[str(domain)] if values is None else values

    def extent(self, extent: Extent) -> int:
        """The length of an axis that is the same in every sample."""
        if isinstance(extent, int):
            return extent
        if any(domain.name == extent for domain in self.schema.domains):
            return len(self.labels(extent)) + self.schema.domain(extent).has_spare
        if extent not in self.features:
            self.require_learned()
        return len(self.features[extent])
