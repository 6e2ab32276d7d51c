"""Stores on the workers of a Dask cluster.

The data is shared out once, into a *hand* for each worker. A hand stays whole when its worker is lost: another worker
makes it again from the log. So every sum is taken in the same order, and the loss changes no digit.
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
from ebmdsl.distributed.repeats import Repeats
from ebmdsl.distributed.shards import Key, Shards, Share, shares_of
from ebmdsl.distributed.store import Store
from ebmdsl.distributed.worker import Holder, Log, Reply, Request, serve, setup
from ebmdsl.errors import BackendError, UsageError, warn
from ebmdsl.runtime.compiled import CompiledModel

try:
    import dask
    import distributed
    from distributed.deploy.cluster import Cluster
except ImportError:
    raise BackendError("a cluster needs Dask: pip install 'ebmdsl[dask]'") from None

CONNECTING_SECONDS, WAITING_SECONDS = 10, 300
_LOOKING_SECONDS = 2
_MOST_ATTEMPTS = 8
# Parameters are meant to travel in tasks, so Dask's advice against large ones does not apply.
_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@dataclass
class _Hand:
    share: Share
    address: str = ""
    holder: Any = None  # a future
    done: int | None = None  # entries of the log; None until its store exists


class Workers:
    """See `Stores` in sharded.py."""

    def __init__(self, model: CompiledModel, data: Shards | Dataset, cluster: Any) -> None:
        self._model, self._log, self.repeats = pickle.dumps(model), Log(model), Repeats()
        self._keep = data.keep if isinstance(data, Shards) else None
        self._owns_client = not isinstance(cluster, distributed.Client)
        self._client: Any = _connect(cluster) if self._owns_client else cluster
        self._hands: list[_Hand] = []
        self._looked = time.monotonic()
        try:
            with _explaining_faults():
                self._hands = [_Hand(share) for share in shares_of(data, len(self._addresses()), are_remote=True)]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for hand in self._hands:
            hand.holder = None  # which has Dask free the store
        if self._owns_client:
            self._client.close()

    def do(self, step: Callable[[Store], Any], is_lasting: bool = False) -> list[Any]:
        return self._do(self._hands, step, is_lasting)

    def each_piece(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        """All work at once, and put their results aside; those are then fetched in order."""
        self.do(methodcaller("answer", work), is_lasting=True)
        self.repeats.sum_up()

        def results(hand: _Hand) -> Iterator[tuple[Key, Any]]:
            done = 0
            while parcel := self._do([hand], methodcaller("parcel", done), False)[0]:
                done += len(parcel)
                yield from parcel

        return map(itemgetter(1), heapq.merge(*map(results, self._hands), key=itemgetter(0)))

    def _do(self, hands: Sequence[_Hand], step: Callable[[Store], Any], is_lasting: bool) -> list[Any]:
        message = self._log.message(step)
        with _explaining_faults():
            self._spread()
            replies = self._replies(hands, message, is_lasting)
        for reply in replies:
            self.repeats.show(reply.warnings)
        for fault in (reply.fault for reply in replies if reply.fault):
            raise fault
        if is_lasting:
            self._log.entries.append(message)
        return [pickle.loads(reply.result) for reply in replies]

    def _replies(self, hands: Sequence[_Hand], message: bytes, is_lasting: bool) -> list[Reply]:
        replies: dict[int, Reply] = {}
        for _ in range(_MOST_ATTEMPTS):
            futures = {n: self._submit(hand, message, is_lasting) for n, hand in enumerate(hands) if n not in replies}
            for number, reply in zip(futures, self._gather(list(futures.values())), strict=True):
                hand, hand.address = hands[number], reply.address
                hand.done = None if reply.is_behind else len(self._log.entries) + (is_lasting and not reply.fault)
                if not reply.is_behind:
                    replies[number] = reply
            if len(replies) == len(hands):
                return [replies[number] for number in range(len(hands))]
        raise BackendError("the cluster's workers keep losing their data; see their logs")

    def _submit(self, hand: _Hand, message: bytes, is_lasting: bool) -> Any:
        if hand.done is None:
            loads = Counter(other.address for other in self._hands if other is not hand)
            hand.address, hand.holder = min(self._addresses(), key=loads.__getitem__), None
        start, done = setup(self._model, hand.share, self._keep) if hand.done is None else None, hand.done or 0
        request = Request(start, done, self._log.entries[done:], message, is_lasting)
        placing = {"workers": [hand.address], "allow_other_workers": True, "pure": False}
        with dask.config.set(_CONFIG):
            hand.holder = hand.holder or self._client.submit(Holder, **placing)
            return self._client.submit(serve, hand.holder, request, **placing)

    def _gather(self, futures: list[Any]) -> list[Reply]:
        while True:
            with contextlib.suppress(TimeoutError):
                for future in futures:  # `distributed.wait` would need this to be the default client
                    future.exception(_LOOKING_SECONDS)
                return list(self._client.gather(futures))
            self._addresses()  # with no worker left, the tasks would wait for ever

    def _addresses(self) -> list[str]:
        deadline, has_warned = time.monotonic() + WAITING_SECONDS, False
        while not (addresses := sorted(self._client.nthreads())):
            if (left := deadline - time.monotonic()) < 0:
                raise BackendError(f"the cluster has had no worker for {WAITING_SECONDS} seconds")
            if not has_warned and WAITING_SECONDS - left > CONNECTING_SECONDS:
                warn(f"the cluster has no worker; waiting up to {WAITING_SECONDS} seconds for one")
                has_warned = True
            time.sleep(0.2)
        return addresses

    def _spread(self) -> None:
        """A worker that took on a second hand gives it up when there is an idle one, such as the lost one restarted."""
        loads = Counter(hand.address for hand in self._hands if hand.done is not None)
        if max(loads.values(), default=0) > 1 and time.monotonic() > self._looked + _LOOKING_SECONDS:
            self._looked = time.monotonic()
            if set(self._addresses()) - set(loads):
                max(self._hands, key=lambda hand: loads[hand.address]).done = None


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
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        advice = "they may need more memory, or keep less data in it (see --keep); their logs will say"
        raise BackendError(f"several workers died in turn on the same shards: {advice}") from None
    except ImportError as error:
        raise BackendError(f"the scheduler and every worker need ebmdsl installed: {error}") from None
    except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
        raise BackendError(f"the connection to the Dask scheduler is lost: {error}") from None
