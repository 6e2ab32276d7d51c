"""A model whose queries or loss run in one call into C, and the arguments of those calls.

The *driver* (driver.h) calls the model's generated functions and its structure's solver. model.h describes its tables
of pointers. A *point* is the parameters' values. A *product* is one of sparse features and a parameter, and its *wide
rows* are a padded copy of the weights of the features that have many.
"""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.c_calls import REAL, In, Out, Packed, Pointers, PointerTable
from ebmdsl.backends.cores import available_cores
from ebmdsl.backends.interface import Array, Over, SparseProduct
from ebmdsl.backends.layers import address_of
from ebmdsl.backends.precision import LARGEST_RATIO
from ebmdsl.backends.threads import recycle_freed_memory, run_each
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.errors import EbmError, UnbuiltError
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.outcome import Listed, Outcome
from ebmdsl.inference.plan import NativeSolver, Plan, Purpose, Route
from ebmdsl.inference.problem import RandomState
from ebmdsl.program.program import ENERGY, Loss, Query
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.description import Description, functions_of, sources_of
from ebmdsl.runtime.parameters import Gradient, ParameterValues
from ebmdsl.runtime.sparse import Pattern

_contiguous, _INDEX = np.ascontiguousarray, np.dtype(np.int64)
_INT32, _INT64, _REALS = (In(dtype, optional=True) for dtype in (np.int32, np.int64, REAL))
_SHARED_TYPES = {"bool": np.dtype(bool), "int": np.dtype(np.int64), "text": np.dtype(np.int64)}
_SPLIT = (_INT64, _INT32, _REALS, _INT64, _INT64, _INT32, _REALS)
_PATTERN = (_INT64, _INT64, _INT32, _INT32, _INT64)

Wanted = Literal["values", "answers", "marginals"]  # of a query


def is_one_call(plan: Plan, batch: Batch, loss: Loss | None, step_size: int = 0) -> bool:
    """Whether this loss can run in one call on such samples; for None, whether queries can.

    With a `step_size`, it is whether a run of steps on so many samples each should.
    """
    solver = _native_solver(plan, batch, loss)
    if solver is None or (loss is None and "all" not in solver.sets):
        return False
    if not (_takes(solver, batch) and _has_route(solver, batch, loss)):
        return False
    return not (step_size and solver.is_long_step and solver.is_long_step(batch, step_size))


def _has_route(solver: NativeSolver, batch: Batch, loss: Loss | None) -> bool:
    queries = loss.queries if loss else [Query("all", math.inf)]
    return not solver.route or bool(solver.route(batch, queries, "loss" if loss else "values", RandomState(0)))


def _takes(solver: NativeSolver, batch: Batch) -> bool:
    try:
        return solver.takes is None or not batch.count or solver.takes(batch)
    except EbmError:  # the Python path reports it, unless it finds another fault first
        return False


def _native_solver(plan: Plan, batch: Batch, loss: Loss | None) -> NativeSolver | None:
    """The plan's solver in C, if this loss can run in one call; for None, if queries can. It builds nothing."""
    program, widths = plan.program, known_widths(batch.vocabulary)
    if batch.kernels.name != "c":
        return None
    is_unlearned = any(field.kind == "label" and field.name not in widths for field in program.schema.discrete)
    if not (program.schema.with_role("output", "latent") or plan.paths) or is_unlearned or 0 in widths.values():
        return None
    if loss is not None and (loss.drawn or loss.takes_means or ENERGY not in loss.tables):
        return None
    sources = list(sources_of(program, loss).values())
    solver = plan.refined(widths, sources).native_solver(batch.kernels, widths, sources)
    if solver is None or (loss is not None and any(query.over not in solver.sets for query in loss.queries)):
        return None
    return solver if functions_of(program, loss, solver) else None


def native_model(plan: Plan, batch: Batch, loss: Loss | None, point: ParameterValues) -> "NativeModel | None":
    """The native form of this loss, or of the queries for None, if there is one. The plan keeps the last of each."""
    key = (batch.vocabulary, batch.kernels, *point.patterns.values())
    known_key, model = plan.cache.get((NativeModel, loss, batch.dtype), (None, None))
    if key != known_key:
        solver = _native_solver(plan, batch, loss)
        model = solver and NativeModel(plan, batch, loss, point.patterns, solver)
        plan.cache[NativeModel, loss, batch.dtype] = key, model
    return model  # type: ignore[no-any-return]


class NativeModel:
    """A loss, or the queries on the energy, for one vocabulary, dtype and set of sparse entries.

    It builds its C at its first call. A call's values are NaN from the first sample on that needs the Python path.
    """

    def __init__(
        self, plan: Plan, batch: Batch, loss: Loss | None, patterns: Mapping[str, Pattern], solver: NativeSolver
    ) -> None:
        self._program, self._dtype, self._patterns, self._solver = plan.program, batch.dtype, dict(patterns), solver
        self._description = described = Description(plan, solver, loss, batch.vocabulary, self._patterns)
        self.library = native.driver_library(batch.dtype, solver.header, solver.chooses_points)
        self.chooses_points, self._reals = solver.chooses_points, plan.program.schema.continuous
        self._kernels, self.needs_float64 = batch.kernels, plan.program.needs_float64
        self.sets, self.paths, self.needs_route = solver.sets, plan.paths, solver.route is not None
        self._loss = loss
        self.shares_routes = solver.is_long_step is None  # whether threads may take different samples of one route
        self._products = [(p.features, p.parameter, p.axis) for p in described.products]
        self._computes_on_data = any(function.computes_on_data for function in described.functions)
        self._reads_text = any(function.reads_text for function in described.functions)
        self._last_parameters: Pointers | None = None
        self._last_point: tuple[ParameterValues, tuple[Pointers, list[Array | None]]] | None = None
        self._shared: tuple[list[Array], bool] | None = None
        self._columns = [(field.name, field.kind) for field in described.columns]
        self._real_columns = {name for name, kind in self._columns if kind == "real"}
        self._is_narrow = batch.dtype != np.float64
        self._latents = [field for field in plan.program.schema.discrete if field.role == "latent"]
        self._outputs = [field.name for field in plan.program.schema.discrete if field.role == "output"]
        self._value_sizes = [str(f.values) for f in plan.program.schema.discrete if f.values in described.sizes]
        # A formula computes in float64.
        reals = [batch.dtype] * (len(described.functions) - bool(loss)) + [np.dtype(np.float64)] * bool(loss)
        self._function_dtypes = reals
        self._shared_dtypes = [
            _SHARED_TYPES.get(kind, real)
            for function, real in zip(described.functions, reals, strict=True)
            for kind in function.shared_kinds
        ]
        self._preparing = [pair for pair in zip(described.functions, reals, strict=True) if pair[0].prepared]
        columns = {"features": [_INT64, _INT32, _REALS], "real": [_REALS]}
        data = [_INT64] * len(described.sizes) + [k for _, kind in self._columns for k in columns.get(kind, [_INT64])]
        sums = [Out(REAL, optional=True)] * (1 + len(self._products) + len(described.inputs))
        data += map(In, self._shared_dtypes)
        data += [In(np.uint8), _INT64] * sum(len(function.prepared_kinds) for function in described.functions)
        self._data_table = PointerTable("data", data, batch.dtype)
        self._split_table = PointerTable("splits", _SPLIT * len(self._products), batch.dtype)
        self._parameter_table = PointerTable(
            "parameters", [_REALS] * (len(patterns) + len(self._products)), batch.dtype
        )
        self._gradient_table = PointerTable("gradients", sums, batch.dtype)

    @functools.cached_property
    def packed(self) -> Packed | None:
        """The struct `Model`; None if the generated functions do not build, so that every call declines.

        They, the driver, any layers and the solver's kernels are built side by side.
        """
        recycle_freed_memory()
        functions = self._description.functions
        builds: list[Callable[[], Any]] = [lambda: self.library.load(native.RUN_QUERY)]
        for function, real in zip(functions, self._function_dtypes, strict=True):
            builds.append(functools.partial(native.unit_library, function, real, self._dtype))
        builds += self._solver.settings, lambda: [address_of(self._kernels, name) for name in self._description.layers]
        try:
            _, *units, settings, layers = run_each(lambda build: build(), builds, available_cores())
        except UnbuiltError:
            return None
        addresses = [
            [_address(getattr(unit, f"ebm_{name}")) if name in function.passes else 0 for name in native.PASSES]
            for function, unit in zip(functions, units, strict=True)
        ]
        return self._description.pack(self.library, self._dtype, settings, layers, addresses)

    @functools.cached_property
    def _fixed_patterns(self) -> Pointers:
        return self.patterns(will_refresh=False)

    def patterns(self, will_refresh: bool) -> Pointers:
        """The table `patterns`. With `will_refresh`, it also says where each entry lies in the wide rows."""
        arrays: list[Array | None] = []
        for _, name, axis in self._products:
            matrix = self._patterns[name].matrix(axis)
            is_kept = will_refresh and matrix.forms is not None
            firsts, entries, columns, _ = matrix.entries_by_feature()
            arrays += [
                firsts,
                None if firsts is not None and axis == 0 else entries,  # see `entry_at` in sparse.h
                columns,
                matrix.forms,
                matrix.wide_places(self._dtype) if is_kept else None,
            ]
        keys = [self._patterns[name].keys for name in self._description.keyed]
        return PointerTable("patterns", _PATTERN * len(self._products) + (_INT64,) * len(keys), self._dtype).pack(
            arrays + keys
        )

    def must_widen(self, batch: Batch) -> bool:
        """Whether the model's source needs float64; or else the call computes with data that float32 would round.

        If only its tables do, Python's path serves instead, unless the solver is bound by those.
        """
        if self._is_narrow and self.needs_float64:
            return True
        is_worth_it = self._computes_on_data and self._solver.is_bound_by_tables
        if not (self._is_narrow and (self._description.has_unrounded_tables or is_worth_it)):
            return False
        is_rounded = any(batch.data.columns[name].itemsize > self._dtype.itemsize for name in self._real_columns)
        return is_rounded and not self._needs_float64(batch)

    def data(self, batch: Batch) -> Pointers | None:
        """The table `data`; None if the batch has sets of labels, or digits that only the Python path would keep, or if
        the solver does not take it."""
        try:
            return self._data(batch) if _takes(self._solver, batch) else None
        except EbmError:  # the Python path may find another fault first
            return None

    def _data(self, batch: Batch) -> Pointers | None:
        data, dtype = batch.data, self._dtype
        if data.label_sets or (self._is_narrow and self._needs_float64(batch)):
            return None
        if self.needs_route and self._loss and not _has_route(self._solver, batch, self._loss):
            return None
        if (known := self._shared) is None or self._reads_text:
            known = self._shared = self._shared_arrays(batch)
        shared, is_rounded = known
        arrays: list[Array | None] = []
        for name in self._description.sizes:
            arrays.append(_contiguous(data.sizes[name], _INDEX))
        for name, kind in self._columns:
            column = data.columns[name]
            if kind == "features":
                arrays += (
                    column.starts,
                    column.ids,
                    None if column.scales is None else _contiguous(column.scales, dtype),
                )
            elif kind == "real":
                is_rounded |= column.itemsize > dtype.itemsize
                arrays.append(_contiguous(column, dtype))
            else:
                arrays.append(_contiguous(column, _INDEX))
        arrays += shared
        if self._preparing:
            prepared, is_any_rounded = self._prepared_arrays(batch)
            arrays += prepared
            is_rounded |= is_any_rounded
        return None if is_rounded and self._computes_on_data else self._data_table.pack(arrays)

    def _needs_float64(self, batch: Batch) -> bool:
        """The rules for the data. The driver applies the last of them to columns that are not large."""
        data = batch.data
        for name in self._program.numeric_fields:
            column = data.columns[name]
            if isinstance(column, FeatureRows) and column.scales is None:
                continue
            is_plain = name in self._real_columns and column.dtype == self._dtype
            if not (is_plain and data.magnitude(name) <= LARGEST_RATIO):
                with np.errstate(all="ignore"):  # a layer's inputs may hold inf
                    if batch.needs_float64([name]):
                        return True
        return False

    def _shared_arrays(self, batch: Batch) -> tuple[list[Array], bool]:
        """What the functions share between samples, and whether any of it had to be rounded."""
        with np.errstate(all="ignore"):
            found = [
                np.asarray(x) for each in self._description.functions if each.shared for x in each.shared(batch)[0]
            ]
            arrays = [np.array(x, dtype, order="C") for x, dtype in zip(found, self._shared_dtypes, strict=True)]
        return arrays, not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(found, arrays, strict=True))

    def _prepared_arrays(self, batch: Batch) -> tuple[list[Array], bool]:
        """The bytes of each prepared array and each sample's first byte; and whether any had to be rounded."""
        arrays, is_rounded, bounds = list[Array](), False, np.arange(batch.count + 1)
        for function, real in self._preparing:
            assert function.prepared is not None
            with np.errstate(all="ignore"):
                results = function.prepared(batch)[0]
                for kind, values, samples in zip(function.prepared_kinds, results[::2], results[1::2], strict=True):
                    array = _contiguous(values, _SHARED_TYPES.get(kind, real))
                    is_rounded |= array.dtype != values.dtype and not np.array_equal(array, values, equal_nan=True)
                    row_bytes = array.itemsize * math.prod(array.shape[1:])
                    arrays += array.reshape(-1).view(np.uint8), samples.searchsorted(bounds) * row_bytes
        return arrays, is_rounded

    def splits(self, batch: Batch) -> Pointers | None:
        """The table `splits`, which repays its making if the batch is evaluated again; None if it would be empty."""
        if not self._products:
            return None
        arrays: list[Array | None] = []
        for field, name, axis in self._products:
            if (matrix := self._patterns[name].matrix(axis)).forms is None:
                arrays += [None] * len(_SPLIT)
            else:
                product = matrix.product(name, batch.column(field), self._dtype, batch.kernels)
                arrays += _split_arrays(product, batch.data.starts(self._program.schema.field(field).outer))
        return self._split_table.pack(arrays)

    def parameters(self, values: Sequence[Array], wide_rows: Sequence[Array | None]) -> Pointers:
        """The table `parameters`."""
        return self._parameter_table.pack([*values, *wide_rows])

    def own_wide_rows(self, values: Mapping[str, Array]) -> list[Array | None]:
        """New wide rows for each product with a sparse parameter. A dense one is read in place."""
        matrices = ((name, self._patterns[name].matrix(axis)) for _, name, axis in self._products)
        return [None if matrix.forms is None else matrix.wide_rows(values[name]) for name, matrix in matrices]

    def _wide_rows(self, batch: Batch, point: ParameterValues) -> list[Array | None]:
        """The point's wide rows for each product, unless a dense parameter has more rows than the batch reads."""
        found = []
        for features, name, axis in self._products:
            pattern, rows = self._patterns[name], batch.data.columns[features]
            assert isinstance(rows, FeatureRows)
            is_worth_it = pattern.keys is not None or len(rows.ids) >= pattern.shape[axis]
            found.append(point.wide_rows(name, axis) if is_worth_it else None)
        return found

    def _parameters_for(self, batch: Batch, point: ParameterValues) -> tuple[Pointers, list[Array | None]]:
        """The table `parameters`, which is made anew only for other arrays; and the wide rows in it."""
        if (known := self._last_point) and known[0] is point:
            return known[1]
        wide_rows = self._wide_rows(batch, point) if self._products else []
        arrays, last = [*point.values.values(), *wide_rows], self._last_parameters
        if last is None or not all(map(operator.is_, arrays, last.arrays)):
            last = self._last_parameters = self._parameter_table.pack(arrays)
        is_for_any_call = not point.holds_copies and all(rows is not None for rows in wide_rows)
        self._last_point = (point, (last, wide_rows)) if is_for_any_call else None
        return last, wide_rows

    def route(self, batch: Batch, purpose: Purpose, random_state: RandomState | None) -> Route | None:
        """The methods for the loss's queries, if the model `needs_route`. None then means the Python path."""
        assert self._loss is not None
        return self._solver.route(batch, self._loss.queries, purpose, random_state) if self._solver.route else None

    def query(
        self,
        batch: Batch,
        data: Pointers,
        splits: Pointers | None,
        point: ParameterValues,
        over: Over,
        beta: float,
        wanted: Wanted,
    ) -> "Solved | None":
        """Each sample's soft minimum, with more if that is `wanted`; None if the samples need the Python path."""
        route = None
        if self._solver.route:
            purpose: Purpose = "marginals" if wanted == "marginals" else "values"
            route = self._solver.route(batch, [Query(over, beta)], purpose, None)
        if (self.needs_route and route is None) or self.packed is None:
            return None
        dataset, size, reals = batch.data, 0, None
        rows: dict[str, Array] = {}
        if self._reals and wanted != "values":
            if not self.chooses_points:
                return None
            ends = [*itertools.accumulate(int(dataset.starts(field.shape)[-1]) for field in self._reals)]
            reals = np.empty((ends[-1], 2), self._dtype)
            rows = {field.name: reals[a:b] for field, a, b in zip(self._reals, [0, *ends], ends, strict=False)}
        for name in self._outputs:
            size += dataset.columns[name].size
        for field in self._latents:
            size += int(dataset.counts(field.shape).sum())
        values, labels = np.empty(count := len(dataset.numbers)), np.empty(size, np.int32)
        marginals = None
        if wanted == "marginals":
            widest = max([self._description.labels, *(ops.longest(dataset.sizes[name]) for name in self._value_sizes)])
            marginals = np.empty((size, widest), self._dtype)
        tables = self.packed, self._fixed_patterns, data, splits, self._parameters_for(batch, point)[0]
        arguments = (*tables, count, native.OVER[over], beta, values, labels, marginals, reals)
        if wanted == "values" or not self._solver.lists:
            self.library.call(native.RUN_QUERY, *arguments, route and route.memory, None)
            if math.isnan(values[-1]):
                return None
            outcome = Outcome.exactly(values, labels)
            if route:
                route.mark(outcome)
            if rows and wanted == "answers":
                outcome.reals = {name: moments[:, 0].copy() for name, moments in rows.items()}
            return Solved(outcome, marginals, {}, rows)
        lists = self._query_with_lists(arguments)
        if math.isnan(values[-1]):
            return None
        solved = Solved(Outcome.exactly(values, labels), marginals, {}, {})
        for (name, domains), lengths, items in zip(self._solver.lists, lists[::2], lists[1::2], strict=True):
            if marginals is None:
                solved.outcome.lists[name] = Listed(
                    items.view(np.int32).reshape(-1, len(domains)), lengths.view(_INDEX), domains
                )
            elif name in self.paths:
                solved.further[name] = lengths.view(_INDEX).reshape(count, -1), items.view(self._dtype)
        return solved

    def _query_with_lists(self, arguments: Sequence[Any]) -> list[Array]:
        """Runs a query, and returns the bytes of the lists that the solver filled."""
        lists, words = np.zeros((2 * len(self._solver.lists), native.LIST_WORDS), np.int64), None
        try:
            self.library.call(native.RUN_QUERY, *arguments, None, lists)
            lengths = lists[:, 0].tolist()
            starts = list(itertools.accumulate((-(-length // 8) * 8 for length in lengths), initial=0))
            words = np.empty(starts[-1] // 8, np.int64)
        finally:
            self.library.release(native.TAKE_LISTS, lists, len(lists), words)
        joined = words.view(np.uint8)
        return [joined[start : start + length] for start, length in zip(starts, lengths, strict=False)]

    def losses(
        self,
        batch: Batch,
        data: Pointers,
        splits: Pointers | None,
        point: ParameterValues,
        gradient: Gradient | None,
        weights: Array | None,
        route: Route | None,
    ) -> Array:
        """Each sample's loss. The gradients of those that are not NaN, times the `weights`, are added to `gradient`."""
        if (self.needs_route and route is None) or self.packed is None:
            return np.full(batch.count, np.nan)
        (parameters, wide_rows), sums, losses = self._parameters_for(batch, point), None, np.empty(batch.count)
        if gradient is not None:
            arrays: list[Array | None] = [gradient.sums]
            for (_, name, axis), rows in zip(self._products, wide_rows, strict=True):
                arrays.append(None if rows is None else gradient.wide_rows(name, axis))
            for field in self._description.inputs:
                arrays.append(gradient.input_sums(batch, field.name))
            sums, weights = self._gradient_table.pack(arrays), _contiguous(weights, np.float64)
            assert weights.shape == losses.shape
        tables = self.packed, self._fixed_patterns, data, splits, parameters, sums
        self.library.call(native.RUN_LOSSES, *tables, len(losses), weights, losses, route and route.memory)
        return losses


class Solved(NamedTuple):
    """The result of a query."""

    outcome: Outcome
    marginals: Array | None  # [positions, labels]
    further: dict[str, tuple[Array, Array]]  # the shapes and the marginals of each of `Plan.paths`
    moments: dict[str, Array]  # with the marginals, each real variable's means and variances


def _split_arrays(p: SparseProduct, first_rows: Array) -> tuple[Array | None, ...]:
    """A split's slots, for samples that start at these rows."""
    starts = np.searchsorted(p.single_places, first_rows * p.columns)
    return p.wide_starts, p.wide_rows, p.wide_scales, starts, p.single_places, p.single_entries, p.single_scales


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
