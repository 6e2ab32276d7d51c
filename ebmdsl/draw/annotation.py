"""What is written on a variable or an input of an unrolled graph.

The *answer* is the model's prediction, and a *label* the true value that the data gives. A *window* is the part of an
array that is drawn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.draw.ground import Window
from ebmdsl.draw.reads import fields_read
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import format_number

# A chart of marginals lists at most this many values, each with at least this probability. A real vector's value is
# written only if it has at most this many components.
_MAX_LIKELY_VALUES, _MIN_PROBABILITY, _MAX_COMPONENTS = 3, 0.005, 3


@dataclass(frozen=True)
class Annotation:
    """The values and probabilities to write in and beside one node."""

    value: str = ""  # the answer, or the value in the data
    is_clamped: bool = False  # clamped to its label
    truth: str | None = None  # the label, if it differs from the answer
    confidence: str = ""  # the answer's marginal; for a real variable, the standard deviation
    probabilities: Sequence[tuple[str, float]] = ()  # the likeliest values, with their marginals
    source: str = ""  # the data that features come from


def annotate(sample: Sample, window: Window, index: tuple[int, ...]) -> Annotation:
    """The annotation of the element at `index` of a window's field."""
    field, flat = window.field, window.flat(index)
    size = math.prod(sample.shape(field)[len(index) :])  # numbers in one element
    part = slice(flat * size, (flat + 1) * size)
    if field.kind == "features":
        return Annotation(source=_source(sample, window, flat) if sample.is_given else "")
    given = None if field.role == "latent" else sample.batch.column(field.name).reshape(-1)[part]
    datum = sample.value(field, given[0]) if given is not None and size == 1 and sample.is_given else None
    if not window.is_variable:
        return Annotation(datum or "")
    if sample.over == "truth" and datum is not None and datum != "?":
        return Annotation(datum, is_clamped=True)
    if not sample.has_answer:
        return Annotation()
    problem, best = sample.solved
    # A row for each scalar: its probabilities, or a real one's mean and variance.
    rows = sample.marginals[0][field.name][part] if sample.marginals else None
    if field.kind == "real":
        values = ", ".join(map(format_number, best.reals[field.name][part].tolist()[:_MAX_COMPONENTS]))
        spread = "" if rows is None or size > 1 else f"± {format_number(math.sqrt(max(rows[0, 1], 0)))}"
        return Annotation(values if size <= _MAX_COMPONENTS else "", confidence=spread)
    label = int(best.labels[problem.layout.positions[field.name][flat]])
    truth = datum if given is not None and given[0] != label else None
    if rows is None:
        return Annotation(sample.value(field, label) or "", truth=truth)
    likeliest = [
        place
        for place in np.argsort(-rows[0], kind="stable")[:_MAX_LIKELY_VALUES]
        if rows[0, place] >= _MIN_PROBABILITY
    ]
    probabilities = [(sample.value(field, place) or "", float(rows[0, place])) for place in likeliest]
    return Annotation(sample.value(field, label) or "", False, truth, f"{rows[0, label]:.2f}", probabilities)


def _source(sample: Sample, window: Window, flat: int) -> str:
    """The inputs, at most two, from which a position's features are extracted."""
    entries = [features.entries for features in sample.graph.features if features.name == window.field.name]
    names = {read.data.name for entry in entries for _, parts in entry for read in fields_read(parts)}
    fields = [field for field in sample.schema.fields if field.name in names and field.shape == window.field.shape]
    return "\n".join(
        sample.value(field, sample.batch.column(field.name).reshape(-1)[flat]) or "" for field in fields[:2]
    )
