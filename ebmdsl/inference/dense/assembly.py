"""Which queries on a dense model run in one native call, and the *route* that tells kernels/assembly.h how.

routing.py picks the methods, as it does for the solver in NumPy. The call takes a batch if one method serves all its
samples, and that method is one on matrices. An element is *free* if a query does not hold its label fixed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.c_calls import Packed
from ebmdsl.backends.cores import MOST_THREADS_IN_C
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import MISSING
from ebmdsl.inference.dense import routing, sweeps
from ebmdsl.inference.dense.kernels import native
from ebmdsl.inference.dense.wiring import Wiring
from ebmdsl.inference.outcome import BEATEN_BY, Exactness, Outcome
from ebmdsl.inference.plan import LOSS_PURPOSES, Purpose
from ebmdsl.inference.problem import RandomState
from ebmdsl.program.options import FOR_MINIMA, FOR_SOFT_MINIMA, NEAR_ZERO_BETA, Side
from ebmdsl.program.program import ENERGY, Query

HEADER = "inference/dense/kernels/assembly.h"
_NAMES = {"mean_field": FOR_SOFT_MINIMA["mean_field"], "local": FOR_MINIMA["local"], "anneal": FOR_MINIMA["anneal"]}


class _Choice(NamedTuple):
    """One query's `QueryRoute`, by name."""

    method: str
    has_ceiling: bool = False
    start: str = "closed_form"


@dataclasses.dataclass
class DenseRoute:
    """A `Route`. `notes` has the solver's flags [queries, samples], and `methods` names the approximate ones."""

    memory: bytes
    packed: Packed  # keeps alive what `memory` points to
    carried: Sequence[Array]
    notes: Array
    methods: frozenset[str]

    def exactness(self) -> Exactness:
        count = self.notes.shape[1]
        if not self.methods:
            return Exactness(count)
        unconverged = int((self.notes & native.UNCONVERGED).any(0).sum())
        return Exactness(count, count, unconverged, self.methods, int(np.count_nonzero(self.notes & native.BEATEN)))

    def mark(self, outcome: Outcome) -> None:
        if self.methods:
            outcome.bounds[:], outcome.exact[:] = -np.inf, False
            outcome.converged = self.notes[0] & native.UNCONVERGED == 0
            outcome.approximations |= self.methods


def route(
    wiring: Wiring, batch: Batch, queries: Sequence[Query], purpose: Purpose, random_state: RandomState | None
) -> DenseRoute | None:
    """As `NativeSolver.route`."""
    if any(p.label_table is not None and not np.isfinite(p.label_table).all() for p in wiring.placements):
        return None
    choices = []
    for query in queries:
        if (choice := _choose(wiring, batch, query, purpose)) is None:
            return None
        if query.over == "samples" and (random_state is None or random_state.repeats):
            return None
        choices.append(choice)
    methods = frozenset(_NAMES[choice.method] for choice in choices if choice.method in _NAMES)
    if methods and purpose == "exact loss":
        return None
    rows, carried = [], list[Array]()
    for query, (method, has_ceiling, start) in zip(queries, choices, strict=True):
        address = 0
        if query.over == "samples" and random_state:
            carried = carried or [random_state.keys(batch.data.numbers)]
            if query.persistent:
                carried.append(random_state.draw(query, _as_labels(batch.count * wiring.size)))
                address = carried[-1].ctypes.data
        rows.append((native.METHODS.index(method), has_ceiling, native.METHODS.index(start), query.steps, address))
    options, notes = batch.inference, np.zeros((len(queries), batch.count), np.int8)
    packed = native.library(batch.dtype).pack(
        native.ROUTE,
        **_described(wiring, batch.dtype),
        sample_count=batch.count,
        threads=min(batch.threads, MOST_THREADS_IN_C),
        mean_field_sweeps=options.iterations or sweeps.MEAN_FIELD_SWEEPS,
        annealing_sweeps=options.iterations or sweeps.ANNEALING_SWEEPS,
        annealing_chains=options.draws or sweeps.ANNEALING_CHAINS,
        descent_sweeps=sweeps.MOST_DESCENT_SWEEPS,
        seed=options.seed,
        damping=options.damping or 0,
        tolerance=sweeps.tolerance(options),
        cooling=sweeps.COOLING,
        near_zero_beta=NEAR_ZERO_BETA,
        rounding=BEATEN_BY,
        queries=np.array(rows, native.QUERY_ROUTE.dtype()),
        keys=carried[0] if carried else None,
        notes=notes,
    )
    return DenseRoute(packed.memory, packed, carried, notes, methods)


def _as_labels(count: int) -> Callable[[Any], Array]:
    """Turns what a persistent query carries, perhaps from a checkpoint, into an array for C to check and fill."""

    def converted(labels: Any) -> Array:
        fits = isinstance(labels, np.ndarray) and labels.shape == (count,) and labels.dtype.kind == "i"
        return np.require(labels, np.int32, ["C", "A", "W"]) if fits else np.full(count, MISSING, np.int32)

    return converted


def _choose(wiring: Wiring, batch: Batch, query: Query, purpose: Purpose) -> _Choice | None:
    options, is_loss = batch.inference, purpose in LOSS_PURPOSES
    if query.over == "wrong" or all(name != ENERGY for name, _ in query.summands):
        return None

    is_shared = query.over == "all" and not wiring.reads_data and len(query.summands) == 1

    def method_over(is_free: Array | None, beta: float, side: Side | None) -> str | None:
        if is_free is None:
            return None
        return routing.choose(
            wiring, options, is_free, batch.dtype.itemsize, beta, purpose != "values", side, is_shared
        )

    given_labels = _free_given_labels(wiring, batch) if is_loss or query.over != "all" else None
    if query.over == "flips":
        is_whole = given_labels is not None and not (given_labels & ~wiring.latents).any()
        return _Choice("conditionals") if is_whole and wiring.are_independent(wiring.latents)[0] else None
    if query.over == "samples":
        start = (
            None if given_labels is None else routing.chain_start(wiring, options, given_labels, batch.dtype.itemsize)
        )
        return _Choice("markov_chain", start=start) if start in native.METHODS else None
    is_free = given_labels if query.over == "truth" else wiring.everything
    if (method := method_over(is_free, query.beta, query.side if is_loss else None)) not in native.METHODS:
        return None
    if query.over == "truth" or not is_loss or method == "closed_form":
        return _Choice(method)
    # Python solves a query that no sample changes only once.
    if is_shared and batch.count > 1:
        return None
    ceiling = method_over(given_labels, query.beta, None)
    return _Choice(method, ceiling == "closed_form") if ceiling in native.METHODS else None


def _free_given_labels(wiring: Wiring, batch: Batch) -> Array | None:
    """Marks the elements without a label, in one row if all outputs have one; None if some label is no plain one."""
    outputs = [(each, batch.column(each.name)) for each in wiring.variables if each.is_output and batch.count]
    if (least := min((column.min(initial=0) for _, column in outputs), default=0)) >= 0:
        return wiring.latents
    if least < MISSING:
        return None
    is_free = wiring.latents.repeat(batch.count, 0)
    for variable, column in outputs:
        is_free[:, variable.positions] = column.reshape(batch.count, -1) < 0
    return is_free


def _described(wiring: Wiring, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The fields of a route that the wiring decides."""
    if (key := (DenseRoute, dtype)) in wiring.cache:
        return dict(wiring.cache[key])
    indices = [np.array(list(dict.fromkeys(group.variable for group in wiring.groups)))]
    factors: list[Array] = [np.zeros(0, dtype)]

    def appended(arrays: list[Array], *new: Array) -> int:
        start = sum(map(len, arrays))
        arrays += [array.reshape(-1) for array in new]
        return start

    variables, terms = [], []
    for number, variable in enumerate(wiring.variables):
        turns = [g.elements for g in wiring.groups if g.variable == number and g.elements is not None]
        order = appended(indices, *(np.arange(variable.elements)[turn] for turn in turns)) if turns else -1
        variables.append((variable.elements, variable.width, variable.positions.start, variable.is_output, order))
    for placement in wiring.placements:
        first, second = (*placement.variables, 0, 0)[:2]
        places = placement.places
        placed = (0, -1) if places is None else (len(places), appended(indices, places))
        tables = placement.factored(dtype)[1:] if placement.term.is_weighted else []
        weighted = (tables[0].shape[1], appended(factors, *tables)) if tables else (0, 0)
        arity, varies = len(placement.variables), placement.term.varies_by_sample
        terms.append((arity, first, second, varies, *placed, *weighted, placement.is_symmetric, placement.has_diagonal))
    wiring.cache[key] = {
        "variable_count": len(variables),
        "term_count": len(terms),
        "variables": np.array(variables, native.ARRAY_VARIABLE.dtype()),
        "terms": np.array(terms, native.ARRAY_TERM.dtype()),
        "indices": np.concatenate(indices).astype(np.int64),
        "factors": np.concatenate(factors),
    }
    return dict(wiring.cache[key])
