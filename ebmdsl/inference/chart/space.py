"""What a block's charts choose among: their states, settings and assigned elements. No parameter affects any of it.

A *block* is some samples that are solved together. A variable is *assigned* if arcs set its elements, and otherwise
*single*: it has one value all through a derivation. A *setting* gives a value to each single variable. A variable's
*rows* are its elements in all samples, row-major in each. *Masks* have, for some variables, bool [rows, values]: the
values that each element may take.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import ONE_OF
from ebmdsl.errors import DataError
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.measure import Measure
from ebmdsl.program.lattice import Lattice

Masks = Mapping[str, Array]


def loop_turns(lattice: Lattice, batch: Batch) -> Array:
    """For each sample, the turns of all rules' loops before any condition: a bound on its arcs, as a real number."""
    assert lattice.chart is not None
    lengths, ones = iter(lattice.chart.numbers(batch)[0][len(lattice.chart.assigned) :]), np.ones(batch.count)
    turns = [math.prod(itertools.islice(lengths, len(rule.loops)), start=ones) for rule in lattice.chart.rules]
    return np.asarray(np.sum(turns, 0))


class ChartSpace:
    """The sizes and the variables of a block's charts."""

    def __init__(self, lattice: Lattice, layout: Layout) -> None:
        assert lattice.chart is not None
        self.lattice, self.chart, self.layout, self.batch = lattice, lattice.chart, layout, layout.batch
        self.measure = Measure(lattice, layout.batch)
        self.name = f"lattice '{lattice.name}' ({lattice.where})"
        self.most_sources = max(rule.sources for rule in self.chart.rules)
        self.outputs = [name for name, field in layout.fields.items() if field.role == "output"]
        self.cache: dict[Any, Any] = {}  # for what others work out from these alone

    @functools.cached_property
    def starts(self) -> dict[str, Array]:
        """For each variable, each sample's first row, and then the number of rows."""
        return {name: self.batch.data.starts(field.shape) for name, field in self.layout.fields.items()}

    @functools.cached_property
    def samples(self) -> dict[str, Array]:
        """For each variable, the sample of each row."""
        return {name: ops.segment_ids(np.diff(starts)) for name, starts in self.starts.items()}

    def shape(self, name: str) -> tuple[int, int]:
        """A variable's number of rows, and the most values that it has in any sample."""
        return int(self.starts[name][-1]), self.layout.widths[name]

    @functools.cached_property
    def default_values(self) -> dict[str, Array]:
        """For each assigned variable that has a default, its value in each sample."""
        pairs = zip(self.chart.assigned, self.chart.numbers(self.batch)[0], strict=False) if self.chart.assigned else ()
        return {name: values for name, values in pairs if values[0] >= 0}

    @functools.cached_property
    def defaults(self) -> dict[str, tuple[Array, Array]]:
        """For the same variables, the indices of the defaults' entries in an array [rows, values]."""
        return {
            name: (np.arange(self.shape(name)[0]), np.repeat(values, np.diff(self.starts[name])))
            for name, values in self.default_values.items()
        }

    @functools.cached_property
    def setters(self) -> Array:
        """[rules, the most that a rule sets]: the variable of each assignment, as its index in `assigned`; or -1."""
        setters = np.full((len(self.chart.rules), max(len(rule.sets) for rule in self.chart.rules)), -1)
        for row, rule in zip(setters, self.chart.rules, strict=True):
            row[: len(rule.sets)] = [self.chart.assigned.index(name) for name in rule.sets]
        return setters

    @functools.cached_property
    def settings(self) -> tuple[Array, dict[str, Array]]:
        """For each setting of each sample: the sample, and the value of each single variable."""
        samples = ops.segment_ids(self.measure.settings)
        values = self.measure.values_of(samples, ops.ordinals(self.measure.settings))
        return samples, dict(zip(self.lattice.variables, values, strict=True))

    def settings_within(self, masks: Masks) -> Array:
        """Whether the masks allow each setting of each sample."""
        samples, values = self.settings
        allowed = np.ones(len(samples), bool)
        for name in masks.keys() & values.keys():
            allowed &= masks[name][samples, values[name]]
        return allowed

    def masks_of(self, labels: Array) -> dict[str, Array]:
        """Masks that hold the outputs to these labels, which are by position; see `Layout.agreeing`."""
        layout, masks = self.layout, {}
        for name in self.outputs:
            if (((column := layout.by_element(name, labels)) >= 0) | (column == ONE_OF)).any():
                masks[name] = layout.agreeing(layout.positions[name], layout.widths[name], labels)
        return masks

    @functools.cached_property
    def given(self) -> Masks:
        """The values that agree with the labels in the data."""
        return self.masks_of(self.layout.given)

    def label(self, name: str, value: int) -> object:
        """A variable's value as the user writes it."""
        field = self.layout.fields[name]
        return self.batch.vocabulary.labels(field.values)[value] if field.kind == "label" else value

    def set_twice(self, name: str, sample: int, element: int, rule: str | None = None) -> DataError:
        """The error for a derivation that sets an element twice. `rule` names the arc at which the two meet."""
        problem = f"a derivation of {self.name} sets {element_name(self.layout, name, sample, element)} twice"
        where = self.batch.data.where(sample)
        return DataError(f"{where}: {problem}" + (f", by the end of {rule}" if rule else ""))

    def never_set(self, name: str, sample: int, element: int) -> DataError:
        """The error for a derivation that leaves alone an element which has no default."""
        problem = f"a derivation of {self.name} never sets {element_name(self.layout, name, sample, element)}"
        hint = f"give '{name}' a default, with '= VALUE' after its type"
        return DataError(f"{self.batch.data.where(sample)}: {problem}; {hint}")
