"""Symmetry breaking: finds the values of a latent variable whose parameters start out equal.

If two components of a mixture start with the same parameters, they get the same gradient at every step, so no optimiser
ever tells them apart. Such parameters get random noise before training (see `start.py`).
"""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.scaling.indexing import EntryIndexer
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared

# The noise changes a factor's energy by about this much. Much less would leave the run on the plateau around a saddle.
_NOISE = 0.5
_USUAL_FEATURES = 16  # the number of sparse features taken to be present at once

_Axis = tuple[str, int]  # a parameter's name, and one of its axes


def noise_to_break_symmetry(
    graph: Graph, data: Corpus, point: ParameterValues, indexer: EntryIndexer, frozen: Collection[str]
) -> dict[str, float]:
    """The standard deviation of the noise for each parameter that treats two hidden values alike; usually none does."""
    hidden, deviations = _HiddenAxes(graph), dict[str, float]()
    for axes, labelled in hidden_values(graph, data):
        if _has_alike_values(point, indexer, axes, labelled):
            deviations |= {
                name: _NOISE / math.sqrt(hidden.terms_summed(name, point)) for name, _ in axes if name not in frozen
            }
    return deviations


def largest_step(graph: Graph, point: ParameterValues, frozen: Collection[str]) -> float:
    """The step of all entries, in standardised coordinates, that changes an energy about as much as the noise."""
    hidden = _HiddenAxes(graph)
    return _NOISE / math.sqrt(max(hidden.terms_summed(name, point) for name in point.patterns if name not in frozen))


def hidden_values(graph: Graph, data: Corpus) -> Iterator[tuple[list[_Axis], Any]]:
    """For each thing whose values the data does not give: the axes of parameters that run over them, and the values
    that some samples do give."""
    hidden = _HiddenAxes(graph)
    given = _given_labels([key for key in hidden.axes if key in hidden.outputs], data)
    observed = {*hidden.emitted, *(hidden.outputs - given.keys())}
    labelled = {axis for key in (*observed, *given) for axis in hidden.axes.get(key, ())}
    of_variables = {axis for key, axes in hidden.axes.items() if isinstance(key, str) for axis in axes}
    for key in [key for key in hidden.axes if key not in observed]:
        # Skip the axes that labels already tell apart. A minimum over a variable's values, as in a normaliser, hides
        # nothing beyond that variable.
        taken = set() if key in given else labelled if isinstance(key, str) else labelled | of_variables
        if axes := [axis for axis in hidden.axes[key] if axis not in taken]:
            yield axes, given.get(key, [])


class _HiddenAxes:
    """`axes` maps each thing that may be hidden to the axes of parameters that run over it.

    Such things are the values of a discrete variable, the elements of a latent array, a lattice's states, and the
    operands of a minimum or a soft minimum.

    A key is the variable's name; the latent's name and an axis; or the loop index, for the last two. `emitted` holds
    the loop indices that decide which label a lattice's arc emits.
    """

    def __init__(self, graph: Graph) -> None:
        self.axes: dict[Any, dict[_Axis, None]] = collections.defaultdict(dict)
        self.outputs = {field.name for field in graph.schema.with_role("output")}
        self._latents = {field.name for field in graph.schema.with_role("latent")}
        self._features = {field.name for field in graph.schema.fields if field.kind == "features"}
        self._summed_extents: dict[str, dict[int, Expr]] = collections.defaultdict(dict)
        self.emitted = graph.emitted_indices
        self._states = {*graph.path_indices, *self.emitted}
        for rule in graph.rules:
            self._add(rule.body, rule.loops)

    def terms_summed(self, name: str, point: ParameterValues) -> int:
        """About how many of the parameter's entries one energy adds up."""
        shape, extents = point.patterns[name].shape, self._summed_extents[name].items()
        return max(
            math.prod(_USUAL_FEATURES if extent.data in self._features else shape[n] for n, extent in extents), 1
        )

    def _add(self, body: Expr, loops: Sequence[Index]) -> None:
        parts = list(ex.parts(body, into_lets=True))
        keys: dict[Index, Any] = {index: index for index in self._states}
        keys |= {part.data: part.data for part in parts if part.op in (Op.MIN, Op.LOGSUMEXP)}
        for part in parts:
            if part.op in (Op.VARIABLE, Op.READ) and part.data.role != "let" and part.data.name in self._latents:
                plain = ((n, unchecked(arg)) for n, arg in enumerate(part.args))
                keys |= {arg.data: (part.data.name, n) for n, arg in plain if arg.op == Op.INDEX}
        summed = {part.data: part.args[0] for part in parts if part.op == Op.SUM}
        # The instances of a factor that all read the same variables add up as a sum's terms do.
        scope = {index for part in parts if part.op == Op.VARIABLE for index in part.free}
        summed |= {index: index.extent for index in loops if index not in scope and index not in keys}
        for read in (part for part in parts if part.op == Op.READ and part.data.role == "param"):
            for axis, arg in enumerate(read.args):
                found = [part.data.name for part in ex.parts(arg) if part.op == Op.VARIABLE]
                found = found or [keys[index] for index in arg.free if index in keys]
                for key in () if arg.depends_on("input") else found:
                    self.axes[key][read.data.name, axis] = None
                if arg.op == Op.INDEX and arg.data in summed:
                    self._summed_extents[read.data.name][axis] = summed[arg.data]


def _given_labels(outputs: Sequence[str], data: Corpus) -> dict[str, Array]:
    """For each output that some sample leaves out, the values that the others give."""
    if not (outputs and data.census.misses_labels):
        return {}
    parts = [part for reply in data.run_job(functools.partial(_labels_seen, outputs)) for part in reply]
    seen = {name: np.unique(np.concatenate([part[name] for part in parts])) for name in outputs}
    return {name: labels[labels >= 0] for name, labels in seen.items() if labels.min(initial=0) < 0}


def _labels_seen(outputs: Sequence[str], shards: Iterable[Prepared], threads: int) -> list[dict[str, Array]]:
    return [{name: np.unique(shard.batch.column(name)) for name in outputs} for shard in shards]


def _have_distinct_sums(point: ParameterValues, axes: Sequence[_Axis], count: int) -> bool:
    """Whether the sums of the entries along some dense axis tell its first `count` values apart, beyond rounding."""
    for name, axis in axes:
        if point.patterns[name].keys is None:
            values = to_host(point.values[name]).reshape(point.patterns[name].shape).clip(-1, 1)
            sums = values.sum(tuple(other for other in range(values.ndim) if other != axis), np.float64)[:count]
            if (np.diff(np.sort(sums)) > 1e-12 * values.size / max(count, 1)).all():
                return True
    return False


def _has_alike_values(point: ParameterValues, indexer: EntryIndexer, axes: Sequence[_Axis], labelled: Any) -> bool:
    """Whether two values that are not `labelled` have the same entries on all these axes, in any order."""
    count = min(point.patterns[name].shape[axis] for name, axis in axes)
    if _have_distinct_sums(point, axes, count):  # as after a random start; this takes far less time than the hash
        return False
    signatures = np.zeros(count)
    for number, (name, axis) in enumerate(axes):
        values = to_host(point.values[name]).reshape(-1).astype(np.float64)
        hashes = np.sin(1 + number + 1e3 * np.arcsinh(np.nan_to_num(values))) - np.sin(1 + number)  # a hash; 0 at 0
        signatures += np.bincount(indexer.along(name, axis), hashes, count)[:count]
    return bool((np.diff(np.sort(signatures[~np.isin(np.arange(count), labelled)])) < 1e-11).any())
