"""The part of `hamming` that counts values outside a set of allowed labels.

Generated code sees such a label as missing, and leaves its element out. So the runtime adds a term for each output that
has sets, with an instance for each such element. A `source` describes the terms of a cost, and `evaluate` gives their
tables at some parameters. Importance sampling evaluates tables only at drawn values, the *points*.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import ONE_OF
from ebmdsl.inference.layout import Instances, Layout
from ebmdsl.program.program import Backward, Evaluate, Tables, Term


class SetMistakes:
    """Stands in for the `source`, `terms` and `evaluate` of hamming on one block."""

    def __init__(self, layout: Layout, source: Tables, terms: Sequence[Instances], evaluate: Evaluate) -> None:
        self._batch, self._evaluate, self.terms = layout.batch, evaluate, list(terms)
        self._mistakes: dict[str, tuple[Array, Array]] = {}  # for each output: its elements with sets, and their rows
        data, schema = layout.batch.data, layout.batch.vocabulary.schema
        for name in data.label_sets:
            field, positions = layout.fields[name], layout.positions[name]
            if field.kind == "label" and schema.domain(field.values).tags_of:
                continue  # a lattice of spans counts its own
            rows = np.flatnonzero(layout.given[positions] == ONE_OF)
            samples = ops.segment_ids(data.counts(field.shape))[rows]
            term = Term("cost 'hamming'", (name,), shared=False)
            self.terms.append(Instances(term, samples, [rows - data.starts(field.shape)[samples]]))
            self._mistakes[name] = rows, ~layout.agreeing(positions[rows], layout.widths[name])
        self.source = dataclasses.replace(source, terms=tuple(instances.term for instances in self.terms))

    def evaluate(self, parameters: Any) -> Any:
        """What the generated function gives, with the further tables."""
        result, names = self._evaluate(parameters), self.source.points
        if not names:
            return self._extended(result, {})
        return lambda count, *points: self._extended(result(count, *points), dict(zip(names, points, strict=True)))

    def _extended(
        self, result: tuple[list[Array], Backward], points: Mapping[str, Array]
    ) -> tuple[list[Array], Backward]:
        values, backward = result
        tables = [
            self._batch.real(
                np.take_along_axis(mistakes, to_host(points[name])[rows], 1) if name in points else mistakes
            )
            for name, (rows, mistakes) in self._mistakes.items()
        ]
        return [*values, *tables], lambda gradient, *cotangents: backward(gradient, *cotangents[: len(values)])
