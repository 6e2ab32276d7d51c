"""Naming the rule behind an energy that is not a number, or a sample that is forbidden.

A *rule* is a factor or cost in the model's text. It gives *terms*, and each term has a table of energies with a row for
each *instance*, a place where it applies; or one *shared* table, perhaps times a weight for each instance. An energy of
inf *forbids* a configuration.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import NumericError
from ebmdsl.inference.layout import Instances, Layout, Table


def _irregular(terms: Sequence[Instances], tables: Sequence[Table]) -> Iterator[tuple[Instances, Array, bool]]:
    """The terms whose tables may hold inf or NaN: the instances, the values times any weights, and whether those values
    are shared, and so lack an axis of instances."""
    for instances, table in zip(terms, tables, strict=True):
        if instances.count and (table.weights is None or not table.is_finite):
            yield instances, table.written_out(), instances.term.shared and table.weights is None


def require_energies(layout: Layout, terms: Sequence[Instances], tables: Sequence[Table]) -> None:
    """Raises a NumericError that names the rule and the sample if a table holds NaN or -inf."""
    if all(table.weights is None and table.least > -np.inf for table in tables):
        return
    for instances, table, is_shared in _irregular(terms, tables):
        if table.size and not table.min() > -np.inf:
            table = to_host(table)
            first = np.flatnonzero(~(table > -np.inf))[0]
            row = 0 if is_shared else first // (table.size // len(table))
            problem = "NaN" if np.isnan(table.flat[first]) else "-inf"
            where = layout.batch.data.where(instances.samples[row])
            hint = "an energy is a number or inf"
            if layout.batch.vocabulary.schema.has_nets:
                hint += ". Is the sample shorter than a net's window? A max or mean over no rows gives this"
            raise NumericError(f"{where}: {instances.term.rule} gives {problem}; {hint}")


def why_forbidden(layout: Layout, terms: Sequence[Instances], tables: Sequence[Table], sample: int, over: Over) -> str:
    """Text to follow "is forbidden": the rule that alone forbids the sample, or else all that forbid anything in it.

    If `over` is "truth", only the entries that agree with the given labels count.
    """
    for name, counts in layout.value_counts.items():
        if counts[sample] == 0 and all(layout.batch.data.shape_of(layout.fields[name], sample)):
            return f", because {layout.fields[name]} has no value to take: {layout.fields[name].values} is 0"
    suspects: dict[str, None] = {}
    for instances, table, is_shared in _irregular(terms, tables):
        table, rows = to_host(table), np.flatnonzero(instances.samples == sample)
        of_sample = Instances(instances.term, instances.samples[rows], [e[rows] for e in instances.elements])
        forbidden = table[None] == np.inf if is_shared else table[rows] == np.inf
        allowed = layout.allowed_by_labels(of_sample, forbidden.shape[1:]) | (over != "truth")
        if (forbids_all := (forbidden | ~allowed).all(tuple(range(1, allowed.ndim)))).any():
            row = forbids_all.argmax()
            places = zip(of_sample.term.variables, of_sample.elements, strict=True)
            at = " and ".join(element_name(layout, name, sample, elements[row]) for name, elements in places)
            return f" by {of_sample.term.rule}" + (f", at {at}" if at else "")
        if (forbidden & allowed).any():
            suspects[of_sample.term.rule] = None
    return f" by {' together with '.join(suspects)}" if suspects else ""


def element_name(layout: Layout, name: str, sample: int, element: int) -> str:
    """Such as "y[2, 0]", for an element that is counted row-major within its sample."""
    shape = layout.batch.data.shape_of(layout.fields[name], sample)
    return f"{name}{[int(i) for i in np.unravel_index(element, shape)] or ''}"
