"""Training data whose shards are held by stores: one store in this process, or one on each Dask worker.

A *shard* is some samples, encoded for the model, and a *chunk* some consecutive samples of a file. A *step* is a
function that runs on a `Store`, usually a call of one of its methods. A *job* is a function that training runs on a
store's shards. A store keeps several lists of shards, each under a `list_id`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Protocol, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.encoding import learn_labels
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.distributed.features import merged_features
from ebmdsl.distributed.shards import Key, Shards
from ebmdsl.distributed.store import Store
from ebmdsl.distributed.warning_filter import WarningFilter
from ebmdsl.errors import collecting_warnings
from ebmdsl.learn.corpus import Corpus, InMemory, Job, Samples
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.prepared import Census, OnceEach

Result = TypeVar("Result")
Step = Callable[[Store], Any]

_list_ids = itertools.count()


class Stores(Protocol):
    """One or more `Store`s, which all run the same steps."""

    warning_filter: WarningFilter

    def run(self, step: Step, is_logged: bool = False) -> list[Any]:
        """Run `step` on each store, and return their results in order.

        A step that changes the stores must be logged, so that it can be replayed for a store that is lost.
        """

    def close(self) -> None:
        """Free the stores."""


class _LocalStore:
    """The `Stores` for streaming with no cluster: a single store, in this process."""

    def __init__(self, model: CompiledModel, data: Shards) -> None:
        self._store, self.warning_filter = Store(model.engine, data.shares(1)[0], data.keep), WarningFilter()

    def run(self, step: Step, is_logged: bool = False) -> list[Any]:
        with collecting_warnings() as found:
            result = step(self._store)
        self.warning_filter.show(found)
        return [result]

    def close(self) -> None:
        self._store.close()


def _stores(model: CompiledModel, data: Shards | Dataset, cluster: Any) -> contextlib.closing[Stores]:
    if cluster is None and isinstance(data, Shards):
        return contextlib.closing(_LocalStore(model, data))
    from ebmdsl.distributed.cluster import Workers  # Dask is optional

    return contextlib.closing(Workers(model, data, cluster))


@contextlib.contextmanager
def open_corpus(model: CompiledModel, data: Shards | Dataset, cluster: Any = None) -> Iterator[Corpus]:
    """The data as a `Corpus` for training. Files are parsed now, and their samples numbered as if they were joined."""
    if cluster is None and isinstance(data, Dataset):
        yield InMemory(model.engine, data)
        return
    with _stores(model, data, cluster) as stores:
        by_store = stores.run(Store.read_chunks, is_logged=True)
        counts: dict[Key, int] = dict(sorted(pair for each in by_store for pair in each.items()))
        stores.warning_filter.summarise()
        ends = dict(zip(counts, itertools.accumulate(counts.values()), strict=True))
        spans, total = {key: range(end - counts[key], end) for key, end in ends.items()}, sum(counts.values())
        weights = data.weights_for(total) if isinstance(data, Shards) else None
        stores.run(methodcaller("number_samples", data.origin.file, spans, weights), is_logged=True)
        yield _ShardedCorpus(model, stores, np.ones(total, bool), data.origin.prefix)


@dataclass(frozen=True)
class _Subset(Samples):
    """One minibatch: shard `number` of the list `list_id`, in every store."""

    stores: Stores
    list_id: int
    number: int

    def run_job(self, job: Job[Result]) -> list[Result]:
        return self.stores.run(methodcaller("run_job", self.list_id, self.number, job))


class _ShardedCorpus(Corpus):
    """A data set for training, such as the training or the validation part, whose samples the stores hold."""

    def __init__(self, model: CompiledModel, stores: Stores, is_chosen: Array, prefix: str) -> None:
        """`is_chosen` marks this corpus's samples among all that the stores hold."""
        self._model, self._stores, self._is_chosen = model, stores, is_chosen
        self.count, self.prefix, self.warn_once = int(is_chosen.sum()), prefix, OnceEach()
        self._list_id = next(_list_ids)

    def _numbers(self, indices: Array) -> Array:
        """The numbers that the stores know these samples by, from their indices in this corpus."""
        return np.asarray(np.flatnonzero(self._is_chosen)[indices])

    def select(self, indices: Array) -> Corpus:
        is_chosen = np.zeros_like(self._is_chosen)
        is_chosen[self._numbers(indices)] = True
        return _ShardedCorpus(self._model, self._stores, is_chosen, self.prefix)

    def prepare(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.is_learned:
            self._learn(vocabulary)
        step = methodcaller("prepare", self._list_id, self._is_chosen, vocabulary.learned_labels, vocabulary.features)
        self.census = sum(self._stores.run(step, is_logged=True), Census())

    def _learn(self, vocabulary: Vocabulary) -> None:
        """Add all stores' labels and features to the vocabulary; labels first, since a template may read them."""
        learn_labels(vocabulary, set().union(*self._stores.run(methodcaller("labels", self._is_chosen))), self.prefix)
        if any(field.kind == "features" for field in vocabulary.schema.fields):
            parts = self._stores.run(methodcaller("features", self._is_chosen, vocabulary.learned_labels))
            vocabulary.features = merged_features(filter(None, [vocabulary.features, *parts])) or {}
        vocabulary.is_learned = True

    def run_job(self, job: Job[Result]) -> list[Result]:
        return self._stores.run(methodcaller("run_job", self._list_id, None, job))

    def subsets(self, groups: Sequence[Array]) -> list[Samples]:
        list_id, starts = next(_list_ids), ops.starts(np.array([len(group) for group in groups]))
        step = methodcaller("make_subsets", list_id, self._list_id, self._numbers(np.concatenate(groups)), starts)
        self._stores.run(step, is_logged=True)
        return [_Subset(self._stores, list_id, number) for number in range(len(groups))]

    def where(self, index: int) -> str:
        return str(next(filter(None, self._stores.run(methodcaller("where", int(self._numbers(np.array(index))))))))

    def digest(self, dtype: np.dtype[Any]) -> int:
        return int(sum(self._stores.run(methodcaller("digest", self._is_chosen, dtype))) % 2**64)
