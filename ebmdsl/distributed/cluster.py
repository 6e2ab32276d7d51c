"""Stores on the workers of a Dask cluster.

The data is divided once, into a partition for each worker. A partition stays whole when its worker is lost: another
worker rebuilds it by replaying the log. So every sum is taken in the same order, and the loss changes no digit.

A *store* (store.py) holds one partition's data on a worker. A *step* is a function that the client sends to run on a
store. The *log* lists, pickled, the steps that have changed the stores.
"""

import contextlib
import heapq
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any

from ebmdsl.data.dataset import Dataset
from ebmdsl.distributed.shards import Key, Shards, Share, shares_of
from ebmdsl.distributed.store import Store
from ebmdsl.distributed.warning_filter import WarningFilter
from ebmdsl.distributed.worker import Log, Reply, Request, StoreHolder, serve, setup
from ebmdsl.errors import BackendError, UsageError, warn
from ebmdsl.runtime.compiled import CompiledModel

try:
    import dask
    import distributed
    from distributed.deploy.cluster import Cluster
except ImportError:
    raise BackendError("a cluster needs Dask: pip install 'ebmdsl[dask]'") from None

# The timeouts for reaching the scheduler, and for a cluster that has no worker.
CONNECTING_SECONDS, WAITING_SECONDS = 10, 300
_POLL_SECONDS = 2
_MOST_ATTEMPTS = 8  # at one step, while stores keep being lost
# Parameters are meant to travel in tasks, so Dask's advice against large ones does not apply.
_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@dataclass
class _Partition:
    """The client's record of one store."""

    share: Share  # the chunks of data that it reads
    address: str = ""  # of the worker that holds it
    holder: Any = None  # the future of its `StoreHolder`
    done: int | None = None  # how many entries of the log it has run; None until its store exists


class Workers:
    """The `Stores` of sharded.py on a Dask cluster, which is a client, a cluster or a scheduler's address."""

    def __init__(self, model: CompiledModel, data: Shards | Dataset, cluster: Any) -> None:
        self._model, self._log, self.warning_filter = pickle.dumps(model), Log(model), WarningFilter()
        self._keep = data.keep if isinstance(data, Shards) else None
        self._owns_client = not isinstance(cluster, distributed.Client)
        self._client: Any = _connect(cluster) if self._owns_client else cluster
        self._partitions: list[_Partition] = []
        self._last_poll = time.monotonic()
        try:
            with _as_backend_errors():
                self._partitions = [
                    _Partition(share) for share in shares_of(data, len(self._addresses()), are_remote=True)
                ]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free the stores, and close the client if it was made here."""
        for partition in self._partitions:
            partition.holder = None  # which has Dask free the store
        if self._owns_client:
            self._client.close()

    def run(self, step: Callable[[Store], Any], is_logged: bool = False) -> list[Any]:
        """Run `step` on each store, and return their results in order; see `Stores.run`."""
        return self._run(self._partitions, step, is_logged)

    def map_chunks(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        """`work` of each chunk, in order. All workers run at once and spill their results, which are then fetched."""
        self.run(methodcaller("map_chunks", work), is_logged=True)
        self.warning_filter.summarise()

        def results(partition: _Partition) -> Iterator[tuple[Key, Any]]:
            done = 0
            while fetched := self._run([partition], methodcaller("fetch_results", done), False)[0]:
                done += len(fetched)
                yield from fetched

        return map(itemgetter(1), heapq.merge(*map(results, self._partitions), key=itemgetter(0)))

    def _run(self, partitions: Sequence[_Partition], step: Callable[[Store], Any], is_logged: bool) -> list[Any]:
        message = self._log.message(step)
        with _as_backend_errors():
            self._rebalance()
            replies = self._replies(partitions, message, is_logged)
        for reply in replies:
            self.warning_filter.show(reply.warnings)
        for reply in replies:
            if reply.fault:
                raise reply.fault
        if is_logged:
            self._log.entries.append(message)
        return [pickle.loads(reply.result) for reply in replies]

    def _replies(self, partitions: Sequence[_Partition], message: bytes, is_logged: bool) -> list[Reply]:
        """Each partition's reply to a pickled step. One whose store is lost is rebuilt, and asked again."""
        replies: dict[int, Reply] = {}
        for _ in range(_MOST_ATTEMPTS):
            futures = {
                n: self._submit(partition, message, is_logged)
                for n, partition in enumerate(partitions)
                if n not in replies
            }
            for number, reply in zip(futures, self._gather(list(futures.values())), strict=True):
                partition, partition.address = partitions[number], reply.address
                partition.done = None if reply.is_behind else len(self._log.entries) + (is_logged and not reply.fault)
                if not reply.is_behind:
                    replies[number] = reply
            if len(replies) == len(partitions):
                return [replies[number] for number in range(len(partitions))]
        raise BackendError("the cluster's workers keep losing their data; see their logs")

    def _submit(self, partition: _Partition, message: bytes, is_logged: bool) -> Any:
        """Send a step with the log entries that the store lacks; returns a future of the `Reply`.

        A store that does not exist is started on the worker that holds the fewest.
        """
        if partition.done is None:
            loads = Counter(other.address for other in self._partitions if other is not partition)
            partition.address, partition.holder = min(self._addresses(), key=loads.__getitem__), None
        start = setup(self._model, partition.share, self._keep) if partition.done is None else None
        done = partition.done or 0
        request = Request(start, done, self._log.entries[done:], message, is_logged)
        placing = {"workers": [partition.address], "allow_other_workers": True, "pure": False}
        with dask.config.set(_CONFIG):
            partition.holder = partition.holder or self._client.submit(StoreHolder, **placing)
            return self._client.submit(serve, partition.holder, request, **placing)

    def _gather(self, futures: list[Any]) -> list[Reply]:
        while True:
            with contextlib.suppress(TimeoutError):
                for future in futures:  # `distributed.wait` would need this to be the default client
                    future.exception(_POLL_SECONDS)
                return list(self._client.gather(futures))
            self._addresses()  # with no worker left, the tasks would wait for ever

    def _addresses(self) -> list[str]:
        """The workers' addresses, sorted. If there is none, it waits up to `WAITING_SECONDS` for one."""
        deadline, has_warned = time.monotonic() + WAITING_SECONDS, False
        while not (addresses := sorted(self._client.nthreads())):
            if (left := deadline - time.monotonic()) < 0:
                raise BackendError(f"the cluster has had no worker for {WAITING_SECONDS} seconds")
            if not has_warned and WAITING_SECONDS - left > CONNECTING_SECONDS:
                warn(f"the cluster has no worker; waiting up to {WAITING_SECONDS} seconds for one")
                has_warned = True
            time.sleep(0.2)
        return addresses

    def _rebalance(self) -> None:
        """Move a partition from a worker that holds several to an idle one, such as one that has restarted."""
        loads = Counter(partition.address for partition in self._partitions if partition.done is not None)
        if max(loads.values(), default=0) > 1 and time.monotonic() > self._last_poll + _POLL_SECONDS:
            self._last_poll = time.monotonic()
            if set(self._addresses()) - set(loads):
                max(self._partitions, key=lambda partition: loads[partition.address]).done = None


def _connect(cluster: Any) -> Any:
    if not (isinstance(cluster, Cluster) or (isinstance(cluster, str) and cluster.strip())):
        raise UsageError(
            f"cluster is a Dask client, or its scheduler's address such as tcp://HOST:8786; not {cluster!r}"
        )
    try:
        return distributed.Client(cluster, timeout=CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach the Dask scheduler at {cluster}: {error}") from None


@contextlib.contextmanager
def _as_backend_errors() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        advice = "they may need more memory, or keep less data in it (see --keep); their logs will say"
        raise BackendError(f"several workers died in turn on the same shards: {advice}") from None
    except ImportError as error:
        raise BackendError(f"the scheduler and every worker need ebmdsl installed: {error}") from None
    except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
        raise BackendError(f"the connection to the Dask scheduler is lost: {error}") from None
