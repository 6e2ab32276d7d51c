"""Belief propagation on a `CountGraph` in NumPy, which the tests compare C and CUDA with.

A factor's messages come from a forward and a backward pass over its totals. A *cavity* is a variable's message to a
factor. Within this file the samples are the last axis of every array, and the numbers are float64.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_minimum
from ebmdsl.inference.graph.counts.count_graph import Alike, CountGraph, Slot
from ebmdsl.inference.graph.counts.interface import LARGEST_MESSAGE, Propagated, Settings


def without(belief: Array, message: Array) -> Array:
    """A cavity. Where the message is inf the value is truly impossible, so the cavity may be inf too."""
    return np.asarray(np.where(message < np.inf, belief - np.where(message < np.inf, message, 0), np.inf))


def _normalised(rows: Array) -> Array:
    return without(rows, rows.min(1, keepdims=True))


def _totals_after(slot: Slot, span: int) -> tuple[Array, Array]:
    """An index [factors, total before, label] into an array [factors, total after]."""
    after = (np.arange(span)[:, None] + slot.increments[:, None]) % slot.span
    return np.arange(len(after))[:, None, None], after


def forward(alike: Alike, cavities: Sequence[Array], beta: float) -> Iterator[Array]:
    """Before each slot and after the last, the cavities' soft minimum for each total so far: [factors, totals]."""
    totals = np.zeros((len(alike.factors), 1, cavities[0].shape[-1]))
    for slot, cavity in zip(alike.slots, cavities, strict=True):
        check_cancelled()
        yield totals
        (factors, after), before = _totals_after(slot, totals.shape[1]), totals
        totals = np.full((len(before), slot.span, before.shape[-1]), np.inf)
        for label in range(cavity.shape[1]):
            at, through = (factors[..., 0], after[..., label]), before + cavity[:, label, None]
            if beta == math.inf or not label:
                totals[at] = np.minimum(totals[at], through)
            else:
                totals[at] = np.logaddexp(-beta * totals[at], -beta * through) / -beta
    yield totals


def _new_messages(alike: Alike, cavities: Sequence[Array], tables: Array, beta: float) -> Iterator[tuple[Slot, Array]]:
    for slot, cavity, before in list(zip(alike.slots, cavities, forward(alike, cavities, beta), strict=False))[::-1]:
        check_cancelled()
        onward = tables[_totals_after(slot, before.shape[1])]
        yield slot, _normalised(soft_minimum(before[:, :, None] + onward, beta, 1))
        tables = soft_minimum(cavity[:, None] + onward, beta, 2)


def summed_beliefs(graph: CountGraph, energies: Array, messages: Array) -> Array:
    """The unary energies plus the messages."""
    beliefs = energies[: graph.value_starts[-1]].astype(np.float64, "C")
    for entries in graph.message_rounds:
        beliefs[graph.message_values[entries]] += messages[entries]
    return beliefs


def by_variable(graph: CountGraph, values: Array) -> Array:
    """[variables, labels], padded with inf, from a number for each value of each variable."""
    exists = np.arange(graph.counts.max(initial=1)) < graph.counts[:, None]
    rows = np.full((*exists.shape, values.shape[-1]), np.inf)
    rows[exists] = values
    return rows


def _is_codeword(graph: CountGraph, energies: Array, beliefs: Array, certainty: float) -> Array:
    assert graph.parities is not None
    zeros, ones = beliefs[::2], beliefs[1::2]
    are_odd = np.logical_xor.reduceat((ones < zeros)[graph.variables], graph.slot_starts[:-1])
    even, odd = energies[graph.parities.entries.T]
    with np.errstate(invalid="ignore"):
        return np.asarray((are_odd == (odd < even)).all(0) & ~(abs(ones - zeros) < certainty).any(0))


def propagate(
    graph: CountGraph, energies: Array, is_code: bool, settings: Settings, units: Array, keeps_messages: bool
) -> Propagated:
    """As `Propagate` describes it. A code takes the same steps as any other graph."""
    result = Propagated.empty(graph, len(energies), np.float64, keeps_messages)
    running: Array = np.arange(len(energies))
    messages: Array = np.zeros((len(graph.increments), len(running)))
    energies, layers = energies.T.astype(np.float64, "C"), [[*graph.alike(factors)] for factors in graph.layers]
    beliefs = summed_beliefs(graph, energies, messages)
    for number in range(int(settings.iterations)):
        damping, has_moved = settings.damping * (number >= settings.undamped), np.zeros(len(running), bool)
        sources = beliefs.copy() if settings.is_parallel else beliefs
        for alike in (alike for layer in layers for alike in layer):
            cavities = [_normalised(without(sources[slot.values], messages[slot.messages])) for slot in alike.slots]
            for slot, new in _new_messages(alike, cavities, energies[alike.entries], settings.beta):
                old = messages[slot.messages]
                new = np.where(new < np.inf, np.minimum(new, LARGEST_MESSAGE), new) * settings.scale
                low, high = np.minimum(old, new), np.maximum(old, new)
                with np.errstate(invalid="ignore"):
                    has_moved |= (high - low > settings.tolerance * (units[running] + low)).any((0, 1))
                messages[slot.messages] = new = _normalised((1 - damping) * new + damping * old) if damping else new
                beliefs[slot.values] = without(beliefs[slot.values], old) + new
        beliefs = summed_beliefs(graph, energies, messages)
        converged = ~has_moved
        if settings.certainty >= 0:
            converged = _is_codeword(graph, energies, beliefs, settings.certainty) | converged & (
                settings.beta < np.inf
            )
        ends = converged | (number + 1 == settings.iterations)
        result.labels[running[ends]] = by_variable(graph, beliefs[:, ends]).argmin(1).T
        result.beliefs[running[ends]], result.converged[running[ends]] = beliefs[:, ends].T, converged[ends]
        if result.messages is not None:
            result.messages[running[ends]] = messages[:, ends].T
        running = running[~ends]
        energies, beliefs, messages = energies[:, ~ends], beliefs[:, ~ends], messages[:, ~ends]
        if not len(running):
            break
    return result
