"""The real elements of a batch in groups that are independent of each other once the discrete variables are known.

A group has a *case* for each configuration of the discrete variables that share a factor with it. A mixture is one
group with a case for each component; a hidden Markov model with real outputs has such a group at each step.

An *element* is one number of a variable, and a *position* is a discrete element's index in the batch's `Layout`. The
*surface* is the energy as a function of the real elements. A term `varies` if it reads any of those, and each place
where it applies is an *instance*, with a row in its table. A group's *scope* is its discrete variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.joint import JointSurface, joined
from ebmdsl.inference.layout import Instances


@dataclass(frozen=True)
class Picks:
    """Entries of a table: for each of its rows, one in each case of that row's group. Each array is [entries]."""

    rows: Array
    cases: Array
    columns: Array  # each case's number within its group
    labels: Array  # row-major among the axes of the discrete variables


class Groups:
    """The groups of a batch, and the cases of those in the samples that are `served`.

    Groups are numbered sample by sample, and cases group by group. A case's number within its group has a digit for
    each discrete variable of the group's scope, and the last variable runs fastest.

    Attributes:
    - `served` [samples]: no group has more than `most_cases` cases. `is_split`: several groups have free elements.
    - `samples`, `sizes`, `configurations` [groups]: each one's sample, and its numbers of free elements and of cases.
    - `counts`, `starts`: each group's number of cases, or 0 if it is not served; and its first case.
    - `of_element`, `of_case`: the group of each; -1 for a fixed element.
    - `terms`: those that vary, for the energy and each cost. `of_instance`: for each of them, its instances' groups.
    - `scope_groups`, `scope_positions`, `scope_counts`, `strides`: all scopes end to end. For each variable in one, the
      group, its position, its number of values, and the place value of its digit.
    """

    def __init__(self, surface: JointSurface, most_cases: int) -> None:
        self.layout, space = surface.layout, surface.variables
        self.terms = [[i for i in part.terms if i.term.varies] for part, _ in surface.evaluated(surface.region.origin)]
        terms = [instances for of_part in self.terms for instances in of_part]
        # The nodes of a graph: all real elements, and then the instances of each term.
        firsts = ops.starts(np.array([len(space.segment_ids), *(len(instances.samples) for instances in terms)]))
        samples = joined([space.segment_ids, *(instances.samples for instances in terms)])
        components = _components(surface, samples, firsts[1:-1])
        is_used = np.ones(len(samples), bool)
        is_used[: firsts[1]] = surface.region.is_free
        _, examples, groups = np.unique(
            (samples * len(samples) + components)[is_used], return_index=True, return_inverse=True
        )
        self.samples = samples[is_used][examples]
        of_node = np.full(len(samples), -1)
        of_node[is_used] = groups
        self.of_element, *self.of_instance = np.split(of_node, firsts[1:-1])
        self._find_scopes(surface, terms)
        logarithms = np.bincount(self.scope_groups, np.log(self.scope_counts), len(self.samples))
        self.configurations = np.round(np.exp(logarithms))
        for instances, of_instance in zip(terms, self.of_instance, strict=True):
            if instances.sums:  # of more variables than one table can hold
                self.configurations[of_instance] = np.inf
        self.served = np.bincount(self.samples, self.configurations > most_cases, space.batch.count) == 0
        self.counts = np.where(self.served[self.samples], self.configurations, 0).astype(np.int64)
        self.starts, self.of_case = ops.starts(self.counts), ops.segment_ids(self.counts)
        self.strides = self._strides()
        free = np.flatnonzero(surface.region.is_free)
        self.members = free[np.argsort(self.of_element[free], kind="stable")]  # the elements, group by group
        self.sizes = np.bincount(self.of_element[free], minlength=len(self.samples))
        self.is_split = np.bincount(self.samples, self.sizes > 0, space.batch.count) > 1

    def _find_scopes(self, surface: JointSurface, terms: Sequence[Instances]) -> None:
        """Lists each group's discrete variables, but for those that are held or have just one value."""
        layout = self.layout
        # The label of each position that cannot change, and -1 for the others.
        self._held = np.where((layout.given >= 0) & (surface.over == "truth"), layout.given, -1)
        self._held[layout.counts <= 1] = 0
        keys = joined(
            [
                groups * layout.size + layout.positions_of(instances, slot)
                for instances, groups in zip(terms, self.of_instance, strict=True)
                for slot in range(len(instances.elements))
            ]
        )
        self._keys = np.unique(keys[self._held[keys % max(layout.size, 1)] < 0])
        self.scope_groups, self.scope_positions = np.divmod(self._keys, max(layout.size, 1))
        self.scope_counts = layout.counts[self.scope_positions]

    def _strides(self) -> Array:
        """What a step of each variable of a scope adds to the number of a case."""
        logarithms = np.where(self.counts[self.scope_groups] > 0, np.log(self.scope_counts), 0)
        totals = np.cumsum(logarithms)
        lasts = np.searchsorted(self.scope_groups, self.scope_groups, "right") - 1
        return np.asarray(np.round(np.exp(totals[lasts] - totals)), np.int64)

    def picks(self, groups: Array, positions: Sequence[Array], widths: Sequence[int]) -> Picks:
        """The entries that the cases select in a table.

        `groups` [rows] has each row's group, or -1 for none. For each discrete axis of the table, `positions` has the
        variable that each row reads, and `widths` the axis's length.
        """
        counts = np.where(groups >= 0, ops.gather(self.counts, groups), 0)
        rows, columns = ops.segment_ids(counts), ops.ordinals(counts)
        labels = np.zeros(len(rows), np.int64)
        for at, width in zip(positions, widths, strict=True):
            place = np.searchsorted(self._keys, groups * self.layout.size + at)[rows]
            digits = columns // np.maximum(ops.gather(self.strides, place), 1)
            digits = digits.astype(np.int64) % np.maximum(self.layout.counts[at[rows]], 1)
            labels = labels * width + np.where(self._held[at[rows]] >= 0, self._held[at[rows]], digits)
        return Picks(rows, self.starts[groups[rows]] + columns, columns, labels)

    def cases_at(self, labels: Array) -> Array:
        """Each group's case in this configuration of the discrete variables."""
        digits = np.clip(labels[self.scope_positions], 0, self.scope_counts - 1)  # a forbidden sample's are arbitrary
        steps = np.bincount(self.scope_groups, self.strides * digits, len(self.samples))
        return np.asarray(self.starts[:-1] + np.where(self.counts > 0, steps, 0).astype(np.int64))


def _components(surface: JointSurface, samples: Array, firsts: Array) -> Array:
    """Each node's connected component, where an edge joins each instance to the free elements that it reads.

    `samples` has each node's sample, and `firsts` each term's first node.
    """
    varying = [part for part, _ in surface.parts if any(term.varies for term in part.source.terms)]
    if surface.region.side or any(part.source.reads is None for part in varying):
        return np.zeros(len(samples), np.int64)  # a distance from the labels joins all of a sample's elements
    from scipy import sparse  # slow to import
    from scipy.sparse.csgraph import connected_components

    nodes, elements, earlier = [], [], 0
    for part in varying:
        assert part.source.reads is not None
        ranks = earlier + np.cumsum([term.varies for term in part.source.terms]) - 1
        for reads in part.related(part.source.reads).terms:
            nodes.append(firsts[ranks[reads.term.part_of]] + reads.elements[-1])
            elements += surface.located(reads)
        earlier = ranks[-1] + 1
    ends = np.array([joined(nodes), joined(elements)])
    ends = ends[:, ops.gather(surface.region.is_free, ends[1]).astype(bool)]
    links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(samples),) * 2)
    return np.asarray(connected_components(links, directed=False)[1])
