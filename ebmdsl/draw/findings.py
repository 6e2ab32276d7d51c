"""What is written on a variable or an input of an unrolled graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.draw.ground import Window
from ebmdsl.draw.reads import fields_read
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import number

_MOST_ODDS, _LEAST_ODDS, _MOST_COMPONENTS = 3, 0.005, 3


@dataclass(frozen=True)
class Finding:
    value: str = ""  # the answer, or the datum
    is_held: bool = False
    truth: str | None = None  # where the label differs from the answer
    confidence: str = ""  # the answer's marginal; for a real variable, the standard deviation
    odds: Sequence[tuple[str, float]] = ()  # the likeliest values
    source: str = ""  # the data that features come from


def finding(sample: Sample, window: Window, index: tuple[int, ...]) -> Finding:
    own, flat = window.field, window.flat(index)
    size = math.prod(sample.shape(own)[len(index) :])  # numbers in one element
    part = slice(flat * size, (flat + 1) * size)
    if own.kind == "features":
        return Finding(source=_source(sample, window, flat) if sample.is_given else "")
    given = None if own.role == "latent" else sample.batch.column(own.name).reshape(-1)[part]
    datum = sample.value(own, given[0]) if given is not None and size == 1 and sample.is_given else None
    if not window.is_variable:
        return Finding(datum or "")
    if sample.over == "truth" and datum is not None and datum != "?":
        return Finding(datum, is_held=True)
    if not sample.has_answer:
        return Finding()
    problem, best = sample.solved
    rows = sample.marginals[0][own.name][part] if sample.marginals else None
    if own.kind == "real":
        values = ", ".join(map(number, best.reals[own.name][part].tolist()[:_MOST_COMPONENTS]))
        spread = "" if rows is None or size > 1 else f"± {number(math.sqrt(max(rows[0, 1], 0)))}"
        return Finding(values if size <= _MOST_COMPONENTS else "", confidence=spread)
    label = int(best.labels[problem.layout.positions[own.name][flat]])
    truth = datum if given is not None and given[0] != label else None
    if rows is None:
        return Finding(sample.value(own, label) or "", truth=truth)
    likeliest = [place for place in np.argsort(-rows[0], kind="stable")[:_MOST_ODDS] if rows[0, place] >= _LEAST_ODDS]
    odds = [(sample.value(own, place) or "", float(rows[0, place])) for place in likeliest]
    return Finding(sample.value(own, label) or "", False, truth, f"{rows[0, label]:.2f}", odds)


def _source(sample: Sample, window: Window, flat: int) -> str:
    entries = [own.entries for own in sample.graph.features if own.name == window.field.name]
    names = {read.data.name for own in entries for _, parts in own for read in fields_read(parts)}
    fields = [own for own in sample.schema.fields if own.name in names and own.shape == window.field.shape]
    return "\n".join(sample.value(own, sample.batch.column(own.name).reshape(-1)[flat]) or "" for own in fields[:2])
