"""The plans of many samples, as the tables that elimination_tables.cuh reads. They are made once for a batch."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda import elimination_plans as layout
from ebmdsl.inference.graph.cuda.elimination_configurations import Spans, ragged
from ebmdsl.inference.graph.cuda.elimination_levels import CHUNK, Levels, arrange, lanes_for, threads_for
from ebmdsl.inference.graph.kernels.interface import Elimination, Structure

_REMEMBERED_SCHEDULES = 8
_LEAST_READERS_TO_REDUCE = (
    4  # this many entries of a message that read one entry of an input are worth adding up within a warp
)


@dataclass(frozen=True)
class Schedule:
    """The junction trees of a group of samples, as int64 tables whose rows are structs of elimination_tables.cuh."""

    levels: Levels
    buckets: Array  # rows of `Bucket`, in the order of `levels`
    inputs: Array  # rows of `Input`
    runs: Array  # rows of `AxisRun`
    axes: Array  # rows of `Axis`
    places: Array  # the row in `buckets` of each bucket, sample by sample
    spans: Spans  # of `places`
    entries: int
    traceback_lanes: int  # that share the choice of one label


_schedules: weakref.WeakKeyDictionary[Structure, dict[object, Schedule]] = weakref.WeakKeyDictionary()


def schedule_for(structure: Structure, plans: Sequence[Elimination | None], first: int, layers: int) -> Schedule:
    """The cached schedule for the plans of the samples from `first` on, which must not all be None."""
    key, remembered = (first, layers, *plans), _schedules.get(structure, {})
    if (schedule := remembered.get(key)) is None:
        schedule = _Forest(structure, plans, first).schedule(layers)
        _schedules[structure] = dict([*remembered.items(), (key, schedule)][-_REMEMBERED_SCHEDULES:])
    return schedule


class _Forest:
    """The buckets of all samples, end to end, with variables and factors in the batch's numbering."""

    def __init__(self, structure: Structure, plans: Sequence[Elimination | None], first: int) -> None:
        trees: list[layout.LevelledPlan] = [plan.buckets for plan in plans if plan]
        self._structure, self._words = structure, np.concatenate([tree.words for tree in trees])
        self._depths = np.concatenate([tree.depths for tree in trees])
        plan_starts = _offsets(np.array([len(tree.words) for tree in trees]))[:-1]
        segment_ids, self._numbers = ragged(self._words[plan_starts])
        self._starts = (
            plan_starts[segment_ids] + self._words[plan_starts[segment_ids] + layout.PLAN_WORDS + self._numbers]
        )
        self._samples = first + np.flatnonzero([plan is not None for plan in plans])[segment_ids]
        first_variables = structure.starts[self._samples]
        self._is_root = self._field(layout.VARIABLE) < 0
        self._variables = np.where(self._is_root, -1, first_variables + self._field(layout.VARIABLE))
        self._sizes, self._widths = self._field(layout.SIZE), self._field(layout.WIDTH)
        self._message_starts, self._axis_starts = _offsets(self._sizes), _offsets(self._widths)
        self._axis_buckets, axes = ragged(self._widths)
        separators = self._words[self._starts[self._axis_buckets] + layout.BUCKET_WORDS + axes]
        self._separators = first_variables[self._axis_buckets] + separators
        self._axis_strides = _strides(structure.counts[self._separators], self._widths)

    def _field(self, word: int) -> Array:
        return np.asarray(self._words[self._starts + word])

    def schedule(self, layers: int) -> Schedule:
        structure, variables, is_root = self._structure, self._variables, self._is_root
        values, unary_at = np.ones_like(variables), structure.value_starts[variables]
        values[~is_root] = structure.counts[variables[~is_root]]
        lanes, threads = threads_for(self._sizes, values)
        levels = arrange(self._depths, self._samples, threads, threads * -(-values // (lanes * CHUNK)))
        places = np.empty_like(levels.order)
        places[levels.order] = np.arange(len(places))

        # A root's factors read only fixed variables, and are added up apart. With one layer, the messages to a root
        # are 0 once their least entries are taken off; so no thread need go through all pieces of a graph.
        factors = np.where(is_root, 0, self._field(layout.FACTOR_COUNT))
        children = np.where(is_root & (layers == 1), 0, self._field(layout.CHILD_COUNT))
        inputs, runs = self._inputs(factors, children, places)
        input_starts = _offsets(factors + children)
        is_top = is_root if layers == 2 else self._widths == 0
        is_later_piece = ~is_root & (variables == np.roll(variables, 1))
        next_pieces = np.roll(np.where(is_later_piece, places, -1), -1)
        buckets = _rows(
            *(self._samples, variables, values, unary_at, self._sizes, self._message_starts[:-1], lanes, threads),
            *(input_starts[:-1], input_starts[:-1] + factors, input_starts[1:]),
            *(self._axis_starts[:-1], self._axis_starts[1:]),
            *(self._field(layout.PIECES), next_pieces, is_later_piece, is_top),
        )
        axes = _rows(self._separators, self._axis_strides)
        spans = Spans.of(np.bincount(self._samples, minlength=structure.samples), are_joined=True)
        entries, traceback_lanes = int(self._message_starts[-1]), int(lanes_for(values.max()))
        return Schedule(levels, buckets[levels.order], inputs, runs, axes, places, spans, entries, traceback_lanes)

    def _inputs(self, factors: Array, children: Array, places: Array) -> tuple[Array, Array]:
        """Each bucket's factors and then its children, and the runs of axes that lead to their entries."""
        structure = self._structure
        segment_ids, numbers = ragged(factors + children)
        lists = self._starts + layout.BUCKET_WORDS + self._widths + self._field(layout.FACTOR_COUNT) - factors
        listed, is_child = self._words[lists[segment_ids] + numbers], numbers >= factors[segment_ids]
        factor = (structure.factor_starts[self._samples[segment_ids]] + listed)[~is_child]
        child = (segment_ids - self._numbers[segment_ids] + listed)[is_child]

        def either(of_factors: Array | int, of_children: Array) -> Array:
            merged = np.empty_like(segment_ids)
            merged[~is_child], merged[is_child] = of_factors, of_children
            return merged

        lengths = either(structure.slot_starts[factor + 1] - structure.slot_starts[factor], self._widths[child])
        firsts = either(len(self._separators) + structure.slot_starts[factor], self._axis_starts[child])
        slot_inputs, slots = ragged(lengths)
        variables = np.concatenate([self._separators, structure.scopes])[firsts[slot_inputs] + slots]
        counts = structure.counts[variables]
        strides, steps = _strides(counts, lengths), np.zeros_like(segment_ids)
        is_eliminated = variables == self._variables[segment_ids[slot_inputs]]
        steps[slot_inputs[is_eliminated]] = strides[is_eliminated]

        divisors = self._strides_in_message(segment_ids[slot_inputs], variables)
        run_inputs, divisors, moduli, strides = _runs(
            *(a[divisors > 0] for a in (slot_inputs, divisors, counts, strides))
        )
        read_entries = np.ones_like(segment_ids)
        np.multiply.at(read_entries, run_inputs, moduli)
        moduli[divisors * moduli == self._sizes[segment_ids[run_inputs]]] = 0
        run_starts = _offsets(np.bincount(run_inputs, minlength=len(segment_ids)))
        inputs = _rows(
            *(either(factor, places[child]), either(0, self._message_starts[child]), either(0, self._sizes[child])),
            *(
                steps,
                run_starts[:-1],
                run_starts[1:],
                self._sizes[segment_ids] >= _LEAST_READERS_TO_REDUCE * read_entries,
            ),
        )
        return inputs, _rows(divisors, moduli, strides)

    def _strides_in_message(self, buckets: Array, variables: Array) -> Array:
        """0 for a variable that is not in the bucket's separator."""
        variable_count = len(self._structure.counts)
        keys = np.append(self._axis_buckets * variable_count + self._separators, np.iinfo(np.int64).max)
        order, wanted = keys.argsort(), buckets * variable_count + variables
        found = order[np.searchsorted(keys[order], wanted)]
        return np.where(keys[found] == wanted, np.append(self._axis_strides, 0)[found], 0)


def _runs(inputs: Array, divisors: Array, counts: Array, strides: Array) -> tuple[Array, Array, Array, Array]:
    """Joins the axes that are neighbours both in an input and in the message, which saves divisions."""
    is_first = np.ones(len(inputs), bool)
    is_first[1:] = (
        (inputs[:-1] != inputs[1:])
        | (divisors[:-1] != (divisors * counts)[1:])
        | (strides[:-1] != (strides * counts)[1:])
    )
    is_last = np.roll(is_first, -1)
    return inputs[is_last], divisors[is_last], (divisors * counts)[is_first] // divisors[is_last], strides[is_last]


def _strides(counts: Array, lengths: Array) -> Array:
    """Of the axes of row-major tables, which have `lengths` axes each."""
    strides, lasts = np.ones(len(counts), np.int64), lengths.cumsum() - 1
    for back in range(1, lengths.max(initial=0)):
        lasts, lengths = lasts[lengths > back], lengths[lengths > back]
        strides[lasts - back] = strides[lasts - back + 1] * counts[lasts - back + 1]
    return strides


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], lengths.cumsum()])


def _rows(*columns: Array) -> Array:
    return np.stack(columns, axis=1, dtype=np.int64)
