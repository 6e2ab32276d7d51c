"""Transducers to compose a lattice with: the user's, and those that select the paths which spell given labels.

A *machine* is a transducer. The weight of its arc is a *read*: a table's number and an index, or "place", in that
table, packed into one integer. An arc's input is a label, or EMPTY (epsilon), OTHER (any label that no other arc of the
state takes) or FINAL (the end of the labels, so the state is final).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.data.columns import LabelIndex
from ebmdsl.inference.lattice import openfst
from ebmdsl.inference.lattice.kernels.interface import EMPTY, FINAL, NO_READ, OTHER, TABLE_SHIFT, Machines
from ebmdsl.program.lattice import Machine
from ebmdsl.program.schema import Label

# An output that repeats the label which the lattice's arc has.
SAME = -4
# An arc's source, target, input, output and read.
_Arc = tuple[int, int, int, int, int]


@dataclass(frozen=True)
class Transducers:
    """Finite-state transducers as the kernels take them, with each arc's output label and its weight's place."""

    machines: Machines
    outputs: Array  # int32 [arcs]: a label, EMPTY or SAME
    reads: Array  # [arcs]: of the weight, or NO_READ

    @staticmethod
    def of(firsts: Any, states: int, *columns: Any) -> "Transducers":
        """Machines that start at the states `firsts`, and have `states` states in all.

        There is a column for each field of `_Arc`: an array over the arcs, or one number for all.
        """
        sources, targets, inputs, outputs, reads = np.broadcast_arrays(*columns)
        order, starts = np.lexsort((inputs, sources)), ops.starts(np.bincount(sources, minlength=states))
        machines = Machines(np.asarray(firsts, np.int64), starts, inputs[order].astype(np.int32), targets[order])
        return Transducers(machines, outputs[order].astype(np.int32), reads[order])

    @staticmethod
    def single(*groups: Sequence[Any]) -> "Transducers":
        """One machine that starts at state 0. Each group is some of its arcs, as the columns that `of` takes."""
        columns = [np.concatenate(column) for column in zip(*map(_broadcast, groups), strict=True)]
        return Transducers.of([0], 1 + max(columns[0].max(initial=0), columns[1].max(initial=0)), *columns)


def _broadcast(columns: Sequence[Any]) -> Sequence[Array]:
    return np.broadcast_arrays(*(np.atleast_1d(np.asarray(column, np.int64)) for column in columns))


def read_of(table: int | None, places: Any) -> Any:
    """Packs a table's number and places in it into one integer each; NO_READ if there is no table."""
    return NO_READ if table is None else table << TABLE_SHIFT | np.asarray(places, np.int64)


def pieces(text: str) -> list[str]:
    """The labels of a word: what stands between its spaces if it has any, and else its characters."""
    return text.split() if any(character.isspace() for character in text) else list(text)


def build(machine: Machine, reads: Sequence[Label], writes: Sequence[Label], is_strict: bool) -> Transducers:
    """The transducer of a lexicon, an n-gram model or OpenFst text, over these input and output labels.

    A symbol that is no label raises ValueError if `is_strict`; otherwise nothing can spell it.
    """
    if machine.kind == "ngram":
        return _ngram(machine, len(reads))

    def finder(labels: Sequence[Label], domain: Any) -> Callable[[str], int | None]:
        index = LabelIndex(labels)

        def find(symbol: str) -> int | None:
            if machine.numbered:
                place = int(symbol) - 1 if symbol.isdecimal() and int(symbol) <= len(labels) else None
            else:
                is_empty = machine.kind != "lexicon" and symbol in openfst.EMPTY_SYMBOLS
                place = EMPTY if is_empty else index.find(symbol)
            if place is None and is_strict:
                name = domain if isinstance(domain, str) else f"0 to {domain - 1}"
                raise ValueError(f"{symbol!r} is not {'the number of ' if machine.numbered else ''}a label of {name}")
            return place

        return find

    finders = finder(reads, machine.reads), finder(writes, machine.writes)
    arcs = _lexicon(machine, finders[0]) if machine.kind == "lexicon" else _from_text(machine, *finders)
    return Transducers.single(list(np.array(arcs, np.int64).reshape(-1, 5).T))


def _lexicon(machine: Machine, find: Callable[[str], int | None]) -> list[_Arc]:
    """A tree of prefixes, so that each sequence has one path. A word that is listed twice keeps its first weight."""
    children: dict[tuple[int, Any], int] = {}
    words: dict[int, int] = {}
    for number, word in enumerate(machine.lines):
        check_cancelled()
        try:
            labels = [find(symbol) for symbol in pieces(word)]
        except ValueError as error:
            raise ValueError(f"in the word {word!r:.60}, {error}") from None
        if None not in labels:
            state = 0
            for label in labels:
                state = children.setdefault((state, label), len(children) + 1)
            words.setdefault(state, int(read_of(machine.tables[0], number)))
    arcs = [(source, target, label, SAME, NO_READ) for (source, label), target in children.items()]
    arcs += [(state, 0, FINAL, EMPTY, read) for state, read in words.items()]
    if machine.separator is not None and (separator := find(machine.separator)) is not None:
        arcs += [(state, 0, separator, SAME, read) for state, read in words.items()]
    return arcs


def _from_text(machine: Machine, *finders: Callable[[str], int | None]) -> list[_Arc]:
    """The arcs of OpenFst text. `finders` map an input and an output symbol to its label, or to None."""
    arcs = []
    for number, line in enumerate(openfst.parse(machine.lines, 1 + (machine.kind == "transducer"))):
        check_cancelled()
        try:
            labels: list[Any] = [find(symbol) for find, symbol in zip(finders, line.symbols, strict=False)]
        except ValueError as error:
            raise ValueError(f"{openfst.line_name(number + 1)}: {error}") from None
        labels = labels or [FINAL, EMPTY]
        if None not in labels and line.weight < np.inf:
            arcs.append((line.source, line.target or 0, labels[0], labels[-1], int(read_of(machine.tables[0], number))))
    return arcs


def _ngram(machine: Machine, count: int) -> Transducers:
    """An n-gram model over `count` labels.

    A state is a history: the latest labels, up to one fewer than the order. States are numbered by the history's
    length, and then row-major.
    """
    weights, first, last = machine.tables  # the tables of the n-grams, of the first label and of the last
    memory = machine.order - 1
    firsts = ops.starts(count ** np.arange(memory + 1))  # the first state of each length
    groups: list[Sequence[Any]] = []
    for length in range(memory + 1):
        histories, grams, longer = np.arange(count**length), np.arange(count ** (length + 1)), min(length + 1, memory)
        reads = read_of(weights if length == memory else first if length == 0 else None, grams)
        targets = firsts[longer] + grams % count**longer
        groups.append((firsts[length] + grams // count, targets, grams % count, SAME, reads))
        groups.append(
            (firsts[length] + histories, 0, FINAL, EMPTY, read_of(last if length else None, histories % count))
        )
    return Transducers.single(*groups)


def selectors(sequences: Sequence[Array | None], agrees: bool) -> Transducers:
    """An acceptor for each sequence: of that sequence alone if `agrees`, and otherwise of all others.

    None is a sequence that is not given, with which all agree.
    """
    lengths = np.array([-1 if sequence is None else len(sequence) for sequence in sequences], np.int64)
    starts, is_given = ops.starts(np.maximum(lengths, 0) + 2), lengths >= 0
    # An acceptor has a state for each prefix, of which `lasts` is the whole, and then `others`, for "has differed".
    states, lasts, others = np.arange(starts[-1]), starts[1:] - 2, starts[1:] - 1
    # A row for each state, with a place for each arc that it may have, in their order: FINAL, OTHER and its label.
    exists, (inputs, targets) = np.zeros((len(states), 3), bool), np.empty((2, len(states), 3), np.int64)
    exists[:, 2], exists[lasts, 2], exists[others, 2] = True, False, False
    inputs[:, 0], inputs[:, 1], targets[:, 0], targets[:, 2] = FINAL, OTHER, states, states + 1
    inputs[exists[:, 2], 2] = np.concatenate(
        [np.zeros(0, np.int64), *(given for given in sequences if given is not None)]
    )
    if agrees:
        exists[lasts, 0], exists[lasts, 1], targets[:, 1] = True, ~is_given, states
    else:
        exists[:, :2], exists[lasts, 0], exists[lasts, 1], exists[others, 1] = True, False, is_given, is_given
        targets[:, 1] = np.repeat(others, np.diff(starts))
    arcs = np.flatnonzero(exists)
    labels, arc_starts = inputs.take(arcs).astype(np.int32), np.searchsorted(arcs, np.arange(0, exists.size + 1, 3))
    outputs = np.where(labels == FINAL, np.int32(EMPTY), np.int32(SAME))
    machines = Machines(starts[:-1], arc_starts, labels, targets.take(arcs))
    return Transducers(machines, outputs, np.full(len(arcs), NO_READ))
