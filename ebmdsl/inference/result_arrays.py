"""A query's results for all samples as a few arrays, with no Python object for each sample.

Samples are solved in *blocks*. Each block's `Outcome` becomes one `ResultArrays`, and those are then joined. A
variable's *ragged* axes are those up to the last whose length differs by sample; they count its rows.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset, rows_of
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.inference.answers import elements_of, variables_of
from ebmdsl.inference.layout import Layout, known_widths
from ebmdsl.inference.outcome import Listed, Outcome
from ebmdsl.program.schema import Extent, Field

_MEAN_AND_VARIANCE = 2  # the length of the last axis of a real variable's marginals
_BY_SAMPLE = ("exact", "converged", "energy", "bound")  # the attributes that have a number for each sample


class ResultArrays(dict[str, Array]):
    """Maps each output and latent to one array for all samples. A query gives this with `arrays=True`.

    A variable of fixed shape is [samples, *shape]. Any other has its samples' rows end to end, as [rows, *fixed axes];
    `starts` delimits them, and `padded` gives the array with an axis of samples. Marginals add an axis of values.
    """

    shapes: dict[str, Array]  # for each array, [samples, ragged axes]: their lengths
    indices: dict[str, Array]  # for each array of labels, their indices in the domain's `vocabulary`
    exact: Array  # bool [samples]
    converged: Array  # bool [samples]
    energy: Array  # [samples]: of each answer; for marginals, the free energy
    bound: Array  # [samples]: a lower bound on the best such energy, or -inf

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}{list(array.shape)}" for name, array in self.items())
        return f"<ResultArrays of {len(self.exact)} samples: {listed}>"

    def starts(self, name: str) -> Array:
        """[samples + 1]: sample n has the rows of `self[name]` from `starts[n]` up to `starts[n + 1]`."""
        return ops.starts(self._shapes_of(name).prod(1))

    def padded(self, name: str, fill: Any = 0) -> Array:
        """`self[name]` on the host as [samples, *shape], with each ragged axis at its longest and `fill` in the gaps.

        It is a view if all samples have one shape.
        """
        shapes, rows, fill = self._shapes_of(name), to_host(self[name]), _single_value(fill)
        longest = shapes.max(0, initial=0)
        shape = (len(shapes), *longest, *rows.shape[1:])
        if (shapes == longest).all():
            return rows.reshape(shape)
        is_present = np.ones(shape[: 1 + len(longest)], bool)
        for axis, length in enumerate(longest):
            others = tuple(1 + other for other in range(len(longest)) if other != axis)
            is_present &= np.expand_dims(np.arange(length) < shapes[:, axis, None], others)
        if rows.dtype.kind == "U" and (fill == 0 or isinstance(fill, str)):
            padded = np.full(shape, fill or "", np.result_type(rows, np.array(fill or "")))
        else:
            padded = np.full(shape, fill, _dtype_with(rows, fill))
        padded[is_present] = rows
        return padded

    def _shapes_of(self, name: str) -> Array:
        if not isinstance(name, str) or name not in self.shapes:
            raise UsageError(unknown_choice("result", name, self))
        return self.shapes[name]


def _single_value(fill: Any) -> Any:
    """The fill as a scalar. Raises a UsageError for a collection, which NumPy would broadcast or fail on."""
    if getattr(fill, "ndim", None) == 0:
        return fill if isinstance(fill, np.generic) else fill.item()
    if isinstance(fill, Iterable) and not isinstance(fill, str | bytes):
        raise UsageError(f"fill must be a single value, such as 0, '' or None, but its type is {type(fill).__name__}")
    return fill


def _dtype_with(rows: Array, fill: Any) -> np.dtype[Any]:
    """A dtype that holds both the rows and the fill."""
    if rows.dtype.kind != "U" and isinstance(fill, int | float | np.number):
        for dtype in (np.result_type(rows, fill), np.result_type(rows, np.asarray(fill))):
            with contextlib.suppress(OverflowError, FloatingPointError), np.errstate(over="raise"):
                return np.array(fill, dtype).dtype
    return np.dtype(object)


def _started(outcome: Outcome) -> ResultArrays:
    """Results that have what the outcome says of each sample, and no variable yet."""
    results = ResultArrays()
    results.shapes, results.indices = {}, {}
    results.exact, results.converged = outcome.exact, outcome.converged
    results.energy, results.bound = outcome.values, outcome.bounds
    return results


def _ragged_shapes(data: Dataset, field: Field) -> Array:
    return np.array([data.counts([extent]) for extent in field.outer], np.int64).reshape(len(field.outer), len(data)).T


def _labels_at(vocabulary: Vocabulary, domain: Extent | None, indices: Array) -> Array:
    """The labels with these indices; None, in an array of objects, for an index that is no label's."""
    if domain is None or isinstance(labels := vocabulary.labels(domain), range):
        return indices
    if indices.size and not 0 <= indices.min() <= indices.max() < len(labels):
        return np.asarray(np.array([*labels, None], object)[indices])
    plain = np.array(labels)  # which would turn numbers among strings into text, and drop a string's last "\0"
    return np.asarray((plain if plain.tolist() == list(labels) else np.array(labels, object)).take(indices))


def answer_arrays(layout: Layout, outcome: Outcome) -> ResultArrays:
    """Each sample's configuration in the outcome, with its labels as the user wrote them."""
    results, data, vocabulary = _started(outcome), layout.batch.data, layout.batch.vocabulary
    for field in variables_of(vocabulary.schema):
        shape = (int(data.starts(field.outer)[-1]), *field.inner)
        _add_variable(results, vocabulary, field, to_host(elements_of(layout, outcome, field)).reshape(shape))
        results.shapes[field.name] = _ragged_shapes(data, field)
    for name, listed in outcome.lists.items():
        _add_list(results, vocabulary, name, listed)
    return results


def _add_variable(results: ResultArrays, vocabulary: Vocabulary, field: Field, values: Array) -> None:
    results[field.name] = values = values if field.kind == "real" else values.astype(np.int64)
    if field.kind == "label":
        results.indices[field.name] = values
        results[field.name] = _labels_at(vocabulary, field.values, values)


def _add_list(results: ResultArrays, vocabulary: Vocabulary, name: str, listed: Listed) -> None:
    """Adds a lattice's path, or the sequence that it emits. An item of several coordinates takes a last axis."""
    items = listed.items.astype(np.int64, order="C")
    if len(listed.domains) == 1:
        results[name], results.indices[name] = _labels_at(vocabulary, listed.domains[0], items[:, 0]), items[:, 0]
    elif not any(listed.domains):
        results[name], results.indices[name] = items.copy(), items
    else:  # a look-up in short tables makes no Python object for each coordinate
        places, tables = np.empty_like(items), list[Array]()
        for n, (domain, column) in enumerate(zip(listed.domains, listed.items.T, strict=True)):
            lowest = int(column.min(initial=0))
            np.add(column, sum(map(len, tables)) - lowest, out=places[:, n])
            tables.append(_labels_at(vocabulary, domain, np.arange(lowest, column.max(initial=0) + 1)))
        dtype = np.int64 if all(table.dtype == np.int64 for table in tables) else object
        results[name] = np.concatenate([table.astype(dtype) for table in tables]).take(places)
        results.indices[name] = items
    results.shapes[name] = listed.counts.astype(np.int64)[:, None]


def marginal_arrays(
    layout: Layout, outcome: Outcome, rows: Mapping[str, Array], further_shapes: Mapping[str, Array]
) -> ResultArrays:
    """The `rows` of `Solver.marginals` in their variables' shapes. `further_shapes` is that of the `Problem`."""
    results, data = _started(outcome), layout.batch.data
    for field in variables_of(layout.batch.vocabulary.schema):
        width = _MEAN_AND_VARIANCE if field.kind == "real" else layout.widths[field.name]
        shape = (int(data.starts(field.outer)[-1]), *field.inner, width)
        found = rows[field.name][:, :width]
        is_sized = field.kind == "index" and isinstance(field.values, str)
        if is_sized and (layout.value_counts[field.name] < width).any():  # a solver leaves anything past its values
            counts = np.repeat(layout.value_counts[field.name], data.counts(field.shape))
            found = np.where(sent_to(found, np.arange(width) < counts[:, None]), found, 0)
        results[field.name] = found.reshape(shape)
        results.shapes[field.name] = _ragged_shapes(data, field)
    for name, shapes in further_shapes.items():
        results[name], results.shapes[name] = rows[name], shapes
    return results


def no_results(vocabulary: Vocabulary, paths: Mapping[str, int], are_marginals: bool) -> ResultArrays:
    """The results for no samples: an empty array for each variable, and for each of `Plan.paths`."""
    results, widths = _started(Outcome.unknown(0, np.zeros(0, np.int64))), known_widths(vocabulary)
    for field in variables_of(vocabulary.schema):
        results.shapes[field.name] = np.zeros((0, len(field.outer)), np.int64)
        if are_marginals:
            width = _MEAN_AND_VARIANCE if field.kind == "real" else widths.get(field.name, 0)
            results[field.name] = np.zeros((0, *field.inner, width))
        else:
            _add_variable(results, vocabulary, field, np.zeros((0, *field.inner)))
    for name, axes in paths.items():
        if are_marginals:
            results[name], results.shapes[name] = np.zeros(0), np.zeros((0, axes), np.int64)
        else:
            _add_list(results, vocabulary, name, Listed(np.zeros((0, axes)), np.zeros(0), (None,) * axes))
    for field in vocabulary.schema.with_role("output"):
        if field.is_sequence and not are_marginals:
            domain = str(field.values) if field.kind == "label" else None
            _add_list(results, vocabulary, field.name, Listed(np.zeros((0, 1)), np.zeros(0), (domain,)))
    return results


def joined(parts: Sequence[ResultArrays]) -> ResultArrays:
    """The results of several runs of samples as one. There must be at least one part."""
    first, *rest = [part for part in parts if len(part.exact)] or parts[:1]
    if not rest:
        return first
    parts = [first, *rest]
    results = ResultArrays({name: _concatenated([part[name] for part in parts]) for name in first})
    results.shapes = {name: np.concatenate([part.shapes[name] for part in parts]) for name in first.shapes}
    results.indices = {name: np.concatenate([part.indices[name] for part in parts]) for name in first.indices}
    for name in _BY_SAMPLE:
        setattr(results, name, np.concatenate([getattr(part, name) for part in parts]))
    return results


def picked(whole: ResultArrays, samples: Array) -> ResultArrays:
    """The results of these samples, which may repeat."""
    rows = {name: rows_of(whole.starts(name), samples) for name in whole}
    results = ResultArrays({name: array[sent_to(array, rows[name])] for name, array in whole.items()})
    results.shapes = {name: shapes[samples] for name, shapes in whole.shapes.items()}
    results.indices = {name: indices[rows[name]] for name, indices in whole.indices.items()}
    for name in _BY_SAMPLE:
        setattr(results, name, getattr(whole, name)[samples])
    return results


def _concatenated(arrays: Sequence[Array]) -> Array:
    """Marginals get zeros for the values that their block lacks, where each sample has its own number of values."""
    widths = {array.shape[-1] for array in arrays}
    if arrays[0].ndim == 1 or len(widths) == 1:
        return np.concatenate(arrays)
    padded = [ops.zeros(array, (*array.shape[:-1], max(widths))) for array in arrays]
    for wide, array in zip(padded, arrays, strict=True):
        wide[..., : array.shape[-1]] = array
    return np.concatenate(padded)
