"""The factors and costs beside a chart, as energies that its passes can read; and their gradients.

A *term* has a table for each of its *instances*. It reads either single variables, whose joint values are a *setting*,
or one element of a variable that arcs set. The first kind adds up to the *prior* over the settings. The second adds up
to a table [rows, values] for its variable, which has a *row* for each element in all samples. Since an element that no
arc sets has its default, the passes read that table less the default's entry, and the sample's *offset* pays the rest.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference import diagnostics
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.inference.layout import Instances
from ebmdsl.inference.tables import Evaluated

# Keys for the sums that belong to no variable that arcs set. Neither can be a variable's name.
_OFFSETS, _PRIOR = "the offsets", "the prior"


class Factors:
    """A weighted sum of the terms of the energy and of costs, on the host and in float64."""

    offsets: Array  # [samples]
    prior: Array  # [settings of all samples]
    choices: dict[str, Array]  # for each variable that arcs set and some term reads, [rows, values]

    def __init__(self, space: ChartSpace, parts: Sequence[tuple[Evaluated, float]]) -> None:
        """`parts` has the tables of the energy and of each cost, with its multiple."""
        self._space = space
        self.terms = [instances for part, _ in parts for instances in part.terms]
        self.tables = [table.scaled(scale) for part, scale in parts for table in part.tables]
        diagnostics.require_energies(space.layout, self.terms, self.tables)
        self._sums = {_OFFSETS: np.zeros(space.batch.count), _PRIOR: np.zeros(int(space.measure.settings.sum()))}
        for instances, table in zip(self.terms, self.tables, strict=True):
            key, places, entries = self._spread(instances, table.values.shape)
            if key not in self._sums:
                self._sums[key] = np.zeros(space.shape(key))
            total = self._sums[key].reshape(-1)
            total += np.bincount(places, to_host(table.values).take(entries), len(total))
        self._gradients = {key: np.zeros_like(total) for key, total in self._sums.items()}
        self.offsets, self.prior = self._sums[_OFFSETS], self._sums[_PRIOR]
        self.choices = {name: self._sums[name] for name in space.chart.assigned if name in self._sums}
        for name in (name for name in self.choices if name in space.default_values):
            paid = self.choices[name][space.defaults[name]]
            paid[paid == np.inf] = 0  # then the element must be set
            self.choices[name] = self.choices[name] - paid[:, None]
            self.offsets = self.offsets + np.bincount(space.samples[name], paid, len(self.offsets))

    def _spread(self, instances: Instances, shape: tuple[int, ...]) -> tuple[str, Array, Array]:
        """The sum that a term adds to; and for each addition, the flat place in that sum and in the term's table."""
        space, term = self._space, instances.term
        if (key := (Factors, instances)) not in space.cache:
            entries = np.arange(instances.count) * (not term.shared)
            if not term.variables:
                space.cache[key] = _OFFSETS, instances.samples, entries
            elif (name := term.variables[0]) in space.chart.assigned:
                rows, values = space.starts[name][instances.samples] + instances.elements[0], np.arange(shape[-1])
                places, entries = rows[:, None] * space.shape(name)[1] + values, entries[:, None] * len(values) + values
                space.cache[key] = name, places.reshape(-1), entries.reshape(-1)
            else:
                counts = space.measure.settings[instances.samples]
                places = np.repeat(ops.firsts(space.measure.settings)[instances.samples], counts) + ops.ordinals(counts)
                entries = np.repeat(entries, counts)
                for name, length in zip(term.variables, shape[not term.shared :], strict=True):
                    entries = entries * length + space.settings[1][name][places]
                space.cache[key] = _PRIOR, places, entries
        return space.cache[key]  # type: ignore[no-any-return]

    def add_gradient(self, weights: Array, prior: Array, choices: Mapping[str, Array]) -> None:
        """Adds the gradient of one pass, in which the samples had these weights."""
        self._gradients[_OFFSETS] += weights
        if self._space.lattice.variables:
            self._gradients[_PRIOR] += to_host(prior)
        for name in self.choices:
            counts = with_defaults(self._space, name, to_host(choices[name]).astype(np.float64), weights)
            self._gradients[name] += np.where(self._sums[name] < np.inf, counts, 0)

    def cotangents(self, part: Evaluated, scale: float) -> list[Array]:
        """The gradients so far for the tables of one part's terms."""
        found = []
        for instances, table in zip(part.terms, part.tables, strict=True):
            key, places, entries = self._spread(instances, shape := table.values.shape)
            flat = np.bincount(entries, self._gradients[key].take(places), math.prod(shape))
            found.append(self._space.batch.real(scale * flat).reshape(shape))
        return found


def with_defaults(space: ChartSpace, name: str, counts: Array, weights: Array) -> Array:
    """Adds to `counts` [rows, values], of how often arcs set each value, how often the default is left in place.

    Each row then adds up to its sample's weight.
    """
    if name in space.default_values:
        values, left = space.default_values[name], np.repeat(weights, np.diff(space.starts[name]))
        at = (slice(None), values[0]) if (values == values[0]).all() else space.defaults[name]
        counts[at] += left - counts @ np.ones(counts.shape[1], counts.dtype)  # quicker than `sum`
    return counts
