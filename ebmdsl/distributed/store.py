"""The shards that one process holds. Each is parsed once, and then lives packed in a spill.

A *shelf* is a list of prepared shards: those of a corpus, or one for each minibatch. Samples are numbered straight
through all the data, so a number means the same to every store.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, FeatureRows
from ebmdsl.data.digest import digest_of_samples
from ebmdsl.data.encoding import encode, labels_in
from ebmdsl.data.joining import Origins, join
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.distributed.features import Features, merged_features
from ebmdsl.distributed.shards import Key, Packable, Share, packed
from ebmdsl.distributed.spill import Slot, Spill
from ebmdsl.errors import DataError
from ebmdsl.learn.corpus import Job
from ebmdsl.program.schema import Field, Label
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.blocking import split_into_blocks, step_blocks
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.prepared import Census, Prepared
from ebmdsl.runtime.sparse import FeatureMatrix

Result = TypeVar("Result")

USUAL_KEEP_MEGABYTES = 256
# Small pieces are joined until a shard has this much, as it was read, for each thread.
SHARD_BYTES = 1 << 21
# A shard in use takes about this many times its packed size; and a block, this much in Python's objects.
_GROWTH_IN_USE, _BLOCK_OVERHEAD = 3, 1 << 14
_SHARDS_A_BUCKET = 4
_MOST_LABELS_MET = 1 << 20
_PARCEL_BYTES = 1 << 22


@dataclass(slots=True)
class _Entry:
    slot: Slot  # of its encoded data, and its outputs as they were read
    cuts: list[int] | None = None  # between its blocks
    pattern: Batch | None = None  # theirs, with no samples
    products: Slot | None = None  # what its blocks worked out for their features
    kept: Prepared | None = None


@dataclass(frozen=True)
class _Shelf:
    batch: Batch  # with no samples
    entries: Sequence[_Entry | None]
    is_for_steps: bool = False


class Store:
    def __init__(self, engine: Engine, share: Share, keep: float | None) -> None:
        self.engine, self._share = engine, share
        self._room = (USUAL_KEEP_MEGABYTES if keep is None else keep) * 2**20
        self._pieces: dict[Key, tuple[Slot, int]] = {}
        self._shelves: dict[int, _Shelf] = {}
        self._results: list[tuple[Key, Slot]] = []

    @functools.cached_property
    def _spill(self) -> Spill:
        return Spill((Origins, Field, FeatureMatrix))

    def close(self) -> None:
        if "_spill" in vars(self):
            self._spill.close()

    def answer(self, work: Callable[[Packable], Any]) -> None:
        """Keeps what `work` makes of each piece, for `parcel`."""
        self._results = [(key, self._spill.put(work(piece))) for key, piece in self._share]

    def parcel(self, first: int) -> list[tuple[Key, Any]]:
        """The results from the `first` on, as many as travel well; none when there are no more."""
        parcel, size = [], 0
        for number in range(first, len(self._results)):
            key, slot = self._results[number]
            parcel.append((key, self._spill.get(slot)))
            if (size := size + slot.size) >= _PARCEL_BYTES:
                break
        return parcel

    def read(self) -> dict[Key, int]:
        """Each piece's number of samples."""
        for key, piece in self._share:
            if len(dataset := packed(piece)):
                self._pieces[key] = self._spill.put(dataset), len(dataset)
        return {key: count for key, (_, count) in self._pieces.items()}

    def number(self, name: str | None, spans: Mapping[Key, range], weights: Array | None) -> None:
        """Gives each piece its numbers and weights."""
        self._origins = Origins(name)
        self._raw: list[tuple[Slot, Dataset]] = []
        for key, (slot, count) in self._pieces.items():
            if len(span := spans.get(key, range(0))) != count:
                raise DataError(f"{self._origins.prefix}the data has changed since the run began")
            dataset = self._origins.adopt(self._spill.get(slot, briefly=True), span.start)
            own = dataset.weights if weights is None else weights[span.start : span.stop]
            dataset = dataclasses.replace(dataset, weights=None if own is None else own.copy())
            self._raw.append((slot, dataclasses.replace(dataset, columns={}, sizes={}, _starts={})))

    def digest(self, is_chosen: Array, dtype: np.dtype[Any]) -> int:
        places = np.cumsum(is_chosen) - 1
        return sum(digest_of_samples(dataset, places[dataset.numbers], dtype) for dataset in self._shards(is_chosen))

    def where(self, number: int) -> str | None:
        is_here = any(own.numbers[0] <= number <= own.numbers[-1] for _, own in self._raw)
        return self._origins.of(number) if is_here else None

    def _shards(self, is_chosen: Array) -> Iterator[Dataset]:
        """As they were read."""
        held: list[Dataset] = []
        size, threads = 0, self.engine.threads
        for slot, frame in self._raw:
            if len(places := np.flatnonzero(is_chosen[frame.numbers])):
                stored = self._spill.get(slot)
                dataset = dataclasses.replace(frame, columns=stored.columns, sizes=stored.sizes, _starts={})
                held.append(dataset if len(places) == len(dataset) else dataset[places])
                size += slot.size * len(places) // len(dataset)
            if size >= SHARD_BYTES * threads and sum(map(len, held)) >= threads:
                yield join(held)
                held, size = [], 0
        if held:
            yield join(held)

    def labels(self, is_chosen: Array) -> set[tuple[Any, Label]]:
        return functools.reduce(set.union, map(labels_in, self._shards(is_chosen)), set())

    def features(self, is_chosen: Array, labels: dict[str, Sequence[Label]]) -> Features | None:
        program = self.engine.program

        def learned(dataset: Dataset) -> Features:
            encode(program, self.engine.batch(dataset, vocabulary := Vocabulary(program.schema, labels)))
            return vocabulary.features

        return merged_features(program, map(learned, self._shards(is_chosen)))

    def prepare(self, shelf: int, is_chosen: Array, labels: dict[str, Sequence[Label]], features: Features) -> Census:
        program, census, entries = self.engine.program, Census(), []
        nothing = Dataset((), {}, {}, np.arange(0), self._origins)
        common = self.engine.batch(nothing, Vocabulary(program.schema, labels, features, is_learned=True))
        met: dict[str, list[Array]] = {}
        thinning = 1 + len(is_chosen) // _MOST_LABELS_MET
        for dataset in self._shards(is_chosen):
            batch = encode(program, dataclasses.replace(common, data=dataset))
            outputs = {field.name: dataset.columns[field.name] for field in program.schema.with_role("output")}
            census += Prepared(outputs, batch, []).census
            entries.append(_Entry(self._spill.put((batch.data, outputs))))
            for name, own in batch.labels_met.items():
                met.setdefault(name, []).append(own[::thinning].copy())
        labels_met = {name: np.concatenate(parts) for name, parts in met.items()}
        self._shelves[shelf] = _Shelf(dataclasses.replace(common, labels_met=labels_met), entries)
        return census

    def deal(self, shelf: int, source: int, order: Array, starts: Array) -> None:
        """Group g has the samples `order[starts[g]:starts[g + 1]]`. They are sorted by way of buckets."""
        shards = [entry for entry in self._shelves[source].entries if entry]
        ranks = np.full(order.max() + 2, -1)
        ranks[order] = np.arange(len(order))
        group_count = len(starts) - 1
        firsts = np.unique(np.linspace(0, group_count, 2 + len(shards) // _SHARDS_A_BUCKET).astype(np.int64))

        def cut(dataset: Dataset, bounds: Array) -> Iterator[Dataset | None]:
            own = ranks.take(dataset.numbers, mode="clip")
            places = np.argsort(own)
            for start, stop in itertools.pairwise(np.searchsorted(own[places], bounds).tolist()):
                yield dataset[places[start:stop]] if stop > start else None

        interim, entries = Spill((Origins, Field)), list[_Entry | None]()
        buckets: list[list[Slot]] = [[] for _ in firsts[1:]]
        for entry in shards:
            dataset, _ = self._spill.get(entry.slot, briefly=True)
            for bucket, part in zip(buckets, cut(dataset, starts[firsts]), strict=True):
                bucket += [interim.put(part)] if part else []
        for bucket, (first, last) in zip(buckets, itertools.pairwise(firsts), strict=True):
            parts = cut(join(list(map(interim.get, bucket))), starts[first : last + 1]) if bucket else ()
            entries += [_Entry(self._spill.put((part, {}))) if part else None for part in parts]
            entries += [None] * (last - len(entries))
        interim.close()
        self._shelves[shelf] = _Shelf(self._shelves[source].batch, entries, is_for_steps=True)

    def ask(self, shelf: int, only: int | None, job: Job[Result]) -> Result:
        """Of a whole shelf, or of `only` one shard on it."""
        own = self._shelves[shelf]
        entries = own.entries if only is None else [own.entries[only]]
        return job(self._taken_out(own, filter(None, entries)), self.engine.threads)

    def _taken_out(self, shelf: _Shelf, entries: Iterable[_Entry]) -> Iterator[Prepared]:
        for entry in entries:
            if entry.kept:
                yield entry.kept
                continue
            cost = _GROWTH_IN_USE * entry.slot.size + _BLOCK_OVERHEAD
            shard = self._load(shelf, entry, briefly=cost > self._room)
            if cost <= self._room:
                entry.kept, self._room = shard, self._room - cost
            known = _contents(caches := _products(shard.blocks))
            yield shard
            if not entry.kept and not all(map(operator.is_, [*known, None], [*_contents(caches), None])):
                entry.products = self._spill.put(caches)

    def _load(self, shelf: _Shelf, entry: _Entry, briefly: bool) -> Prepared:
        data, outputs = self._spill.get(entry.slot, briefly)
        plan, batch = self.engine.plan, dataclasses.replace(shelf.batch, data=data)
        if entry.cuts is None or entry.pattern is None:
            blocks = (step_blocks if shelf.is_for_steps else split_into_blocks)(plan, batch, self.engine.threads)
            entry.cuts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
            entry.pattern = dataclasses.replace(blocks[0].batch, data=shelf.batch.data)
        else:
            spans = list(itertools.pairwise(entry.cuts))
            parts = [data[slice(*span)] for span in spans] if len(spans) > 1 else [data]
            blocks = [Block(plan, dataclasses.replace(entry.pattern, data=part)) for part in parts]
        if entry.products and len(stored := self._spill.get(entry.products, briefly)) == len(blocks):
            for own, known in zip(_products(blocks), stored, strict=True):
                for cache, products in zip(own, known, strict=True):
                    cache.update(products)
        return Prepared(outputs, batch, blocks)


def _products(blocks: Sequence[Block]) -> list[list[dict[Any, Any]]]:
    """For each block, the cache of each set of features. To fill one takes longer than a pass of training."""
    columns = (block.batch.data.columns.values() for block in blocks)
    return [[column.products for column in own if isinstance(column, FeatureRows)] for own in columns]


def _contents(caches: list[list[dict[Any, Any]]]) -> list[Any]:
    return [product for own in caches for cache in own for product in cache.values()]
