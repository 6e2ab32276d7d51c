"""What `fit` learns from the data before any parameter: labels and features.

Labels are learned for the domains that a model declares `auto`. Features come by name in a `features` input
(`NamedFeatures`), or from the templates of a `features` statement (`TemplateFeatures`, which defines *entry*, *part*
and *atom*). `MARKS` are three reserved strings: before the start, after the end, and unseen.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.data.distinct import distinct, numbered, union
from ebmdsl.data.text import MARKS
from ebmdsl.errors import UsageError
from ebmdsl.program.schema import Extent, Label, Schema

_ATOM_BITS = 32  # the width of the low half of a key in `TemplateFeatures.tables`
# The entries of a `features` statement: each one's source text, and its number of parts.
Entries = Sequence[tuple[str, int]]


def _present(ids: Array, counts: Array, scales: Array | None) -> FeatureRows:
    """Rows of features without those that are unknown, which have negative ids."""
    known = ids >= 0
    if known.all():
        return FeatureRows(ops.starts(counts), ids.astype(np.int32), scales)
    starts = ops.starts(known)[ops.starts(counts)]
    return FeatureRows(starts, ids[known].astype(np.int32), None if scales is None else scales[known])


def _look_up(table: Array, keys: Array) -> Array:
    """Each key's place in the sorted table, or -1. A key with an unknown part is negative, and so in no table."""
    places = np.searchsorted(table, keys)
    places[(places == len(table)) | (ops.gather(table, places) != keys)] = -1
    return places


def _sorted_union(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(sorted([*first, *second])))


@dataclass(frozen=True)
class NamedFeatures:
    """The vocabulary of a `features` input: its sorted names. `a | b` is the union."""

    names: Sequence[str]

    @staticmethod
    def learn(rows: FeatureRows) -> "NamedFeatures":
        """The features that occur in the rows."""
        return NamedFeatures(sorted(rows.names[number] for number in distinct(rows.ids)))

    def __or__(self, other: "NamedFeatures") -> "NamedFeatures":
        return NamedFeatures(_sorted_union(self.names, other.names))

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    def encode(self, rows: FeatureRows) -> FeatureRows:
        """The rows in this numbering, without the features that it lacks."""
        table = np.array([self._numbers.get(name, -1) for name in rows.names], np.int64)
        return _present(table[rows.ids], rows.counts, rows.scales)


class _Level(NamedTuple):
    """One level of an entry's trie: the distinct combinations of its first few parts in some data, sorted."""

    before: Array  # each one's place in the level before; in the first level of several parts, its first atom
    atoms: Array  # of its last part
    codes: Array  # each row's combination


class _Combinations:
    """Finds entries' levels in some data. They are cached, since entries often begin with the same parts.

    `atom_of` maps the strings' numbers, which the parts hold, to atoms.
    """

    def __init__(self, atom_of: Array) -> None:
        self._atom_of = atom_of
        self._known: dict[tuple[int, ...], _Level] = {}

    def levels(self, parts: Sequence[Array]) -> list[_Level]:
        """One for each of the entry's tables."""
        return [self._level(parts[:count]) for count in range(min(2, len(parts)), len(parts) + 1)]

    def _level(self, parts: Sequence[Array]) -> _Level:
        if (key := tuple(map(id, parts))) not in self._known:
            self._known[key] = self._combine(parts)
        return self._known[key]

    def _combine(self, parts: Sequence[Array]) -> _Level:
        if len(parts) == 1:
            atoms, codes = numbered(self._atom_of.take(parts[0]))
            return _Level(np.zeros_like(atoms), atoms, codes)
        head, last = self._level(parts[:-1]), self._level(parts[-1:])
        pairs, codes = numbered(head.codes * len(last.atoms) + last.codes)
        before = pairs // max(len(last.atoms), 1)
        atoms = last.atoms.take(pairs - before * len(last.atoms))
        return _Level(head.atoms.take(before) if len(parts) == 2 else before, atoms, codes)


@dataclass(frozen=True)
class TemplateFeatures:
    """The vocabulary of a `features` statement, numbered entry by entry.

    An entry is a template such as `(pos[t-1], pos[t])`, and each of its parts gives a string, called an atom. Atoms are
    numbered: first `MARKS`, then `atoms`. An entry's features form a trie, stored as a sorted table of keys for each
    part after the first, or one table for a single part. A key's low half is the part's atom. Its high half is the
    index of the earlier parts in the previous table, or in the first table the first part's atom.
    """

    atoms: Sequence[str]
    tables: Sequence[Sequence[Array]]  # [entry][level]; an entry has a feature for each key of its last table

    @staticmethod
    def learn(strings: Sequence[str], entries: Sequence[Sequence[Array]]) -> tuple["TemplateFeatures", FeatureRows]:
        """The features that occur in some data, and the data's rows in their numbering.

        `entries[entry][part]` has an index into `strings` for each row.
        """
        used = np.arange(len(strings)) < len(MARKS)
        for part in {id(part): part for parts in entries for part in parts}.values():
            used[part] = True
        # Sorted, so that the numbering does not depend on how the data is ordered or cut into shards.
        order = sorted(np.flatnonzero(used)[len(MARKS) :].tolist(), key=strings.__getitem__)
        atom_of = np.arange(len(strings))
        atom_of[order] = np.arange(len(order)) + len(MARKS)
        combinations = _Combinations(atom_of)
        levels = [combinations.levels(parts) for parts in entries]
        tables = [[level.before << _ATOM_BITS | level.atoms for level in entry] for entry in levels]
        features = TemplateFeatures([strings[n] for n in order], tables)
        return features, features._rows([(np.arange(len(entry[-1].atoms)), entry[-1].codes) for entry in levels])

    def merged(self, other: "TemplateFeatures", part_counts: Sequence[int]) -> "TemplateFeatures":
        """The union: what `learn` gives for the data of both. `part_counts` has each entry's number of parts."""
        tables: list[list[Array]] = []
        merged = TemplateFeatures(_sorted_union(self.atoms, other.atoms), tables)
        # For each side, the new number of each of its atoms.
        moves = [merged._atoms_of([*MARKS, *side.atoms]) for side in (self, other)]
        for parts, *pair in zip(part_counts, self.tables, other.tables, strict=True):
            tables.append([])
            places = moves if parts > 1 else [np.zeros(1, np.int64)] * 2
            for level in zip(*pair, strict=True):
                keys = [
                    place[table >> _ATOM_BITS] << _ATOM_BITS | move[table & (1 << _ATOM_BITS) - 1]
                    for table, place, move in zip(level, places, moves, strict=True)
                ]
                tables[-1].append(union(keys))
                places = [np.searchsorted(tables[-1][-1], side_keys) for side_keys in keys]
        return merged

    def for_entries(self, entries: Entries, wanted: Entries) -> "TemplateFeatures":
        """These features, which belong to `entries`, for a statement with the `wanted` ones. New entries are empty."""
        tables = dict(zip(entries, self.tables, strict=True))
        empty = np.zeros(0, np.int64)
        return TemplateFeatures(self.atoms, [tables.get(entry, [empty] * max(1, entry[1] - 1)) for entry in wanted])

    def places_of(self, entries: Entries, other: "TemplateFeatures", other_entries: Entries) -> Array:
        """The number here of each of the other's features, or -1. Entries are matched by their source text."""
        atoms, firsts = self._atoms_of([*MARKS, *other.atoms]), ops.starts(self._counts)
        unmatched, found = dict(enumerate(entries)), []
        for entry, other_tables in zip(other_entries, other.tables, strict=True):
            number = next((number for number, candidate in unmatched.items() if candidate == entry), None)
            if number is None:
                found.append(np.full(len(other_tables[-1]), -1))
                continue
            del unmatched[number]  # a statement may list an entry twice
            places = atoms if entry[1] > 1 else np.zeros(1, np.int64)
            for table, other_table in zip(self.tables[number], other_tables, strict=True):
                before, last = np.divmod(other_table, 1 << _ATOM_BITS)
                places = _look_up(table, places[before] << _ATOM_BITS | atoms[last])
            found.append(np.where(places < 0, -1, places + firsts[number]))
        return np.concatenate(found)

    @property
    def _counts(self) -> Array:
        """How many features each entry has."""
        return np.array([len(tables[-1]) for tables in self.tables])

    def __len__(self) -> int:
        return int(self._counts.sum())

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {atom: number for number, atom in enumerate(self.atoms, len(MARKS))}

    def _atoms_of(self, strings: Sequence[str]) -> Array:
        """The atom number of each string of a pool, or -1."""
        found = map(self._numbers.get, strings[len(MARKS) :], itertools.repeat(-1))
        return np.fromiter(itertools.chain(range(len(MARKS)), found), np.int64, len(strings))

    def encode(self, strings: Sequence[str], entries: Sequence[Sequence[Array]]) -> FeatureRows:
        """The features of each row, without the unknown ones. The arguments are as for `learn`."""
        combinations, found = _Combinations(self._atoms_of(strings)), []
        for parts, tables in zip(entries, self.tables, strict=True):
            levels, places = combinations.levels(parts), None
            for level, table in zip(levels, tables, strict=True):
                before = level.before if places is None else places.take(level.before)
                places = _look_up(table, before << _ATOM_BITS | level.atoms)
            assert places is not None
            found.append((places, levels[-1].codes))
        return self._rows(found)

    def describe(self, entries: Entries) -> list[str]:
        """Each feature's name, such as "(pos[t-1], pos[t])=DT|NN"."""
        atoms, names = [*MARKS, *self.atoms], []
        for (source, parts), tables in zip(entries, self.tables, strict=True):
            texts = [f"{atom}|" for atom in atoms] if parts > 1 else [""]
            for table in tables:
                high, low = np.divmod(table, 1 << _ATOM_BITS)
                texts = [f"{texts[h]}{atoms[a]}|" for h, a in zip(high.tolist(), low.tolist(), strict=True)]
            names += [f"{source}={text[:-1]}" for text in texts]
        return names

    def _rows(self, found: Sequence[tuple[Array, Array]]) -> FeatureRows:
        """The rows' features.

        For each entry, `found` has its combinations' indices in its last table, or -1, and each row's combination.
        """
        firsts = ops.starts(self._counts)
        ids = np.empty((len(found), len(found[0][1])), np.int32)
        for entry, (places, codes) in enumerate(found):
            np.where(places < 0, -1, places + firsts[entry]).astype(np.int32).take(codes, out=ids[entry], mode="clip")
        counts, flat = np.full(ids.shape[1], len(ids), np.int32), ids.T.reshape(-1)
        for entry_ids, (places, _) in zip(ids, found, strict=True):
            if places.min(initial=0) < 0:
                counts -= entry_ids < 0
        return FeatureRows(ops.starts(counts), flat if counts.sum() == len(flat) else flat[flat >= 0], None)


@dataclass(eq=False)
class Vocabulary:
    """The labels of a model's `auto` domains, and its features.

    Until it `is_learned`, encoding data adds to what it holds. After that it never changes, so that whatever was
    prepared for it stays valid; further training makes another.
    """

    schema: Schema
    learned_labels: dict[str, Sequence[Label]] = field(default_factory=dict)
    features: dict[str, NamedFeatures | TemplateFeatures] = field(default_factory=dict)
    is_learned: bool = False

    def reopened(self) -> "Vocabulary":
        """A copy that will add the labels and features of the data that it encodes next."""
        return Vocabulary(self.schema, dict(self.learned_labels), dict(self.features))

    def require_learned(self) -> None:
        """Raises a UsageError if the model takes labels or features from training data, and has seen none."""
        if self.schema.is_open and not self.is_learned:
            raise UsageError(
                "this model takes its labels or features from training data, and has seen none; "
                "train it first (0 epochs are enough to read them)"
            )

    def labels(self, domain: Extent | None) -> Sequence[Label]:
        """A domain's labels in the order of their indices, whether declared or learned."""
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
