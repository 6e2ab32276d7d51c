"""The factors of a `CountGraph` as decision diagrams, for the methods that visit one variable at a time.

A factor's diagram has a *layer* for each of its variables, in the order of their numbers. A *node* of a layer is a
total that the variables before it can reach, and it has an *edge* for each label. An edge leads to a node of the next
layer, or from the last layer to a *terminal*, which is an entry of the factor's table. If no entry that is allowed can
follow, it leads to the *sink*. So "exactly 3 of 1,000" has four nodes in a layer.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.graph.counts.count_graph import CountGraph


class Layers(NamedTuple):
    """The slots of all factors, sorted by variable. Mirrors the struct in diagrams.h; the arrays are int64."""

    variable_count: int
    factor_count: int
    value_starts: Array  # [variables + 1], as in `CountGraph`
    starts: Array  # [variables + 1]: each one's layers
    variables: Array  # this and the next three have an entry for each layer
    factors: Array
    moduli: Array  # at which its increments wrap around, or 0 if they do not
    label_starts: Array  # its range in `increments`, and in any array with a number for each label of each layer
    increments: Array
    slot_starts: Array  # [factors + 1]: each one's range of `by_factor`
    by_factor: Array  # each factor's layers, in order
    table_at: Array  # [factors]
    spans: Array  # [factors]: the length of each table


class Diagrams(NamedTuple):
    """Mirrors the struct in diagrams.h. The nodes of all layers come first, then the terminals, and last the sink."""

    sink: int
    node_starts: Array  # int64 [layers + 1]
    edge_starts: Array  # int64 [layers + 1]. A layer's edges are [nodes, labels].
    entries: Array  # int64 [terminals]: where each lies in a row of energies
    targets: Array  # int32 [edges]


def layers_of(graph: CountGraph) -> Layers:
    """The graph's layers, which it keeps."""
    if Layers not in graph.notes:
        arities, firsts = np.diff(graph.slot_starts), graph.slot_starts[:-1]
        factors, spans = ops.segment_ids(arities), graph.spans.astype(np.int64)
        # Only the slots of a remainder leave the span as it is, and they come first.
        wraps = (arities > 1) & (spans[firsts] == spans.take(firsts + 1, mode="clip"))
        moduli = np.where(wraps[factors] & (spans == spans[firsts][factors]), spans, 0)
        slots = np.argsort(graph.variables, kind="stable")
        variables = graph.variables[slots].astype(np.int64)
        counts = graph.counts[variables]
        graph.notes[Layers] = Layers(
            len(graph.counts),
            len(arities),
            graph.value_starts,
            ops.starts(np.bincount(variables, minlength=len(graph.counts))),
            variables,
            factors[slots],
            moduli[slots],
            ops.starts(counts),
            graph.increments[graph.message_starts[slots].repeat(counts) + ops.ordinals(counts)].astype(np.int64),
            graph.slot_starts,
            np.argsort(factors[slots], kind="stable"),
            graph.table_at,
            spans[graph.slot_starts[1:] - 1],
        )
    return graph.notes[Layers]  # type: ignore[no-any-return]


def diagrams_of(graph: CountGraph, energies: Array, most_edges: int) -> Diagrams | None:
    """Diagrams that serve this row of energies, or None if they are too large. The graph keeps the last."""
    layers = layers_of(graph)
    allowed = np.concatenate([[-1], np.flatnonzero(energies < np.inf), [graph.size]])
    lowest = allowed[np.searchsorted(allowed, layers.table_at)] - layers.table_at
    highest = allowed[np.searchsorted(allowed, layers.table_at + layers.spans) - 1] - layers.table_at
    key = lowest.tobytes(), highest.tobytes(), most_edges
    if (kept := graph.notes.get(Diagrams)) is None or kept[0] != key:
        kept = graph.notes[Diagrams] = key, _build(layers, lowest, highest, most_edges)
    return kept[1]


def _build(layers: Layers, lowest: Array, highest: Array, most_edges: int) -> Diagrams | None:
    """Builds one layer of all factors at a time. `lowest` and `highest` limit each factor's allowed totals."""
    counts, arities, none = np.diff(layers.label_starts), np.diff(layers.slot_starts), np.zeros(0, np.int64)
    largest = np.maximum.reduceat(layers.increments, layers.label_starts[:-1]) if len(counts) else none
    reached = ops.starts(np.where(layers.moduli, 0, largest)[layers.by_factor])
    most_remainder = layers.spans - 1 - np.diff(reached[layers.slot_starts])
    # The nodes of the present depth. A total is the sum of a part that wraps around and a plain one.
    factors, (plain, remainders) = np.arange(layers.factor_count), np.zeros((2, layers.factor_count), np.int64)
    key_starts, nodes, edges = ops.starts(layers.spans), 0, 0
    node_layers, edge_layers, targets, entries = [none], [none], [none], [none]
    while len(factors):
        check_cancelled()
        depth = len(node_layers) - 1
        goes_on, places = depth < arities[factors], layers.slot_starts[factors] + depth
        node_layers.append(np.where(goes_on, layers.by_factor.take(places, mode="clip"), len(counts)))
        entries.append((layers.table_at[factors] + plain + remainders)[~goes_on])
        nodes, widths = nodes + len(factors), counts[node_layers[-1][goes_on]]
        if (edges := edges + int(widths.sum())) > most_edges:
            return None
        sources = np.flatnonzero(goes_on).repeat(widths)
        layer, factors = node_layers[-1][sources], factors[sources]
        increments, moduli = layers.increments[layers.label_starts[layer] + ops.ordinals(widths)], layers.moduli[layer]
        plain, remainders = plain[sources] + increments * (moduli == 0), remainders[sources]
        remainders = np.where(moduli, (remainders + increments) % np.maximum(moduli, 1), remainders)
        most = plain + reached[layers.slot_starts[factors + 1]] - reached[places[sources] + 1] + most_remainder[factors]
        kept = np.flatnonzero((plain <= highest[factors]) & (most >= lowest[factors]))
        _, firsts, kinds = np.unique((key_starts[factors] + plain + remainders)[kept], True, True)
        edge_layers.append(layer)
        targets.append(np.full(len(layer), -1))
        targets[-1][kept] = nodes + kinds
        factors, plain, remainders = (each[kept[firsts]] for each in (factors, plain, remainders))
    of_nodes, of_edges, numbers = np.concatenate(node_layers), np.concatenate(edge_layers), np.full(nodes + 1, nodes)
    numbers[np.argsort(of_nodes, kind="stable")] = np.arange(nodes)
    return Diagrams(
        nodes,
        ops.starts(np.bincount(of_nodes, minlength=len(counts))[: len(counts)]),
        ops.starts(np.bincount(of_edges, minlength=len(counts))),
        np.concatenate(entries),
        numbers[np.concatenate(targets)[np.argsort(of_edges, kind="stable")]].astype(np.int32),
    )
