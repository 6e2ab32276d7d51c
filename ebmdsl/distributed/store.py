"""The training data that one process holds. It is parsed once, and then lives in a temporary file, a `Spill`.

A *chunk* is some consecutive samples of a file. A *shard* is one or more chunks, joined and encoded as integers; in use
it is cut into *blocks*, which threads divide up. A *job* is a function that training runs on a store's shards.

For training, the caller runs `read_chunks`, `number_samples`, `labels` and `features`, `prepare`, and then jobs. A
store has several lists of shards, each under an id: those of a data set, or one shard for each minibatch. Samples are
numbered straight through all the data, so a number means the same to every store.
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
from ebmdsl.learn.corpus import USUAL_EPOCHS, Job
from ebmdsl.program.schema import Field, Label
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.blocking import split_into_blocks, step_blocks, table_bytes
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.prepared import Census, Prepared
from ebmdsl.runtime.sparse import FeatureMatrix

Result = TypeVar("Result")

USUAL_KEEP_MEGABYTES = 256
# Small chunks are joined until a shard has this many bytes for each thread, measured before encoding.
SHARD_BYTES = 1 << 21
# A shard in use takes about this many times its packed size; and a block, this much in Python's objects.
_GROWTH_IN_USE, _BLOCK_OVERHEAD = 3, 1 << 14
_SHARDS_A_BUCKET = 4  # about how many shards a bucket of the external sort in `make_subsets` holds
# Importance sampling proposes labels from those given in the data, `Batch.labels_met`. They are subsampled, so that
# those of at most about this many samples stay in memory.
_MOST_LABELS_MET = 1 << 20
_RESULT_BATCH_BYTES = 1 << 22  # about how much one call of `fetch_results` returns


@dataclass(slots=True)
class _StoredShard:
    """Where a shard lies in the spill, and what its first use worked out, so that later ones need not."""

    slot: Slot  # of its encoded data, and its outputs as they were read
    cuts: list[int] | None = None  # the samples at which its blocks start, and then its number of samples
    empty_batch: Batch | None = None  # the settings that its blocks share, as a batch with no samples
    products: Slot | None = None  # of its blocks' caches for multiplying features by sparse weights; see `_products`
    cached: Prepared | None = None  # the shard itself, if it stays in memory


@dataclass(frozen=True)
class _ShardList:
    batch: Batch  # the vocabulary and settings that all its shards share, as a batch with no samples
    entries: Sequence[_StoredShard | None]  # None for a minibatch that has no sample in this store
    is_for_steps: bool = False  # whether each shard is a minibatch, for one step of the optimiser


class Store:
    """One process's share of the data. Up to `keep` megabytes of prepared shards stay in memory.

    `is_chosen`, in its methods, is a mask over the samples of all stores.
    """

    def __init__(self, engine: Engine, share: Share, keep: float | None) -> None:
        self.engine, self._share = engine, share
        self._free_bytes = (USUAL_KEEP_MEGABYTES if keep is None else keep) * 2**20
        self._chunks: dict[Key, tuple[Slot, int]] = {}  # each chunk's place in the spill, and its number of samples
        self._origins = Origins(None)
        self._raw: list[tuple[Slot, Dataset]] = []  # each chunk's slot, and a header: its numbers and weights alone
        self._lists: dict[int, _ShardList] = {}
        self._results: list[tuple[Key, Slot]] = []  # of `map_chunks`

    @functools.cached_property
    def _spill(self) -> Spill:
        # Objects of these types are not written out: they stay in memory, and keep their identity.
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
        self._origins, self._raw = Origins(name), []
        for key, (slot, count) in self._chunks.items():
            if len(span := spans.get(key, range(0))) != count:
                raise DataError(f"{self._origins.prefix}the data has changed since the run began")
            # Renumber the samples from `span.start`, and record their files and lines for messages. `briefly` lets a
            # large chunk be memory-mapped, so that its columns, which are not needed here, are not read.
            dataset = self._origins.adopt(self._spill.get(slot, briefly=True), span.start)
            chunk_weights = dataset.weights if weights is None else weights[span.start : span.stop]
            dataset = dataclasses.replace(dataset, weights=None if chunk_weights is None else chunk_weights.copy())
            self._raw.append((slot, dataset.resized({}, {}, {})))  # without its columns and sizes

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
                dataset = header.resized(stored.columns, stored.sizes, stored.label_sets)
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

        return merged_features(map(learned, self._shards(is_chosen)))

    def prepare(self, list_id: int, is_chosen: Array, labels: dict[str, Sequence[Label]], features: Features) -> Census:
        """Encode the chosen samples with this vocabulary, as the list `list_id`.

        Returns their `Census`: the counts of samples, of weight, and of given, missing and unknown labels.
        """
        program, census, entries = self.engine.program, Census(), []
        no_samples = Dataset((), {}, {}, np.arange(0), self._origins)
        empty_batch = self.engine.batch(no_samples, Vocabulary(program.schema, labels, features, is_learned=True))
        label_parts: dict[str, list[Array]] = {}
        label_stride = 1 + len(is_chosen) // _MOST_LABELS_MET
        for dataset in self._shards(is_chosen):
            batch = encode(program, dataclasses.replace(empty_batch, data=dataset))
            outputs = {field.name: dataset.columns[field.name] for field in program.schema.with_role("output")}
            census += Prepared(outputs, batch, []).census
            self.engine.work.add(USUAL_EPOCHS * table_bytes(self.engine.plan, batch))
            entries.append(_StoredShard(self._spill.put((batch.data, outputs))))
            for name, shard_labels in batch.labels_met.items():
                label_parts.setdefault(name, []).append(shard_labels[::label_stride].copy())
        labels_met = {name: np.concatenate(parts) for name, parts in label_parts.items()}
        empty_batch = dataclasses.replace(empty_batch, labels_met=labels_met, is_fused=self.engine.is_fused)
        self._lists[list_id] = _ShardList(empty_batch, entries)
        return census

    def make_subsets(self, list_id: int, source: int, order: Array, starts: Array) -> None:
        """Make the list `list_id` by regrouping the samples of the list `source`.

        Its shard g has the samples `order[starts[g]:starts[g + 1]]`. This is an external bucket sort, so that only a
        few shards are in memory at once.
        """
        shards = [entry for entry in self._lists[source].entries if entry]
        # Each sample's index in `order`, or -1; higher numbers clip to the last entry.
        ranks = np.full(order.max() + 2, -1)
        ranks[order] = np.arange(len(order))
        group_count = len(starts) - 1
        # Each bucket's first shard, and then the number of shards.
        bucket_starts = np.unique(np.linspace(0, group_count, 2 + len(shards) // _SHARDS_A_BUCKET).astype(np.int64))

        def cut(dataset: Dataset, bounds: Array) -> Iterator[Dataset | None]:
            """For each interval between `bounds`, the samples whose ranks lie in it, in order; None if it has none."""
            sample_ranks = ranks.take(dataset.numbers, mode="clip")
            indices = np.argsort(sample_ranks)
            for start, stop in itertools.pairwise(np.searchsorted(sample_ranks[indices], bounds).tolist()):
                yield dataset[indices[start:stop]] if stop > start else None

        interim, entries = Spill((Origins, Field)), list[_StoredShard | None]()
        buckets: list[list[Slot]] = [[] for _ in bucket_starts[1:]]
        for entry in shards:
            dataset, _ = self._spill.get(entry.slot, briefly=True)
            for bucket, part in zip(buckets, cut(dataset, starts[bucket_starts]), strict=True):
                bucket += [interim.put(part)] if part else []
        for bucket, (first, last) in zip(buckets, itertools.pairwise(bucket_starts), strict=True):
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
            before = _contents(caches := _products(shard.blocks))
            yield shard
            # Spill the caches if the job added or replaced an entry. The None at the end makes lists of unequal length
            # differ, since `map` stops at the shorter.
            if not entry.cached and not all(map(operator.is_, [*before, None], [*_contents(caches), None])):
                entry.products = self._spill.put(caches)

    def _load(self, shard_list: _ShardList, entry: _StoredShard, briefly: bool) -> Prepared:
        """Read a shard from the spill and cut it into blocks. `briefly`: it will not be kept, so may be mapped."""
        data, outputs = self._spill.get(entry.slot, briefly)
        plan, batch = self.engine.plan, dataclasses.replace(shard_list.batch, data=data)
        if entry.cuts is None or entry.empty_batch is None or plan.runs(batch):  # runs have plans of their own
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
    """For each block and each of its feature columns, the cached arguments of the sparse product's kernels.

    They are worth spilling, since to compute them takes longer than a pass of training.
    """
    columns = (block.batch.data.columns.values() for block in blocks)
    return [
        [column.products for column in block_columns if isinstance(column, FeatureRows)] for block_columns in columns
    ]


def _contents(caches: list[list[dict[Any, Any]]]) -> list[Any]:
    """All the values in those caches, as one flat list."""
    return [product for block_caches in caches for cache in block_caches for product in cache.values()]
