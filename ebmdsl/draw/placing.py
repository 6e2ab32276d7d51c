"""Where the variables and inputs of an unrolled graph stand: arrays as rows or grids, outputs on top."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from ebmdsl.draw.ground import Element, Ground, Window

_GAP = 14
# From a grid's variable towards its inputs, and to the next variable of the same site, in steps.
TO_INPUTS, _TO_NEXT = -0.5 - 0.5j, 0.36 + 0.36j


def site_of(window: Window, windows: Mapping[str, Window]) -> Window | None:
    """The first grid of variables whose shape it has."""
    grids = (own for own in windows.values() if own.is_variable and len(own.ranges) > 1)
    return next((own for own in grids if own.lengths == window.lengths), None)


def places(ground: Ground, widths: Mapping[str, float], step: float, pitch: float) -> dict[Element, complex]:
    """`step` is the least distance along a row, and `pitch` that between two arrays."""
    windows = [own for own in ground.windows.values() if own.elements]
    order = {"output": 0, "latent": 1, "features": 2, "input": 2}
    groups: dict[object, list[Window]] = collections.defaultdict(list)
    for own in sorted((own for own in windows if own.ranges), key=lambda own: order[own.field.role]):
        is_alone = own.is_variable and len(own.ranges) == 1
        groups[own.field.name if is_alone else own.lengths].append(own)
    for group in groups.values():
        if len(group[0].ranges) == 1:
            step = max(step, sum(widths[own.field.name] + _GAP for own in group))
        elif sum(own.is_variable for own in group) > 1:
            step = max(step, 3.2 * max(widths[own.field.name] for own in group))
    scalars = _in_order([own.elements[0] for own in windows if own.is_variable and not own.ranges], ground)
    found = {element: complex(step * (n - (len(scalars) - 1) / 2)) for n, element in enumerate(scalars)}
    width = step * max((len(group[0].ranges[-1]) for group in groups.values()), default=0)
    top = max(pitch, 0.28 * width) * bool(scalars)
    for group in groups.values():
        found |= _block(group, step, 1j * top)
        top = max(at.imag for at in found.values()) + pitch
    return found | _below(
        [own for own in windows if not own.is_variable and not own.ranges], ground, found, widths, top
    )


def _block(group: Sequence[Window], step: float, top: complex) -> dict[Element, complex]:
    found = {}
    for place, own in enumerate(group):
        if len(own.ranges) == 1:
            offset = complex((place - (len(group) - 1) / 2) / len(group))
        elif group[0].is_variable:
            offset = place * _TO_NEXT if own.is_variable else TO_INPUTS
        else:
            offset = place * _TO_NEXT
        layers = itertools.product(*own.ranges[:-2])
        rows = own.ranges[-2] if len(own.ranges) > 1 else range(1)
        for depth, layer in enumerate(layers):
            for (down, row), (across, column) in itertools.product(enumerate(rows), enumerate(own.ranges[-1])):
                index = (*layer, row, column)[-len(own.ranges) :]
                at = complex(across - (len(own.ranges[-1]) - 1) / 2 + 0.3 * depth, down + depth * (len(rows) + 0.5))
                found[own.field.name, index] = top + step * (at + offset)
    return found


def _in_order(scalars: list[Element], ground: Ground) -> list[Element]:
    """Depth first from an end, so that a chain lies in a row."""
    neighbours: dict[Element, list[Element]] = {element: [] for element in scalars}
    for factor in ground.factors:
        for first, second in itertools.permutations([own for own in factor.variables if own in neighbours], 2):
            neighbours[first] += [second] * (second not in neighbours[first])
    order: dict[Element, None] = {}
    waiting = sorted(scalars, key=lambda element: len(neighbours[element]) > 1)[::-1]
    while waiting:
        if (element := waiting.pop()) not in order:
            order[element] = None
            waiting += neighbours[element][::-1]
    return list(order)


def _below(
    inputs: Sequence[Window], ground: Ground, found: Mapping[Element, complex], widths: Mapping[str, float], top: float
) -> dict[Element, complex]:
    """Single inputs, each as near to the middle of the factors that read it as the others allow."""
    wishes = {}
    for element in (own.elements[0] for own in inputs):
        readers = [factor.variables for factor in ground.factors if element in factor.inputs and factor.variables]
        middles = [sum(found[own].real for own in variables) / len(variables) for variables in readers]
        wishes[element] = sum(middles) / max(len(middles), 1)
    granted: dict[Element, float] = {}
    edge = -float("inf")
    for element in sorted(wishes, key=wishes.__getitem__):
        granted[element] = max(wishes[element], edge + widths[element[0]] / 2)
        edge = granted[element] + widths[element[0]] / 2 + 2 * _GAP
    shift = (sum(granted.values()) - sum(wishes.values())) / max(len(wishes), 1)
    return {element: complex(at - shift, top) for element, at in granted.items()}
