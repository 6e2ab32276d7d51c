"""The shards of training data that one process holds. Each is parsed once, and then lives packed in a `Spill`.

A store has several lists of prepared shards, each under an id: those of a corpus, or one shard for each minibatch.
Samples are numbered straight through all the data, so a number means the same to every store.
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
# Small chunks are joined until a shard has this much, as it was read, for each thread.
SHARD_BYTES = 1 << 21
# A shard in use takes about this many times its packed size; and a block, this much in Python's objects.
_GROWTH_IN_USE, _BLOCK_OVERHEAD = 3, 1 << 14
_SHARDS_A_BUCKET = 4
_MOST_LABELS_MET = 1 << 20
_RESULT_BATCH_BYTES = 1 << 22


@dataclass(slots=True)
class _StoredShard:
    slot: Slot  # of its encoded data, and its outputs as they were read
    cuts: list[int] | None = None  # the samples at which its blocks start, and its end
    empty_batch: Batch | None = None  # that of its blocks, with no samples
    products: Slot | None = None  # of its blocks' cached sparse products
    cached: Prepared | None = None  # the shard itself, if it stays in memory


@dataclass(frozen=True)
class _ShardList:
    batch: Batch  # with no samples
    entries: Sequence[_StoredShard | None]
    is_for_steps: bool = False


class Store:
    """One process's share of the data. Up to `keep` megabytes of prepared shards stay in memory.

    `is_chosen`, in its methods, is a mask over the samples of all stores.
    """

    def __init__(self, engine: Engine, share: Share, keep: float | None) -> None:
        self.engine, self._share = engine, share
        self._free_bytes = (USUAL_KEEP_MEGABYTES if keep is None else keep) * 2**20
        self._chunks: dict[Key, tuple[Slot, int]] = {}
        self._lists: dict[int, _ShardList] = {}
        self._results: list[tuple[Key, Slot]] = []

    @functools.cached_property
    def _spill(self) -> Spill:
        return Spill((Origins, Field, FeatureMatrix))

    def close(self) -> None:
        """Delete the temporary file."""
        if "_spill" in vars(self):
            self._spill.close()

    def map_chunks(self, work: Callable[[Packable], Any]) -> None:
        """Run `work` on each chunk, and put the results aside for `fetch_results`."""
        self._results = [(key, self._spill.put(work(chunk))) for key, chunk in self._share]

    def fetch_results(self, first: int) -> list[tuple[Key, Any]]:
        """The results of `map_chunks` from the `first` on, a few megabytes at a time; none when there are no more."""
        results, size = [], 0
        for number in range(first, len(self._results)):
            key, slot = self._results[number]
            results.append((key, self._spill.get(slot)))
            if (size := size + slot.size) >= _RESULT_BATCH_BYTES:
                break
        return results

    def read_chunks(self) -> dict[Key, int]:
        """Parse and spill every chunk, and return each one's number of samples."""
        for key, chunk in self._share:
            if len(dataset := packed(chunk)):
                self._chunks[key] = self._spill.put(dataset), len(dataset)
        return {key: count for key, (_, count) in self._chunks.items()}

    def number_samples(self, name: str | None, spans: Mapping[Key, range], weights: Array | None) -> None:
        """Give each chunk's samples their numbers, from `spans`, and their weights. Messages call the data `name`."""
        self._origins = Origins(name)
        self._raw: list[tuple[Slot, Dataset]] = []  # each chunk's slot, and its numbers and weights with no columns
        for key, (slot, count) in self._chunks.items():
            if len(span := spans.get(key, range(0))) != count:
                raise DataError(f"{self._origins.prefix}the data has changed since the run began")
            dataset = self._origins.adopt(self._spill.get(slot, briefly=True), span.start)
            chunk_weights = dataset.weights if weights is None else weights[span.start : span.stop]
            dataset = dataclasses.replace(dataset, weights=None if chunk_weights is None else chunk_weights.copy())
            self._raw.append((slot, dataset.resized({}, {})))

    def digest(self, is_chosen: Array, dtype: np.dtype[Any]) -> int:
        """This store's part of the chosen samples' checksum. The parts of all stores add up."""
        indices = np.cumsum(is_chosen) - 1
        return sum(digest_of_samples(dataset, indices[dataset.numbers], dtype) for dataset in self._shards(is_chosen))

    def where(self, number: int) -> str | None:
        """A sample's file and line, for a message; None if another store has it."""
        is_here = any(header.numbers[0] <= number <= header.numbers[-1] for _, header in self._raw)
        return self._origins.of(number) if is_here else None

    def _shards(self, is_chosen: Array) -> Iterator[Dataset]:
        """The chosen samples as they were read, with small chunks joined into shards."""
        held: list[Dataset] = []
        size, threads = 0, self.engine.threads
        for slot, header in self._raw:
            if len(indices := np.flatnonzero(is_chosen[header.numbers])):
                stored = self._spill.get(slot)
                dataset = header.resized(stored.columns, stored.sizes)
                held.append(dataset if len(indices) == len(dataset) else dataset[indices])
                size += slot.size * len(indices) // len(dataset)
            if size >= SHARD_BYTES * threads and sum(map(len, held)) >= threads:
                yield join(held)
                held, size = [], 0
        if held:
            yield join(held)

    def labels(self, is_chosen: Array) -> set[tuple[Any, Label]]:
        """The labels in the chosen samples, each with its domain."""
        return functools.reduce(set.union, map(labels_in, self._shards(is_chosen)), set())

    def features(self, is_chosen: Array, labels: dict[str, Sequence[Label]]) -> Features | None:
        """The features that the chosen samples have; None if this store holds none of them."""
        program = self.engine.program

        def learned(dataset: Dataset) -> Features:
            encode(program, self.engine.batch(dataset, vocabulary := Vocabulary(program.schema, labels)))
            return vocabulary.features

        return merged_features(program, map(learned, self._shards(is_chosen)))

    def prepare(self, list_id: int, is_chosen: Array, labels: dict[str, Sequence[Label]], features: Features) -> Census:
        """Encode the chosen samples with this vocabulary, as the list `list_id`, and return their census."""
        program, census, entries = self.engine.program, Census(), []
        no_samples = Dataset((), {}, {}, np.arange(0), self._origins)
        common = self.engine.batch(no_samples, Vocabulary(program.schema, labels, features, is_learned=True))
        met: dict[str, list[Array]] = {}
        thinning = 1 + len(is_chosen) // _MOST_LABELS_MET
        for dataset in self._shards(is_chosen):
            batch = encode(program, dataclasses.replace(common, data=dataset))
            outputs = {field.name: dataset.columns[field.name] for field in program.schema.with_role("output")}
            census += Prepared(outputs, batch, []).census
            entries.append(_StoredShard(self._spill.put((batch.data, outputs))))
            for name, shard_labels in batch.labels_met.items():
                met.setdefault(name, []).append(shard_labels[::thinning].copy())
        labels_met = {name: np.concatenate(parts) for name, parts in met.items()}
        self._lists[list_id] = _ShardList(dataclasses.replace(common, labels_met=labels_met), entries)
        return census

    def make_subsets(self, list_id: int, source: int, order: Array, starts: Array) -> None:
        """Make the list `list_id` by regrouping the samples of the list `source`.

        Its shard g has the samples `order[starts[g]:starts[g + 1]]`. This is an external bucket sort, so that only a
        few shards are in memory at once.
        """
        shards = [entry for entry in self._lists[source].entries if entry]
        ranks = np.full(order.max() + 2, -1)
        ranks[order] = np.arange(len(order))
        group_count = len(starts) - 1
        firsts = np.unique(np.linspace(0, group_count, 2 + len(shards) // _SHARDS_A_BUCKET).astype(np.int64))

        def cut(dataset: Dataset, bounds: Array) -> Iterator[Dataset | None]:
            sample_ranks = ranks.take(dataset.numbers, mode="clip")
            indices = np.argsort(sample_ranks)
            for start, stop in itertools.pairwise(np.searchsorted(sample_ranks[indices], bounds).tolist()):
                yield dataset[indices[start:stop]] if stop > start else None

        interim, entries = Spill((Origins, Field)), list[_StoredShard | None]()
        buckets: list[list[Slot]] = [[] for _ in firsts[1:]]
        for entry in shards:
            dataset, _ = self._spill.get(entry.slot, briefly=True)
            for bucket, part in zip(buckets, cut(dataset, starts[firsts]), strict=True):
                bucket += [interim.put(part)] if part else []
        for bucket, (first, last) in zip(buckets, itertools.pairwise(firsts), strict=True):
            parts = cut(join(list(map(interim.get, bucket))), starts[first : last + 1]) if bucket else ()
            entries += [_StoredShard(self._spill.put((part, {}))) if part else None for part in parts]
            entries += [None] * (last - len(entries))
        interim.close()
        self._lists[list_id] = _ShardList(self._lists[source].batch, entries, is_for_steps=True)

    def run_job(self, list_id: int, only: int | None, job: Job[Result]) -> Result:
        """Run the job on a list's shards, or on `only` one of them."""
        shards = self._lists[list_id]
        entries = shards.entries if only is None else [shards.entries[only]]
        return job(self._loaded(shards, filter(None, entries)), self.engine.threads)

    def _loaded(self, shard_list: _ShardList, entries: Iterable[_StoredShard]) -> Iterator[Prepared]:
        """Each shard in turn, from memory or from the spill. Sparse products that a job has added are spilled too."""
        for entry in entries:
            if entry.cached:
                yield entry.cached
                continue
            cost = _GROWTH_IN_USE * entry.slot.size + _BLOCK_OVERHEAD
            shard = self._load(shard_list, entry, briefly=cost > self._free_bytes)
            if cost <= self._free_bytes:
                entry.cached, self._free_bytes = shard, self._free_bytes - cost
            known = _contents(caches := _products(shard.blocks))
            yield shard
            if not entry.cached and not all(map(operator.is_, [*known, None], [*_contents(caches), None])):
                entry.products = self._spill.put(caches)

    def _load(self, shard_list: _ShardList, entry: _StoredShard, briefly: bool) -> Prepared:
        data, outputs = self._spill.get(entry.slot, briefly)
        plan, batch = self.engine.plan, dataclasses.replace(shard_list.batch, data=data)
        if entry.cuts is None or entry.empty_batch is None:
            blocks = (step_blocks if shard_list.is_for_steps else split_into_blocks)(plan, batch, self.engine.threads)
            entry.cuts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
            entry.empty_batch = dataclasses.replace(blocks[0].batch, data=shard_list.batch.data)
        else:
            spans = list(itertools.pairwise(entry.cuts))
            parts = [data[slice(*span)] for span in spans] if len(spans) > 1 else [data]
            blocks = [Block(plan, dataclasses.replace(entry.empty_batch, data=part)) for part in parts]
        if entry.products and len(stored := self._spill.get(entry.products, briefly)) == len(blocks):
            for block_caches, known in zip(_products(blocks), stored, strict=True):
                for cache, products in zip(block_caches, known, strict=True):
                    cache.update(products)
        return Prepared(outputs, batch, blocks)


def _products(blocks: Sequence[Block]) -> list[list[dict[Any, Any]]]:
    """For each block, the cache of each set of features. To fill one takes longer than a pass of training."""
    columns = (block.batch.data.columns.values() for block in blocks)
    return [
        [column.products for column in block_columns if isinstance(column, FeatureRows)] for block_columns in columns
    ]


def _contents(caches: list[list[dict[Any, Any]]]) -> list[Any]:
    return [product for block_caches in caches for cache in block_caches for product in cache.values()]
