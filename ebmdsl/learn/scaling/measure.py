"""Evaluates, on the training data, the columns that `forms.py` found as expressions.

A weight may multiply `log(x[t, i])` and not a plain input, so the expressions are compiled to a NumPy function, as the
model is. That runs on a fixed random choice of samples. Sparse features are cheap, so their moments are summed over all
the data. The results are the same however the data is cut into shards.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.compiler.codegen.module import load_function
from ebmdsl.compiler.driver import function_source
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.lower import Lowering
from ebmdsl.compiler.ir.tensor import Tensor
from ebmdsl.data.batch import Batch
from ebmdsl.errors import Span
from ebmdsl.learn.corpus import Corpus, Samples
from ebmdsl.learn.scaling.forms import Columns
from ebmdsl.program.schema import Schema
from ebmdsl.runtime.prepared import Prepared

# Samples are drawn in rounds, up to these totals, until there are enough samples, rows and numbers, or the next round
# would give too many numbers. Each inner tuple is copied out of the corpus at once, and only if it is needed.
_ROUNDS, _GROWTH = ((4, 32, 256), (2048,), (16384,)), 8
_ENOUGH_SAMPLES, _ENOUGH_ROWS, _ENOUGH_NUMBERS, _MAX_NUMBERS = 256, 1500, 1 << 17, 1 << 22


@dataclass(frozen=True)
class FeatureMoments:
    """For each sparse feature of a set: how many `rows` have it, and the sums of its values and of their squares.

    The moments of shards add up with `+`.
    """

    rows: int
    counts: Array
    sums: Array
    squares: Array

    def __add__(self, other: "FeatureMoments") -> "FeatureMoments":
        return FeatureMoments(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def feature_moments(schema: Schema, data: Corpus) -> dict[str, FeatureMoments]:
    """The moments of each input of sparse features, by name, except for those whose values are all 1."""
    names = [field.name for field in schema.with_role("input") if field.kind == "features"]
    parts = [part for part in data.run_job(functools.partial(_feature_moments, names)) if part] if names else []
    totals = {name: functools.reduce(FeatureMoments.__add__, (part[name] for part in parts)) for name in names}
    return {name: moments for name, moments in totals.items() if (moments.squares != moments.counts).any()}


def _feature_moments(names: Sequence[str], shards: Iterable[Prepared], threads: int) -> dict[str, FeatureMoments]:
    totals: dict[str, FeatureMoments] = {}
    for shard in shards:
        for name in names:
            rows, extent = shard.batch.column(name), shard.batch.extent(name)
            if rows.scales is None:
                counts = sums = squares = np.bincount(rows.ids, minlength=extent)
            else:
                values = rows.scales.astype(np.float64)
                counts, sums, squares = (np.bincount(rows.ids, w, extent) for w in (values != 0, values, values**2))
            moments = FeatureMoments(len(rows.starts) - 1, counts, sums, squares)
            totals[name] = totals[name] + moments if name in totals else moments
    return totals


def sampled_columns(wanted: Iterable[Columns], data: Corpus, dtype: np.dtype[Any], span: Span) -> dict[Columns, Array]:
    """The matrix [rows, columns] of each of `wanted` that has any rows, on a random choice of the samples.

    The choice is always the same, and leaves out samples of weight 0. `dtype` is that of the parameters, and `span` is
    the place in the source that errors cite.
    """
    wanted = list(dict.fromkeys(wanted))
    if not wanted:
        return {}
    job = functools.partial(_evaluate, _generate_source(wanted, span), dtype)
    found: list[list[Array]] = [[] for _ in wanted]
    for total, samples in _rounds(data):
        shards = [shard for reply in samples.run_job(job) for shard in reply]
        for parts, pairs in zip(found, zip(*shards, strict=True), strict=True):
            if nonempty := [pair for pair in pairs if len(pair[0])]:
                segment_ids, values = map(np.concatenate, zip(*nonempty, strict=True))
                parts.append(values[np.argsort(segment_ids, kind="stable")])
        numbers, rows = sum(p.size for parts in found for p in parts), min(sum(map(len, parts)) for parts in found)
        is_enough = total >= _ENOUGH_SAMPLES and rows >= _ENOUGH_ROWS and numbers >= _ENOUGH_NUMBERS
        if is_enough or numbers * min(_GROWTH * total, data.count) > _MAX_NUMBERS * total:
            break
    return {columns: np.concatenate(parts) for columns, parts in zip(wanted, found, strict=True) if parts}


def _rounds(data: Corpus) -> Iterator[tuple[int, Samples]]:
    """Yields the number of samples drawn so far, and those that the round adds."""
    indices, drawn = np.random.default_rng(0).choice(data.count, min(data.count, _ROUNDS[-1][-1]), replace=False), 0
    for totals in _ROUNDS:
        bounds = list(itertools.pairwise(sorted({drawn, *(min(total, len(indices)) for total in totals)})))
        subsets = data.subsets([indices[start:stop] for start, stop in bounds]) if bounds else []
        for (_, drawn), samples in zip(bounds, subsets, strict=True):
            yield drawn, samples


def _generate_source(wanted: Sequence[Columns], span: Span) -> str:
    """The source of a function from a batch to two arrays for each matrix: its rows' samples, and its values."""
    lowering = Lowering()
    b, results = lowering.builder, list[Tensor]()
    for columns in wanted:
        rows = lowering.instances(columns.steps, "rows", span)
        cells, axes = lowering.along(columns.axes, rows)
        assert rows.ragged_axis is not None and cells.ragged_axis is not None
        value = b.spread(lowering.lower(columns.value, cells), [cells.ragged_axis, *axes])
        results += [b.spread(b.iota(b.samples), [rows.ragged_axis]), value]
    return function_source("columns", "The data that parameters meet.", ArrayFunction(b, results))


@functools.lru_cache(maxsize=1)
def _compiled(source: str) -> Any:
    return load_function(source, "columns")


def _on_host(batch: Batch) -> Batch:
    """The batch on the host, where the results are wanted. A device may have no memory to spare."""
    columns = {name: to_host(column) if is_on_device(column) else column for name, column in batch.data.columns.items()}
    data = batch.data.with_columns(batch.data.fields, columns)
    return dataclasses.replace(batch, data=data, kernels=batch.kernels.host)


def _evaluate(
    source: str, dtype: np.dtype[Any], shards: Iterable[Prepared], threads: int
) -> list[list[tuple[Array, Array]]]:
    """A job that gives, for each shard and each matrix, the sample number of each row and the values."""
    results = []
    for shard in shards:
        batch, data = _on_host(shard.batch), shard.batch.data
        with np.errstate(all="ignore"):
            arrays = _compiled(source)(batch.in_float64() if dtype == FLOAT64 else batch)[0]
        pairs = []
        for segment_ids, values in zip(arrays[::2], arrays[1::2], strict=True):
            has_weight = data.weight_of_each[segment_ids] > 0
            values = values.reshape(len(segment_ids), values.size // max(len(segment_ids), 1))
            pairs.append((data.numbers[segment_ids][has_weight], values[has_weight]))
        results.append(pairs)
    return results
