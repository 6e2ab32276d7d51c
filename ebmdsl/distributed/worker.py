"""What runs on a Dask worker, and how a step is sent there.

Compiled code cannot be pickled, so a worker compiles the model for itself. In a pickled step, the model and an
objective are references to the worker's own. Parameters travel as their values alone; each sparsity pattern is sent
once, through the log.

A *store* holds a worker's share of the data, and a *step* is a function to run on it. The *log* lists the steps that
have changed the stores, so that a lost store can be rebuilt. A sparsity pattern says which entries of a parameter
exist.
"""

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.backends.threads import single_threaded_blas
from ebmdsl.distributed.shards import Share
from ebmdsl.distributed.store import Store
from ebmdsl.errors import BackendError, EbmError, collecting_warnings
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.sparse import Pattern

_VERSION = sys.modules["ebmdsl"].__version__
_SHARE_OF_MEMORY_KEPT = 0.25  # of a worker's memory limit, for data, unless the user sets `keep`


@dataclass(frozen=True)
class Request:
    """A step for one store, with whatever that store needs to catch up first."""

    setup: bytes | None  # starts a store afresh; see `setup`
    done: int  # how many entries of the log the store must have run already
    log: Sequence[bytes]  # the entries after those
    step: bytes
    is_logged: bool  # the step is the log's next entry

    def __repr__(self) -> str:  # Dask prints a task's arguments when it fails
        return "<Request>"


@dataclass(frozen=True)
class Reply:
    """A step's pickled result and its warnings, or the error that it raised, from the worker at `address`."""

    address: str
    is_behind: bool = False  # the store is gone, or not as far as the request expects, so nothing was done
    result: bytes = b""
    fault: EbmError | MemoryError | None = None
    warnings: Sequence[str] = ()


class StoreHolder:
    """Holds a worker's store. It is a task's result, so that Dask frees the store when its client goes.

    It pickles as an empty holder, so Dask never moves the data.
    """

    model: CompiledModel
    store: Store

    def __init__(self) -> None:
        self.done = -1  # how many entries of the log the store has run; -1 while there is no store
        self.patterns: list[Pattern] = []  # in the order of the log; a step refers to one by its index
        self._objectives: dict[str | None, Objective] = {}  # by the loss's text; None for the model's own loss

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreHolder, ()

    def start(self, setup: bytes, threads: int, memory_limit: int | None) -> None:
        """Make an empty store from a result of `setup`, within the worker's threads and bytes of memory."""
        version, rest = pickle.loads(setup)
        if version != _VERSION:
            raise BackendError(f"a worker has ebmdsl {_VERSION}, and this is {version}; they must be the same")
        pickled, share, keep = pickle.loads(rest)
        self.model = pickle.loads(pickled)
        engine = self.model.engine
        engine.program = dataclasses.replace(engine.program, regularizer=None)  # the client adds it
        if engine.requested_threads is None:
            engine.threads = min(engine.threads, threads)
        if keep is None and memory_limit:
            keep = _SHARE_OF_MEMORY_KEPT * memory_limit / 2**20
        self.store, self.done, self.patterns, self._objectives = Store(engine, share, keep), 0, [], {}

    def run(self, message: bytes) -> Any:
        """Run a pickled step on the store, or note a pickled pattern."""
        unpickler = _Unpickler(io.BytesIO(message))
        unpickler.resolve = self._resolve
        entry = unpickler.load()
        if isinstance(entry, Pattern):
            return self.patterns.append(entry)
        with single_threaded_blas(), np.errstate(all="ignore"):
            return entry(self.store)

    def _resolve(self, kind: str, detail: Any) -> CompiledModel | ParameterValues | Objective:
        """This worker's own object for a reference that `Log._reference_to` made."""
        engine = self.model.engine
        if kind == "model":
            return self.model
        if kind == "parameters":
            patterns = {name: self.patterns[number] for name, (number, _) in detail.items()}
            values = {name: engine.kernels.place(array) for name, (_, array) in detail.items()}
            if any(array.dtype == FLOAT64 for array in values.values()):  # the client's model may have moved to it
                return ParameterValues(patterns, values, FLOAT64, engine.kernels.in_float64)
            return ParameterValues(patterns, values, engine.dtype, engine.kernels)
        if detail not in self._objectives:
            self._objectives[detail] = engine.objective(engine.loss(detail))
        return self._objectives[detail]


def setup(model: bytes, share: Share, keep: float | None) -> bytes:
    """The message that starts a store, from the pickled model. The version is unpickled first, to be checked."""
    return pickle.dumps((_VERSION, _dumps((model, share, keep))))


def serve(holder: StoreHolder, request: Request) -> Reply:
    """The Dask task: bring the store up to date, and run the request's step on it."""
    from distributed import get_worker

    worker = get_worker()
    if request.setup is None and holder.done != request.done:
        return Reply(worker.address, is_behind=True)
    try:
        if request.setup is not None:
            holder.start(request.setup, worker.state.nthreads, worker.memory_manager.memory_limit)
        with collecting_warnings():  # they were shown the first time
            for entry in request.log:
                holder.run(entry)
                holder.done += 1
        with collecting_warnings() as found:
            result = holder.run(request.step)
        holder.done += request.is_logged
        return Reply(worker.address, result=_dumps(result), warnings=found)
    except (EbmError, MemoryError) as fault:
        return Reply(worker.address, fault=fault.with_traceback(None))


class Log:
    """The client's record of all that a store must have done, from which any worker can make the store again."""

    def __init__(self, model: CompiledModel) -> None:
        self.entries: list[bytes] = []
        self._declared_loss = model.engine.program.loss
        self._patterns: dict[Pattern, int] = {}

    def message(self, step: Callable[[Store], Any]) -> bytes:
        """The step, pickled. Patterns that it is the first to use are added to the log."""
        return _dumps(step, self._reference_to)

    def _reference_to(self, value: Any) -> Any:
        """A pair (kind, detail) to pickle in place of the value; None to pickle the value itself."""
        if isinstance(value, CompiledModel):
            return "model", None
        if isinstance(value, Objective):
            return "objective", None if value.loss is self._declared_loss else value.loss.text
        if isinstance(value, ParameterValues):
            return "parameters", {
                name: (self._number(value.patterns[name]), array) for name, array in value.values.items()
            }
        return None

    def _number(self, pattern: Pattern) -> int:
        """The pattern's index in a worker's list. A new pattern is added to the log."""
        if pattern not in self._patterns:
            self._patterns[pattern] = len(self._patterns)
            self.entries.append(_dumps(Pattern(pattern.shape, pattern.keys)))
        return self._patterns[pattern]


def _dumps(value: Any, reference_to: Callable[[Any], Any] = lambda value: None) -> bytes:
    pickler = _Pickler(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.reference_to = reference_to
    pickler.dump(value)
    return content.getvalue()


class _Pickler(pickle.Pickler):
    """Writes references where `reference_to` gives them, and arrays on a GPU as host arrays."""

    reference_to: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.reference_to(value)

    def reducer_override(self, value: Any) -> Any:
        return (to_host, (to_host(value),)) if is_on_device(value) else NotImplemented


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[str, Any], Any]

    def persistent_load(self, key: tuple[str, Any]) -> Any:
        return self.resolve(*key)
