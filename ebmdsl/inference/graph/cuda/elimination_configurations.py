"""The energy of one configuration a sample, and its gradient: the host's side of elimination_configurations.cuh."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.cuda.runs import once_for_each
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Structure

_ITEMS_A_SPAN = 16 * WARP


def ragged(lengths: Array) -> tuple[Array, Array]:
    """For lists of these lengths, joined end to end: each item's list, and its position in that list."""
    segment_ids = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)
    return segment_ids, np.arange(len(segment_ids)) - (lengths.cumsum() - lengths)[segment_ids]


@dataclass(frozen=True)
class Spans:
    """Each sample's items, cut into spans for one warp each. Unlike atomic sums, their sums repeat exactly."""

    rows: Array  # of `Span`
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
    """A sample's terms are its variables and then its factors."""
    return Spans.of(np.diff(structure.starts) + np.diff(structure.factor_starts), are_joined=False)


def graph_arguments(graphs: Graphs) -> tuple[Array | None, ...]:
    """The arguments for a kernel's GRAPH_PARAMETERS."""
    device, structure = the_device(), graphs.structure
    starts = (structure.starts, structure.value_starts, structure.factor_starts, structure.slot_starts)
    wide = (device.fixed(array, np.int64) for array in (*starts, structure.table_at))
    narrow = (device.fixed(array, np.int32) for array in (structure.counts, structure.scopes))
    return *wide, *narrow, graphs.energies, graphs.weights


def gradient_arguments(gradient: GraphGradient) -> tuple[Any, ...]:
    """The arguments for a kernel's GRADIENT_PARAMETERS."""
    return np.int32(gradient.has_tables), gradient.energies, gradient.weights


def labelled_energies(source: str, graphs: Graphs, active: Array, labels: Array) -> Array:
    """The sum of each active sample's terms whose labels are all given. `labels` is on the device."""
    arguments = (*graph_arguments(graphs), the_device().put(active, np.int8), labels)
    return _terms_of(graphs.structure).add_up(source, "ebm_energies", *arguments)


def add_labelled(source: str, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
    """The gradient of `labelled_energies`. `labels` and `weights` are on the device."""
    arguments = (*graph_arguments(graphs), labels, weights, *gradient_arguments(gradient))
    _terms_of(graphs.structure).launch(source, "ebm_add_configuration", *arguments)
