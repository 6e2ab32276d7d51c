"""Calls into the C of the optimisers' steps; the headers beside this file document the structs' fields.

An *oracle* is generated C that gives the loss and gradient of some samples (`runtime/native/oracle.h`). The optimiser's
*coordinates* are mapped to the parameters by a diagonal, the *units*, and by *shears* (`scaling/coordinates.py`).
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Function, In, Library, Out, Packed, Struct, handle
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, aligned_empty
from ebmdsl.learn.minibatches import GradientOracle, Minibatches
from ebmdsl.learn.planes import Planes, StoredPlanes
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.runtime.sparse_updates import Indices

# minibatch.h
_RUN = Struct("Run", start=INT64, length=INT64)
_MINIBATCHES = Struct(
    "Minibatches", starts=In(np.int64), samples=In(np.int64), weights=In(np.float64), losses=Out(np.float64)
)
_COORDINATES = Struct(
    "Coordinates",
    units=In(REAL, optional=True),
    shears=INT64,
    source_starts=In(np.int64),
    sources=In(np.int64),
    coefficients=In(np.float64),
    target_starts=In(np.int64),
    targets=In(np.int64),
    moves=Out(np.float64),
)
_MODEL = Struct(
    "Model",
    oracle=handle("Oracle"),
    entries=INT64,
    parameters=Out(REAL),
    coordinates=_COORDINATES,
    is_skipped=In(bool, optional=True),
    always_listed=INT64,
    listed=Out(np.int64),
    sums=Out(REAL),
    marks=Out(bool),
    runs=Out(_RUN),
)

# descent.h
_RULES = ("plain", "adagrad", "adam")
_DESCENT = Struct(
    "Descent",
    rule=INT64,
    mean_decay=DOUBLE,
    square_decay=DOUBLE,
    is_sparse=INT64,
    gradient_scale=DOUBLE,
    pull=DOUBLE,
    anchor=In(REAL, optional=True),
    l1=In(REAL, optional=True),
    l2=In(REAL, optional=True),
    last_updated=Out(np.int32, optional=True),
    shrinkage=Out(REAL, optional=True),
    mean=Out(REAL, optional=True),
    square=Out(REAL, optional=True),
    lag=Out(np.float64, optional=True),
    counters=Out(np.int64),
)
_DESCENT_STEPS = Function(
    "ebm_descent_steps",
    model=_MODEL,
    minibatches=_MINIBATCHES,
    descent=_DESCENT,
    count=INT64,
    order=In(np.int64),
    rates=In(np.float64),
    values=Out(np.float64),
    done=Out(np.int64),
)
_DESCENT_MOVE = Function(
    "ebm_descent_move",
    coordinates=_COORDINATES,
    descent=_DESCENT,
    entries=INT64,
    rate=DOUBLE,
    parameters=Out(REAL),
    gradient=Out(REAL),
)

# planes.h
_TILE = 4
_PLANES = Struct(
    "Planes",
    blocks=INT64,
    capacity=INT64,
    oldest=Out(np.uintp, c_type="Plane *"),
    point=Out(np.float64),
    scratch=Out(np.float64),
    scratch_tiles=Out(np.int32),
    is_in_scratch=Out(bool),
)
_STORED_PLANES = Struct(  # `_STORE_PLANES` fills the arrays
    "StoredPlanes",
    **dict.fromkeys(("counts", "starts", "idle"), In(np.int64, optional=True)),
    **dict.fromkeys(("offsets", "weights"), In(np.float64, optional=True)),
    entries=In(np.int64, optional=True),
    slopes=In(REAL, optional=True),
)
_SEARCH_PLANES = Function(
    "ebm_search_planes",
    dual=_PLANES,
    model=_MODEL,
    minibatches=_MINIBATCHES,
    count=INT64,
    order=In(np.int64),
    slack=DOUBLE,
    done=Out(np.int64),
)
_OFFER_PLANE = Function(
    "ebm_offer_plane",
    dual=_PLANES,
    number=INT64,
    count=INT64,
    entries=In(np.int64),
    slope=In(REAL),
    value=DOUBLE,
    slack=DOUBLE,
    length=INT64,
    covered=Out(np.int64),
    covered_count=Out(np.int64),
)
_IMPROVE_PLANES = Function("ebm_improve_planes", dual=_PLANES, count=INT64, order=In(np.int64), gaps=Out(np.float64))
_PRUNE_PLANES = Function("ebm_prune_planes", dual=_PLANES, patience=INT64, values=Out(np.float64))
_STORE_PLANES = Function("ebm_store_planes", dual=_PLANES, stored=_STORED_PLANES, sizes=Out(np.int64))
_LOAD_PLANES = Function("ebm_load_planes", dual=_PLANES, stored=_STORED_PLANES)
_FREE_PLANES = Function("ebm_free_planes", dual=_PLANES)

# fisher.h
_SQUARED_GRADIENTS = Function(
    "ebm_squared_gradients",
    model=_MODEL,
    minibatches=_MINIBATCHES,
    count=INT64,
    squares=Out(REAL),
    nonzeros=Out(np.int64),
)
_CHOSEN_GRADIENTS = Function(
    "ebm_chosen_gradients",
    model=_MODEL,
    minibatches=_MINIBATCHES,
    count=INT64,
    width=INT64,
    chosen=In(np.int64),
    rows=Out(REAL),
)


def _source(name: str, dtype: np.dtype[Any]) -> str:
    return specialised(dtype, f"learn/kernels/{name}.h")


@functools.cache
def _library(name: str, dtype: np.dtype[Any]) -> Library:
    return Library(functools.partial(_source, name, dtype), dtype, build)


def _packed_minibatches(library: Library, minibatches: Minibatches, scale: float) -> Packed:
    starts, weights = minibatches.starts, scale * minibatches.weights()
    losses = np.empty(np.diff(starts).max())
    return library.pack(_MINIBATCHES, starts=starts, samples=minibatches.samples, weights=weights, losses=losses)


def _packed_coordinates(
    library: Library, coordinates: Coordinates, dtype: np.dtype[Any], factors: Array | None
) -> Packed:
    """The map u -> M (factors * u), with each row and column of a `Shear` as a shear of its own."""
    none = np.zeros(0, np.int64)
    sources, coefficients, targets = [none], [np.zeros(0)], [none]
    source_counts, target_counts = [none], [none]
    for shear in coordinates.shears:
        columns, places = np.nonzero(shear.matrix.T)
        rows, width, copies = shear.targets.shape
        sources.append(shear.sources[:, places].reshape(-1))
        coefficients.append((shear.row_scales * shear.matrix[places, columns]).reshape(-1))
        source_counts.append(np.tile(np.bincount(columns, minlength=width), rows))
        targets.append(shear.targets.reshape(-1))
        target_counts.append(np.full(rows * width, copies))
    all_sources, shears = np.concatenate(sources), sum(map(len, source_counts))
    units, all_coefficients = coordinates.units, np.concatenate(coefficients)
    if factors is not None:
        units, all_coefficients = factors if units is None else factors * units, all_coefficients * factors[all_sources]
    return library.pack(
        _COORDINATES,
        units=None if units is None else units.astype(dtype, copy=False),
        shears=shears,
        source_starts=ops.starts(np.concatenate(source_counts)),
        sources=all_sources,
        coefficients=all_coefficients,
        target_starts=ops.starts(np.concatenate(target_counts)),
        targets=np.concatenate(targets),
        moves=np.empty(shears),
    )


def _packed_model(
    library: Library, oracle: GradientOracle, coordinates: Coordinates, factors: Array | None, wanted: Indices | None
) -> Packed:
    """Every gradient lists the entries of the shears, and any that are `wanted`."""
    flat = oracle.point.flat
    is_free, length = np.zeros(len(flat), bool), len(flat)
    is_free[oracle.free] = True
    is_always_listed = coordinates.is_sheared(length)
    if wanted is not None:
        is_always_listed[wanted] = True
    always_listed, listed = np.flatnonzero(is_always_listed), np.empty(length + 1, np.int64)
    listed[: len(always_listed)] = always_listed
    is_skipped = is_always_listed | ~is_free
    assert oracle.native is not None
    return library.pack(
        _MODEL,
        oracle=oracle.native.address,
        entries=length,
        parameters=flat,
        coordinates=_packed_coordinates(library, coordinates, flat.dtype, factors),
        is_skipped=is_skipped if is_skipped.any() else None,
        always_listed=len(always_listed),
        listed=listed,
        sums=np.zeros_like(flat),
        marks=np.zeros(length, bool),
        runs=np.empty(length, _RUN.dtype()),
    )


class SampleGradients:
    """The gradients of all of a batch's samples in some coordinates, each times its weight, from a native oracle."""

    def __init__(self, oracle: GradientOracle, coordinates: Coordinates, weights: Array) -> None:
        self._oracle, self._count, self._library = oracle, len(weights), _library("fisher", oracle.point.dtype)
        self._model = functools.partial(_packed_model, self._library, oracle, coordinates, None)
        starts = np.arange(len(weights) + 1)
        self._singles = self._library.pack(
            _MINIBATCHES, starts=starts, samples=starts[:-1], weights=weights, losses=np.empty(1)
        )

    def squares(self) -> tuple[Array, int]:
        """The sum of their squares, and their number of entries other than 0."""
        squares, nonzeros = np.zeros_like(self._oracle.point.flat), np.zeros(1, np.int64)
        self._library.call(_SQUARED_GRADIENTS, self._model(None), self._singles, self._count, squares, nonzeros)
        return squares, int(nonzeros[0])

    def at(self, chosen: Array) -> Array:
        """Their values at these entries, as an array [samples, chosen]."""
        rows = np.empty((self._count, len(chosen)), self._oracle.point.dtype)
        self._library.call(_CHOSEN_GRADIENTS, self._model(chosen), self._singles, *rows.shape, chosen, rows)
        return rows


def _rule_fields(rule: str, decays: tuple[float, float]) -> dict[str, Any]:
    return {"rule": _RULES.index(rule), "mean_decay": decays[0], "square_decay": decays[1]}


class NativeDescent:
    """Runs of steps of a stochastic gradient method, with a native oracle. `rule` is "plain", "adagrad" or "adam"."""

    def __init__(
        self,
        oracle: GradientOracle,
        coordinates: Coordinates,
        rule: str,
        decays: tuple[float, float],
        gradient_scale: float,
    ) -> None:
        flat, penalty = oracle.point.flat, oracle.penalty
        self._oracle, self._library = oracle, _library("descent", flat.dtype)
        # Plain steps with no regularizer leave an entry without gradient as it is, so a sparse step does the same.
        is_sparse = oracle.is_sparse or (rule == "plain" and penalty is None)
        self._model = _packed_model(self._library, oracle, coordinates, None, None if is_sparse else oracle.free)
        self._settings = {
            **_rule_fields(rule, decays),
            "is_sparse": is_sparse,
            "gradient_scale": gradient_scale,
            "l1": penalty and penalty.l1,
            "l2": penalty and penalty.l2,
            "shrinkage": np.ones_like(flat) if penalty and is_sparse and rule == "plain" else None,
        }
        self._minibatches = functools.cache(functools.partial(_packed_minibatches, self._library))

    def steps(self, minibatches: Minibatches, scale: float, order: Array, rates: Array, **state: Any) -> Array:
        """Steps on the minibatches `order`, up to the first that the oracle declines. Returns each step's loss.

        `state` has the fields of the struct `Descent` that belong to one trajectory.
        """
        descent = self._library.pack(_DESCENT, **self._settings, **state)
        values, done = np.empty(len(order)), np.zeros(1, np.int64)
        packed = self._minibatches(minibatches, scale)
        self._library.call(_DESCENT_STEPS, self._model, packed, descent, len(order), order, rates, values, done)
        self._oracle.after_native_steps()
        return values[: done[0]]


class NativeUpdate:
    """The update of all entries of `vector` in one step, for gradients from Python, which include any penalty."""

    def __init__(
        self, vector: Array, coordinates: Coordinates, rule: str, decays: tuple[float, float], gradient_scale: float
    ) -> None:
        self._vector, self._library = vector, _library("descent", vector.dtype)
        self._coordinates = _packed_coordinates(self._library, coordinates, vector.dtype, None)
        self._settings: dict[str, Any] = {
            **_rule_fields(rule, decays),
            "is_sparse": False,
            "gradient_scale": gradient_scale,
        }
        self._settings |= dict.fromkeys(("l1", "l2", "shrinkage"))

    def move(self, gradient: Array, rate: float, **state: Any) -> None:
        """Overwrites the gradient. `state` is as in `NativeDescent.steps`."""
        descent = self._library.pack(_DESCENT, **self._settings, **state)
        self._library.call(_DESCENT_MOVE, self._coordinates, descent, len(gradient), rate, self._vector, gradient)


class NativePlanes(Planes):
    """`Planes` in C, with the arguments of `ReferencePlanes`."""

    def __init__(self, blocks: int, length: int, capacity: int, dtype: np.dtype[Any]) -> None:
        self._library, self._blocks, self._dtype = _library("planes", dtype), blocks, dtype
        tiles = -(-length // _TILE)
        point, scratch = (_aligned_zeros(tiles * _TILE) for _ in range(2))
        self.point, self._covered = point[:length], np.empty(length, np.int64)
        self._dual = self._library.pack(
            _PLANES,
            blocks=blocks,
            capacity=capacity,
            oldest=np.zeros(blocks, np.uintp),
            point=point,
            scratch=scratch,
            scratch_tiles=np.empty(tiles + 1, np.int32),
            is_in_scratch=np.zeros(tiles, bool),
        )
        self.load(StoredPlanes.initial(blocks, dtype))
        weakref.finalize(self, self._library.release, _FREE_PLANES, self._dual).atexit = False

    def searcher(
        self, oracle: GradientOracle, minibatches: Minibatches, scale: float, coordinates: Coordinates, factors: Array
    ) -> Callable[[Array, float], int]:
        """A function of some blocks and a slack, which offers each block the plane that the native oracle finds.

        It keeps the oracle's parameters at `coordinates.apply(factors * point)`, where they must be at the start. It
        stops before a block that the oracle declines, and returns how many it has done.
        """
        model = _packed_model(self._library, oracle, coordinates, factors, None)
        packed = _packed_minibatches(self._library, minibatches, scale)

        def search(blocks: Array, slack: float) -> int:
            done = np.zeros(1, np.int64)
            self._library.call(_SEARCH_PLANES, self._dual, model, packed, len(blocks), blocks, slack, done)
            oracle.after_native_steps()
            return int(done[0])

        return search

    def offer(self, block: int, entries: Array, slope: Array, value: float, slack: float) -> Array:
        count, plane = np.zeros(1, np.int64), (len(entries), entries, slope.astype(self._dtype, copy=False), value)
        self._library.call(_OFFER_PLANE, self._dual, block, *plane, slack, len(self.point), self._covered, count)
        return self._covered[: count[0]].copy()

    def improve(self, blocks: Array) -> Array:
        self._library.call(_IMPROVE_PLANES, self._dual, len(blocks), blocks, gaps := np.empty(len(blocks)))
        return gaps

    def prune(self, patience: int) -> Array:
        self._library.call(_PRUNE_PLANES, self._dual, patience, values := np.empty(self._blocks))
        return values

    def store(self) -> StoredPlanes:
        sizes, library = np.zeros(2, np.int64), self._library
        nothing = library.pack(_STORED_PLANES, **dict.fromkeys(_STORED_PLANES.fields))
        library.call(_STORE_PLANES, self._dual, nothing, sizes)
        planes, entries = sizes.tolist()
        counts, starts, idle, indices = (np.zeros(n, np.int64) for n in (self._blocks, planes + 1, planes, entries))
        slopes = np.empty(entries, self._dtype)
        stored = StoredPlanes(counts, starts, idle, np.empty(planes), np.empty(planes), indices, slopes)
        library.call(_STORE_PLANES, self._dual, library.pack(_STORED_PLANES, **vars(stored)), sizes)
        return stored

    def load(self, stored: StoredPlanes) -> None:
        self._library.call(_LOAD_PLANES, self._dual, self._library.pack(_STORED_PLANES, **vars(stored)))


def _aligned_zeros(length: int) -> Array:
    zeros = aligned_empty((length,), np.dtype(np.float64))
    zeros.fill(0)
    return zeros
