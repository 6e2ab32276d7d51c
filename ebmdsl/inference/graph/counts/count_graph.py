"""The factor graph of one sample, in which each factor is a function of a sum of integers.

A factor reads one variable in each of its *slots*. The label there adds an *increment* to the factor's *total*, and the
factor's energy is the entry of its table at the final total. A count adds its summands, and a parity check wraps around
at 2. Any other table is a function of its row-major index, which is a sum too. The *span* of a slot is the number of
totals after it; a total that reaches the span wraps around.

A sample's *energies* are one row: those of each value of each variable, and then the factors' tables. An array
`x_starts` gives ranges, as in CSR form.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.graph.wiring import distinct_rows, rows_by_kind

_WIDEST_PARITY = 1 << 13  # totals of a factor whose table is tested for being a parity


class Slot(NamedTuple):
    """One slot of each of some factors. The arrays are [factors, labels], but for the first."""

    variables: Array
    values: Array  # where its variable's energies lie in a row of energies or beliefs
    messages: Array  # where its message lies in a row of messages
    increments: Array
    span: int


class Alike(NamedTuple):
    """Factors whose slots have the same numbers of labels and the same spans, which NumPy takes at once."""

    factors: Array
    slots: list[Slot]
    entries: Array  # [factors, totals]: where their tables lie in a row of energies


class Parities(NamedTuple):
    """What makes each factor a function of the parity of its binary labels, if the tables agree."""

    entries: Array  # int64 [factors, 2]: where a row of energies has its energy for an even and for an odd number of 1s
    equal: Array  # [pairs, 2]: the entries that must be equal
    distinct: Array  # [pairs, 2]: the distinct rows of `entries`
    repeats: Array  # how many factors have each of those


class Defining(NamedTuple):
    """Factors that each allow an auxiliary variable only one label, which their other variables decide."""

    factors: Array
    variables: Array  # the one that each defines
    start: int  # of their tables in a row of energies
    tables: Array  # of 0 and inf, the same in each sample
    labels: Array  # for the entry of `tables` that a factor reads while its variable has the label 0: the right label


@dataclass(frozen=True, eq=False)
class CountGraph:
    """Each factor has at least one slot, and reads no variable twice."""

    counts: Array  # int64 [variables]: each one's number of values
    slot_starts: Array  # int64 [factors + 1]
    variables: Array  # int32 [slots]
    increments: Array  # int32: for each label of each slot, laid out like the messages
    spans: Array  # int32 [slots]
    table_at: Array  # int64 [factors]: where each table starts in a row of energies
    constants: Array  # the entries of a row of energies that count whatever the labels are
    size: int  # of a row of energies
    declared: int  # how many variables are the model's. The auxiliary ones follow them.
    definitions: Sequence[Defining]  # each reads only variables that are declared, or defined before it

    @functools.cached_property
    def value_starts(self) -> Array:
        """Each variable's entries in a row of energies or beliefs."""
        return ops.starts(self.counts)

    @functools.cached_property
    def message_starts(self) -> Array:
        """Each slot's entries in a row of messages."""
        return ops.starts(self.counts[self.variables])

    @functools.cached_property
    def message_values(self) -> Array:
        """For each entry of a row of messages, the entry of a row of beliefs that it adds to."""
        lengths = self.counts[self.variables]
        return np.asarray(self.value_starts[self.variables].repeat(lengths) + ops.ordinals(lengths))

    @functools.cached_property
    def message_rounds(self) -> list[Array]:
        """The entries of a row of messages, in rounds within which none adds to the same belief as another."""
        order = np.argsort(self.message_values, kind="stable")
        return [order[rows] for rows in rows_by_kind(ops.ordinals(np.bincount(self.message_values)))]

    @functools.cached_property
    def workspace_starts(self) -> Array:
        """Each factor's workspace for its messages: a number for each total, and two for each entry of a message."""
        ends = ops.starts(self.spans + 2 * self.counts[self.variables])
        return np.asarray(ends[self.slot_starts] + np.arange(len(self.slot_starts)))

    @functools.cached_property
    def _scopes(self) -> list[list[int]]:
        variables, starts = self.variables.tolist(), self.slot_starts.tolist()
        return [variables[start:end] for start, end in itertools.pairwise(starts)]

    @functools.cached_property
    def _breadth_first(self) -> list[int] | None:
        """The factors, each after one that shares a variable with it if it can be; None if there is a cycle."""
        if len(self.variables) >= len(self.counts) + len(self.table_at):
            return None if len(self.variables) else []
        factors_of = collections.defaultdict(list)
        for factor, scope in enumerate(self._scopes):
            for variable in scope:
                factors_of[variable].append(factor)
        order: dict[int, None] = {}
        reached: set[int] = set()
        for root in factors_of:
            check_cancelled()
            queue = [] if root in reached else [root]
            reached.add(root)
            for variable in queue:
                for factor in (factor for factor in factors_of[variable] if factor not in order):
                    children = [other for other in self._scopes[factor] if other != variable]
                    if not reached.isdisjoint(children):
                        return None
                    order[factor] = None
                    reached.update(children)
                    queue += children
        return list(order)

    @property
    def is_forest(self) -> bool:
        """Whether it has no cycle, so that one iteration is exact."""
        return self._breadth_first is not None

    @functools.cached_property
    def layers(self) -> list[Array]:
        """The factors in the order of an iteration. Those of a layer share no variable, and so may be updated at once.

        On a forest an iteration goes from the leaves to the roots, and then through the `outward_layers`.
        """
        return (self.outward_layers[::-1] if self.is_forest else []) + self.outward_layers

    @functools.cached_property
    def outward_layers(self) -> list[Array]:
        """Layers that have each factor once. On a forest, none comes before one that is nearer its root."""
        layers: list[list[int]] = []
        used = [0] * len(self.counts)  # for each variable, a bit for each layer that reads it
        for factor in self._breadth_first or range(len(self.table_at)):
            check_cancelled()
            taken = functools.reduce(int.__or__, (used[variable] for variable in self._scopes[factor]))
            # After all the layers that are taken; or else the first that is not.
            layer = taken.bit_length() if self.is_forest else (~taken & taken + 1).bit_length() - 1
            layers += [[]] if layer == len(layers) else []
            layers[layer].append(factor)
            for variable in self._scopes[factor]:
                used[variable] |= 1 << layer
        return list(map(np.array, layers))

    @functools.cached_property
    def schedule(self) -> tuple[Array, Array]:
        """The `layers` joined end to end in int32, and their starts."""
        lengths = np.array(list(map(len, self.layers)), np.int64)
        return np.concatenate([np.zeros(0, np.int64), *self.layers]).astype(np.int32), ops.starts(lengths)

    def alike(self, factors: Array) -> Iterator[Alike]:
        """These factors, sorted by their slots' numbers of labels and spans."""
        by_form = collections.defaultdict(list)
        forms = np.column_stack([self.counts[self.variables], self.spans])
        for factor in factors.tolist():
            by_form[forms[self.slot_starts[factor] : self.slot_starts[factor + 1]].tobytes()].append(factor)
        for members in map(np.array, by_form.values()):
            firsts, end = self.slot_starts[members], self.slot_starts[members[0] + 1]
            slots = [self._slot(firsts + place) for place in range(end - firsts[0])]
            yield Alike(members, slots, self.table_at[members, None] + np.arange(slots[-1].span))

    def _slot(self, slots: Array) -> Slot:
        variables = self.variables[slots]
        labels = np.arange(self.counts[variables[0]])
        values, messages = self.value_starts[variables, None] + labels, self.message_starts[slots, None] + labels
        return Slot(variables, values, messages, self.increments[messages], int(self.spans[slots[0]]))

    @functools.cached_property
    def all_alike(self) -> list[Alike]:
        """All factors, as `alike` sorts them."""
        return list(self.alike(np.arange(len(self.table_at))))

    @functools.cached_property
    def alike_definitions(self) -> list[tuple[Defining, Alike]]:
        """The factors of the `definitions` in their order, as `alike` sorts them."""
        return [(each, alike) for each in self.definitions for alike in self.alike(each.factors)]

    @functools.cached_property
    def parities(self) -> Parities | None:
        """None unless all variables are binary, and the total of each factor shows the parity of its labels."""
        if (self.counts != 2).any() or not 0 < self.spans.max(initial=0) <= _WIDEST_PARITY:
            return None
        entries, equal = np.zeros((len(self.table_at), 2), np.int64), []
        for alike in self.all_alike:
            firsts, kinds = distinct_rows(np.hstack([slot.increments for slot in alike.slots]))
            for kind, first in enumerate(firsts.tolist()):
                even, odd = _totals_by_parity(alike.slots, first)
                if np.intersect1d(even, odd).size:
                    return None
                factors = alike.factors[kinds == kind]
                entries[factors] = self.table_at[factors, None] + [even[0], odd[0]]
                pairs = [(totals[0], other) for totals in (even, odd) for other in totals[1:]]
                equal.append(np.add.outer(np.unique(self.table_at[factors]), np.array(pairs, np.int64)).reshape(-1, 2))
        firsts, kinds = distinct_rows(entries)
        return Parities(entries, np.concatenate(equal), entries[firsts], np.bincount(kinds))

    @functools.cached_property
    def notes(self) -> dict[Any, Any]:
        """What others have worked out about this graph, and want to keep."""
        return {}


def _totals_by_parity(slots: Sequence[Slot], row: int) -> tuple[Array, Array]:
    """The totals that one factor reaches with an even number of 1s among its binary labels, and with an odd one."""
    even, odd = np.zeros(1, np.int64), np.zeros(0, np.int64)
    for slot in slots:
        zero, one = slot.increments[row]
        even, odd = (np.union1d((a + zero) % slot.span, (b + one) % slot.span) for a, b in ((even, odd), (odd, even)))
    return even, odd
