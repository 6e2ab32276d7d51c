"""Lays out the junction trees (*plans*) of many samples as the int64 tables that the CUDA of bucket elimination reads.

A *bucket* adds up its *inputs*, which are factors and its children's messages, and eliminates one variable. That gives
its message: a row-major table with an axis for each variable of its *separator*. A variable that is split into
mini-buckets has several *pieces*. Messages have two *layers* if the query excludes given labels, and otherwise one.

A thread makes entry `e` of a message. It finds its entry of an input by adding up `e // divisor % modulus * stride`
over the input's *runs*. A run is some axes that are adjacent both in the input and in the message, taken as one.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda import elimination_plans as layout
from ebmdsl.inference.graph.cuda.elimination_configurations import Spans, ragged
from ebmdsl.inference.graph.cuda.elimination_levels import CHUNK, Levels, arrange, lanes_for, threads_for
from ebmdsl.inference.graph.kernels.interface import Elimination, Structure

_REMEMBERED_SCHEDULES = 8
# If this many entries of a message read each entry of an input, a warp adds up their marginals before its atomicAdd.
_LEAST_READERS_TO_REDUCE = 4


@dataclass(frozen=True)
class Schedule:
    """The junction trees of a range of samples, as int64 tables whose rows are structs of elimination_tables.cuh."""

    levels: Levels  # which buckets run in parallel, and in which launch
    buckets: Array  # rows of `Bucket`, in the order of `levels`
    inputs: Array  # rows of `Input`, bucket by bucket
    runs: Array  # rows of `AxisRun` (divisor, modulus, stride), input by input
    axes: Array  # rows of `Axis` (variable, stride), for each axis of each message
    places: Array  # [buckets]: each one's row in `buckets`, listed sample by sample
    spans: Spans  # `places` cut into ranges of one sample, for a warp each to add up
    entries: int  # of all messages, in one layer
    traceback_lanes: int  # the lanes of a warp that share the choice of one label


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
        plan_starts = ops.starts(np.array([len(tree.words) for tree in trees]))[:-1]
        # For each bucket: its tree, its number in that tree, and the offset of its fields in `_words`.
        segment_ids, self._numbers = ragged(self._words[plan_starts])
        self._starts = (
            plan_starts[segment_ids] + self._words[plan_starts[segment_ids] + layout.PLAN_WORDS + self._numbers]
        )
        self._samples = first + np.flatnonzero([plan is not None for plan in plans])[segment_ids]
        first_variables = structure.starts[self._samples]
        self._is_root = self._field(layout.VARIABLE) < 0
        self._variables = np.where(self._is_root, -1, first_variables + self._field(layout.VARIABLE))
        self._sizes, self._widths = self._field(layout.SIZE), self._field(layout.WIDTH)
        self._message_starts, self._axis_starts = ops.starts(self._sizes), ops.starts(self._widths)
        # For each axis of each message: its bucket, its variable (`_separators`) and its stride.
        self._axis_buckets, axes = ragged(self._widths)
        separators = self._words[self._starts[self._axis_buckets] + layout.BUCKET_WORDS + axes]
        self._separators = first_variables[self._axis_buckets] + separators
        self._axis_strides = _strides(structure.counts[self._separators], self._widths)

    def _field(self, word: int) -> Array:
        """One field of every bucket, given the field's offset."""
        return np.asarray(self._words[self._starts + word])

    def schedule(self, layers: int) -> Schedule:
        """The tables for messages of this many layers."""
        structure, variables, is_root = self._structure, self._variables, self._is_root
        # For each bucket: its variable's number of values, and where its unary energies start.
        values, unary_at = np.ones_like(variables), structure.value_starts[variables]
        values[~is_root] = structure.counts[variables[~is_root]]
        lanes, threads = threads_for(self._sizes, values)
        levels = arrange(self._depths, self._samples, threads, threads * -(-values // (lanes * CHUNK)))
        places = np.empty_like(levels.order)
        places[levels.order] = np.arange(len(places))

        # A root's factors read only fixed variables, and are added up apart. With one layer, the messages to a root
        # are 0 once their least entries are taken off; so no thread need go through all components of a graph.
        factors = np.where(is_root, 0, self._field(layout.FACTOR_COUNT))
        children = np.where(is_root & (layers == 1), 0, self._field(layout.CHILD_COUNT))
        inputs, runs = self._inputs(factors, children, places)
        input_starts = ops.starts(factors + children)
        is_top = is_root if layers == 2 else self._widths == 0  # no bucket has it as an input
        is_later_piece = ~is_root & (variables == np.roll(variables, 1))
        next_pieces = np.roll(np.where(is_later_piece, places, -1), -1)
        buckets = _rows(  # the fields of `Bucket`, in order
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
        """The rows of `Input` and of `AxisRun`. `factors` and `children` [buckets] count each bucket's inputs."""
        structure = self._structure
        # For each input: its bucket, its position there, and its number in the sample's factors or buckets (`listed`).
        segment_ids, numbers = ragged(factors + children)
        lists = self._starts + layout.BUCKET_WORDS + self._widths + self._field(layout.FACTOR_COUNT) - factors
        listed, is_child = self._words[lists[segment_ids] + numbers], numbers >= factors[segment_ids]
        factor = (structure.factor_starts[self._samples[segment_ids]] + listed)[~is_child]
        child = (segment_ids - self._numbers[segment_ids] + listed)[is_child]

        def either(of_factors: Array | int, of_children: Array) -> Array:
            """A value for each input, from those for the factors and those for the children."""
            merged = np.empty_like(segment_ids)
            merged[~is_child], merged[is_child] = of_factors, of_children
            return merged

        # A slot is one axis of an input. `lengths` counts each input's, and `firsts` locates their variables.
        lengths = either(structure.slot_starts[factor + 1] - structure.slot_starts[factor], self._widths[child])
        firsts = either(len(self._separators) + structure.slot_starts[factor], self._axis_starts[child])
        slot_inputs, slots = ragged(lengths)
        variables = np.concatenate([self._separators, structure.scopes])[firsts[slot_inputs] + slots]
        counts = structure.counts[variables]
        strides, steps = _strides(counts, lengths), np.zeros_like(segment_ids)
        # An input's step is its stride for the variable that its bucket eliminates.
        is_eliminated = variables == self._variables[segment_ids[slot_inputs]]
        steps[slot_inputs[is_eliminated]] = strides[is_eliminated]

        divisors = self._strides_in_message(segment_ids[slot_inputs], variables)
        run_inputs, divisors, moduli, strides = _runs(
            *(a[divisors > 0] for a in (slot_inputs, divisors, counts, strides))
        )
        read_entries = np.ones_like(segment_ids)  # how many entries of each input are read for one value
        np.multiply.at(read_entries, run_inputs, moduli)
        # A run of the message's first axes needs no modulus, which 0 marks.
        moduli[divisors * moduli == self._sizes[segment_ids[run_inputs]]] = 0
        run_starts = ops.starts(np.bincount(run_inputs, minlength=len(segment_ids)))
        inputs = _rows(  # the fields of `Input`, in order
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
        """Each variable's stride in the message of the bucket beside it, or 0 if it is not in that separator."""
        variable_count = len(self._structure.counts)
        keys = np.append(self._axis_buckets * variable_count + self._separators, np.iinfo(np.int64).max)
        order, wanted = keys.argsort(), buckets * variable_count + variables
        found = order[np.searchsorted(keys[order], wanted)]
        return np.where(keys[found] == wanted, np.append(self._axis_strides, 0)[found], 0)


def _runs(inputs: Array, divisors: Array, counts: Array, strides: Array) -> tuple[Array, Array, Array, Array]:
    """Joins axes into runs, which saves divisions. Returns each run's input, divisor, modulus and stride.

    The arguments give each axis's input, its stride in the message, its length and its stride in the input.
    """
    is_first = np.ones(len(inputs), bool)
    is_first[1:] = (
        (inputs[:-1] != inputs[1:])
        | (divisors[:-1] != (divisors * counts)[1:])
        | (strides[:-1] != (strides * counts)[1:])
    )
    is_last = np.roll(is_first, -1)
    return inputs[is_last], divisors[is_last], (divisors * counts)[is_first] // divisors[is_last], strides[is_last]


def _strides(counts: Array, lengths: Array) -> Array:
    """The stride of each axis of some row-major tables, which have `lengths` axes each, of the sizes `counts`."""
    strides, lasts = np.ones(len(counts), np.int64), lengths.cumsum() - 1
    for back in range(1, lengths.max(initial=0)):
        lasts, lengths = lasts[lengths > back], lengths[lengths > back]
        strides[lasts - back] = strides[lasts - back + 1] * counts[lasts - back + 1]
    return strides


def _rows(*columns: Array) -> Array:
    return np.stack(columns, axis=1, dtype=np.int64)
