"""Data that stays in its files: which files it is in, and which process reads which chunks of them.

A *chunk* is some consecutive samples of one file, and a *share* is the chunks that one process reads. To *pack* a chunk
is to check its samples and store them as a `Dataset`, which a `Packer` does. A *doubt* is a warning that a mark such as
"?" was read as a missing label, though further training might have learned it as a label.
"""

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
from ebmdsl.data.packing import Packer
from ebmdsl.distributed.warning_filter import WarningFilter
from ebmdsl.errors import DataError, FileError, UsageError, counted, warn

# The usual size of a chunk, and the least for a file that readers share.
CHUNK_CHARACTERS, _MIN_CHUNK_CHARACTERS = 1 << 19, 1 << 12
# Files that are larger than this together are streamed without being asked.
MOST_BYTES_IN_MEMORY = 16 << 20
_USUAL_GZIP_GAIN = 5  # the assumed ratio of a .gz file's text to its size

Key = tuple[int, int]  # of a chunk: its file's number, and its own number in that file


class Packable(Protocol):
    """A run of whole samples that can make itself a `Dataset`: a chunk of a file, or data that is packed already."""

    def pack(self) -> Dataset:
        """Parse and check the samples."""


Share = Iterable[tuple[Key, Packable]]  # what one process reads, in order


def names_files(data: Any) -> bool:
    """Whether `data` is a path, or a list of paths, and not samples."""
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
            found = [file for file in _matches(f"{glob.escape(str(name))}/*") if format or suffix_of(file) in FORMATS]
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
        return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]

    found = filter(os.path.isfile, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(sorted(str(Path(name)) for name in found), key=order)


def _size(path: str) -> int:
    """The file's size in bytes, estimated if it is compressed; 0 for a pipe, or a file that only workers can see."""
    try:
        return Path(path).stat().st_size * (_USUAL_GZIP_GAIN if path.lower().endswith(".gz") else 1)
    except OSError:
        return 0


@dataclass(frozen=True)
class _Portion:
    """Every `step`-th chunk of a file, from the `first`."""

    number: int  # of the file, among all the paths
    path: str
    size: int | None  # of a chunk, in characters; None for the whole file
    first: int = 0
    step: int = 1


@dataclass(frozen=True)
class _Files:
    """One reader's share of some files. A loop over it reads their chunks."""

    portions: Sequence[_Portion]
    packer: Packer
    reading: Reading

    def __iter__(self) -> Iterator[tuple[Key, FileChunk]]:
        for portion in self.portions:
            for number, chunk in enumerate(read_chunks(portion.path, self.packer, self.reading, portion.size)):
                if number % portion.step == portion.first:
                    yield (portion.number, number), chunk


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
        """How messages name this data."""
        more = len(self.paths) - 1
        return Origin(self.paths[0] + (f" and {counted(more, 'more file')}" if more else ""))

    def joined_if_small(self) -> "Shards | Dataset":
        """One `Dataset` if the files are small and the user has set no `keep`; otherwise these shards."""
        return self.joined() if self.keep is None and sum(map(_size, self.paths)) <= MOST_BYTES_IN_MEMORY else self

    def for_packer(self, packer: Packer) -> "Shards":
        """The same files for the model of this packer, which need not be the one that first named them."""
        taken = dataclasses.replace(self.packer, schema=packer.schema, dtype=packer.dtype, learned=packer.learned)
        return dataclasses.replace(self, packer=taken)

    def with_doubt_handler(self, on_doubt: Callable[[str], None]) -> "Shards":
        """`on_doubt` gets a warning for each mark of a missing label that further training could take for a label."""
        return dataclasses.replace(self, packer=dataclasses.replace(self.packer, on_doubt=on_doubt))

    def format_of(self, path: str) -> str:
        """The name of the format in which one of the files is read."""
        return format_of(path, self.reading, self.packer.schema)

    def weighted(self, weights: Any) -> "Shards":
        """The same files with weights for the samples: numbers, their name in the data, or None for no change."""
        if isinstance(weights, str):
            return dataclasses.replace(self, packer=dataclasses.replace(self.packer, weights=weights), weights=None)
        return self if weights is None else dataclasses.replace(self, weights=weights)

    def weights_for(self, count: int) -> Array | None:
        """The weights that were given as numbers, if any, checked to suit `count` samples."""
        samples = Dataset((), {}, {}, np.arange(count), Origin())
        return None if self.weights is None else samples.weighted(self.weights).weights

    def __iter__(self) -> Iterator[Dataset]:
        done = 0
        weights = None if self.weights is None else self.weights_for(len(np.atleast_1d(self.weights)))
        for dataset in WarningFilter().filter_while(self.datasets(CHUNK_CHARACTERS)):
            done += len(dataset)
            if len(dataset) and (weights is None or done <= len(weights)):
                yield dataset if weights is None else dataset.weighted(weights[done - len(dataset) : done])
        # This raises an error unless there were as many weights as samples.
        self.weights_for(done)

    def joined(self) -> Dataset:
        """Read all the files into one `Dataset`."""
        doubts: list[str] = []
        parts = list(WarningFilter().filter_while(self.with_doubt_handler(doubts.append).datasets(None)))
        from ebmdsl.data.joining import Origins, join  # which predicting a chunk at a time never needs

        origins, firsts = Origins(self.origin.file), np.cumsum([0, *map(len, parts)]).tolist()
        dataset = join(list(map(origins.adopt, parts, firsts))) if len(parts) > 1 else parts[0]
        dataset.doubts = tuple(doubts)
        return dataset if self.weights is None else dataset.weighted(self.weights)

    def datasets(self, size: int | None) -> Iterator[Dataset]:
        """A `Dataset` for each chunk of about `size` characters, or for each file if that is None.

        Weights that were given as numbers are left out.
        """
        portions = [_Portion(number, path, size) for number, path in enumerate(self.paths)]
        return (packed(chunk) for _, chunk in _Files(portions, self.packer, self.reading))

    def shares(self, count: int, are_remote: bool = False) -> list[Share]:
        """Divide the files among up to `count` readers, with absolute paths if those `are_remote`.

        Each reader takes whole files, but all take turns at the chunks of a very large one.
        """
        sizes = [max(_size(path), 1) for path in self.paths]
        partitions: list[list[_Portion]] = [[] for _ in range(count)]
        loads, fair = [0] * count, sum(sizes) / count
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            path = str(Path(self.paths[number]).absolute()) if are_remote else self.paths[number]
            if sizes[number] > max(1.5 * fair, _MIN_CHUNK_CHARACTERS) and self.format_of(path) != "npz":
                size = min(max(sizes[number] // (4 * count), _MIN_CHUNK_CHARACTERS), CHUNK_CHARACTERS)
                for first, partition in enumerate(partitions):
                    partition.append(_Portion(number, path, size, first, count))
            else:
                partitions[lightest := loads.index(min(loads))].append(_Portion(number, path, CHUNK_CHARACTERS))
                loads[lightest] += sizes[number]
        return [
            _Files(sorted(portions, key=lambda portion: portion.number), self.packer, self.reading)
            for portions in partitions
            if portions
        ]


@dataclass(frozen=True)
class _Packed:
    """A dataset in memory, as a `Packable` chunk."""

    dataset: Dataset

    def pack(self) -> Dataset:
        return self.dataset


def for_training(data: Shards | Dataset) -> Shards | Dataset:
    """The data, with its doubts issued as warnings: now if it has been read, and otherwise as it is read."""
    if isinstance(data, Shards):
        return data.with_doubt_handler(warn)
    warning_filter = WarningFilter()
    warning_filter.show(data.doubts)
    warning_filter.summarise()
    return data


def shares_of(data: Shards | Dataset, count: int, are_remote: bool) -> list[Share]:
    """Divide files, or a dataset in memory, among up to `count` readers."""
    if isinstance(data, Shards):
        return data.shares(count, are_remote)
    count = max(1, min(count, len(data)))
    cuts = [len(data) * number // count for number in range(count + 1)]
    return [[((0, n), _Packed(data[cuts[n] : cuts[n + 1]] if count > 1 else data))] for n in range(count)]


def packed(chunk: Packable) -> Dataset:
    """The chunk as a `Dataset`. Raises DataError if it lacks the weights that were asked for by name."""
    dataset = chunk.pack()
    if (
        isinstance(chunk, FileChunk)
        and (name := chunk.start.packer.weights)
        and len(dataset)
        and dataset.weights is None
    ):
        raise DataError(f"{dataset.origin.prefix}there is no '{name}' for the weights; give a list, or --weights @FILE")
    return dataset
