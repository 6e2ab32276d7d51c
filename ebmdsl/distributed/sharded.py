"""A corpus of shards that stores hold: one in this process, or one on each worker."""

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
from ebmdsl.distributed.repeats import Repeats
from ebmdsl.distributed.shards import Key, Shards
from ebmdsl.distributed.store import Store
from ebmdsl.errors import collecting_warnings
from ebmdsl.learn.corpus import Corpus, InMemory, Job, Samples
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.prepared import Census, OnceEach

Result = TypeVar("Result")
Step = Callable[[Store], Any]

_shelf_numbers = itertools.count()


class Stores(Protocol):
    repeats: Repeats

    def do(self, step: Step, is_lasting: bool = False) -> list[Any]:
        """Each store's result. A lasting step changes the stores, and is done again for one that is lost."""

    def close(self) -> None: ...


class _OwnStore:
    def __init__(self, model: CompiledModel, data: Shards) -> None:
        self._store, self.repeats = Store(model.engine, data.shares(1)[0], data.keep), Repeats()

    def do(self, step: Step, is_lasting: bool = False) -> list[Any]:
        with collecting_warnings() as found:
            result = step(self._store)
        self.repeats.show(found)
        return [result]

    def close(self) -> None:
        self._store.close()


def _stores(model: CompiledModel, data: Shards | Dataset, cluster: Any) -> contextlib.closing[Stores]:
    if cluster is None and isinstance(data, Shards):
        return contextlib.closing(_OwnStore(model, data))
    from ebmdsl.distributed.cluster import Workers  # Dask is optional

    return contextlib.closing(Workers(model, data, cluster))


@contextlib.contextmanager
def open_corpus(model: CompiledModel, data: Shards | Dataset, cluster: Any = None) -> Iterator[Corpus]:
    if cluster is None and isinstance(data, Dataset):
        yield InMemory(model.engine, data)
        return
    with _stores(model, data, cluster) as stores:
        counts: dict[Key, int] = dict(sorted(pair for own in stores.do(Store.read, True) for pair in own.items()))
        stores.repeats.sum_up()
        ends = dict(zip(counts, itertools.accumulate(counts.values()), strict=True))
        spans, total = {key: range(end - counts[key], end) for key, end in ends.items()}, sum(counts.values())
        weights = data.weights_for(total) if isinstance(data, Shards) else None
        stores.do(methodcaller("number", data.origin.file, spans, weights), True)
        yield _Sharded(model, stores, np.ones(total, bool), data.origin.prefix)


@dataclass(frozen=True)
class _Group(Samples):
    stores: Stores
    shelf: int
    number: int

    def run_job(self, job: Job[Result]) -> list[Result]:
        return self.stores.do(methodcaller("ask", self.shelf, self.number, job))


class _Sharded(Corpus):
    def __init__(self, model: CompiledModel, stores: Stores, is_chosen: Array, prefix: str) -> None:
        """`is_chosen` marks its own samples among all that the stores hold."""
        self._model, self._stores, self._is_chosen = model, stores, is_chosen
        self.count, self.prefix, self.warn_once = int(is_chosen.sum()), prefix, OnceEach()
        self._shelf = next(_shelf_numbers)

    def _numbers(self, indices: Array) -> Array:
        return np.asarray(np.flatnonzero(self._is_chosen)[indices])

    def select(self, indices: Array) -> Corpus:
        is_chosen = np.zeros_like(self._is_chosen)
        is_chosen[self._numbers(indices)] = True
        return _Sharded(self._model, self._stores, is_chosen, self.prefix)

    def prepare(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.is_learned:
            self._learn(vocabulary)
        step = methodcaller("prepare", self._shelf, self._is_chosen, vocabulary.learned_labels, vocabulary.features)
        self.census = sum(self._stores.do(step, True), Census())

    def _learn(self, vocabulary: Vocabulary) -> None:
        """The labels come first, since a template may read them."""
        learn_labels(vocabulary, set().union(*self._stores.do(methodcaller("labels", self._is_chosen))), self.prefix)
        if any(field.kind == "features" for field in vocabulary.schema.fields):
            parts = self._stores.do(methodcaller("features", self._is_chosen, vocabulary.learned_labels))
            vocabulary.features = (
                merged_features(self._model.engine.program, filter(None, [vocabulary.features, *parts])) or {}
            )
        vocabulary.is_learned = True

    def run_job(self, job: Job[Result]) -> list[Result]:
        return self._stores.do(methodcaller("ask", self._shelf, None, job))

    def subsets(self, groups: Sequence[Array]) -> list[Samples]:
        shelf, starts = next(_shelf_numbers), ops.starts(np.array([len(group) for group in groups]))
        self._stores.do(methodcaller("deal", shelf, self._shelf, self._numbers(np.concatenate(groups)), starts), True)
        return [_Group(self._stores, shelf, number) for number in range(len(groups))]

    def where(self, index: int) -> str:
        return str(next(filter(None, self._stores.do(methodcaller("where", int(self._numbers(np.array(index))))))))

    def digest(self, dtype: np.dtype[Any]) -> int:
        return int(sum(self._stores.do(methodcaller("digest", self._is_chosen, dtype))) % 2**64)
