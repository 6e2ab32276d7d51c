"""Which files some data is in, and who reads which part of them."""

import dataclasses
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.formats.by_suffix import FORMATS, format_of, read_chunks, suffix_of
from ebmdsl.data.formats.chunk import FileChunk
from ebmdsl.data.formats.reading import Reading
from ebmdsl.data.joining import Origins, join
from ebmdsl.data.packing import Packer
from ebmdsl.distributed.repeats import Repeats
from ebmdsl.errors import DataError, FileError, UsageError, warn

PIECE_CHARACTERS, _LEAST_PIECE_CHARACTERS = 1 << 19, 1 << 12
# Files that are larger than this together are streamed without being asked.
MOST_BYTES_IN_MEMORY = 16 << 20
_USUAL_GZIP_GAIN = 5

Key = tuple[int, int]  # of a piece: its file's number, and its own number in that file


class Packable(Protocol):
    def pack(self) -> Dataset: ...


Share = Iterable[tuple[Key, Packable]]  # what one process reads, in order


def names_files(data: Any) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def expand(names: files.PathLike | Sequence[files.PathLike], format: str | None = None) -> list[str]:
    """The files behind paths, patterns and folders. Any `format` makes all the files in a folder count."""
    if not names_files(names):
        raise UsageError(
            f"expected a file, a folder, a pattern such as 'train/*.txt', or a list of those; not {names!r:.60}"
        )
    paths = []
    for name in [names] if isinstance(names, str | os.PathLike) else names:
        path = files.as_path(name)
        if os.path.isdir(path):  # noqa: PTH112 (this one never raises)
            found = [own for own in _matches(f"{glob.escape(str(name))}/*") if format or suffix_of(own) in FORMATS]
            lack = f"this folder has no data file, whose name would end in {', '.join(FORMATS)}"
        elif re.search(r"[*?[]", str(name)) and not os.path.lexists(path):
            found, lack = _matches(os.fspath(name)), "no file matches this pattern"
        else:
            found, lack = [os.fspath(name)], ""
        if not found:
            raise FileError(f"{name}: {lack}")
        paths += found
    return paths


def files_behind(*data: Any) -> list[str]:
    """The files that some data is read from, or came from; none for samples that were made in memory."""
    paths: list[str] = []
    for given in data:
        if isinstance(given, Shards):
            paths += given.paths
        elif isinstance(given, Dataset):
            paths += filter(None, [given.origin.file])
        elif names_files(given):
            paths += expand(given)
    return paths


def _matches(pattern: str) -> list[str]:
    """Sorted with numbers by their value, so that part-2 comes before part-10."""

    def order(name: str) -> list[Any]:
        return [int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", name))]

    found = filter(os.path.isfile, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(sorted(str(Path(own)) for own in found), key=order)


def _size(path: str) -> int:
    """A guess at it unpacked. A pipe has none, and neither has a file that only the workers can see."""
    try:
        return Path(path).stat().st_size * (_USUAL_GZIP_GAIN if path.lower().endswith(".gz") else 1)
    except OSError:
        return 0


@dataclass(frozen=True)
class _Portion:
    """Every `step`-th piece of a file, from the `first`."""

    number: int
    path: str
    size: int | None
    first: int = 0
    step: int = 1


@dataclass(frozen=True)
class _Files:
    portions: Sequence[_Portion]
    packer: Packer
    reading: Reading

    def __iter__(self) -> Iterator[tuple[Key, FileChunk]]:
        for own in self.portions:
            for number, piece in enumerate(read_chunks(own.path, self.packer, self.reading, own.size)):
                if number % own.step == own.first:
                    yield (own.number, number), piece


@dataclass(frozen=True, eq=False, repr=False)
class Shards:
    """Data that stays in its files. `Model.stream` makes one; a loop over it gives a `Dataset` at a time."""

    paths: Sequence[str]
    packer: Packer
    reading: Reading
    weights: Any = None  # a number for each sample; the packer knows their name, if they are in the data
    keep: float | None = None  # the megabytes of packed data that may stay in a process's memory

    def __post_init__(self) -> None:
        if self.keep is not None and not (isinstance(self.keep, int | float) and self.keep >= 0):
            raise UsageError(f"keep is a number of megabytes, 0 or more; not {self.keep!r}")
        for path in self.paths:
            self.reading.require_fit(path, self.format_of(path))

    def __repr__(self) -> str:
        return f"<Shards of {self.origin.file}>"

    @property
    def origin(self) -> Origin:
        more = len(self.paths) - 1
        return Origin(self.paths[0] + (f" and {more} more file{'s' * (more > 1)}" if more else ""))

    def or_joined(self) -> "Shards | Dataset":
        """In memory, if they are small and the user has set no limit."""
        return self.joined() if self.keep is None and sum(map(_size, self.paths)) <= MOST_BYTES_IN_MEMORY else self

    def read_by(self, packer: Packer) -> "Shards":
        """For the model of this packer, which need not be the one that named them."""
        taken = dataclasses.replace(self.packer, schema=packer.schema, dtype=packer.dtype, learned=packer.learned)
        return dataclasses.replace(self, packer=taken)

    def telling(self, on_doubt: Callable[[str], None]) -> "Shards":
        """`on_doubt` gets a warning for each mark of a missing label that further training could take for a label."""
        return dataclasses.replace(self, packer=dataclasses.replace(self.packer, on_doubt=on_doubt))

    def format_of(self, path: str) -> str:
        return format_of(path, self.reading, self.packer.schema)

    def weighted(self, weights: Any) -> "Shards":
        if isinstance(weights, str):
            return dataclasses.replace(self, packer=dataclasses.replace(self.packer, weights=weights), weights=None)
        return self if weights is None else dataclasses.replace(self, weights=weights)

    def weights_for(self, count: int) -> Array | None:
        """Those that were given as numbers, checked."""
        samples = Dataset((), {}, {}, np.arange(count), Origin())
        return None if self.weights is None else samples.weighted(self.weights).weights

    def __iter__(self) -> Iterator[Dataset]:
        done = 0
        weights = None if self.weights is None else self.weights_for(len(np.atleast_1d(self.weights)))
        for dataset in Repeats().through(self.datasets(PIECE_CHARACTERS)):
            done += len(dataset)
            if len(dataset) and (weights is None or done <= len(weights)):
                yield dataset if weights is None else dataset.weighted(weights[done - len(dataset) : done])
        self.weights_for(done)

    def joined(self) -> Dataset:
        doubts: list[str] = []
        parts = list(Repeats().through(self.telling(doubts.append).datasets(None)))
        origins, firsts = Origins(self.origin.file), np.cumsum([0, *map(len, parts)]).tolist()
        dataset = join(list(map(origins.adopt, parts, firsts))) if len(parts) > 1 else parts[0]
        dataset.doubts = tuple(doubts)
        return dataset if self.weights is None else dataset.weighted(self.weights)

    def datasets(self, size: int | None) -> Iterator[Dataset]:
        """A `Dataset` for each chunk of about `size` characters, or for each file if that is None.

        Weights that were given as numbers are left out.
        """
        portions = [_Portion(number, path, size) for number, path in enumerate(self.paths)]
        return (packed(piece) for _, piece in _Files(portions, self.packer, self.reading))

    def shares(self, count: int, are_remote: bool = False) -> list[Share]:
        """For up to `count` readers. Each takes whole files, but all take turns at the pieces of a very large one."""
        sizes = [max(_size(path), 1) for path in self.paths]
        hands: list[list[_Portion]] = [[] for _ in range(count)]
        loads, fair = [0] * count, sum(sizes) / count
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            path = str(Path(self.paths[number]).absolute()) if are_remote else self.paths[number]
            if sizes[number] > max(1.5 * fair, _LEAST_PIECE_CHARACTERS) and self.format_of(path) != "npz":
                size = min(max(sizes[number] // (4 * count), _LEAST_PIECE_CHARACTERS), PIECE_CHARACTERS)
                for first, hand in enumerate(hands):
                    hand.append(_Portion(number, path, size, first, count))
            else:
                hands[lightest := loads.index(min(loads))].append(_Portion(number, path, PIECE_CHARACTERS))
                loads[lightest] += sizes[number]
        return [_Files(sorted(own, key=lambda part: part.number), self.packer, self.reading) for own in hands if own]


@dataclass(frozen=True)
class _Packed:
    dataset: Dataset

    def pack(self) -> Dataset:
        return self.dataset


def for_training(data: Shards | Dataset) -> Shards | Dataset:
    """Warns of marks that may be new labels: now if the data has been read, and otherwise as it is read."""
    if isinstance(data, Shards):
        return data.telling(warn)
    repeats = Repeats()
    repeats.show(data.doubts)
    repeats.sum_up()
    return data


def shares_of(data: Shards | Dataset, count: int, are_remote: bool) -> list[Share]:
    if isinstance(data, Shards):
        return data.shares(count, are_remote)
    count = max(1, min(count, len(data)))
    cuts = [len(data) * number // count for number in range(count + 1)]
    return [[((0, n), _Packed(data[cuts[n] : cuts[n + 1]] if count > 1 else data))] for n in range(count)]


def packed(piece: Packable) -> Dataset:
    dataset = piece.pack()
    if (
        isinstance(piece, FileChunk)
        and (name := piece.start.packer.weights)
        and len(dataset)
        and dataset.weights is None
    ):
        raise DataError(f"{dataset.origin.prefix}there is no '{name}' for the weights; give a list, or --weights @FILE")
    return dataset
