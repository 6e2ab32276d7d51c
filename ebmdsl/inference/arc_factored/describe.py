"""The plan for a tree or a matching, in plain words, for `ebmdsl check`."""

from __future__ import annotations

import math
from collections.abc import Callable

from ebmdsl.inference.arc_factored.algorithms import Methods
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.probes import Probes
from ebmdsl.inference.report import Report
from ebmdsl.program.program import Loss, Program, Query
from ebmdsl.program.schema import Field


class ArcReport(Report):
    """`methods` gives the structure's own words, from the most items and values in a sample if those are known."""

    def __init__(
        self, program: Program, output: Field, methods: Callable[[tuple[int, int] | None], Methods], probes: Probes
    ) -> None:
        super().__init__(program)
        self._output, self._sizes = output, _largest_sizes(output, probes)
        self._methods, self._item = methods(self._sizes), "word" if output.is_tree else "item"

    def variables(self) -> list[str]:
        output = self._output
        if not output.is_tree:
            return [f"  {output.name} is a matching: no two of its elements have the same value"]
        roots = "any number of words" if output.is_multiroot else "one word"
        return [f"  {output.name} is a {output.constraint}: words count from 1, and {roots} has the head 0"]

    def methods(self, objection: str | None) -> list[str]:
        methods, name = self._methods, self._output.name
        lines = [
            f"Plan: {methods.heading}. Every factor reads one {self._item}.",
            f"  predict, energy: {methods.minimum}",
            f"  free_energy, marginals: {methods.sums}",
            f"  nbest: Lawler's partition, with up to one minimum for each {self._item} of each answer",
            f"  sample: {methods.draws}",
            *(f"  {note}" for note in methods.notes),
        ]
        if labels := [field.name for field in self.program.schema.discrete if field is not self._output]:
            lines.append(f"  Before that, each value of {name} takes a step for each value of {' and '.join(labels)}.")
        if self._sizes:
            items, values = self._sizes
            lines.append(f"  The largest sample has {items:,} {self._item}s, with {values:,} values each.")
        return lines

    def query(self, query: Query, loss: Loss) -> str:
        if query.over == "samples":
            return f"a fresh draw in place of Gibbs sweeps, by {self._methods.draws}"
        method = self._methods.minimum if query.beta == math.inf else self._methods.sums
        if query.over == "truth":
            return f"the energy of the labels; where some are missing, {method}"
        return method + (f", once for each {self._item} as the first that differs" if query.over == "wrong" else "")


def _largest_sizes(output: Field, probes: Probes) -> tuple[int, int] | None:
    """The most items and values that the output has in any sample; None if that takes data, and there is none."""
    if probes.is_synthetic:
        (items,), values = output.shape, known_widths(probes.vocabulary).get(output.name)
        return (items, values) if isinstance(items, int) and values is not None else None
    layouts = [block.layout for batch in probes.batches() for block in batch.blocks]
    items = max(int(layout.batch.data.counts(output.shape).max()) for layout in layouts)
    return items, max(layout.widths[output.name] for layout in layouts)
