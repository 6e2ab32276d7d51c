"""A sample's tree as arcs above its words, or its matching as lines between two rows.

Each *item*, such as a word, takes one *column*, such as its head. Positions are complex numbers x + iy, in points, with
y pointing down.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Edge, Node, Scene, Text, format_number, printable, text_extent
from ebmdsl.program.schema import Field

_MOST_WORDS, _MOST_ITEMS = 24, 12  # to draw by default
_BOX_HEIGHT, _LEAST_BOX_WIDTH, _GAP = 20, 30, 26
_RISE = 0.32  # an arc's height over its width. With the same for all, nested arcs never cross.
_BETWEEN_ROWS = 130


class _Arc(NamedTuple):
    item: int
    column: int
    text: str
    kind: str  # "path" for the answer, or the labels if there is none; "cut" for a label that the answer misses


def has_arcs(sample: Sample) -> bool:
    """Whether the model has a tree or a matching, and the sample an answer or labels for it."""
    output = sample.schema.constrained
    return output is not None and (sample.has_answer or bool((sample.batch.column(output.name) >= 0).any()))


def arcs(sample: Sample) -> Scene:
    """Lay out the sample's answer, with the given labels where they differ; or with no answer, the labels."""
    output = sample.schema.constrained
    assert output is not None
    scene = Scene(notes=sample.notes(counts_labels=False))
    (count,) = sample.shape(output)
    window = sample.window(output.shape[0], count, _MOST_WORDS if output.is_tree else _MOST_ITEMS)
    shown = [arc for arc in _arcs_of(sample, output) if arc.item in window]
    if len(window) < count:
        first, noun = (window.start + 1, "words") if output.is_tree else (window.start, "items")
        scene.omissions.append(f"{noun} {first} to {first + len(window) - 1} of {count} are drawn")
    (_draw_tree if output.is_tree else _draw_matching)(scene, sample, output, window, shown)
    if sample.has_answer and sample.marginals:
        scene.notes.append(f"Each line's number is the probability of that value of {printable(output.name)}.")
    if shown and not sample.has_answer:
        scene.notes.append("The lines are the given labels.")
    if any(arc.kind == "cut" for arc in shown):
        scene.notes.append("Dashed lines are the given labels, where they differ.")
    meaning = "answer" if sample.has_answer else "given label"
    scene.meanings |= {"path": meaning, "cut": "given label", "value": "word" if output.is_tree else "item or value"}
    return scene


def _arcs_of(sample: Sample, output: Field) -> list[_Arc]:
    layout = sample.block.layout
    others = [field for field in sample.schema.discrete if field.name != output.name]
    given = [layout.by_element(field.name, layout.given).tolist() for field in (output, *others)]
    answer = given
    if sample.has_answer:
        answer = [layout.by_element(field.name, sample.solved[1].labels).tolist() for field in (output, *others)]
    marginals = sample.marginals[0][output.name] if sample.has_answer and sample.marginals else None

    def arc(item: int, choices: Sequence[int], kind: str) -> _Arc:
        words = [sample.value(field, label) for field, label in zip(others, choices[1:], strict=True)]
        words += [] if marginals is None else [format_number(float(marginals[item, choices[0]]))]
        return _Arc(item, choices[0], " ".join(filter(None, words)), kind)

    found = []
    for item, (chosen, true) in enumerate(zip(zip(*answer, strict=True), zip(*given, strict=True), strict=True)):
        if chosen[0] >= 0:
            found.append(arc(item, chosen, "path"))
        if true[0] >= 0 and any(0 <= label != value for label, value in zip(true, chosen, strict=True)):
            found.append(arc(item, true, "cut"))
    return found


def _row(scene: Scene, texts: Sequence[str], y: float, least_pitch: float) -> list[Node]:
    """Boxes side by side, centred on x = 0."""
    widths = [max(text_extent(text, NORMAL).real + 12, _LEAST_BOX_WIDTH) for text in texts]
    pitches = (max((left + right) / 2 + _GAP, least_pitch) for left, right in itertools.pairwise(widths))
    places = list(itertools.accumulate(pitches, initial=0.0))
    boxes = zip(texts, widths, places, strict=False)
    return [scene.node("value", complex(x - places[-1] / 2, y), complex(w, _BOX_HEIGHT), text) for text, w, x in boxes]


def _widest_text(shown: Sequence[_Arc]) -> float:
    return max((text_extent(arc.text, SMALL).real for arc in shown), default=0)


def _line(scene: Scene, arc: _Arc, start: complex, end: complex, control: complex | None = None) -> Edge:
    edge = scene.edge(scene.node("point", start, 1 + 1j), scene.node("point", end, 1 + 1j), arc.kind, control)
    edge.has_arrow = True
    return edge


def _write(scene: Scene, arc: _Arc, text: str, at: complex) -> None:
    if text:
        scene.texts.append(Text(text, at, SMALL, "alert" if arc.kind == "cut" else "ink", hides_lines=True))


def _draw_tree(scene: Scene, sample: Sample, output: Field, window: range, shown: Sequence[_Arc]) -> None:
    """The answer lies above the words, and the labels that differ below. An arc from outside comes straight in."""
    words = sample.words(sample.shape(output)[0])
    texts = [f"{item + 1} {words[item]}" if words else str(item + 1) for item in window]
    boxes = dict(zip(window, _row(scene, texts, 0, max(_widest_text(shown) + 34, 64)), strict=True))
    for kind, up in (("path", -1j), ("cut", 1j)):
        side = [arc for arc in shown if arc.kind == kind]
        ports, rises = _ports(side, boxes, up), {}
        inner = [arc for arc in side if (arc, arc.column - 1) in ports and arc.column - 1 != arc.item]
        for arc in inner:
            start, end = ports[arc, arc.column - 1], ports[arc, arc.item]
            rises[arc], middle = _RISE * abs(end - start), (start + end) / 2
            _line(scene, arc, start, end, middle + 2 * rises[arc] * up)
            _write(scene, arc, arc.text, middle + rises[arc] * up)
        for arc in (arc for arc in side if arc not in rises):
            end = ports[arc, arc.item]
            near = (other for other in inner if (other.item - arc.item) * (other.column - 1 - arc.item) <= 0)
            start = end + (24 + max((rises[other] for other in near), default=6)) * up
            _line(scene, arc, start, end)
            origin = f"from {arc.column}" if arc.column else "" if "root" in arc.text else "root"
            _write(scene, arc, f"{origin} {arc.text}".strip(), start + 8 * up)


def _ports(side: Sequence[_Arc], boxes: dict[int, Node], up: complex) -> dict[tuple[_Arc, int], complex]:
    """Where each arc meets each of its words. On a word, the longer arcs lie nearer the middle, so that none cross."""
    ports = {}
    for item, box in boxes.items():

        def order(arc: _Arc, item: int = item) -> float:
            other = arc.column - 1 if arc.item == item else arc.item
            return 1 / (other - item) if other in boxes and other != item else 0

        meeting = sorted((arc for arc in side if item in (arc.item, arc.column - 1)), key=order)
        step = min(7, (box.extent.real - 8) / max(len(meeting), 1))
        for place, arc in enumerate(meeting):
            ports[arc, item] = box.at + step * (place - (len(meeting) - 1) / 2) + up * _BOX_HEIGHT / 2
    return ports


def _draw_matching(scene: Scene, sample: Sample, output: Field, window: range, shown: Sequence[_Arc]) -> None:
    """The items lie above the values. Of many values, only those that are taken are drawn."""
    values = len(sample.labels(output))
    columns = range(values) if values <= 1.5 * max(len(window), 4) else sorted({arc.column for arc in shown})
    if len(columns) < values:
        scene.omissions.append(f"{len(columns)} of {values} values are drawn")
    names, value_names = (_names(sample, extent) for extent in (output.shape[0], output.values))
    pitch = _widest_text(shown) + 10
    above = _row(scene, [names[item] if names else str(item) for item in window], 0, pitch)
    texts = [value_names[column] if value_names else sample.value(output, column) or "" for column in columns]
    below = dict(zip(columns, _row(scene, texts, _BETWEEN_ROWS, pitch), strict=True))
    for arc in shown:
        start, end = above[arc.item - window.start].at, below[arc.column].at
        _line(scene, arc, start + 0.5j * _BOX_HEIGHT, end - 0.5j * _BOX_HEIGHT)
        _write(scene, arc, arc.text, start - 1j * (_BOX_HEIGHT / 2 + (20 if arc.kind == "cut" else 8)))


def _names(sample: Sample, extent: int | str | None) -> list[str]:
    """The texts of the first input along this axis, if there is one."""
    return next((row for field, row in sample.rows() if field.kind == "text" and field.shape == (extent,)), [])
