"""The positions of an unrolled graph's variables and inputs: arrays as rows or grids, with outputs on top.

Positions are complex numbers x + iy, in points, with y pointing down. A *window* is the part of an array that is drawn,
with a range of indices for each axis; a scalar has no ranges. An *element* is an array's name with an index. A *site*
is one position of a grid, and `widths` gives the width of each array's nodes.
"""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from ebmdsl.draw.ground import Element, Ground, Window

_GAP = 14
# The offsets from a grid's variable to its inputs, and to the next variable of the same site, in grid spacings.
TO_INPUTS, _TO_NEXT = -0.5 - 0.5j, 0.36 + 0.36j


def grid_of(window: Window, windows: Mapping[str, Window]) -> Window | None:
    """The first grid of variables that has the same shape as `window`, if any."""
    grids = (grid for grid in windows.values() if grid.is_variable and len(grid.ranges) > 1)
    return next((grid for grid in grids if grid.lengths == window.lengths), None)


def places(
    ground: Ground, widths: Mapping[str, float], step: float, pitch: float, upper: Collection[str] = ()
) -> dict[Element, complex]:
    """The centre of each element. `step` is the least spacing along a row, and `pitch` that between two arrays.

    The arrays of variables that are named in `upper` go above the others.
    """
    windows = [window for window in ground.windows.values() if window.elements]
    order = {"output": 0, "latent": 1, "features": 2, "input": 2}
    groups: dict[object, list[Window]] = collections.defaultdict(list)
    windows.sort(
        key=lambda window: (
            (not (window.is_variable and window.field.name in upper), order[window.field.role])
            if window.ranges
            else (False, -1)
        )
    )
    for window in (window for window in windows if window.ranges):
        is_alone = window.is_variable and len(window.ranges) == 1
        groups[window.field.name if is_alone else window.lengths].append(window)
    for group in groups.values():
        if len(group[0].ranges) == 1:
            step = max(step, sum(widths[window.field.name] + _GAP for window in group))
        elif sum(window.is_variable for window in group) > 1:
            step = max(step, 3.2 * max(widths[window.field.name] for window in group))
    scalars = _depth_first_order(
        [window.elements[0] for window in windows if window.is_variable and not window.ranges], ground
    )
    found = {element: complex(step * (n - (len(scalars) - 1) / 2)) for n, element in enumerate(scalars)}
    width = step * max((len(group[0].ranges[-1]) for group in groups.values()), default=0)
    top = max(pitch, 0.28 * width) * bool(scalars)
    for group in groups.values():
        found |= _place_group(group, step, 1j * top)
        top = max(at.imag for at in found.values()) + pitch
    return found | _place_scalar_inputs(
        [window for window in windows if not window.is_variable and not window.ranges], ground, found, widths, top
    )


def _place_group(group: Sequence[Window], step: float, top: complex) -> dict[Element, complex]:
    """The positions of arrays of one shape, interleaved in a single row or grid. Slices lie side by side."""
    found = {}
    for place, window in enumerate(group):
        if len(window.ranges) == 1:
            offset = complex((place - (len(group) - 1) / 2) / len(group))
        elif group[0].is_variable:
            offset = place * _TO_NEXT if window.is_variable else TO_INPUTS
        else:
            offset = place * _TO_NEXT
        layers = itertools.product(*window.ranges[:-2])
        rows = window.ranges[-2] if len(window.ranges) > 1 else range(1)
        for depth, layer in enumerate(layers):
            for (down, row), (across, column) in itertools.product(enumerate(rows), enumerate(window.ranges[-1])):
                index = (*layer, row, column)[-len(window.ranges) :]
                at = complex(across - (len(window.ranges[-1]) - 1) / 2 + depth * (len(window.ranges[-1]) + 0.8), down)
                found[window.field.name, index] = top + step * (at + offset)
    return found


def _depth_first_order(scalars: list[Element], ground: Ground) -> list[Element]:
    """The scalar variables in depth-first order from a leaf, so that a chain lies in a row."""
    neighbours: dict[Element, list[Element]] = {element: [] for element in scalars}
    for factor in ground.factors:
        for first, second in itertools.permutations(
            [variable for variable in factor.variables if variable in neighbours], 2
        ):
            if second not in neighbours[first]:
                neighbours[first].append(second)
    order: dict[Element, None] = {}
    waiting = sorted(scalars, key=lambda element: len(neighbours[element]) > 1)[::-1]
    while waiting:
        if (element := waiting.pop()) not in order:
            order[element] = None
            waiting += neighbours[element][::-1]
    return list(order)


def _place_scalar_inputs(
    inputs: Sequence[Window], ground: Ground, found: Mapping[Element, complex], widths: Mapping[str, float], top: float
) -> dict[Element, complex]:
    """Single inputs, each as near to the middle of the factors that read it as the others allow."""
    preferred = {}
    for element in (window.elements[0] for window in inputs):
        readers = [factor.variables for factor in ground.factors if element in factor.inputs and factor.variables]
        middles = [sum(found[variable].real for variable in variables) / len(variables) for variables in readers]
        preferred[element] = sum(middles) / max(len(middles), 1)
    assigned: dict[Element, float] = {}
    edge = -float("inf")
    for element in sorted(preferred, key=preferred.__getitem__):
        assigned[element] = max(preferred[element], edge + widths[element[0]] / 2)
        edge = assigned[element] + widths[element[0]] / 2 + 2 * _GAP
    shift = (sum(assigned.values()) - sum(preferred.values())) / max(len(preferred), 1)
    return {element: complex(at - shift, top) for element, at in assigned.items()}
