"""The vocabulary of a `features` statement: the combinations of strings that its templates met in training.

In `features f[t in T] = {word[t], (pos[t-1], pos[t])}` there are two *templates*. The second has two *parts*, each of
which gives a string at each *row*, which is one value of t in one sample. A feature is a template with a string for
each part. Features are numbered template by template.

An *atom* is the number of a string that some part gave in training. The first atoms are `MARKS`, which stand for the
two ends of a sample and for an unseen label; the other strings follow in sorted order.

A template's features are the leaves of a trie, which has a *level* for each part after the first, or one level for a
single part. A level is a sorted array of *keys*, `prefix << 32 | atom`. The atom is that of the level's part. The
*prefix* stands for the parts before it: it is their key's index in the previous level. In the first level it is the
first part's atom, or 0 if there is only one part. The index of a key in the last level numbers the template's feature.

The data comes as `strings`, a list that starts with `MARKS`, and `parts`. That has an array for each part of each
template in turn, with an index into `strings` for each row. Templates that share a part share its array.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data import native
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.data.distinct import numbered, union
from ebmdsl.data.text import MARKS

_ATOM_BITS = 32
_FEW_ROWS = 256  # for so few, finding the parts that templates share takes longer than copying them
# For each template of a statement, its source text and its number of parts.
Signatures = Sequence[tuple[str, int]]


def _keys(prefixes: Array, atoms: Array) -> Array:
    """A key is negative, and so in no level, if its prefix or its atom is -1 for unknown."""
    return np.asarray(prefixes << _ATOM_BITS | atoms)


def _prefixes_and_atoms(keys: Array) -> tuple[Array, Array]:
    return keys >> _ATOM_BITS, keys & (1 << _ATOM_BITS) - 1


def _indices_in(level: Array, keys: Array) -> Array:
    """Each key's index in the level, or -1."""
    indices = np.searchsorted(level, keys)
    indices[(indices == len(level)) | (ops.gather(level, indices) != keys)] = -1
    return indices


def _renumbered(level: Array, new_prefixes: Array, new_atoms: Array) -> Array:
    """A level's keys in another vocabulary, given the number there of each prefix and of each atom."""
    prefixes, atoms = _prefixes_and_atoms(level)
    return _keys(new_prefixes[prefixes], new_atoms[atoms])


def _first_prefixes(part_count: int, new_atoms: Array) -> Array:
    """The `new_prefixes` of `_renumbered` for a template's first level."""
    return new_atoms if part_count > 1 else np.zeros(1, np.int64)


class _DataLevel(NamedTuple):
    """A level of the trie of some data alone. Its distinct keys are in order, each as a prefix and an atom."""

    prefixes: Array
    atoms: Array
    key_of_row: Array  # an index into those


class _DataTries:
    """Builds the templates' tries for some data. Levels are cached, since templates often begin with the same parts."""

    def __init__(self, atom_of_string: Array) -> None:
        self._atom_of_string = atom_of_string
        self._levels: dict[tuple[int, ...], _DataLevel] = {}

    def trie(self, parts: Sequence[Array]) -> list[_DataLevel]:
        """The levels of the template with these parts."""
        return [self._level(parts[:count]) for count in range(min(2, len(parts)), len(parts) + 1)]

    def _level(self, parts: Sequence[Array]) -> _DataLevel:
        if (identity := tuple(map(id, parts))) not in self._levels:
            self._levels[identity] = self._new_level(parts)
        return self._levels[identity]

    def _new_level(self, parts: Sequence[Array]) -> _DataLevel:
        if len(parts) == 1:
            atoms, key_of_row = numbered(self._atom_of_string.take(parts[0]))
            return _DataLevel(np.zeros_like(atoms), atoms, key_of_row)
        head, last = self._level(parts[:-1]), self._level(parts[-1:])
        # Pairs of indices lie closer together than keys, which makes them quicker to number.
        pairs, key_of_row = numbered(head.key_of_row * len(last.atoms) + last.key_of_row)
        in_head = pairs // max(len(last.atoms), 1)
        atoms = last.atoms.take(pairs - in_head * len(last.atoms))
        return _DataLevel(head.atoms.take(in_head) if len(parts) == 2 else in_head, atoms, key_of_row)


@dataclass(frozen=True)
class TemplateFeatures:
    """The vocabulary of one `features` statement. `a | b` is what `learn` would give for the data of both."""

    signatures: Signatures
    atoms: Sequence[str]  # the strings of the atoms after `MARKS`
    tries: Sequence[Sequence[Array]]  # [template][level]

    @staticmethod
    def learn(
        signatures: Signatures, strings: Sequence[str], parts: Sequence[Array]
    ) -> tuple["TemplateFeatures", FeatureRows]:
        """The features that occur in some data, and each row's features in their numbering."""
        is_used = np.arange(len(strings)) < len(MARKS)
        for part in _distinct_parts(parts)[0]:
            is_used[part] = True
        # Sorted, so that the numbering does not depend on how the data is ordered or cut into shards.
        order = sorted(np.flatnonzero(is_used)[len(MARKS) :].tolist(), key=strings.__getitem__)
        atom_of_string = np.arange(len(strings))
        atom_of_string[order] = np.arange(len(order)) + len(MARKS)
        in_data = list(map(_DataTries(atom_of_string).trie, _by_template(signatures, parts)))
        tries = [[_keys(level.prefixes, level.atoms) for level in trie] for trie in in_data]
        features = TemplateFeatures(signatures, [strings[n] for n in order], tries)
        return features, features._rows([(np.arange(len(last.atoms)), last.key_of_row) for *_, last in in_data])

    def encode(self, strings: Sequence[str], parts: Sequence[Array], strings_for_c: float) -> FeatureRows:
        """Each row's features, without the unknown ones.

        C looks them up if the rows and the vocabulary together have at least `strings_for_c`. The vocabulary counts
        from the second call on, since one small query does not repay its hash tables.
        """
        if native.is_used(len(parts[0]) * len(self.tries) + (len(self) if next(self._calls) else 0), strings_for_c):
            atoms, part_of = _atoms_by_part(self._atoms_of(strings).astype(np.int32), parts)
            return self._table.look_up(atoms, np.array(part_of, np.int64))
        data_tries, found = _DataTries(self._atoms_of(strings)), []
        for template, trie in zip(_by_template(self.signatures, parts), self.tries, strict=True):
            in_data, indices = data_tries.trie(template), None
            for data_level, level in zip(in_data, trie, strict=True):
                prefixes = data_level.prefixes if indices is None else indices.take(data_level.prefixes)
                indices = _indices_in(level, _keys(prefixes, data_level.atoms))
            assert indices is not None
            found.append((indices, in_data[-1].key_of_row))
        return self._rows(found)

    def __or__(self, other: "TemplateFeatures") -> "TemplateFeatures":
        tries: list[list[Array]] = []
        merged = TemplateFeatures(self.signatures, list(dict.fromkeys(sorted([*self.atoms, *other.atoms]))), tries)
        # Each of these lists has an item for `self` and one for `other`.
        new_atoms = [merged._atoms_of([*MARKS, *side.atoms]) for side in (self, other)]
        for (_, part_count), *both_tries in zip(self.signatures, self.tries, other.tries, strict=True):
            tries.append([])
            new_prefixes = [_first_prefixes(part_count, atoms) for atoms in new_atoms]
            for both_levels in zip(*both_tries, strict=True):
                keys = list(map(_renumbered, both_levels, new_prefixes, new_atoms))
                tries[-1].append(level := union(keys))
                new_prefixes = [np.searchsorted(level, side) for side in keys]
        return merged

    def for_templates(self, wanted: Signatures) -> "TemplateFeatures":
        """These features, for a statement with the `wanted` templates. A template that is new has none."""
        tries = dict(zip(self.signatures, self.tries, strict=True))
        empty = np.zeros(0, np.int64)
        return TemplateFeatures(wanted, self.atoms, [tries.get(each, [empty] * max(1, each[1] - 1)) for each in wanted])

    def numbers_of(self, other: "TemplateFeatures") -> Array:
        """The number here of each of the other's features, or -1. Templates are matched by their source text."""
        new_atoms, unmatched, found = self._atoms_of([*MARKS, *other.atoms]), dict(enumerate(self.signatures)), []
        for signature, other_trie in zip(other.signatures, other.tries, strict=True):
            template = next((number for number, candidate in unmatched.items() if candidate == signature), None)
            if template is None:
                found.append(np.full(len(other_trie[-1]), -1))
                continue
            del unmatched[template]  # a statement may list a template twice
            indices = _first_prefixes(signature[1], new_atoms)
            for level, other_level in zip(self.tries[template], other_trie, strict=True):
                indices = _indices_in(level, _renumbered(other_level, indices, new_atoms))
            found.append(self._feature_numbers(template, indices))
        return np.concatenate(found)

    @property
    def names(self) -> list[str]:
        """Each feature's name, such as "(pos[t-1], pos[t])=DT|NN"."""
        strings, names = [*MARKS, *self.atoms], []
        for (source, part_count), trie in zip(self.signatures, self.tries, strict=True):
            texts = [f"{string}|" for string in strings] if part_count > 1 else [""]  # of the prefixes
            for level in trie:
                prefixes, atoms = (half.tolist() for half in _prefixes_and_atoms(level))
                texts = [f"{texts[prefix]}{strings[atom]}|" for prefix, atom in zip(prefixes, atoms, strict=True)]
            names += [f"{source}={text[:-1]}" for text in texts]
        return names

    def __len__(self) -> int:
        return self._first_features[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {"signatures": self.signatures, "atoms": self.atoms, "tries": self.tries}  # the tables hold addresses

    @functools.cached_property
    def _first_features(self) -> list[int]:
        """The number of each template's first feature, and then the count of all."""
        return list(itertools.accumulate((len(trie[-1]) for trie in self.tries), initial=0))

    @functools.cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count()

    @functools.cached_property
    def _atom_numbers(self) -> dict[str, int]:
        return dict(zip(self.atoms, itertools.count(len(MARKS))))

    @functools.cached_property
    def _table(self) -> native.TemplateTable:
        return native.TemplateTable(self.tries, [part_count for _, part_count in self.signatures])

    def _atoms_of(self, strings: Sequence[str]) -> Array:
        """The atom of each of some strings that start with `MARKS`, or -1. A later "<start>" is ordinary text."""
        found = map(self._atom_numbers.get, strings[len(MARKS) :], itertools.repeat(-1))
        return np.fromiter(itertools.chain(range(len(MARKS)), found), np.int64, len(strings))

    def _feature_numbers(self, template: int, indices: Array) -> Array:
        """The features at these indices of the template's last level. -1 stays -1."""
        return np.where(indices < 0, -1, indices + self._first_features[template])

    def _rows(self, found: Sequence[tuple[Array, Array]]) -> FeatureRows:
        """The rows' features, from a pair of arrays for each template.

        The first has the index in the template's last level, or -1, of each distinct key in the data. The second says
        which of those keys each row has.
        """
        numbers = [self._feature_numbers(n, indices).astype(np.int32) for n, (indices, _) in enumerate(found)]
        ids = np.empty((len(found[0][1]), len(found)), np.int32)
        for template, (_, key_of_row) in enumerate(found):
            ids[:, template] = numbers[template].take(key_of_row)
        if all(features.min(initial=0) >= 0 for features in numbers):
            return FeatureRows(np.arange(len(ids) + 1) * len(found), ids.reshape(-1), None)
        is_known = ids >= 0
        return FeatureRows(ops.starts(np.count_nonzero(is_known, 1)), ids[is_known], None)


def _by_template(signatures: Signatures, parts: Sequence[Array]) -> list[Sequence[Array]]:
    starts = itertools.accumulate((part_count for _, part_count in signatures), initial=0)
    return [parts[start:stop] for start, stop in itertools.pairwise(starts)]


def _atoms_by_part(atom_of_string: Array, parts: Sequence[Array]) -> tuple[Array, Sequence[int]]:
    """The parts' atoms as [some parts, rows], and each part's place among those."""
    if len(parts[0]) <= _FEW_ROWS:
        return atom_of_string.take(np.concatenate(parts)).reshape(len(parts), len(parts[0])), range(len(parts))
    arrays, part_of = _distinct_parts(parts)
    atoms = np.empty((len(arrays), len(parts[0])), np.int32)
    for array, row in zip(arrays, atoms, strict=True):
        atom_of_string.take(array, out=row, mode="clip")  # the default mode would fill a buffer first
    return atoms, part_of


def _distinct_parts(parts: Sequence[Array]) -> tuple[list[Array], list[int]]:
    """The arrays among the parts, each once; and for each part, the index of its array."""
    arrays = dict(zip(identities := list(map(id, parts)), parts, strict=True))
    index_of = dict(zip(arrays, itertools.count()))
    return list(arrays.values()), list(map(index_of.__getitem__, identities))
