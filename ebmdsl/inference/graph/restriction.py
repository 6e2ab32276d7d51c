"""A smaller graph from a larger one, by leaving out values, merging variables and narrowing factors.

The variables keep their numbers, and one that is settled has a single value. Marks and numbers *by value* are laid out
like the unary energies. A *block* is the factors whose tables have one shape. Each graph here is a single sample's, on
the host, with no weights.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels.interface import Structure
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.graph.wiring import Group, Wiring, distinct_rows, rows_by_kind
from ebmdsl.inference.layout import Table
from ebmdsl.inference.stencils import Listing


@dataclass(frozen=True)
class Block:
    """Factors whose tables have one shape. Unary energies count as factors."""

    scopes: Array  # [factors, arity]
    tables: Array  # [factors, *shape]

    def along(self, axis: int) -> Array:
        """The tables as [factors, values of the variable on this axis of the scope, entries for the others]."""
        return np.moveaxis(self.tables, 1 + axis, 1).reshape(len(self.tables), self.tables.shape[1 + axis], -1)


@dataclass(frozen=True)
class Restriction:
    """A graph whose configurations stand for some of an original graph's, with energies that are `offset` lower."""

    task: Task
    backend: Kernels
    original: Structure
    images: Array  # by value of the original: the value that stands for it, or -1 if it is left out
    offset: float = 0

    @staticmethod
    def of(task: Task, backend: Kernels) -> "Restriction":
        """The task itself, with nothing left out."""
        return Restriction(task, backend, task.structure, np.arange(task.structure.value_starts[-1]))

    def original_labels(self, labels: Array) -> Array:
        """The configuration of the original that these labels stand for."""
        is_taken = self.original_marginals(self.task.structure.agreeing(labels)) > 0
        return np.asarray(np.flatnonzero(is_taken) - self.original.value_starts[:-1])

    def original_marginals(self, marginals: Array) -> Array:
        """By value of the original, from those of this graph."""
        return np.where(self.images >= 0, marginals[self.images], 0)

    @functools.cached_property
    def owners(self) -> Array:
        """By value: its variable."""
        return ops.segment_ids(self.task.structure.counts)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """The graph's factors and unary energies."""
        structure, energies = self.task.structure, self.task.graphs.energies
        arities = np.diff(structure.slot_starts)
        kinds = [(np.arange(len(structure.counts))[:, None], structure.value_starts[:-1])]
        for arity in np.flatnonzero(np.bincount(arities)):
            factors = np.flatnonzero(arities == arity)
            slots = structure.slot_starts[factors, None] + np.arange(arity)
            kinds.append((structure.scopes[slots], structure.table_at[factors]))
        return [
            Block(scopes[rows], energies[starts[rows, None] + np.arange(np.prod(shape))].reshape(-1, *shape))
            for scopes, starts in kinds
            for rows, shape in _by_shape(structure.counts[scopes])
        ]

    @functools.cached_property
    def ignored(self) -> list[Array]:
        """For each block, marks on the slots [factors, arity] whose variable makes no difference to the table."""
        rows = ([block.along(axis) for axis in range(block.scopes.shape[1])] for block in self.blocks)
        return [np.column_stack([(row == row[:, :1]).all((1, 2)) for row in axes]) for axes in rows]

    def keeping(self, is_kept: Array) -> "Restriction":
        """With only the marked values. A variable with none makes every configuration impossible."""
        structure = self.task.structure
        is_empty = ops.segment_sum(is_kept.astype(np.int64), structure.counts) == 0
        is_kept = is_kept.copy()
        is_kept[structure.value_starts[:-1][is_empty]] = True
        kept = self.merging(np.where(is_kept, np.arange(len(is_kept)), -1))
        return dataclasses.replace(kept, offset=np.inf) if is_empty.any() else kept

    def merging(self, leaders: Array) -> "Restriction":
        """With each value replaced by its leader: itself, -1 to leave it out, or a value of another variable.

        A variable whose values follow those of another must do so one to one. No factor keeps a variable that it
        ignores, or that has a single value.
        """
        structure, owners = self.task.structure, self.owners
        kept = np.flatnonzero(leaders >= 0)
        kept = kept[np.lexsort((leaders[kept], owners[kept]))]
        # For each variable: how many values it keeps, their labels in their leaders' order, and who stands for it.
        widths = np.bincount(owners[kept], minlength=len(structure.counts))
        starts, labels = ops.firsts(widths), kept - structure.value_starts[owners[kept]]
        heirs = owners[leaders[kept[starts]]]
        counts = np.where(heirs == np.arange(len(heirs)), widths, 1)
        images = np.full(len(leaders) + 1, -1)  # the last is for -1
        images[kept] = ops.firsts(counts)[heirs[owners[kept]]] + ops.ordinals(widths)

        groups, tables, offset = [], [], self.offset
        for block, is_ignored in zip(self.blocks, self.ignored, strict=True):
            for rows, shape in _by_shape(np.where(is_ignored, 1, widths[block.scopes])):
                scopes, ones = block.scopes[rows], [1] * len(shape)
                indices = (
                    labels[starts[column, None] + np.arange(width)].reshape(-1, *ones[:axis], width, *ones[axis + 1 :])
                    for axis, (column, width) in enumerate(zip(scopes.T, shape, strict=True))
                )
                entries = block.tables[(rows.reshape(-1, *ones), *indices)].reshape(len(rows), -1)
                least = entries.min(1, keepdims=True)  # taken off, so that float32 keeps its digits for the differences
                offset += float(least.sum())
                if axes := [axis for axis, width in enumerate(shape) if width > 1]:
                    listing = Listing(np.zeros(len(rows), np.int64), heirs[scopes[:, axes]])
                    groups.append(Group(listing, tuple(shape[axis] for axis in axes), shared=False))
                    tables.append(Table((entries - np.where(least < np.inf, least, 0)).reshape(-1, *groups[-1].shape)))
        graphs = Wiring(structure.starts, counts, groups).graphs(tables, self.task.graphs.energies.dtype, self.backend)
        planner, fixed = Planner(graphs.structure, self.task.kernels, effort=0), Task.nothing_fixed(graphs.structure)
        task = dataclasses.replace(self.task, graphs=graphs, planner=planner, fixed=fixed)
        return Restriction(task, self.backend, self.original, images[self.images], offset)


def _by_shape(shapes: Array) -> Iterator[tuple[Array, list[int]]]:
    """For shapes [factors, arity]: the numbers of the factors that have each distinct one, and that shape."""
    for rows in rows_by_kind(distinct_rows(shapes)[1]):
        yield rows, shapes[rows[0]].tolist()
