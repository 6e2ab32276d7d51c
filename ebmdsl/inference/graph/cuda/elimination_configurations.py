"""The energy of one configuration a sample, and its gradient: the host's side of elimination_configurations.cuh.

It also has the arguments and the sums by sample that all kernels of elimination share. `source` is the CUDA to run.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.cuda.runs import once_for_each
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.factor_lists import factor_lists
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Structure

_ITEMS_A_SPAN = 16 * WARP


def ragged(lengths: Array) -> tuple[Array, Array]:
    """For lists of these lengths, joined end to end: each item's list, and its position in that list."""
    return ops.segment_ids(lengths), ops.ordinals(lengths)


@dataclass(frozen=True)
class Spans:
    """Each sample's items (terms or buckets), cut into *spans*: ranges that one warp adds up.

    Unlike atomic additions, these give the same digits on every run.
    """

    rows: Array  # int64 [spans, 3]: each one's sample, first item and end; the struct `Span`
    samples: int

    @staticmethod
    def of(lengths: Array, are_joined: bool) -> "Spans":
        """The spans for `lengths` items a sample, numbered across the batch if `are_joined`, and else within each."""
        samples, numbers = ragged(-(-lengths // _ITEMS_A_SPAN))
        ends = (lengths.cumsum() if are_joined else lengths)[samples]
        firsts = ends - lengths[samples] + numbers * _ITEMS_A_SPAN
        return Spans(np.stack([samples, firsts, np.minimum(firsts + _ITEMS_A_SPAN, ends)], axis=1), len(lengths))

    def launch(self, source: str, name: str, *arguments: Any) -> None:
        """Launches a kernel with a warp for each span."""
        device, count = the_device(), len(self.rows)
        device.launch_each(source, name, count * WARP, np.int64(count), device.fixed(self.rows, np.int64), *arguments)

    def add_up(self, source: str, name: str, *arguments: Any) -> Array:
        """Launches a kernel whose last parameter takes each span's sum, and returns each sample's sum on the host."""
        sums = the_device().cupy.empty(len(self.rows), np.float64)
        self.launch(source, name, *arguments, sums)
        return np.bincount(self.rows[:, 0], to_host(sums), self.samples).astype(np.float64, copy=False)


@once_for_each
def _terms_of(structure: Structure) -> Spans:
    """The spans of each sample's terms: a unary energy for each variable, and then its factors."""
    return Spans.of(np.diff(structure.starts) + np.diff(structure.factor_starts), are_joined=False)


def graph_arguments(graphs: Graphs) -> tuple[Array | None, ...]:
    """The graphs as a kernel's arguments, in the order of the macro GRAPH_PARAMETERS."""
    device, structure = the_device(), graphs.structure
    starts = (device.fixed(a, np.int64) for a in (structure.starts, structure.value_starts, structure.factor_starts))
    (slot_starts, scopes, table_at), counts = factor_lists(structure), device.fixed(structure.counts, np.int32)
    return *starts, slot_starts, table_at, counts, scopes, graphs.energies, graphs.weights


def gradient_arguments(gradient: GraphGradient) -> tuple[Any, ...]:
    """The gradient as a kernel's arguments, in the order of the macro GRADIENT_PARAMETERS."""
    return np.int32(gradient.has_tables), gradient.energies, gradient.weights


def labelled_energies(source: str, graphs: Graphs, active: Array, labels: Array) -> Array:
    """The sum of each active sample's terms that read no negative label. `labels` [variables] is on the device."""
    arguments = (*graph_arguments(graphs), the_device().put(active, np.int8), labels)
    return _terms_of(graphs.structure).add_up(source, "ebm_energies", *arguments)


def add_labelled(source: str, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
    """Adds the gradient of `labelled_energies`, times `weights` [samples]. Labels and weights are on the device."""
    arguments = (*graph_arguments(graphs), labels, weights, *gradient_arguments(gradient))
    _terms_of(graphs.structure).launch(source, "ebm_add_configuration", *arguments)
